"""α spending, against published bounds, row-level correlations and simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import (
    DAY,
    START,
    arms,
    assert_same_effects,
    at,
    decision,
    interleaved,
    logs,
    row,
    spec_of,
    use_kernel,
)

import undilute
from undilute.analysis import spending
from undilute.stats.sequential import Looks, Spending

SEQUENTIAL = {"sequential": True}
TOTAL = {"y": {"events": "e", "sum": "amount"}}


def running_means(days):
    return 1 / np.maximum.outer(*[np.arange(1, days + 1)] * 2)


def bound(effect):
    return (effect.ci[1] - effect.effect) / effect.se


def test_each_day_spends_its_share():
    looks = Looks(5, running_means(5))
    for day in range(1, 6):
        normal = stats.multivariate_normal(cov=looks.correlation[:day, :day], seed=0)
        assert 1 - normal.cdf(looks.bounds(0.05)[:day]) == pytest.approx(0.025 * (day / 5) ** 2, rel=0.03)


def test_a_day_without_a_test_spends_nothing():
    assert Looks(3, np.diag([0.0, 0.0, 1.0])).bounds(0.05)[-1] == pytest.approx(1.959964)


@pytest.mark.parametrize("alpha", [1e-6, 0.01, 0.05, 0.5])
def test_p_agrees_with_the_bound(alpha):
    for day in (1, 7, 14):
        found = Spending(alpha, Looks(14, running_means(14)), day)
        assert found.p(found.score(np.ones(1))[0], 0) == pytest.approx(alpha)
        assert found.p(0, 0) == 1 > found.p(12, 0) > found.p(13, 0)


@pytest.mark.parametrize(("kernel", "few"), [(False, 0), (True, 0), (False, 10_000), (True, 10_000)])
def test_the_days_correlate_as_their_units_do(monkeypatch, kernel, few):
    monkeypatch.setattr(spending, "_FEW_UNITS", few)
    found, covariance, tables = [], spending.covariance, logs(users=3_000)
    monkeypatch.setattr(spending, "covariance", lambda *given: found.append(covariance(*given)) or found[-1])
    if kernel:
        use_kernel(monkeypatch)
    undilute.analyze(spec_of(TOTAL, analysis=SEQUENTIAL), tables)
    entry, events = tables["a"].set_index("user")["at"], tables["e"]
    events, residuals = events[events["at"] >= events["user"].map(entry)], []
    for end in START + DAY * np.arange(1, 13):
        totals = events[events["at"] < end].groupby("user")["amount"].sum().reindex(entry.index, fill_value=0)
        known = (entry - START) / DAY
        fitted = np.polyval(np.polyfit(known[entry < end], totals[entry < end], 1), known)
        residuals.append((totals - fitted) * (entry < end))
    assert Looks(12, found[0]).correlation == pytest.approx(np.corrcoef(residuals), abs=0.12)
    assert np.diagonal(Looks(12, found[0]).correlation, 1)[-4:] == pytest.approx(
        np.diagonal(np.corrcoef(residuals), 1)[-4:], abs=0.02
    )


def arriving(lift, units=14_000):
    rng, variants = np.random.default_rng(0), arms(units)
    table = {"u": range(units), "v": variants, "at": at(np.linspace(0, 13.999, units))}
    table |= {"y": rng.normal(10 + 10 * lift * (variants == "treatment"), 3), "z": rng.normal(10, 1, units)}
    spec = {
        "assignments": {"table": "t", "unit": "u", "variant": "v", "time": "at"},
        "window": {"start": "2026-02-01", "end": "2026-02-15"},
        "metrics": {"y": {"mean": "y"}, "z": {"mean": "z", "guardrail": -0.02}},
        "analysis": SEQUENTIAL | {"primary": "y"},
    }
    return spec, {"t": pd.DataFrame(table)}


def test_the_last_look_costs_little_and_needs_no_planned_units():
    assert 2.1 < bound(row(undilute.analyze(*arriving(0)), metric="y")) < 2.25


def test_a_clear_win_ships_early_and_a_peek_says_how_far_it_has_come():
    early = undilute.analyze(*arriving(0.06), as_of="2026-02-05")
    assert (decision(early), early.guardrails[0].passed) == ("ship", True)
    waiting = undilute.analyze(*arriving(0), as_of="2026-02-05")
    assert waiting.verdicts[0].reason.startswith("Day 5 of 14; ends 14 February. No change")


def test_a_look_within_a_day_is_that_of_the_day_before():
    spec, tables = arriving(0.01)
    whole = undilute.analyze(spec, tables, as_of="2026-02-05")
    assert_same_effects(undilute.analyze(spec, tables, as_of="2026-02-06T15:00"), whole)
    assert_same_effects(undilute.analyze(spec, {"t": tables["t"][tables["t"]["at"] < at(5.6)]}), whole)


def test_each_day_of_the_series_has_that_days_bound():
    spec, tables = spec_of(TOTAL, analysis=SEQUENTIAL), logs()
    series = undilute.analyze(spec, tables, daily=True).daily
    assert series[5].ci == pytest.approx(row(undilute.analyze(spec, tables, as_of="2026-02-06")).ci, rel=0.02)


def test_anytime_keeps_the_confidence_sequence():
    spec, tables = arriving(0)
    spec["analysis"] |= {"sequential": "anytime", "planned_units": 14_000}
    assert bound(row(undilute.analyze(spec, tables), metric="y")) == pytest.approx(3.035, abs=0.01)


def test_compare_names_a_winner_early_only_if_it_spends_alpha():
    log, outcomes, _ = interleaved(3_000)
    log["time"] += pd.to_timedelta(log["unit"] / 300, "D")
    outcomes["time"] = START + pd.to_timedelta(outcomes["unit"] / 300 + 1e-3, "D")
    keys = {"control": "old", "end": "2026-02-11", "as_of": "2026-02-08"}
    assert decision(undilute.compare(log, outcomes, "bought", **keys)) == "keep_running"
    result = undilute.compare(log, outcomes, "bought", **keys, sequential=True)
    assert (decision(result), result.best) == ("ship", ["new"])
    assert 2.25 < bound(row(result, "ips")) < 2.7


def test_plan_gives_the_most_and_the_expected_days():
    spec, tables = spec_of(TOTAL, window={"start": "2026-02-13", "end": "2026-02-25"}), logs(users=3_000)
    del spec["assignments"]
    spec["events"]["e"]["unit"] = "user"
    once, daily = (undilute.plan(spec | {"analysis": one}, tables, 0.12) for one in ({}, SEQUENTIAL))
    assert 1 <= daily.plan[1].units / once.plan[1].units < 1.25
    assert daily.plan[1].expected_days < once.plan[1].days <= daily.plan[1].days
    assert "days on average" in " ".join(str(daily).split())
    lifts = [one.detectable_lift for one in daily.durations if one.method == "adjusted"]
    assert lifts[-1] < lifts[2]
