"""Every number against the row-level oracle."""

from dataclasses import asdict

import numpy as np
import oracle
import pandas as pd
import pytest
from scipy import stats
from support import DAY, METRICS, arms, assert_same, flat, logs, row, spec_of, with_history

import undilute

THREE = ("control", "b", "c")


def agrees(effect, expected):
    """A tail-aware row keeps the estimate and its standard error; its intervals are tested by simulation."""
    skipped = ("ci", "p", "lift_ci") if effect.tail_aware else ()
    wanted = {name: value for name, value in expected.items() if name not in skipped}
    assert_same({name: asdict(effect)[name] for name in wanted}, wanted)


def expect(kind, tables, variant, x=None, **options):
    y, d = oracle.values(kind, oracle.during(tables), tables["a"]["user"])
    return oracle.compare(
        y, d, tables["a"]["variant"], variant, x, d if kind in ("mean", "sessions") else None, **options
    )


@pytest.mark.parametrize("seed", range(3))
def test_raw_and_own_covariates(seed):
    tables = logs(seed, variants=THREE)
    tables["a"].loc[::7, "age"] = np.nan
    result = undilute.analyze(
        spec_of({k: m | {"covariates": ["age", "country"]} for k, m in METRICS.items()}), tables
    )
    age = tables["a"]["age"]
    x = np.column_stack([age.fillna(33), age.isna(), pd.get_dummies(tables["a"]["country"])]).astype(float)
    for kind in METRICS:
        for variant in THREE[1:]:
            agrees(row(result, "raw", kind, variant), expect(kind, tables, variant))
            agrees(row(result, "adjusted", kind, variant), expect(kind, tables, variant, x))
    assert not any(effect.tail_aware for effect in result.effects)


@pytest.mark.parametrize("kind", METRICS)
def test_history(kind):
    tables = logs(3, variants=THREE)
    spec = with_history(spec_of({kind: METRICS[kind]}))
    result = undilute.analyze(spec, tables)
    own = np.column_stack(oracle.values(kind, oracle.before(tables, 8), tables["a"]["user"]))
    agrees(row(result, "cuped", variant="b"), expect(kind, tables, "b", own))
    if kind != "sessions":  # there, a session on the edge of recent history counts whole
        agrees(
            row(result, variant="c"), expect(kind, tables, "c", oracle.history_covariates(kind, tables, 8))
        )


@pytest.mark.parametrize("kind", ["sum", "mean", "ratio"])
def test_strata_and_platform_weights(kind):
    tables, weights = logs(4, users=1_500), {"NA": 0.2, "de": 0.5, "jp": 0.3}
    metric = METRICS[kind] | {"covariates": ["age"], "strata": {"by": "country", "weights": weights}}
    result = undilute.analyze(spec_of({kind: metric}), tables)
    x, strata = (
        tables["a"][["age"]].to_numpy(),
        tables["a"]["country"].map({"NA": 0, "de": 1, "jp": 2}).to_numpy(),
    )
    agrees(row(result), expect(kind, tables, "treatment", x, strata=strata))
    agrees(
        row(result, "population"),
        expect(kind, tables, "treatment", x, strata=strata, weights=np.array([*weights.values()])),
    )


@pytest.mark.parametrize("kind", ["sum", "mean", "ratio"])
def test_user_scope_trigger(kind):
    tables = logs(5, users=1_500)
    spec = spec_of(
        {kind: METRICS[kind]},
        trigger={"events": "e", "when": "fired"},
        events={"e": {"table": "e", "time": "at"}},
    )
    result = undilute.analyze(spec, tables)
    events, units = oracle.during(tables), tables["a"]["user"]
    first = events[events["fired"]].groupby("user")["at"].min()
    early = events["at"] < events["user"].map(first)
    met = units.isin(first.index).to_numpy()
    y, d = oracle.values(kind, events, units)
    count = events[early].groupby("user").size().reindex(units, fill_value=0).to_numpy()
    settled = [*oracle.values(kind, events[early], units), count] + [count > 0] * (kind != "mean")
    x = np.column_stack([met, ~met * y, ~met * d, *(met * column for column in settled)]).astype(float)
    expected = expect(kind, tables, "treatment", x)
    agrees(row(result), {name: expected[name] for name in ("control_value", "effect", "se", "lift")})
    assert row(result).ci == pytest.approx(expected["ci"], abs=0.02 * expected["se"])
    y, d = (column[met] for column in oracle.values(kind, events[~early], units))
    agrees(
        row(result, "triggered"),
        oracle.compare(y, d, tables["a"]["variant"][met], "treatment", counted=d if kind == "mean" else None),
    )


@pytest.mark.parametrize("units", [12, 80, 5_000])
@pytest.mark.parametrize("share", [0.5, 0.3])
def test_ordinary_data_gives_welchs_test(units, share):
    v, y = arms(units, share), np.random.default_rng(units).normal(10, 2, units)
    y[::5] = np.nan
    welch = stats.ttest_ind(y[v == "treatment"], y[v == "control"], equal_var=False, nan_policy="omit")
    found = row(flat({"v": v, "y": y}))
    assert_same(
        [found.p, found.effect / found.se, *found.ci],
        [welch.pvalue, welch.statistic, *welch.confidence_interval()],
    )


