"""The best variant, the chances, and the words that an answer opens with."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import arms, at, flat, logs, row, spec_of

import undilute
from undilute.stats.posterior import Evidence, Posterior, Prior


def variants(means, units=2_000):
    names = np.repeat(list(means), units)
    return {"v": names, "y": np.random.default_rng(1).normal(np.repeat(list(means.values()), units), 2)}


def printed(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_are_those_that_no_other_beats(sign):
    table = variants({"control": 10, "b": 10 + sign * 0.4, "c": 10 + sign, "d": 10 + sign})
    result = flat(table, {"mean": "y", "better": "higher" if sign > 0 else "lower"})
    assert set(result.best) == {"c", "d"}
    assert printed(result).startswith(
        f"SHIP {' or '.join(result.best)}: they cannot be told apart, and both beat b and control."
    )
    [pair] = (one for one in result.pairs if (one.variant, one.against) == ("c", "d"))
    expected = stats.ttest_ind(*(table["y"][table["v"] == one] for one in "cd"), equal_var=False)
    assert (*pair.ci, pair.p_adjusted) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_a_variant_that_breaks_a_guardrail_beats_nobody():
    table = variants({"control": 10, "b": 10.5, "c": 12})
    metrics = {"y": {"mean": "y"}, "g": {"mean": "y", "better": "lower", "guardrail": 0.1}}
    result = flat(table, metrics=metrics, analysis={"primary": "y"})
    assert result.best == ["b"]
    assert [one.passed for one in result.guardrails] == [True, False]
    assert "g, c below +10.0%" in printed(result)


def test_a_normal_prior_gives_the_textbook_posterior():
    table = variants({"control": 100, "b": 100.1})
    plain = row(flat(table))
    found = row(flat(table, analysis={"prior": {"y": {"mean": 0, "sd": 0.0005}}}))
    se = plain.se / plain.control_value
    kept = 0.0005**2 / (0.0005**2 + se**2)
    truth = stats.norm(kept * plain.lift, se * kept**0.5)
    assert (found.expected_lift, found.chance_to_win) == pytest.approx((truth.mean(), truth.sf(0)), rel=2e-3)
    assert found.expected_loss == pytest.approx(truth.expect(lambda x: -x, lb=-0.01, ub=0), rel=5e-3)
    assert (found.p, plain.expected_lift) == (plain.p, plain.lift)


def test_a_tail_aware_rows_chance_agrees_with_its_p():
    found = row(flat({"v": arms(2_000, 0.1), "y": np.random.default_rng(0).lognormal(0, 2, 2_000)}))
    assert found.tail_aware
    assert min(found.chance_to_win, 1 - found.chance_to_win) == pytest.approx(found.p / 2)


def test_chances_are_calibrated_under_their_prior():
    rng, prior = np.random.default_rng(0), Prior(0.0, 0.01, 2)
    lifts = 0.01 * rng.standard_t(2, 10_000)
    seen = rng.normal(lifts, 0.015)
    chances = np.array([Posterior.of(Evidence.normal(one, 0.015), prior).chance_to_win(1) for one in seen])
    for decile in np.array_split(chances.argsort(), 10):
        assert np.mean(lifts[decile] > 0) == pytest.approx(chances[decile].mean(), abs=0.05)


def test_only_totals_have_a_yearly_value():
    result = undilute.analyze(spec_of(analysis={"yearly_units": 1_000_000}), logs())
    total = row(result, metric="sum")
    assert (total.yearly_effect, *total.yearly_ci) == pytest.approx(1e6 * np.array([total.effect, *total.ci]))
    assert row(result, metric="ratio").yearly_effect is None


def test_only_a_real_difference_between_segments_gets_a_sentence():
    table = variants({"control": 10, "b": 10}) | {
        "mens": np.resize([0, 1], 4_000),
        "odd": np.resize([0, 0, 1, 1], 4_000),
    }
    table["y"] += (table["v"] == "b") * table["mens"]
    text = printed(flat(table, analysis={"segments": ["mens", "odd"]}))
    assert "where mens = 1, but" in text
    assert "odd" not in text


def test_the_halves_are_tested_as_they_are_shown():
    result = undilute.analyze(
        spec_of({"y": {"events": "e", "mean": "amount"}}), logs(users=4_000), daily=True
    )
    early, late = result.halves
    apart = np.hypot(*((one.lift_ci[1] - one.lift_ci[0]) / 3.92 for one in result.halves))
    # A unit's level is the same in both halves, so the lifts' difference has less noise.
    assert 1.1 < stats.norm.isf(result.differences[0].p / 2) / (abs(late.lift - early.lift) / apart) < 2


def test_calibrate_concludes():
    spec = {"assignments": {"table": "t"}, "metrics": {"y": {"mean": "y"}}}
    tables = {"t": pd.DataFrame({"y": np.random.default_rng(0).normal(10, 1, 2_000)})}
    result = undilute.calibrate(spec, tables)
    assert printed(result).startswith("TRUST y errs no more")
    result.calibration[-1].false_wins = 0.06
    assert printed(result).startswith("DO NOT TRUST")


def test_variants_that_shared_no_phase_are_not_compared():
    late = np.arange(4_000) >= 2_000
    names = np.where(arms(4_000) == "control", "control", np.where(late, "c", "b"))
    y = np.random.default_rng(0).normal(10 + 5 * late + 2 * (names == "b") + (names == "c"))
    phases = [
        {"start": f"2026-02-0{day}", "split": {"control": 1, name: 1}} for day, name in ((1, "b"), (2, "c"))
    ]
    result = flat(
        {"v": names, "y": y, "at": at(np.linspace(0, 1.999, 4_000))}, None, {"time": "at", "phases": phases}
    )
    assert {one.effect for one in result.pairs} == {None}
    assert "cannot be set against each other" in printed(result)
