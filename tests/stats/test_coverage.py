"""Quick, seeded versions of benchmarks/evidence.py. The bands allow for their fewer runs."""

from dataclasses import replace

import numpy as np
import pytest
import rescues
import scenes
from repeats import draws, estimate, populations, repeat
from support import flat

from undilute.lab.worlds import Search
from undilute.stats.sequential import Anytime


@pytest.fixture(scope="module")
def kinds():
    return scenes.both_arms(
        Search(50_000, reach=1, rate=0.5, effect=0.05), ["adjusted"], metrics=scenes.KINDS, trigger=None
    )


@pytest.mark.parametrize("kind", scenes.KINDS)
def test_intervals_cover_effects_and_lifts(kinds, kind):
    control, treated = (arm[kind, "adjusted"] for arm in kinds)
    found = [
        repeat(control, arm, shares, runs, 2_000, lifts=True)
        for arm, shares, runs in (
            (control, [0.5, 0.5], 400),
            (treated, [0.4, 0.3, 0.3], 400),
            (treated, [0.9, 0.1], 200),
        )
    ]
    for miss in ("miss", "lift_miss"):
        assert 0.925 < np.mean(np.concatenate([one[miss] for one in found]) == 0) < 0.975


def test_the_user_scope_headline_holds_whatever_treatment_does_after_the_trigger():
    """Regression adjustment has a bias of order 1 / n. Here, with 440 triggered units, it is up to 3%."""
    world = Search(
        60_000, reach=0.6, rate=0.05, by_frequency=2, carry_over=0.05, comes_back=0.5, triggers_again=1
    )
    control, treated = scenes.both_arms(world, ["adjusted"])
    for key in control:
        found = repeat(control[key], treated[key], [0.5, 0.5], 800, 4_000)
        larger = repeat(control[key], treated[key], [0.5, 0.5], 150, 24_000)
        assert found["effect"].mean() == pytest.approx(found["truth"][0], rel=0.05)
        assert larger["effect"].mean() == pytest.approx(larger["truth"][0], rel=0.02)
        assert 0.925 < np.mean(found["miss"] == 0) < 0.975


def test_the_headline_is_worth_far_more_than_cuped_and_model6_at_low_coverage():
    [control, _] = scenes.both_arms(
        replace(scenes.COVERAGES["low"], users=60_000), ["cuped", "adjusted", "model6"]
    )
    spread = {
        name: repeat(one, one, [0.5, 0.5], 400, 6_000)["effect"].var()
        for (metric, name), one in control.items()
        if metric == "success_rate"
    }
    assert spread["cuped"] > 20 * spread["adjusted"]
    assert spread["model6"] > 1.5 * spread["adjusted"]


@pytest.mark.parametrize("name", ["raw", "strata", "typical"])
def test_each_tail_errs_as_it_should_on_whales_at_90_10(name):
    spec, tables = scenes.whales(5_000)
    control, treated = (
        scenes.revenue_rows(spec, tables, change)[name] for change in (None, lambda y: y * 1.2)
    )
    null, moved = repeat(control, control, [0.9, 0.1], 800), repeat(control, treated, [0.9, 0.1], 400)
    assert all(0.01 < np.mean(side * null["score"] > 1.96) < 0.043 for side in (-1, 1))
    assert all(np.mean(moved["miss"] == side) < 0.05 for side in (-1, 1))
    assert name != "raw" or np.mean(null["welch"] < -1.96) > 0.08


def test_daily_looks_rarely_err_with_the_sequential_bound():
    [units] = populations(*scenes.whales(20_000), ["adjusted"]).values()
    ours, naive = [], []
    for arms in draws(np.random.default_rng(0), 20_000, [0.9, 0.1], 100, 3_500):
        looks = estimate(
            units, units, [[arm[: len(arm) * day // 7] for arm in arms] for day in range(1, 8)], [0.9, 0.1]
        )
        ours.append((np.abs(looks.score()) > Anytime(0.05, 3_500).score(looks.fit.units)).any())
        naive.append((np.abs(looks.welch_score()) > 1.96).any())
    assert np.mean(ours) <= 0.05 < 0.15 < np.mean(naive)


def test_a_few_clusters_of_uneven_size_keep_the_error_rate():
    """Each segment is an A/A test of 15 schools against 15."""
    rng, p = np.random.default_rng(0), []
    for _ in range(20):
        pupils = np.ceil(rng.lognormal(4, 1, 3_000))
        table = {"v": np.arange(3_000) % 2, "test": np.arange(3_000) // 30, "pupils": pupils}
        table["passed"] = rng.binomial(pupils.astype(int), rng.beta(8, 8, 3_000))
        result = flat(table, {"ratio": ["passed", "pupils"]}, analysis={"segments": ["test"]})
        p += [effect.p for effect in result.effects if effect.headline and effect.segment]
    assert 0.03 < np.mean(np.array(p) < 0.05) < 0.062


def test_a_rates_interval_allows_for_large_triggered_units_that_treatment_missed():
    control, treated, shares, _ = rescues.uneven_triggered_rate(np.random.default_rng(0))
    assert np.mean(repeat(control, treated, shares, 200, 6_000)["miss"] != 0) < 0.07