def test_follow_counts_a_fixed_time_and_leaves_out_those_still_followed():
    tables = logs(6)
    result = undilute.analyze(
        spec_of({"sum": METRICS["sum"]}, window={"end": "2026-02-13", "follow": "9d"}), tables
    )
    done = tables["a"][tables["a"]["at"] + 9 * DAY <= "2026-02-13"]
    events = oracle.during(tables).loc[lambda rows: rows["at"] < rows["since"] + 9 * DAY]
    agrees(
        row(result), oracle.compare(*oracle.values("sum", events, done["user"]), done["variant"], "treatment")
    )
    assert any(
        f.code == "incomplete_follow_up" and f"{900 - len(done)} units" in f.message for f in result.findings
    )


def test_a_cap_winsorizes_non_zero_values():
    rng = np.random.default_rng(0)
    v, y = arms(4_000), rng.normal(5, 4, 4_000) * (rng.random(4_000) < 0.5)
    low, high = np.quantile(y[y != 0], [0.2, 0.9])
    result = flat({"v": v, "y": y}, {"sum": "y", "cap": [0.2, 0.9]})
    agrees(
        row(result, "capped"),
        oracle.compare(np.where(y == 0, 0, np.clip(y, low, high)), np.ones(4_000), v, "treatment"),
    )
    assert result.frozen[0].capped_units == ((y != 0) & ((y < low) | (y > high))).sum()


def test_a_capped_ratio_scales_both_sides():
    rng = np.random.default_rng(0)
    v, d = arms(4_000), rng.integers(1, 30, 4_000)
    y = rng.uniform(0.5, 1, 4_000) * d
    scale = np.minimum(1, np.quantile(y, 0.8) / y)
    found = row(flat({"v": v, "y": y, "d": d}, {"ratio": ["y", "d"], "cap": 0.8}), "capped")
    agrees(found, oracle.compare(y * scale, d * scale, v, "treatment"))


def test_typical_weights_strata_by_mean_over_residual_variance():
    rng = np.random.default_rng(0)
    v, x = arms(6_000), rng.uniform(1, 100, 6_000)
    y, strata = x * rng.uniform(0.5, 1.5, 6_000), (x > 30).astype(int)
    metric = {"sum": "y", "covariates": ["x"], "strata": {"by": "x", "cuts": [30]}, "focus": "typical"}
    weights = np.array([
        rows.sum() * y[rows].mean()
        / np.var(y[rows] - np.polyval(np.polyfit(x[rows], y[rows], 1), x[rows]), ddof=2)
        for rows in (strata == 0, strata == 1)
    ])  # fmt: skip
    expected = oracle.compare(
        y, np.ones(6_000), v, "treatment", x[:, None], strata=strata, weights=weights / weights.sum()
    )
    agrees(row(flat({"v": v, "y": y, "x": x}, metric), "typical"), expected | {"ci": None})


@pytest.mark.parametrize("kind", ["sum", "mean", "ratio"])
def test_phases_are_strata_in_every_row(kind):
    tables = logs(8, users=1_500)
    phases = [{"start": day, "split": {"control": 1, "treatment": 1}} for day in ("2026-02-01", "2026-02-03")]
    spec = spec_of({kind: METRICS[kind] | {"covariates": ["age"]}})
    result = undilute.analyze(spec | {"assignments": spec["assignments"] | {"phases": phases}}, tables)
    strata = (tables["a"]["at"] >= "2026-02-03").to_numpy().astype(int)
    agrees(row(result, "raw"), expect(kind, tables, "treatment", strata=strata))
    agrees(row(result), expect(kind, tables, "treatment", tables["a"][["age"]].to_numpy(), strata=strata))


def test_few_triggered_units_are_each_left_out_of_their_own_slope():
    rng, v = np.random.default_rng(0), arms(1_000)
    x, met, treated = rng.lognormal(size=1_000), np.arange(1_000) < 40, v == "treatment"
    y = x * rng.uniform(0.8, 1.2, 1_000) * (1 + 0.5 * (met & treated))
    columns = np.column_stack([met, ~met * y, met * x])
    centred = np.column_stack([y, columns])
    for arm in (treated, ~treated):
        centred[arm] -= centred[arm].mean(0)
    slopes = np.array([
        np.linalg.lstsq(np.delete(centred[:, 1:], i, 0), np.delete(centred[:, 0], i))[0] for i in range(1_000)
    ])  # fmt: skip
    adjusted = y - (slopes * (columns - columns.mean(0))).sum(1)
    found = row(
        flat({"v": v, "x": x, "y": y, "met": met}, {"sum": "y", "covariates": ["x"]}, trigger={"when": "met"})
    )
    assert found.effect == pytest.approx(adjusted[treated].mean() - adjusted[~treated].mean(), rel=0.02)
