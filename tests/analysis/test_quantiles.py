import json

import numpy as np
import oracle
import pandas as pd
import pytest
from click.testing import CliRunner
from support import (
    QUANTILES,
    START,
    arms,
    assert_same,
    at,
    decision,
    flat,
    logs,
    row,
    spec_of,
    use_kernel,
    with_history,
)

import undilute
from undilute.cli import main

TABLES = logs(6, users=1_500)
UNITS, VARIANTS = TABLES["a"]["user"], TABLES["a"]["variant"]


def observed(kind, events):
    """The values that one of `QUANTILES` is of, and the unit of each."""
    amounts = events.groupby("user")["amount"]
    if kind == "rows":
        own = events[(events["kind"] == "a") & events["amount"].notna()]
        return (own["amount"] + own["session"] / 1e5).to_numpy(), own["user"].to_numpy()
    values = amounts.sum().reindex(UNITS, fill_value=0) if kind == "units" else amounts.mean().dropna()
    return values.to_numpy(), values.index.to_numpy()


def agrees(effect, expected):
    assert_same([effect.control_value, effect.variant_value, effect.se], list(map(float, expected)), 1e-7)


@pytest.mark.parametrize("by_kernel", [False, True])
@pytest.mark.parametrize(("kind", "level"), [("rows", 0.9), ("units", 0.5), ("means", 0.25)])
def test_quantiles_agree_with_the_oracle(kind, level, by_kernel, monkeypatch):
    folds = use_kernel(monkeypatch) if by_kernel else [None]
    tables = TABLES | {
        "e": TABLES["e"].assign(amount=TABLES["e"]["amount"] + np.sin(TABLES["e"].index) / 100)
    }
    values, owners = observed(kind, oracle.during(tables))
    result = undilute.analyze(spec_of({kind: QUANTILES[kind] | {"covariates": ["age"]}}), tables)
    agrees(row(result, "raw"), oracle.quantile(level, values, owners, VARIANTS))
    age = TABLES["a"][["age"]].to_numpy()
    agrees(row(result), oracle.quantile(level, values, owners, VARIANTS, lambda _: age))
    assert folds


def test_history_counts_at_its_own_quantile():
    past, whose = observed("rows", oracle.before(TABLES, 8))
    own = [np.bincount(whose, one, len(UNITS)) for one in (past > np.quantile(past, 0.9) + 1e-9, None)]
    expected = oracle.quantile(
        0.9, *observed("rows", oracle.during(TABLES)), VARIANTS, lambda _: np.column_stack(own)
    )
    agrees(
        row(undilute.analyze(with_history(spec_of({"rows": QUANTILES["rows"]})), TABLES), "cuped"), expected
    )


def test_a_segment_and_a_day_are_analyses_of_their_own():
    spec = with_history(spec_of(QUANTILES, analysis={"segments": ["country"], "daily": True}))
    result, look = undilute.analyze(spec, TABLES), undilute.analyze(spec, TABLES, as_of="2026-02-04")
    alone = undilute.analyze(spec, TABLES | {"a": TABLES["a"][TABLES["a"]["country"] == "jp"]})
    for name in QUANTILES:
        within, expected = row(result, "raw", name, segment={"country": "jp"}), row(alone, "raw", name)
        assert_same([within.effect, within.ci], [expected.effect, expected.ci])
        [day] = [one for one in result.daily if (one.metric, one.last_day) == (name, "2026-02-04")]
        assert day.effect == pytest.approx(row(look, metric=name).effect, abs=0.2 * day.se)
        assert day.control_units == row(look, metric=name).control_units
        assert len([one for one in result.halves if one.metric == name and one.se]) == 2


def latencies(lift, users=6_000):
    """One user in twenty meets the feature, on day 1."""
    rng = np.random.default_rng(0)
    units = pd.DataFrame({"user": range(users), "variant": arms(users), "at": START})
    who = np.repeat(np.arange(users), 20)
    day, meets = rng.uniform(-8, 12, len(who)), who % 20 == 0
    slower = 1 + lift * (meets & (day > 1) & (units["variant"][who] == "treatment").to_numpy())
    ms = rng.lognormal(5, 0.5, users)[who] * rng.lognormal(0, 0.4, len(who)) * slower
    events = pd.DataFrame({"user": who, "at": at(day), "session": 0, "ms": ms, "fired": meets & (day > 1)})
    return {"a": units, "e": events}


def test_a_trigger_finds_what_the_raw_percentile_misses_and_a_guardrail_uses_it_if_told():
    latency = {"events": "e", "quantile": ["ms", 0.95], "better": "lower", "guardrail": "1%", "trigger": True}
    spec = with_history(
        spec_of({"p95": latency}, trigger={"events": "e", "when": "fired"}, analysis={"methods": "all"})
    )
    spec["events"]["e"].pop("session")
    result = undilute.analyze(spec, latencies(1.0))
    assert row(result).lift_ci[0] > 0.01
    assert row(result).variance_reduction > 0.5
    assert row(result, "triggered").lift_ci[0] < 1 < row(result, "triggered").lift_ci[1]
    assert row(result, "outside").p > 0.01
    assert "no formula for a quantile" in row(result, "model6").unavailable
    assert decision(result) == "do_not_ship"
    for found in undilute.calibrate(spec | {"analysis": {}}, latencies(0), 200).calibration:
        assert found.false_wins + found.false_losses < 0.1
        assert not found.headline or found.traffic_multiple > 10
    assert undilute.plan(spec | {"window": {"history": "4d"}}, latencies(0), 0.02).plan[1].days


