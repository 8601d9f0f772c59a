from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats
from support import (
    METRICS,
    arms,
    assert_same,
    assert_same_effects,
    codes,
    flat,
    logs,
    row,
    spec_of,
    with_history,
)

import undilute
from undilute import UndiluteError
from undilute.lab.worlds import Search

N = 8_000
ENDS = {"end": "2026-03-01"}


def decide(gain=0.0, speed=0.0, noise=1.0, as_of=None, window=None, through=None, **analysis):
    rng, v = np.random.default_rng(0), arms(N)
    table = {
        "v": v,
        "y": rng.normal(10, 1, N) + gain * (v == "treatment"),
        "ms": rng.normal(100, noise, N) + speed * (v == "treatment"),
    }
    metrics = {"y": {"mean": "y"}, "ms": {"mean": "ms", "better": "lower", "guardrail": "1%"}}
    spec = {
        "assignments": {"table": "t", "variant": "v", "through": through},
        "metrics": metrics,
        "window": window or {},
        "analysis": {"primary": "y"} | analysis,
    }
    return undilute.analyze(spec, {"t": table}, as_of=as_of)


@pytest.mark.parametrize(
    ("options", "decision"),
    [
        ({"gain": 0.2}, "ship"),
        ({"gain": -0.2}, "do_not_ship"),
        ({}, "inconclusive"),
        ({"gain": 0.2, "speed": 3}, "do_not_ship"),
        ({"gain": 0.2, "speed": 0.5}, "ship"),
        ({"gain": 0.2, "speed": -2, "noise": 60}, "inconclusive"),  # too noisy to be shown safe
        ({"gain": 0.2, "as_of": "2026-02-10"}, "keep_running"),
        ({"gain": 0.2, "as_of": "2026-02-27", "window": ENDS}, "keep_running"),
        ({"gain": 0.2, "as_of": "2026-02-28", "window": ENDS}, "keep_running"),
        ({"gain": 0.2, "as_of": "2026-02-28", "window": ENDS, "through": "2026-02-28"}, "ship"),
        ({"gain": 0.2, "window": ENDS, "through": "2026-02-27"}, "keep_running"),
        ({"gain": 0.2, "planned_units": N}, "ship"),
        ({"gain": 0.2, "planned_units": N + 1}, "keep_running"),
        ({"gain": -0.2, "as_of": "2026-02-10"}, "keep_running"),
        ({"gain": -0.2, "as_of": "2026-02-10", "planned_units": 2 * N}, "do_not_ship"),
        ({"gain": 0.2, "as_of": "2026-02-10", "planned_units": 2 * N, "sequential": True}, "ship"),
        ({"primary": "ms", "speed": -1}, "ship"),
    ],
)
def test_verdicts(options, decision):
    assert decide(**options).verdicts[0].decision == decision


def test_several_metrics_need_a_primary_for_a_verdict():
    assert decide(primary=None).verdicts == []


def test_the_logs_tell_whether_the_experiment_has_ended():
    tables, metrics = logs(), {"sum": METRICS["sum"]}
    decisions = [
        undilute.analyze(spec_of(metrics, window={"end": end}), tables).verdicts[0].decision
        for end in ("2026-02-15", "2026-02-20")
    ]
    assert decisions == ["inconclusive", "keep_running"]
    tables["e"].loc[0, "at"] += np.timedelta64(365, "D")  # one phone's wrong clock
    assert undilute.analyze(spec_of(metrics, window={"end": "2026-02-20"}), tables).settings["before_end"]


def test_a_sequential_interval_is_3_035_standard_errors_at_the_planned_size():
    found = row(decide(sequential=True, planned_units=N), metric="y")
    assert (found.ci[1] - found.effect) / found.se == pytest.approx(3.035, abs=0.002)
    with pytest.raises(UndiluteError, match="planned_units"):
        decide(sequential=True)


def test_holm_corrects_across_variants():
    v = np.repeat(["control", "b", "c", "d"], 1_000)
    result = flat({"v": v, "y": np.tile(np.random.default_rng(0).normal(size=1_000), 4) + 0.1 * (v == "b")})
    assert row(result, variant="b").p < 0.05 < row(result, variant="b").p_adjusted
    assert {verdict.decision for verdict in result.verdicts} == {"inconclusive"}


