"""Ramps: declared, they are right in every row; undeclared, they are invalid, with the phases to paste."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from support import arms, assert_same_effects, at, codes, decision, flat, message, row

import undilute
from undilute import UndiluteError

MISMATCH = "sample_ratio_mismatch"


def ramp(shares, units=20_000, seed=0, days=14):
    """No effect, and later entrants convert more. `shares` is treatment's, by first day."""
    rng = np.random.default_rng(seed)
    day = rng.uniform(0, days, units)
    treated = rng.random(units) < np.array(list(shares.values()))[np.searchsorted(list(shares), day) - 1]
    return pd.DataFrame({
        "id": range(units),
        "v": np.where(treated, "treatment", "control"),
        "at": at(day),
        "y": rng.normal(10 + day / 2),
        "shop": rng.choice(["a", "b"], units),
    })  # fmt: skip


def phases(shares):
    return [
        {"start": at(day), "split": {"control": 1 - share, "treatment": share}}
        for day, share in shares.items()
    ]


def analyse(table, metric=None, analysis=None, **keys):
    return flat(table, metric, {"unit": "id", "time": "at"} | keys, analysis=analysis or {})


@pytest.mark.parametrize(
    ("shares", "units", "days"),
    [
        ({0: 0.1, 7: 0.5}, 20_000, 14),
        ({0: 0.5, 7: 0.1}, 20_000, 14),
        ({0: 0.1, 3: 0.5, 10: 0.1}, 20_000, 14),
        ({0: 0.01, 2: 0.05, 5: 0.2, 9: 0.5}, 50_000, 14),
        ({0: 0.1, 7 + 14 / 24: 0.5}, 100_000, 14),
        ({0: 0.1, (9 * 60 + 37) / 1_440: 0.5}, 200_000, 1),
    ],
)
def test_an_undeclared_ramp_is_invalid_and_its_phases_can_be_pasted(shares, units, days):
    table = ramp(shares, units, days=days)
    pooled = table["v"].value_counts().to_dict()
    for keys in ({}, {"split": pooled}):
        result = analyse(table, **keys)
        assert decision(result) == "invalid"
    pasted = tomllib.loads("phases = " + message(result, MISMATCH).partition("phases = ")[2])
    assert [pd.Timestamp(one["start"]) for one in pasted["phases"]] == [at(day) for day in shares]
    assert [one["split"]["treatment"] for one in pasted["phases"]] == pytest.approx(
        [100 * one for one in shares.values()]
    )
    found = analyse(table, **pasted)
    assert not found.findings and abs(row(found).effect) < 3 * row(found).se


def test_a_drift_too_small_to_see_is_too_small_to_matter():
    for share in (0.51, 0.52, 0.53, 0.54):
        table = ramp({0: 1 - share, 7: share}, 4_000)
        result = analyse(table.assign(y=table["y"] > 12 + np.random.default_rng(1).normal(0, 15, 4_000)))
        assert decision(result) in ("invalid", "inconclusive")


def test_segments_days_strata_and_plans_keep_to_the_phases():
    shares = {0: 0.1, 7: 0.5}
    table = ramp(shares)
    spec = {
        "assignments": {"table": "a", "unit": "id", "variant": "v", "time": "at", "phases": phases(shares)},
        "events": {"e": {"table": "a", "time": "at"}},
        "metrics": {
            "y": {"events": "e", "sum": "y", "strata": {"by": "shop", "weights": [1, 3]}, "cap": 0.99}
        },
        "analysis": {"segments": ["shop"], "daily": True, "methods": "all"},
    }
    result = undilute.analyze(spec, {"a": table})
    rows = [one for one in (*result.effects, *result.daily, *result.strata) if one.se]
    assert len(rows) > 25 and all(abs(one.effect) < 3.5 * one.se for one in rows)
    assert sum(one.weight for one in result.strata) == pytest.approx(1)
    spec = spec | {"metrics": {"y": {"sum": "y"}}, "analysis": {}}
    se = row(undilute.analyze(spec, {"a": table})).se
    [calibrated, _], [planned, _] = (
        undilute.calibrate(spec, {"a": table}).calibration,
        undilute.plan(spec, {"a": table}).plan,
    )
    assert (calibrated.spread, calibrated.coverage) == (
        pytest.approx(se, rel=0.07),
        pytest.approx(0.95, abs=0.02),
    )
    assert planned.detectable_lift == pytest.approx(2.8 * se / 13.5, rel=0.07)