def test_tied_values_never_give_an_interval_of_no_width():
    variants, counts = arms(20_000), np.random.default_rng(0).poisson(3.2, 20_000)
    same, more = (
        row(flat({"v": variants, "y": counts + added * (variants == "treatment")}, {"quantile": ["y", 0.5]}))
        for added in (0, 1)
    )
    assert (same.effect, same.ci, same.p) == (0, (-0.5, 0.5), 1)
    assert (more.effect, more.ci) == (1, (0.5, 1.5))
    assert more.p < 1e-6


def test_too_few_values_beyond_a_quantile_give_no_interval():
    values = np.random.default_rng(0).lognormal(0, 1, 100) * np.tile([1, 9], 50)
    found = row(flat({"v": np.tile([0, 1], 50), "y": values}, {"quantile": ["y", 0.99]}))
    assert found.effect > 0
    assert found.ci is None
    assert found.p == 1


def test_the_command_takes_a_median_and_a_percentile(tmp_path):
    table = pd.DataFrame({"v": arms(2_000), "ms": np.random.default_rng(0).lognormal(0, 1, 2_000)})
    table.to_csv(tmp_path / "t.csv", index=False)
    arguments = f"analyze {tmp_path / 't.csv'} --variant v --metric ms:median --metric ms:p97.5 --json"
    (tmp_path / "r.json").write_text(CliRunner().invoke(main, arguments.split()).stdout)
    found = [one.control_value for one in undilute.load(tmp_path / "r.json").effects if one.headline]
    assert found == pytest.approx(table["ms"][table["v"] == "control"].quantile([0.5, 0.975]).tolist())


def weighted_medians(y, variants, weights):
    arms = (variants == "control", variants == "treatment")
    return [float(np.quantile(y[own], 0.5, weights=weights[own], method="inverted_cdf")) for own in arms]


def test_a_ramp_reweighs_each_arms_values():
    rng = np.random.default_rng(0)
    late = rng.random(40_000) < 0.5
    share = np.where(late, 0.5, 0.1)
    variants, y = np.where(rng.random(len(late)) < share, "treatment", "control"), rng.normal(10 + 3 * late)
    phases = [
        {"start": "2026-02-01", "split": {"control": 90, "treatment": 10}},
        {"start": "2026-02-03", "split": {"control": 50, "treatment": 50}},
    ]
    table = {"v": variants, "y": y, "at": at(2 * (late + 0.99 * rng.random(len(y))))}
    found = row(flat(table, {"quantile": ["y", 0.5]}, {"time": "at", "phases": phases}))
    weights = 1 / np.where(variants == "control", 1 - share, share)
    expected = weighted_medians(y, variants, weights)
    assert [found.control_value, found.variant_value] == pytest.approx(expected, abs=0.02)
    assert found.p > 0.05


def test_given_weights_reweigh_each_arms_values():
    rng, variants = np.random.default_rng(0), arms(40_000)
    rare = rng.random(len(variants)) < 0.2
    y = rng.normal(10 + 3 * rare) + (variants == "treatment") * rare
    metric = {"quantile": ["y", 0.5], "strata": {"by": "s", "weights": {"a": 3, "b": 7}}}
    found = row(flat({"v": variants, "y": y, "s": np.where(rare, "b", "a")}, metric), "population")
    expected = weighted_medians(y, variants, np.where(rare, 0.7 / 0.2, 0.3 / 0.8))
    assert [found.control_value, found.variant_value] == pytest.approx(expected, abs=0.02)


def test_a_timeout_at_the_quantile_leaves_no_doubt():
    y = np.minimum(np.random.default_rng(0).lognormal(6, 1, 20_000), 1_000)
    assert row(flat({"v": arms(len(y)), "y": y}, {"quantile": ["y", 0.95]})).ci == pytest.approx(
        (0, 0), abs=1
    )


@pytest.mark.parametrize("prices", [[5], [10, 20]])
def test_prices_that_all_rise_are_significant(prices):
    variants = arms(20_000)
    y = np.resize(prices, len(variants)) + 2.0 * (variants == "treatment")
    found = row(flat({"v": variants, "y": y}, {"quantile": ["y", 0.9]}))
    assert (found.effect, found.ci) == (2, (1, 3))
    assert found.p < 1e-6


def test_the_commands_median_is_of_units(tmp_path):
    table = pd.DataFrame({"u": np.arange(400), "v": arms(400), "y": np.arange(400.0)})
    pd.concat([table, *[table[-20:]] * 50]).to_csv(tmp_path / "t.csv", index=False)
    flags = ["--variant", "v", "--unit", "u", "--metric", "y:median", "--json"]
    found = json.loads(CliRunner().invoke(main, ["analyze", str(tmp_path / "t.csv"), *flags]).stdout)
    assert found["effects"][0]["control_value"] == table[table["v"] == "control"]["y"].median()
