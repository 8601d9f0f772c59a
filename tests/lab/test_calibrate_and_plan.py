import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats
from support import START, arms, codes

import undilute
from undilute.lab.worlds import Search

N = 20_000
X, E = np.random.default_rng(0).normal(size=(2, N))
SPEC = {"assignments": {"table": "t", "variant": "v"}, "metrics": {"y": {"mean": "y", "covariates": ["x"]}}}
TABLE = {"v": arms(N), "x": X, "y": 50 + 3**0.5 * X + E}
NEEDED = (stats.norm.isf(0.025) + stats.norm.isf(0.2)) ** 2


@pytest.mark.parametrize("real_effect", [0, 30])
def test_calibration_matches_theory_whatever_the_real_effect(real_effect):
    result = undilute.calibrate(
        SPEC, {"t": TABLE | {"y": TABLE["y"] + real_effect * (TABLE["v"] == "treatment")}}, splits=2_000
    )
    raw, adjusted = result.calibration
    assert ("real_effect_removed" in codes(result)) == bool(real_effect)
    assert adjusted.traffic_multiple == pytest.approx(4, rel=0.15)
    assert adjusted.detectable_lift == pytest.approx(np.sqrt(NEEDED * 4 / N) / 50, rel=0.06)
    assert adjusted.power == pytest.approx(0.8, abs=0.04)
    for found in (raw, adjusted):
        assert (found.false_wins, found.false_losses, found.coverage) == pytest.approx(
            (0.025, 0.025, 0.95), abs=0.015
        )


def test_the_seed_fixes_the_splits():
    first, again, other = (
        undilute.calibrate(SPEC, {"t": TABLE}, 100, seed=seed).calibration[0].spread for seed in (1, 1, 2)
    )
    assert first == pytest.approx(again) != other


def test_yes_no_values_are_flipped_in_the_triggered_part_only():
    world = Search(20_000, reach=0.5, rate=0.2, effect=0).draw()
    world.spec["metrics"]["any"] = {"events": "searches", "any": "clicked"}
    result = undilute.calibrate(world.spec, world.tables, 400, lift=0.01)
    assert all(0.91 < one.coverage < 0.985 for one in result.calibration)
    assert all(one.traffic_multiple > 3 for one in result.calibration if one.headline)
    assert "room" in undilute.calibrate(world.spec, world.tables, 10, lift=0.9).calibration[0].unavailable


@pytest.mark.parametrize(
    ("keys", "analysis", "factor"),
    [
        ({}, {}, 4),
        ({"split": {"control": 9, "b": 1}}, {}, 1 / 0.09),
        ({}, {"sequential": True}, 4 * (3.035 + 0.8416) ** 2 / NEEDED),
    ],
)
def test_planned_units_match_the_textbook(keys, analysis, factor):
    spec = SPEC | {"assignments": {"table": "t", **keys}, "analysis": analysis}
    result = undilute.plan(spec, {"t": TABLE}, "0.2%")
    assert [one.units for one in result.plan] == pytest.approx(
        [NEEDED * factor * variance / 0.1**2 for variance in (4, 1)], rel=0.1
    )
    assert result.settings["planned_units"] == result.plan[1].units


def visits():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(8_000), rng.poisson(rng.gamma(1, 6, 8_000)))
    return pd.DataFrame(
        {
            "user": user,
            "at": START - pd.to_timedelta(rng.uniform(0, 40, len(user)), "D"),
            "y": rng.normal(10, 3, len(user)),
        }
    )


def test_days_come_from_replaying_history_before_any_assignment_exists():
    log = visits()
    spec = {
        "assignments": {"table": "not_yet.csv", "unit": "user", "variant": "variant"},
        "window": {"start": "2026-02-01"},
        "events": {"e": {"table": "e", "time": "at"}},
        "metrics": {"y": {"events": "e", "mean": "y"}},
    }
    replay = [
        log[log["at"] < START - pd.Timedelta(days=40 - day)].groupby("user")["y"].mean()
        for day in range(1, 41)
    ]
    expected = next(
        day for day, means in enumerate(replay, 1) if len(means) > NEEDED * 4 * means.var() / 0.2**2
    )
    found = undilute.plan(spec, {"e": log}, 0.02).plan[0]
    assert abs(found.days - expected) <= 1
    assert found.units_by_then == min(
        len(replay[found.days - 1]), log[log["at"] >= START - pd.Timedelta(days=found.days)]["user"].nunique()
    )
    assert "beyond the 40 days" in undilute.plan(spec, {"e": log}, 0.002).plan[0].unavailable
    in_ten_days = undilute.plan(spec, {"e": log}, days=10).plan[0].detectable_lift
    assert in_ten_days == pytest.approx(np.sqrt(NEEDED * 4 * replay[9].var() / len(replay[9])) / 10, rel=0.07)