def test_a_mismatched_split_overrides_a_win():
    v = arms(N, 0.45)
    result = flat({"v": v, "y": np.random.default_rng(0).normal(size=N) + (v == "treatment")})
    assert codes(result, "invalid") == {"sample_ratio_mismatch"}
    assert result.verdicts[0].decision == "invalid"


def test_a_mean_cannot_decide_when_treatment_picks_its_units():
    rng, v = np.random.default_rng(0), arms(N)
    y = rng.normal(size=N)
    result = flat({"v": v, "y": np.where((v == "treatment") & (y < -1), np.nan, y)})
    assert row(result).p < 1e-6
    assert ("denominator_moved" in codes(result), result.verdicts[0].decision) == (True, "inconclusive")


def test_a_look_equals_the_data_cut_at_that_date():
    tables, spec = logs(), with_history(spec_of(trigger={"events": "e", "when": "fired"}))
    cut = {name: table[table["at"] < "2026-02-05"] for name, table in tables.items()}
    assert_same_effects(undilute.analyze(spec, tables, as_of="2026-02-04"), undilute.analyze(spec, cut))


def test_a_segment_equals_an_analysis_of_its_units():
    tables = logs()
    tables["a"].loc[::4, "country"] = None
    tables["a"]["old"] = tables["a"]["age"] > 40
    result = undilute.analyze(
        with_history(spec_of(analysis={"segments": ["country", ["country", "old"]]})), tables
    )
    for segment, rows in [
        ({"country": "(missing)"}, "country.isna()"),
        ({"country": "NA", "old": "true"}, "country == 'NA' and old"),
    ]:
        alone = undilute.analyze(with_history(spec_of()), tables | {"a": tables["a"].query(rows)})
        for kind in METRICS:
            one, other = row(result, metric=kind, segment=segment), row(alone, metric=kind)
            assert_same(
                [one.effect, one.se, one.control_units], [other.effect, other.se, other.control_units]
            )


def test_segments_are_tested_for_a_difference_and_rare_ones_are_pooled():
    rng, v = np.random.default_rng(0), arms(N)
    city = np.where(rng.random(N) < 0.05, rng.integers(10, 200, N), rng.integers(0, 3, N))
    columns = {
        "v": v,
        "y": rng.normal(size=N) + 0.5 * (v == "treatment") * (city == 0),
        "city": city,
        "coin": rng.integers(0, 2, N),
    }
    result = flat(columns, analysis={"segments": ["city", "coin"]})
    assert [one.p < 0.001 for one in result.differences] == [True, False]
    assert {e.segment["city"] for e in result.effects if e.segment and "city" in e.segment} == {
        "0",
        "1",
        "2",
        "(other)",
    }
    assert "segments_pooled" in codes(result)


@pytest.mark.parametrize(
    "sections",
    [{}, {"trigger": {"events": "e", "when": "fired"}}, {"window": {"follow": "3d", "end": "2026-02-13"}}],
)
def test_each_day_of_the_series_equals_a_look_on_that_day(sections):
    tables = logs()
    metrics = {kind: metric for kind, metric in METRICS.items() if kind != "sessions"}
    spec = with_history(spec_of(metrics, events={"e": {"table": "e", "time": "at"}}) | sections)
    series = undilute.analyze(spec, tables, daily=True).daily
    for day in ("2026-02-06", "2026-02-12"):
        look = undilute.analyze(spec, tables, as_of=day)
        for point in (point for point in series if point.last_day == day):
            names = ("effect", "se", "control_units", "lift")
            assert_same(
                [asdict(point)[name] for name in names],
                [asdict(row(look, metric=point.metric))[name] for name in names],
            )
    assert len(series) == 12 * len(metrics)


@pytest.mark.parametrize("fades", [False, True])
def test_a_fading_effect_shows(fades):
    drawn = replace(Search(20_000, reach=1, rate=0.5, entry_days=0.1), fades=fades).draw()
    result = undilute.analyze(drawn.spec, drawn.tables, daily=True)
    assert ("effect_fades" in codes(result)) == fades
    assert [(half.first_day, half.last_day) for half in result.halves[:2]] == [
        ("2026-02-01", "2026-02-07"),
        ("2026-02-08", "2026-02-14"),
    ]


