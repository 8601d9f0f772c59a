"""Awkward but ordinary input, with the right answer for each."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import (
    METRICS,
    START,
    arms,
    assert_same_effects,
    codes,
    flat,
    logs,
    message,
    row,
    spec_of,
    with_history,
)

import undilute
from undilute import UndiluteError

N = 2_000
V = arms(N)
X, E = np.random.default_rng(0).normal(size=(2, N))
SUM = {"sum": METRICS["sum"]}


def test_one_unit_in_an_arm():
    found = row(flat({"v": ["control"] * 3 + ["treatment"], "y": [1, 2, 3, 7]}))
    assert (found.control_value, found.variant_value, found.p, found.ci) == (2, 7, None, None)
    assert "too few units" in found.unavailable


def test_nothing_against_nothing():
    found = row(flat({"v": ["control"] * 30 + ["treatment"] * 40, "y": 0}))
    assert (found.effect, found.lift, found.p) == (0, None, None)
    assert "no lift" in found.unavailable


def test_a_control_of_nothing_has_no_lift_after_adjustment():
    assert (
        row(
            flat({"v": V, "x": X, "y": (V == "treatment") * (X > 1)}, {"mean": "y", "covariates": ["x"]})
        ).lift
        is None
    )


def test_a_negative_control():
    assert row(flat({"v": ["control", "treatment"] * 2, "y": [-11, -6, -9, -4]})).lift == pytest.approx(0.5)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("trigger", [None, {"when": "e > 0"}])
def test_values_near_a_billion(gaps, trigger):
    def analyse(level):
        y, x = np.round(X + E[::-1], 2) + level, np.round(X, 2) + level
        columns = {
            "v": V,
            "e": E,
            "y": np.where(gaps & (np.arange(N) % 3 == 0), np.nan, y),
            "x": np.where(gaps & (np.arange(N) % 5 == 0), np.nan, x),
        }
        return flat(columns, {"mean": "y", "covariates": ["x"]}, trigger=trigger)

    for far, near in zip(analyse(1e9).effects, analyse(0).effects, strict=True):
        assert (far.effect, far.se) == pytest.approx((near.effect, near.se), abs=1e-7)
        assert far.control_value == pytest.approx(near.control_value + 1e9, abs=1e-5)


@pytest.mark.parametrize(
    "frame",
    [lambda t: t, pl.from_arrow, lambda t: t.to_pandas(), lambda t: t.to_pandas(types_mapper=pd.ArrowDtype)],
)
@pytest.mark.parametrize(
    "kind", [pa.int32(), pa.uint8(), pa.uint64(), pa.float32(), pa.decimal128(12, 2), pa.bool_()]
)
def test_every_numeric_type_is_a_double(frame, kind):
    y = (X > 0) * (1 if kind == pa.bool_() else 200)
    column = (
        pa.array([Decimal(int(one)) for one in y], kind)
        if pa.types.is_decimal(kind)
        else pa.array(y).cast(kind)
    )
    metric = {"mean": "y" if kind == pa.bool_() else "y * y * y * y * y - 201"}
    assert_same_effects(
        flat(frame(pa.table({"v": V, "y": column})), metric), flat({"v": V, "y": y * 1.0}, metric)
    )


@pytest.mark.parametrize("missing", [None, float("nan")])
@pytest.mark.parametrize("kind", ["sum", "mean", "any", "count"])
def test_missing_values_follow_each_kinds_rule(missing, kind):
    gone = np.arange(N) % 10 < 3
    result = flat(
        pl.DataFrame({"v": V, "y": [missing if g else float(x) for g, x in zip(gone, X, strict=True)]}),
        {kind: "y"},
    )
    values = {
        "sum": np.where(gone, 0, X),
        "mean": np.where(gone, np.nan, X),
        "any": ~gone * 1.0,
        "count": ~gone * 1.0,
    }[kind]
    by_arm = pd.Series(values).groupby(V)
    assert row(result).se == pytest.approx(np.hypot(*by_arm.sem()))
    assert kind == "count" or "600 rows" in message(result, "missing_values")


def test_an_infinite_value_costs_only_its_own_metric():
    metrics = {"bad": {"mean": "y", "cap": 0.9}, "good": {"mean": "x", "covariates": ["y"]}}
    result = flat({"v": V, "x": X, "y": np.where(np.arange(N) == 5, np.inf, E)}, metrics=metrics)
    assert all(
        effect.effect is None and "'y'" in effect.unavailable
        for effect in result.effects
        if effect.metric == "bad"
    )
    assert row(result, metric="good").se > 0


@pytest.mark.parametrize(
    "extra",
    [np.full(N, 3.7), 2 * X + 1, np.where(E[::-1] > 0, X, np.nan), np.full(N, np.nan), [None] * N, ["a"] * N],
)
def test_a_useless_covariate_does_no_harm(extra):
    columns = {"v": V, "x": X, "z": extra, "y": X + E}
    without, beside = (
        row(flat(columns, {"mean": "y", "covariates": names})) for names in (["x"], ["x", "z"])
    )
    assert beside.se <= without.se * (1 + 1e-9)
    assert beside.effect == pytest.approx(without.effect, abs=0.2 * without.se)


def test_too_few_units_use_fewer_covariates():
    columns = {
        "v": ["control", "treatment"] * 4,
        "y": X[:8],
        **{f"x{i}": E[8 * i : 8 * i + 8] for i in range(6)},
    }
    result = flat(columns, {"mean": "y", "covariates": [f"x{i}" for i in range(6)]})
    assert row(result).se == row(result, "raw").se


def test_a_ratios_lift_survives_adjustment():
    rng = np.random.default_rng(1)
    d = rng.poisson(12, N)
    y = rng.binomial(d, np.clip(0.4 + 0.1 * X, 0, 0.9) * (1 + 0.05 * (V == "treatment")))
    result = flat({"v": V, "y": y, "d": d, "x": X + 50}, {"ratio": ["y", "d"], "covariates": ["x"]})
    assert row(result).lift == pytest.approx(0.05, abs=0.03)
    assert row(result).variance_reduction > 0.2


def test_every_row_twice():
    once = pd.DataFrame({"id": np.arange(N), "v": V, "y": X})
    twice, unit = pd.concat([once, once]), {"unit": "id"}
    assert_same_effects(flat(twice, None, unit), flat(once, None, unit))
    summed = flat(twice, {"sum": "y"}, unit)
    assert sum(summed.units.values()) == N
    assert "2,000 rows" in message(summed, "duplicate_rows")
    assert "duplicate_rows" not in codes(flat(twice.assign(order=np.arange(2 * N)), {"sum": "y"}, unit))


def test_only_a_sources_id_drops_rows():
    tables = logs()
    events = tables["e"].assign(id=np.arange(len(tables["e"])))
    doubled, spec = tables | {"e": pd.concat([events, events])}, spec_of(SUM)
    assert row(undilute.analyze(spec, doubled)).effect == pytest.approx(
        2 * row(undilute.analyze(spec, tables)).effect
    )
    result = undilute.analyze(spec | {"events": {"e": spec["events"]["e"] | {"id": "id"}}}, doubled)
    assert_same_effects(result, undilute.analyze(spec, tables))
    assert "duplicate_rows" in codes(result)


@pytest.mark.parametrize(("moved", "severity"), [(3, "warning"), (30, "invalid")])
def test_a_unit_stays_in_its_earliest_variant(moved, severity):
    tables = logs()
    later = tables["a"][:moved].assign(
        variant=lambda t: np.where(t["variant"] == "control", "treatment", "control"),
        at=START + pd.Timedelta(days=6),
    )
    result = undilute.analyze(spec_of(SUM), tables | {"a": pd.concat([later, tables["a"]])})
    assert_same_effects(result, undilute.analyze(spec_of(SUM), tables))
    assert "multiple_variants" in codes(result, severity)
    assert message(result, "multiple_variants").startswith(f"{moved} units")


@pytest.mark.parametrize(("share", "severity"), [(0.5, "warning"), (0.1, "invalid")])
def test_a_unit_with_no_earliest_variant_is_left_out(share, severity):
    columns = {"id": [*range(N), N, N], "v": [*arms(N, share), "control", "treatment"], "y": [*X, 1, 1]}
    result = flat(columns, None, {"unit": "id", "split": {"control": 1 - share, "treatment": share}})
    assert sum(result.units.values()) == N
    assert "multiple_variants" in codes(result, severity)


def test_null_variants_and_units_are_left_out():
    columns = {"id": [*range(N), None, N, N + 1], "v": [*V, "control", None, " "], "y": [*X, 9, 9, 9]}
    result = flat(columns, None, {"unit": "id"})
    assert_same_effects(result, flat({"v": V, "y": X}))
    assert message(result, "unusable_assignments").startswith("3 rows")


@pytest.mark.parametrize(
    ("labels", "control"),
    [(["challenger", "control"], "control"), ([1, 0], "0"), ([1.0, 0.0], "0"), (["B", "a"], "a")],
)
def test_control_is_known_by_name(labels, control):
    assert flat({"v": labels * 3, "y": X[:6]}).control == control


@pytest.mark.parametrize("labels", [["on", "off"], ["A", "control"], [True, False]])
def test_control_is_never_guessed(labels):
    with pytest.raises(UndiluteError, match="say which of"):
        flat({"v": labels * 3, "y": X[:6]})


@pytest.mark.parametrize("keys", [{"control": "v0"}, {"split": {"v0": 1, "v1": 1}}])
def test_labels_that_the_data_lacks(keys):
    with pytest.raises(UndiluteError, match=r"'v0'.*'0', '1'"):
        flat({"v": [0, 1] * 3, "y": X[:6]}, None, keys)


def test_case_and_outer_spaces_do_not_make_a_variant():
    result = flat(
        {"v": [f"\u00a0{v.upper().replace('O', 'Ｏ')}" if i % 9 == 0 else v for i, v in enumerate(V)], "y": X}
    )
    assert_same_effects(result, flat({"v": V, "y": X}))
    assert "labels_merged" in codes(result)


def test_an_uneven_plan_raises_no_alarm():
    assert not flat(
        {"v": ["control"] * 950 + ["b"] * 50, "y": X[:1_000]}, None, {"split": {"control": 95, "b": 5}}
    ).findings


@pytest.mark.parametrize(
    ("offset", "spell"), [(0, float), (0, str), (0, lambda i: f"{i}.0"), (9_000_000_000_000_000_000, str)]
)
def test_ids_match_across_types(offset, spell):
    tables = logs()
    changed = {
        "a": tables["a"].assign(user=tables["a"]["user"] + offset),
        "e": tables["e"].assign(user=(tables["e"]["user"] + offset).map(spell)),
    }
    assert_same_effects(undilute.analyze(spec_of(SUM), changed), undilute.analyze(spec_of(SUM), tables))


def test_ids_that_do_not_match():
    tables = logs()
    changed = {
        "a": tables["a"].assign(user=tables["a"]["user"].map(str)),
        "e": tables["e"].assign(user=tables["e"]["user"].map("{:05}".format)),
    }
    with pytest.raises(UndiluteError, match=r"'00000'.*'0'"):
        undilute.analyze(spec_of(SUM), changed)
    with pytest.raises(UndiluteError, match="floats"):
        undilute.analyze(spec_of(SUM), tables | {"e": tables["e"].assign(user=tables["e"]["user"] + 9e18)})


def test_no_event_in_the_window():
    tables = logs()
    with pytest.raises(UndiluteError, match=r"2025-01-.*2026-02-01"):
        undilute.analyze(
            spec_of(SUM), tables | {"e": tables["e"].assign(at=tables["e"]["at"] - pd.Timedelta(days=365))}
        )


@pytest.mark.parametrize("name", ["order value", 'say "hi"', "it's", "売上", "select", "a.b", "_units"])
def test_awkward_column_names(name):
    result = flat(
        {f"{name} v": V, name: X, f"{name} x": E},
        {"mean": name, "covariates": [f"{name} x"]},
        {"variant": f"{name} v"},
    )
    assert_same_effects(result, flat({"v": V, "y": X, "x": E}, {"mean": "y", "covariates": ["x"]}))


def test_arms_that_already_differed():
    assert "history_imbalance" in codes(
        flat({"v": V, "y": X, "x": E + (V == "control")}, {"mean": "y", "covariates": ["x"]})
    )


@pytest.mark.parametrize("day", [date(2026, 2, 3), pd.Timestamp("2026-02-03"), "2026-02-03"])
def test_an_event_dated_by_day_belongs_to_the_experiment(day):
    tables = {
        "a": pd.DataFrame(
            {
                "user": range(4),
                "variant": ["control", "treatment"] * 2,
                "at": pd.Timestamp("2026-02-03 15:00"),
            }
        ),
        "e": pd.DataFrame({"user": range(4), "at": [day] * 4, "session": 1, "amount": [1, 2, 3, 6]}),
    }
    assert row(undilute.analyze(with_history(spec_of(SUM)), tables)).variant_value == 4


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/St_Johns"])
def test_times_without_a_zone_are_in_the_windows(zone):
    tables, spec = logs(), with_history(spec_of())
    aware = tables["e"].assign(at=tables["e"]["at"].dt.tz_localize(zone).dt.tz_convert("Europe/Paris"))
    zoned = spec | {"window": spec["window"] | {"timezone": zone}}
    for events in (aware, pa.Table.from_pandas(aware.assign(at=aware["at"].dt.as_unit("ns")))):
        assert_same_effects(undilute.analyze(zoned, tables | {"e": events}), undilute.analyze(spec, tables))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_times_as_counts_since_1970(unit):
    tables = logs()
    counted = tables["e"].assign(at=tables["e"]["at"].dt.as_unit(unit).astype("int64"))
    assert_same_effects(
        undilute.analyze(spec_of(SUM), tables | {"e": counted}), undilute.analyze(spec_of(SUM), tables)
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"assignments": {"variant": "id", "control": "0"}},
        {"analysis": {"segments": ["id"]}},
        {"metric": {"sum": "y", "strata": {"by": "id"}}},
    ],
)
def test_an_id_given_as_a_label_is_refused(keys):
    with pytest.raises(UndiluteError, match="Too many"):
        flat({"id": np.arange(100_000), "v": arms(100_000), "y": 1.0}, **keys)


@pytest.mark.parametrize("rounding", ["s", "min", "h"])
def test_a_rounded_time_never_passes_for_history(rounding):
    at = pd.Series(START + pd.to_timedelta(np.random.default_rng(0).integers(0, 5 * 86_400_000, N), "ms"))
    logged = at.dt.floor(rounding)
    tables = {
        "a": pd.DataFrame({"user": range(N), "variant": V, "at": at}),
        "e": pd.DataFrame({"user": range(N), "at": logged, "session": 1, "amount": 3.0}),
    }
    assert row(undilute.analyze(with_history(spec_of(SUM)), tables), "raw").control_value == 3


@pytest.mark.parametrize("first", ["2026-10-28", "2026-03-04"])
def test_follow_counts_whole_days_when_the_clocks_change(first):
    days = pd.date_range(first, periods=9).date
    tables = {
        "a": pd.DataFrame({"user": [1, 2], "variant": ["control", "b"], "at": days[0]}),
        "e": pd.DataFrame({"user": np.repeat([1, 2], 9), "at": np.tile(days, 2), "session": 1, "amount": 1}),
    }
    window = {"follow": "7d", "end": days[7], "timezone": "America/New_York"}
    assert row(undilute.analyze(spec_of(SUM, window=window), tables)).control_value == 7


def test_booleans_count_as_one_in_arithmetic():
    assert_same_effects(
        flat({"v": V, "x": X, "k": E > 0}, {"sum": "x * k + (x > 0)"}),
        flat({"v": V, "y": X * (E > 0) + (X > 0)}, {"sum": "y"}),
    )


def test_a_version_number_in_a_csv_stays_text(tmp_path):
    table = pd.DataFrame({"v": V, "y": X, "version": np.resize(["1.1", "1.10", "1.2"], N)})
    table.to_csv(tmp_path / "t.csv", index=False)
    metric, analysis = (
        {"sum": "y", "where": "version = '1.10'", "strata": {"by": "version"}},
        {"segments": ["version"]},
    )
    assert_same_effects(
        flat(table, metric, {"table": str(tmp_path / "t.csv")}, analysis=analysis),
        flat(table, metric, analysis=analysis),
    )


def test_one_more_row_does_not_change_how_early_assignments_count():
    table = pd.DataFrame({"id": range(N), "v": V, "y": X, "at": START + pd.to_timedelta(E, "D")})
    one, more = (
        flat(t, {"sum": "y"}, {"unit": "id", "time": "at"}, window={"start": "2026-02-01"})
        for t in (table, pd.concat([table, table[:1].assign(y=0)]))
    )
    assert_same_effects(more, one)
    assert "early_assignments" in codes(one, "warning")


@pytest.mark.parametrize(
    ("step", "zone", "stored"),
    [("h", "Asia/Kolkata", None), ("15min", "UTC", None), ("D", "America/New_York", "UTC")],
)
def test_other_rounded_times_do_not_pass_for_history(step, zone, stored):
    at = pd.Series(START + pd.to_timedelta(np.random.default_rng(0).integers(0, 5 * 86_400, N), "s"))
    at = (at + pd.Timedelta(days=1)).dt.tz_localize(stored)
    tables = {
        "a": pd.DataFrame({"user": range(N), "variant": V, "at": at}),
        "e": pd.DataFrame({"user": range(N), "at": at.dt.floor(step), "session": 1, "amount": 3.0}),
    }
    spec = spec_of(SUM, window={"history": "8d", "timezone": zone})
    assert row(undilute.analyze(spec, tables), "raw").control_value == 3


@pytest.mark.parametrize("dated", [1_000, 20_000])
def test_rows_dated_by_day_count_wherever_they_stand(dated):
    users = np.arange(40_000)
    at = pd.Series(START + pd.to_timedelta(np.random.default_rng(0).integers(1, 86_400, len(users)), "s"))
    a = pd.DataFrame({"user": users, "variant": arms(len(users)), "at": at})
    e = a.assign(at=at.where(users >= dated, START), session=1, amount=3.0)
    declared = spec_of(SUM, events={"e": {"table": "e", "time": "at", "resolution": "1d"}})
    for events in (e, e[::-1].copy()):
        assert "rounded_times" in codes(undilute.analyze(spec_of(SUM), {"a": a, "e": events}), "invalid")
        assert row(undilute.analyze(declared, {"a": a, "e": events}), "raw").control_value == 3


def test_a_date_spelled_as_digits_is_not_a_count_since_1970():
    tables = logs()
    tables["e"]["at"] = tables["e"]["at"].dt.strftime("%Y%m%d%H").astype(int)
    with pytest.raises(UndiluteError, match="date_format"):
        undilute.analyze(spec_of(SUM), tables)


@pytest.mark.parametrize(
    ("zero", "amount"), [(Decimal(0), Decimal("2695.49")), (0, 2695.49), (0.0, Decimal("2695.49"))]
)
def test_a_rare_value_in_a_column_of_objects_keeps_its_digits(zero, amount):
    y = pd.Series([zero] * 100_000, dtype=object)
    y[[7, 4_321]] = amount, None
    result = flat({"v": ["treatment", "control"] * 50_000, "y": y}, {"sum": "y"})
    assert row(result).control_value == pytest.approx(2695.49 / 50_000)


def test_columns_that_duckdb_cannot_scan():
    columns = {
        "v": V,
        "y": pd.arrays.SparseArray(X),
        "band": pd.cut(E, 2),
        "month": pd.Period("2026-01", "M"),
    }
    result = flat(columns, analysis={"segments": ["band"]})
    assert {e.segment["band"] for e in result.effects if e.segment} == set(map(str, columns["band"]))
    with_objects = pl.DataFrame({"v": V, "y": X, "other": pl.Series([object()] * N, dtype=pl.Object)})
    assert row(flat(with_objects)).effect == pytest.approx(row(result).effect)


def test_ids_that_32_bits_have_rounded_are_refused():
    ids = np.arange(N) + 20_000_000
    assert sum(flat({"v": V, "y": X, "id": ids * 1.0}, None, {"unit": "id"}).units.values()) == N
    with pytest.raises(UndiluteError, match="rounded"):
        flat({"v": V, "y": X, "id": ids.astype("float32")}, None, {"unit": "id"})


@pytest.mark.parametrize(
    "late", [lambda y: np.where(y > 0.5, "high", "low"), lambda y: np.where(y > 0.5, np.nan, E)]
)
def test_a_label_or_a_gap_that_treatment_moved_is_reported(late):
    y = X + (V == "treatment")
    result = flat({"v": V, "y": y, "x": late(y)}, {"mean": "y", "covariates": ["x"]})
    assert "'x'" in message(result, "history_imbalance") and result.verdicts[0].decision == "invalid"


def test_where_reaches_every_aggregate_of_a_session():
    metrics = {
        name: {"events": "e", "per": "session", "mean": sql, "where": "kind = 'a'"}
        for name, sql in (("usual", "avg(amount)"), ("rare", "mean(amount) FILTER (WHERE amount > -99)"))
    }
    result = undilute.analyze(spec_of(metrics), logs())
    assert row(result, metric="rare").effect == pytest.approx(row(result, metric="usual").effect)
    with pytest.raises(UndiluteError, match=r"count\(\*\)"):
        undilute.analyze(spec_of({"m": metrics["usual"] | {"mean": "count_star()"}}), logs())


def test_nan_is_missing_in_a_sources_where_too():
    rows = pa.table({"v": [0, 0, 0, 1, 1, 1], "y": [1, 2, 9, 3, 5, 9], "x": [1, 1, np.nan, 1, 1, np.nan]})
    assert row(flat(rows, assignments={"where": "x > 0"})).effect == 2.5
