"""What must not matter, and what must never happen."""

import copy
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import with_revenue
from support import (
    METRICS,
    START,
    arms,
    assert_same,
    assert_same_effects,
    flat,
    logs,
    row,
    spec_of,
    with_history,
)

import undilute
from undilute import UndiluteError
from undilute.analysis.plan import plan_analysis
from undilute.engines.connecting import connect
from undilute.lab.worlds import Whales
from undilute.spec.load import load

TABLES = logs(users=500)
FULL = with_history(
    spec_of(
        METRICS
        | {
            "skewed": {
                "events": "e",
                "sum": "exp(amount)",
                "cap": 0.95,
                "strata": "auto",
                "covariates": ["age", "country"],
            }
        },
        trigger={"events": "e", "when": "fired"},
        analysis={"primary": "sum"},
    )
)
seeds = st.integers(0, 2**31)


@pytest.fixture(scope="module")
def reference():
    return undilute.analyze(FULL, TABLES)


@settings(max_examples=3)
@given(seeds)
def test_row_order_and_ids_change_nothing(reference, seed):
    names = np.random.default_rng(seed).permutation(1_000)
    changed = {
        name: table.sample(frac=1, random_state=seed).assign(
            user=lambda t: [f"u{names[i]}" for i in t["user"]]
        )
        for name, table in TABLES.items()
    }
    assert_same_effects(undilute.analyze(FULL, changed), reference)


def test_variant_names_change_nothing(reference):
    renamed = TABLES["a"].replace({"variant": {"control": "zebra", "treatment": "ant"}})
    result = undilute.analyze(
        FULL | {"assignments": FULL["assignments"] | {"control": "zebra"}}, TABLES | {"a": renamed}
    )
    assert_same(
        [effect | {"variant": "treatment"} for effect in result.to_dict()["effects"]],
        reference.to_dict()["effects"],
    )


@pytest.mark.parametrize(
    "frame",
    [
        pl.from_pandas,
        lambda t: pl.from_pandas(t).lazy(),
        pa.Table.from_pandas,
        lambda t: pa.Table.from_pandas(t).to_reader(),
        lambda t: t.set_index("user"),
    ],
)
def test_the_kind_of_frame_changes_nothing(reference, frame):
    assert_same_effects(
        undilute.analyze(FULL, {name: frame(table) for name, table in TABLES.items()}), reference
    )


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "jsonl"])
def test_format_and_splitting_a_file_change_nothing(reference, tmp_path, suffix):
    spec = copy.deepcopy(FULL)
    for name, source in (("a", spec["assignments"]), ("e", spec["events"]["e"])):
        source["table"] = str(tmp_path / f"{name}*.{suffix}")
        for part in range(3):
            table, path = TABLES[name][part::3], tmp_path / f"{name}{part}.{suffix}"
            table = table[table.columns[:: 1 if part else -1]]
            if suffix == "jsonl":
                table.to_json(path, orient="records", lines=True, date_format="iso", double_precision=15)
            else:
                (table.to_parquet if suffix == "parquet" else table.to_csv)(path, index=False)
    assert_same_effects(undilute.analyze(spec), reference)


@settings(max_examples=4)
@given(st.floats(-9, 9), st.sampled_from([{}, {"cap": 0.99}, {"focus": "typical"}]))
def test_scaling_a_metric_scales_its_effect(power, keys):
    world, scale = Whales(4_000).draw(split={"control": 80, "treatment": 20}), 10.0**power
    plain, scaled = (
        undilute.analyze(with_revenue(world.spec, sum=f"amount * {by:e}", **keys), world.tables)
        for by in (1.0, scale)
    )
    for one, other in zip(plain.effects, scaled.effects, strict=True):
        assert_same(
            [other.effect / scale, (other.ci or [0])[0] / scale, other.p, other.lift],
            [one.effect, (one.ci or [0])[0], one.p, one.lift],
            1e-4,
        )


@settings(max_examples=10)
@given(st.floats(-1e7, 1e7), st.sampled_from(["sum", "mean"]))
def test_shifting_a_metric_leaves_its_effect(shift, kind):
    x, y = np.random.default_rng(0).lognormal(size=(2, 1_000))
    plain, shifted = (
        row(flat({"v": arms(1_000), "x": x, "y": x + y + by}, {kind: "y", "covariates": ["x"]}))
        for by in (0, shift)
    )
    assert_same([shifted.effect, shifted.se, shifted.p], [plain.effect, plain.se, plain.p], 1e-3)
    assert shifted.effect == pytest.approx(plain.effect, abs=1e-7)


def covariates(tables, folder):
    with connect(None, tables, folder, "UTC") as engine:
        [plan] = plan_analysis(engine, load(with_history(spec_of()))).ready
        columns = [column for metric in plan.metrics for column in metric.known]
        return sorted(plan.units.table.read(columns).round(9).tolist())