def test_a_plan_replays_the_ramp_on_history():
    log, found = (
        ramp({0: 0.5}).assign(
            at=lambda table: table["at"] - pd.Timedelta(days=14), y=lambda table: 100 + table["id"] % 7
        ),
        [],
    )
    for keys in ({}, {"phases": phases({0: 0.02, 7: 0.5})}):
        spec = {
            "assignments": {"table": "later.csv", "unit": "id", "variant": "v", "time": "at"} | keys,
            "events": {"e": {"table": "e", "time": "at"}},
            "metrics": {"y": {"events": "e", "sum": "y"}},
        }
        found.append(undilute.plan(spec, {"e": log}).plan[0].detectable_lift)
    assert found[1] / found[0] == pytest.approx(np.sqrt((1 / (0.02 * 0.98) + 4) / 8), rel=0.1)


def test_a_phase_that_plans_an_arm_at_zero_is_left_out_of_its_comparison():
    table = ramp({0: 0.5})
    late = table["at"] >= at(7)
    table.loc[late & (table["id"] % 3 == 0), "v"] = "third"
    splits = {"control": 1, "treatment": 1}, {"control": 1, "treatment": 1, "third": 1}
    declared = [{"start": at(day), "split": split} for day, split in zip((0, 7), splits, strict=True)]
    found, alone = (
        row(result, variant="third") for result in (analyse(table, phases=declared), analyse(table[late]))
    )
    assert (found.effect, found.se, found.control_units) == pytest.approx(
        (alone.effect, alone.se, alone.control_units)
    )
    assert row(analyse(table[~late], phases=declared), variant="third").effect is None


@pytest.mark.parametrize(("strays", "invalid"), [(190, False), (210, True)])
@pytest.mark.parametrize("day", [-1, 1])
def test_units_that_no_phase_plans_are_left_out_or_invalid(strays, invalid, day):
    shares = {0: 0, 3: 0.5}
    table = ramp(shares)
    extra = table[:strays].assign(id=-2 - np.arange(strays), v="treatment", at=at(day), y=1e6)
    result = analyse(pd.concat([table, extra]), phases=phases(shares))
    assert_same_effects(result, analyse(table, phases=phases(shares)))
    assert codes(result, "invalid" if invalid else "info") == {"unplanned_units"}


def test_phases_with_the_wrong_splits_are_invalid_though_the_totals_match():
    result = analyse(ramp({0: 0.1, 7: 0.5}), phases=phases({0: 0.5, 7: 0.1}))
    assert "of phase" in message(result, MISMATCH)


def test_the_split_is_shown_when_it_passes_too():
    result = analyse(ramp({0: 0.5}), analysis={"segments": ["shop"]})
    assert [check.passed and check.p > 0.001 for check in result.checks] == [True] * 3
    assert "split test: p = " in " ".join(str(result).split())


def test_a_segment_that_treatment_chose_gets_no_effects():
    rng, v = np.random.default_rng(0), arms(6_000)
    y = rng.normal(size=6_000) + 0.5 * (v == "treatment")
    result = flat(
        {"v": v, "y": y, "big": np.where(np.arange(6_000) < 1_000, "n/a", y > 0)},
        analysis={"segments": ["big"]},
    )
    assert {e.segment["big"] for e in result.effects if e.segment and e.effect is not None} == {"n/a"}
    assert "segment_imbalance" in codes(result) and decision(result) == "ship"


def test_without_times_no_message_advises_a_split_for_a_ramp():
    assert "one `split` gives a wrong effect" in message(flat(ramp({0: 0.1, 7: 0.5})), MISMATCH)


def test_a_ramp_that_moved_units_is_settled_by_where():
    first = ramp({0: 0.1}, days=7)
    second = first.assign(at=first["at"] + pd.Timedelta(days=7), v=arms(len(first)))
    both = pd.concat([first, second])
    assert "`where`" in message(analyse(both), "multiple_variants")
    assert_same_effects(analyse(both, where="\"at\" >= DATE '2026-02-08'"), analyse(second))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"phases": phases({7: 0.5, 0: 0.1})}, "after the one before"),
        ({"phases": phases({0: 0.5}), "time": None}, "`time`"),
        ({"phases": phases({0: 0.5}), "split": {"control": 1, "treatment": 1}}, "not both"),
        ({"split": {"control": 1, "treatment": 0}}, "two variants"),
        ({"phases": phases({99: 0.5})}, "no unit entered"),
    ],
)
def test_plans_that_cannot_be(keys, said):
    with pytest.raises(UndiluteError, match=said):
        analyse(ramp({0: 0.5}, 100), **keys)


def test_a_few_stray_labels_are_left_out_and_many_name_where():
    table, split = ramp({0: 0.5}, 2_000), {"control": 1, "treatment": 1, "retired": 0}

    def with_strays(count):
        return analyse(
            pd.concat([table, table[:count].assign(id=-2 - np.arange(count), v="retired")]), split=split
        )

    assert_same_effects(with_strays(20), analyse(table))
    with pytest.raises(UndiluteError, match="`where`"):
        with_strays(21)
