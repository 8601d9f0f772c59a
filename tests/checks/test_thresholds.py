"""Data just under and just over the estimator's and the reader's thresholds. docs/thresholds.md lists them.

The design's own thresholds are tested beside their checks.
"""

import numpy as np
import pandas as pd
import pytest
from support import assert_same_effects, at, codes, decision, flat, row

import undilute

TESTS = 100  # A/A or lifted comparisons in one analysis, each a segment


def coverage(units, values, metric, runs=6, **sections):
    """Of 95% intervals for an added effect of 1, with this many units in each arm of each comparison."""
    rng, covered = np.random.default_rng(units), []
    place = np.arange(2 * units * TESTS)
    for _ in range(runs):
        table = {"v": place % 2, "test": place // (2 * units), "place": place // 2 % units}
        table |= values(rng, table)
        table["y"] = table["y"] + table["v"] * table.get("d", 1)
        result = flat(table, metric, analysis={"segments": ["test"]}, **sections)
        covered += [one.ci[0] < 1 < one.ci[1] for one in result.effects if one.headline and one.segment]
    return np.mean(covered)


@pytest.mark.parametrize("units", [17, 18, 49, 50, 499, 503])
def test_covariates_strata_and_the_t_series_hold_on_both_sides(units):
    def values(rng, table):
        x, *noise = rng.normal(size=(4, len(table["v"])))
        others = dict(zip("abc", noise, strict=True))
        return others | {
            "x": x,
            "half": table["place"] % 2,
            "y": 9 + x + table["place"] % 2 + rng.normal(size=len(x)),
        }

    strata = {"strata": {"by": "half"}} if units > 20 else {}
    found = coverage(
        units * (2 if 20 < units < 100 else 1), values, {"sum": "y", "covariates": [*"abcx"]} | strata
    )
    assert 0.925 < found < 0.975


@pytest.mark.parametrize("clusters", [35, 40, 45])
def test_uneven_clusters_hold_on_both_sides_of_thirty_equal_ones(clusters):
    def values(rng, table):
        size = rng.lognormal(3, 0.55, len(table["v"]))
        return {"d": size, "y": size * rng.normal(5, 1, len(size))}

    assert 0.925 < coverage(clusters, values, {"ratio": ["y", "d"]}) < 0.975


@pytest.mark.parametrize("spread", [0.3, 0.5, 0.7, 0.9])
def test_skew_holds_on_both_sides_of_the_tail_test(spread):
    def values(rng, table):
        return {"y": rng.lognormal(0, spread, len(table["v"]))}

    assert 0.925 < coverage(60, values, {"sum": "y"}) < 0.975


def test_fetching_every_unit_or_only_the_largest_gives_one_answer(monkeypatch):
    rng = np.random.default_rng(0)
    table = {"v": (rng.random(4_000) < 0.1) * 1, "y": rng.lognormal(0, 2, 4_000)}
    every = flat(table, None, {"split": {0: 9, 1: 1}})
    monkeypatch.setattr("undilute.estimation.summary._FEW_UNITS", 0)
    assert row(every).tail_aware
    assert_same_effects(flat(table, None, {"split": {0: 9, 1: 1}}), every)


@pytest.mark.parametrize("labels", [32, 33])
def test_a_label_covariate_is_unbiased_with_or_without_its_rarest_values(labels):
    rng, shop = np.random.default_rng(0), np.arange(8_000) // 2 % labels
    v = np.arange(8_000) % 2
    found = row(
        flat(
            {"v": v, "shop": shop.astype(str), "y": shop + v + rng.normal(size=8_000)},
            {"sum": "y", "covariates": ["shop"]},
        )
    )
    assert found.ci[0] < 1 < found.ci[1] and found.variance_reduction > 0.98


@pytest.mark.parametrize(("values", "pooled"), [(12, False), (13, True)])
def test_rare_segments_are_shown_or_said_to_be_pooled(values, pooled):
    place = np.arange(20 * values)
    result = flat({"v": place % 2, "y": np.sin(place), "city": place // 20}, analysis={"segments": ["city"]})
    assert ("segments_pooled" in codes(result)) == pooled
    assert sum(e.control_units for e in result.effects if e.headline and e.segment) == 10 * values


@pytest.mark.parametrize("share", [0.79, 0.81])
def test_a_log_of_exposures_is_used_or_said_not_to_be(share):
    rng, users = np.random.default_rng(0), pd.DataFrame({"u": range(10_000), "v": np.arange(10_000) % 2})
    met = users["u"] < share * 10_000
    tables = {"a": users.assign(y=rng.normal(size=10_000) + met * users["v"]), "e": users[met]}
    spec = {"assignments": {"table": "a", "unit": "u", "variant": "v"}, "events": {"e": {"table": "e"}}}
    result = undilute.analyze(
        spec | {"trigger": {"events": "e", "when": "true"}, "metrics": {"y": {"sum": "y"}}}, tables
    )
    assert ("trigger_always_fires" in codes(result)) == (share > 0.8)
    assert row(result).ci[0] < share < row(result).ci[1]


@pytest.mark.parametrize("triggered", [1, 2])
def test_one_or_two_triggered_units_decide_nothing(triggered):
    place = np.arange(2_000)
    result = flat(
        {"v": place % 2, "y": np.sin(place // 2) + (place == 1), "met": place < 2 * triggered},
        trigger={"when": "met"},
    )
    assert ("few_triggered" in codes(result)) == (triggered == 1) and decision(result) == "inconclusive"


@pytest.mark.parametrize(("moved", "invalid"), [(100, False), (101, True)])
def test_units_in_both_arms_move_the_effect_by_a_hundredth_or_are_invalid(moved, invalid):
    users = pd.DataFrame({"u": range(10_000), "v": np.arange(10_000) % 2, "at": at(0)})
    again = users[:moved].assign(v=1 - users["v"], at=at(1))
    users["y"] = np.where(users["u"] < moved, 0.5, users["v"]) + np.sin(users["u"] // 2)
    result = flat(pd.concat([users, again]), None, {"unit": "u", "time": "at"})
    assert (decision(result) == "invalid") == invalid and row(result).effect == pytest.approx(1, abs=0.011)