@settings(max_examples=3)
@given(seeds)
def test_events_after_assignment_never_change_covariates(tmp_path_factory, seed):
    events, rng = TABLES["e"].copy(), np.random.default_rng(seed)
    later = events["at"] >= events["user"].map(TABLES["a"].set_index("user")["at"])
    events.loc[later, "amount"] = rng.normal(size=later.sum())
    events.loc[later, "clicked"] = True
    at_once = TABLES["a"][["user", "at"]].assign(session=1, amount=99.0, clicked=True, kind="a", fired=True)
    changed = pd.concat([events[~later | (rng.random(len(events)) < 0.5)], at_once])
    folder = tmp_path_factory.getbasetemp()
    assert_same(covariates(TABLES | {"e": changed}, folder), covariates(TABLES, folder))


def survives(call):
    try:
        result = call()
    except UndiluteError as error:
        assert str(error)
        return
    json.dumps(result.to_dict(), allow_nan=False)
    assert str(result)
    for effect in result.effects:
        assert effect.unavailable or None not in (
            effect.effect,
            effect.se,
            effect.ci,
            effect.p,
            effect.lift,
            effect.lift_ci,
        )
        if effect.ci:
            assert effect.ci[0] <= effect.ci[1]
            assert (effect.p < result.settings["alpha"]) == (
                not effect.ci[0] <= 0 <= effect.ci[1]
            ) or 0 in effect.ci


def paths(tree, path=()):
    for key, value in tree.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from paths(value, (*path, key))


SMALL = logs(users=60)
KEYS = [
    *paths(FULL),
    *(("metrics", "skewed", key) for key in ("focus", "guardrail", "weights", "per", "cap_at", "population")),
    ("window", "follow"),
    ("window", "timezone"),
    ("trigger", "scope"),
    ("assignments", "split"),
    ("assignments", "id"),
    ("assignments", "session"),
    *(("analysis", key) for key in ("segments", "methods", "daily", "theta", "alpha")),
]
VALUES = [
    None,
    "",
    "x",
    "at",
    "user",
    "age",
    "kind",
    "session",
    "typical",
    "control",
    "all",
    "1d",
    "-5%",
    "1/0",
    "*",
    "max(amount)",
    "2026-02-02",
    "1900-01-01",
    0,
    -1,
    0.5,
    1e300,
    float("nan"),
    True,
    [],
    ["age", "at"],
    [0.1, 0.9],
    {},
    {"by": "at"},
    {"by": "country"},
]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES)),
        min_size=1,
        max_size=2,
        unique_by=lambda change: change[0][0],
    )
)
def test_a_mutated_spec_gives_a_result_or_a_clear_error(changes):
    spec = copy.deepcopy(FULL)
    for (*parents, key), value in changes:
        section = spec
        for parent in parents:
            section = section[parent]
        section[key] = value
    survives(lambda: undilute.analyze(spec, SMALL))


numbers = st.sampled_from([None, 0.0, 0.0, 1.0, 1.0, -1.0, 2.5, 1e9, 1e-9, 1e200, float("inf"), float("nan")])
rows = st.tuples(
    st.sampled_from([None, *range(12)]),
    st.sampled_from(["control", "control", "b", "b", "c", None]),
    st.integers(-3, 9),
    numbers,
    numbers,
    st.booleans(),
)
options = st.sampled_from([{}, {"cap": 0.9}, {"strata": "auto"}, {"focus": "typical"}, {"guardrail": "-1%"}])


@settings(max_examples=120)
@given(
    st.lists(rows, max_size=40),
    st.sampled_from(["sum", "count", "any", "mean", "ratio"]),
    options,
    st.booleans(),
    st.sampled_from([None, "user", "session"]),
    st.sampled_from(["analyze"] * 4 + ["calibrate", "plan"]),
)
def test_a_small_random_table_gives_a_result_or_a_clear_error(found, kind, keys, from_events, scope, verb):
    schema = {
        "user": pl.Int64,
        "variant": pl.String,
        "day": pl.Int64,
        "y": pl.Float64,
        "x": pl.Float64,
        "met": pl.Boolean,
    }
    table = pl.DataFrame(found, schema, orient="row").with_columns(
        at=START + pl.duration(days="day"), session="day"
    )
    source = {"events": "e"} if from_events else {}
    metric = {kind: ["y", "x"] if kind == "ratio" else "y", "covariates": ["x"], **source, **keys}
    trigger = scope and {"when": "met", "scope": scope, **source}
    spec = with_history(
        spec_of(
            {"m": metric}, trigger=trigger, analysis={"methods": "all", "segments": ["met"], "daily": True}
        )
    )
    extra = {"analyze": {}, "calibrate": {"splits": 10}, "plan": {"lift": 0.1}}[verb]
    survives(lambda: getattr(undilute, verb)(spec, {"a": table, "e": table}, **extra))