@pytest.mark.parametrize(
    ("control", "treatment", "better", "decision"),
    [
        (2, 300, "lower", "do_not_ship"),
        (0, 300, "lower", "do_not_ship"),
        (N, 0, "higher", "do_not_ship"),
        (N, N, "higher", "ship"),
        (2, 3, "lower", "inconclusive"),
    ],
)
def test_a_guardrail_whose_lift_has_no_interval(control, treatment, better, decision):
    place, treated = np.arange(2 * N) % N, np.arange(2 * N) >= N
    table = {"v": treated * 1, "y": place % 7 + treated, "z": place < np.where(treated, treatment, control)}
    guarded = {"any": "z", "better": better, "guardrail": "2%" if better == "lower" else "-2%"}
    result = flat(table, metrics={"y": {"mean": "y"}, "z": guarded}, analysis={"primary": "y"})
    assert result.verdicts[0].decision == decision


def test_a_guardrail_on_the_wrong_side_of_zero_is_reported():
    table = {"v": arms(N), "y": np.arange(N) % 7}
    assert "guardrail_needs_a_gain" in codes(
        flat(table, {"mean": "y", "better": "lower", "guardrail": "-2%"})
    )


def test_a_moved_denominator_blocks_only_the_variant_that_moved_it():
    rng, v = np.random.default_rng(0), np.resize(["control", "b", "c"], 3 * N)
    y = np.where(
        rng.random(3 * N) < 0.3 + 0.1 * (v == "b"), np.nan, rng.normal(10, 1, 3 * N) + (v != "control")
    )
    assert [verdict.decision for verdict in flat({"v": v, "y": y}).verdicts] == ["inconclusive", "ship"]


@pytest.mark.parametrize(("control", "treatment"), [(27, 3), (45, 5), (300, 4)])
def test_a_tiny_arm_of_yes_and_no_is_no_proof(control, treatment):
    y = np.r_[np.arange(control) < 0.4 * control, np.zeros(treatment)]
    table = {"v": ["control"] * control + ["new"] * treatment, "y": y}
    found = row(flat(table, None, {"split": {"control": control, "new": treatment}}))
    exact = stats.hypergeom.pmf(0, control + treatment, y.sum(), treatment)  # twice the mid-p of one tail
    assert found.p == pytest.approx(exact, rel=0.25)
    assert found.ci[0] < 0 < found.ci[1]


def test_segments_on_very_different_scales_give_cochrans_test():
    rng, plan = np.random.default_rng(0), np.repeat(["free", "team", "large"], [20_000, 1_000, 1_000])
    y = rng.normal(1, 1, len(plan)) * np.select([plan == "free", plan == "team"], [0.001, 100], 10_000)
    result = flat({"v": arms(len(plan)), "plan": plan, "y": y}, analysis={"segments": ["plan"]})
    effects, errors = np.array([(e.effect, e.se) for e in result.effects if e.headline and e.segment]).T
    statistic = (((effects - np.average(effects, weights=errors**-2)) / errors) ** 2).sum()
    assert result.differences[0].p == pytest.approx(stats.chi2.sf(statistic, 2), rel=0.02)


def test_a_source_that_stops_early_is_reported():
    tables = logs()
    spec = spec_of({"sum": METRICS["sum"], "refunds": {"events": "r", "count": "*"}})
    spec["events"]["r"] = {"table": "r", "time": "at"}
    found = [
        codes(undilute.analyze(spec, tables | {"r": tables["e"][tables["e"]["at"] < last]}))
        for last in ("2026-02-13", "2026-02-07")
    ]
    assert found[1] - found[0] == {"source_stops_early"}


def test_an_effect_that_grows_does_not_fade():
    tables = logs(users=3_000)
    events = tables["e"].merge(tables["a"][["user", "variant"]])
    treated = events["variant"] == "treatment"
    events["amount"] += treated * np.where(events["at"] < "2026-02-07", -0.1, 2)
    result = undilute.analyze(spec_of({"mean": METRICS["mean"]}), tables | {"e": events}, daily=True)
    assert result.halves[0].lift < 0 < result.halves[1].lift and "effect_fades" not in codes(result)
