import numpy as np
import pytest
from scipy import stats
from support import flat, row

from undilute.stats import distributions, multiple
from undilute.stats.sequential import Anytime


@pytest.mark.parametrize("degrees", [1.5, 30, 999, 1_000, 5_000, 1e7])
def test_the_t_series_match_scipy(degrees):
    t, freedom = np.array([-9, -2, 0.01, 1, 3, 6]), np.full(6, degrees)
    scores = distributions.normal_score(t, freedom)
    assert scores == pytest.approx(np.sign(t) * stats.norm.isf(stats.t.sf(np.abs(t), degrees)), rel=1e-10)
    assert distributions.t_bound(np.abs(scores[1:]), freedom[1:]) == pytest.approx(np.abs(t[1:]), rel=1e-10)


def test_corrections():
    p = [0.04, 0.001, 0.03, 0.6]
    assert multiple.holm(p) == pytest.approx([0.09, 0.004, 0.09, 0.6])
    assert multiple.benjamini_hochberg(p) == pytest.approx(stats.false_discovery_control(p))


def test_a_sequential_p_value_is_alpha_at_the_bound():
    bound, units = Anytime(0.05, 1_000), np.array([10, 1_000, 50_000])
    assert bound._tuning == pytest.approx(8.212, abs=1e-3)
    assert [
        bound.p(score, count) for score, count in zip(bound.score(units), units, strict=True)
    ] == pytest.approx([0.05] * 3)


def skewed(lift):
    v, y = np.repeat(["control", "b"], [4_500, 500]), np.random.default_rng(3).lognormal(0, 1.5, 5_000)
    return v, y * np.where(v == "b", 1 + lift, 1)


def test_the_tail_aware_p_value_matches_brute_force_rerandomisation():
    v, y = skewed(0.12)  # a p-value that 6,000 draws can measure
    found = row(flat({"v": v, "y": y}, None, {"split": {"control": 9, "b": 1}}))
    z = np.vstack([v == "b", np.random.default_rng(0).random((6_000, 5_000)) < 0.1])
    t = (z - 0.1) @ (y - y.mean()) / np.sqrt((z - 0.1) ** 2 @ (y - y.mean()) ** 2)
    assert found.tail_aware
    assert found.p == pytest.approx(2 * np.mean(t[1:] > t[0]), rel=0.25)


def test_small_p_values_keep_falling():
    p = [row(flat(dict(zip("vy", skewed(lift), strict=True)))).p for lift in (0.5, 1, 2, 4)]
    assert p == sorted(set(p), reverse=True)
    assert p[-1] < 1e-8


@pytest.mark.parametrize("converted", [0, 1, 3, 12])
def test_a_rare_conversion_in_a_small_arm_gets_about_the_exact_interval(converted):
    v = np.repeat(["control", "b"], [20_000, 200])
    y = np.concatenate([np.arange(20_000) < 400, np.arange(200) < converted])
    found, exact = (
        row(flat({"v": v, "y": y}, {"any": "y"})),
        stats.binomtest(converted, 200).proportion_ci(method="wilson"),
    )
    assert found.ci[1] + 0.02 == pytest.approx(exact.high, rel=0.15)
    assert found.ci[0] + 0.02 < exact.low + 0.003


def test_revenue_that_only_treatment_has_is_covered():
    """Control has no whales to show what treatment missed. Welch's upper end misses 17% of these."""
    rng, v = np.random.default_rng(0), np.arange(2_000) % 2
    columns = {f"y{i}": v * (rng.random(2_000) < 0.03) * rng.lognormal(0, 1, 2_000) for i in range(200)}
    result = flat(columns | {"v": v}, metrics={name: {"sum": name} for name in columns})
    low, high = np.array([effect.ci for effect in result.effects if effect.headline]).T
    truth = 0.03 * np.exp(0.5)
    assert np.mean(high < truth) < 0.045 and np.mean(low > truth) < 0.045