RARE = {"t": {"y": np.arange(N) % 200 == 0}}, {"assignments": {"table": "t"}, "metrics": {"y": {"any": "y"}}}


@pytest.mark.parametrize("seed", range(4))
def test_a_few_flips_still_give_the_lift_that_was_asked_for(seed):
    [found, _] = undilute.calibrate(RARE[1], RARE[0], 500, lift=0.3, seed=seed).calibration
    power = stats.norm.cdf(0.0015 / np.sqrt((0.005 + 0.0065) / (N / 2)) - 1.96)
    assert (found.lift, found.power) == (pytest.approx(0.3, rel=0.04), pytest.approx(power, abs=0.07))


@pytest.mark.parametrize("lift", [0.002, 0.03])
def test_a_plan_for_a_lift_of_a_few_flips(lift):
    needed = NEEDED * 4 * 0.995 / 0.005 / lift**2
    assert undilute.plan(RARE[1], RARE[0], lift).plan[0].units == pytest.approx(needed, rel=0.15)


def test_a_plan_from_a_past_experiment_keeps_its_size_and_arms():
    v = np.resize(["control", "b", "c"], N)
    [found, _] = undilute.plan(SPEC, {"t": TABLE | {"v": v, "y": TABLE["y"] + (v == "b")}}).plan
    score = stats.norm.isf(0.025 / 2) + stats.norm.isf(0.2)
    assert found.detectable_lift == pytest.approx(score * np.sqrt(4 * 6 / N) / 50, rel=0.06)


LOGGED = {
    "events": {"e": {"table": "e", "unit": "user", "time": "at"}},
    "metrics": {"y": {"events": "e", "mean": "y"}},
}


def test_a_stray_row_does_not_move_the_replay():
    log = visits()
    clean, stray = (
        undilute.plan(LOGGED, {"e": rows}, 0.02)
        for rows in (log, pd.concat([log, log[:1].assign(at=START + pd.Timedelta(days=54))]))
    )
    assert stray.plan[0].days == clean.plan[0].days
    assert codes(stray) == {"stray_times"}


def test_a_quiet_first_day_is_not_enough():
    log = visits()
    log.loc[log["at"] < START - pd.Timedelta(days=39), "y"] = 10 + log["y"] / 1_000
    assert undilute.plan(LOGGED, {"e": log}, 0.002).plan[0].days is None


def arrivals(per_day):
    """Each unit comes once, and one in twenty orders."""
    rng, day = np.random.default_rng(0), np.repeat(np.arange(-len(per_day), 0), per_day)
    at = START + pd.to_timedelta(day + rng.random(len(day)), "D")
    return pd.DataFrame({"user": range(len(day)), "at": at, "y": rng.random(len(day)) < 0.05})


def test_a_past_peak_does_not_shorten_the_plan():
    usual, after_a_peak = (
        undilute.plan(LOGGED, {"e": arrivals([early] * 40 + [500] * 50)}, 0.25).plan[0].days
        for early in (500, 3_000)
    )
    assert after_a_peak == pytest.approx(usual, rel=0.2)


@pytest.mark.parametrize(("arms", "bound"), [(2, 1.96), (4, 2.394)])
def test_a_log_of_orders_is_planned_on_the_assignments_and_their_arms(arms, bound):
    units = arrivals([1_500] * 40).assign(v=lambda table: table["user"] % arms)
    spec = LOGGED | {"metrics": {"y": {"events": "e", "count": "*"}}}
    spec["assignments"] = {"table": "a", "unit": "user", "time": "at", "variant": "v"}
    stream = pa.Table.from_pandas(units[units["y"]]).to_reader()  # which can be read only once
    result = undilute.plan(spec, {"a": units, "e": stream}, 0.3, days=14)
    needed = 2 * arms * (bound + 0.84) ** 2 * 0.05 * 0.95 * 1.15 / 0.015**2
    assert result.plan[0].days == pytest.approx(needed / 1_500, rel=0.2)
    assert "unseen_units" in codes(result, "info")


def test_a_trigger_that_the_real_arms_refute_earns_nothing():
    rng, v = np.random.default_rng(0), np.arange(N) % 2
    table = {"v": v, "fired": rng.random(N) < 0.05, "y": rng.poisson(2 + 0.3 * v)}
    spec = {"assignments": {"table": "t", "variant": "v"}, "trigger": {"when": "fired"}}
    result = undilute.calibrate(spec | {"metrics": {"y": {"sum": "y"}}}, {"t": table}, splits=100)
    assert "effect_outside_trigger" in codes(result)
    assert [row.traffic_multiple for row in result.calibration] == pytest.approx([1, 1])
