"""Summaries as input, and the review of many results."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import integrate, stats
from support import assert_same, at, codes, decision, flat, row

import undilute
from undilute import UndiluteError
from undilute.cli import main
from undilute.stats.shrinkage import Shrinkage


def summaries(lifts, se=0.01):
    rows = [
        {
            "experiment": f"e{place}",
            "variant": variant,
            "metric": "y",
            "units": 20_000,
            "mean": mean,
            "variance": 1e4 * se**2,
        }
        for place, lift in enumerate(lifts)
        for variant, mean in (("control", 1.0), ("b", 1 + lift))
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("level", [10, 1e9])
def test_summaries_give_what_their_rows_give(level):
    variants = np.resize(["control", "b", "c"], 6_000)
    rows = pd.DataFrame(
        {"v": variants, "y": np.random.default_rng(0).normal(level + 0.2 * (variants == "c"))}
    )
    table = rows.groupby("v")["y"].agg(units="size", mean="mean", variance="var").reset_index(names="variant")
    found, expected = undilute.analyze_summary(table.assign(metric="y")).to_dict(), flat(rows).to_dict()
    for section in ("verdicts", "best", "pairs", "checks"):
        assert_same(found[section], expected[section], 1e-4)
    assert_same(
        *([one | {"estimand": ""} for one in result["effects"]] for result in (found, expected)), 1e-4
    )
    assert found["findings"][0]["code"] == "from_summaries"


def test_the_split_of_summaries_is_checked():
    table = summaries([0.1]).assign(units=[18_000, 2_000]).drop(columns="experiment")
    assert "sample_ratio_mismatch" in codes(undilute.analyze_summary(table), "invalid")
    assert decision(undilute.analyze_summary(table, split={"control": 9, "b": 1})) == "ship"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"variance": -1}, "0 or more"),
        ({"units": 1.5}, "whole"),
        ({"variant": "b"}, "several rows"),
        ({"metric": None}, "no experiment"),
    ],
)
def test_bad_summaries_are_refused(change, said):
    with pytest.raises(UndiluteError, match=said):
        undilute.analyze_summary(summaries([0.1]).assign(**change))


def test_the_asos_reference(datasets):
    table = pd.read_csv(datasets / "asos_experiments.csv.gz", dtype={"experiment_id": str})
    last = table.query("experiment_id == '036afc' and metric_id == 1").iloc[-1]
    rows = [
        {
            "variant": arm,
            "metric": 1,
            "units": last[f"count_{arm}"],
            "mean": last[f"mean_{arm}"],
            "variance": last[f"variance_{arm}"],
        }
        for arm in "ct"
    ]
    found = row(undilute.analyze_summary(rows, "c"))
    assert (found.effect, found.se) == pytest.approx((0.00050658, 0.00067929), abs=1e-8)


def test_the_prior_is_learned_and_each_lift_shrunk_by_it():
    rng = np.random.default_rng(0)
    lifts = rng.normal(0.002 + 0.005 * rng.standard_t(2, 1_500), 0.01)
    found = Shrinkage(lifts, np.full(len(lifts), 0.01))
    assert (found.prior.mean, found.prior.scale) == pytest.approx((0.002, 0.005), abs=0.0008)
    grid = np.linspace(-0.2, 0.2, 4_001)
    for lift, expected in zip(lifts[:20], found.expected, strict=False):
        density = stats.t.pdf(grid, 2, found.prior.mean, found.prior.scale) * stats.norm.pdf(lift, grid, 0.01)
        assert expected == pytest.approx(
            integrate.simpson(grid * density) / integrate.simpson(density), abs=2e-4
        )


def test_a_review_adds_up_what_shipped_and_serves_as_a_prior(tmp_path):
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 0.008, 200)
    results = undilute.analyze_summary(summaries(rng.normal(truth, 0.01)))
    invalid, running = undilute.analyze_summary(summaries([0.5, 0.001]).assign(units=[100, 900, 500, 500]))
    running.verdicts[0].decision = "keep_running"
    review = undilute.review([*results, invalid, running, results[0]])
    [prior], shipped = review.priors, np.array([decision(one) == "ship" for one in results])
    assert review.settings["left_out"] == {"invalid": 1, "unfinished": 1, "repeated": 1}
    assert review.settings["win_rate"] == shipped.mean()
    assert prior.total_ci[0] < truth[shipped].sum() < prior.total_ci[1] < prior.naive_total
    assert "<svg" in review.to_html()
    review.to_json(tmp_path / "review.json")
    table = {"v": np.resize(["control", "b"], 200), "y": rng.normal(np.resize([1, 1.1], 200))}
    found = row(flat(table, analysis={"prior": tmp_path / "review.json"}))
    assert abs(found.expected_lift) < 0.1 * abs(found.lift)


def test_a_few_results_get_no_prior(tmp_path):
    summaries([0.1, 0.0]).to_csv(tmp_path / "s.csv", index=False)
    saved = CliRunner().invoke(main, ["analyze", str(tmp_path / "s.csv"), "--summary", "--json"]).stdout
    (tmp_path / "r.json").write_text(saved)
    [prior] = json.loads(CliRunner().invoke(main, ["review", str(tmp_path), "--json"]).stdout)["priors"]
    assert (prior["total"], prior["naive_total"]) == (None, pytest.approx(0.1))
    assert "too few" in prior["unavailable"]


def test_exports_carry_the_experiment_and_its_verdict():
    [result] = undilute.analyze_summary(summaries([0.1]))
    assert set(result.to_polars().select("experiment", "decision").rows()) == {("e0", "ship")}


def test_what_summaries_lack_cannot_pass():
    table = summaries([0.1]).drop(columns="experiment")
    assert decision(undilute.analyze_summary(table)) == "ship"
    lopsided = pd.concat([table.assign(units=[20_000, 9_000]), table.assign(metric="z")])
    assert decision(undilute.analyze_summary(lopsided, primary="y")) == "inconclusive"
    both = pd.concat([summaries([0.1, 0.1]), summaries([0.0]).assign(metric="g")])
    results = undilute.analyze_summary(both, primary="y", metrics={"g": {"guardrail": -0.1}})
    assert list(map(decision, results)) == ["ship", "inconclusive"]
    third = pd.concat([table, table[1:].assign(variant="c", mean=np.nan)])
    assert [one.decision for one in undilute.analyze_summary(third).verdicts] == ["ship", "inconclusive"]


def test_only_an_experiments_latest_look_is_reviewed():
    table = {"v": np.resize(["control", "b"], 900), "at": at(np.linspace(0, 8.99, 900))}
    table["y"] = np.random.default_rng(0).normal(np.resize([5, 9], 900))
    spec = {
        "name": "one",
        "assignments": {"table": "t", "variant": "v", "time": "at"},
        "metrics": {"y": {"mean": "y"}},
    }
    spec |= {"window": {"end": "2026-02-15"}, "analysis": {"sequential": True}}
    looks = [undilute.analyze(spec, {"t": pd.DataFrame(table)}, as_of=f"2026-02-0{day}") for day in (7, 8, 6)]
    review = undilute.review(looks)
    assert ([one.lift for one in review.review], review.settings["left_out"]) == (
        [row(looks[1]).lift],
        {"repeated": 2},
    )


def test_an_experiment_that_was_run_again_on_late_rows_counts_once():
    rows = pd.DataFrame({"v": ["control", "b"] * 300, "y": np.arange(600) % 2 + np.arange(600) % 7})
    results = [flat(rows.assign(y=rows["y"] + late * (rows.index == 3)), name="One") for late in range(3)]
    found = undilute.review(results)
    assert (found.settings["wins"], found.settings["left_out"]) == (1, {"repeated": 2})
    assert found.review[0].lift == results[-1].effects[-1].lift


def test_like_specs_in_other_folders_are_other_experiments(tmp_path):
    for place in range(3):
        (folder := tmp_path / str(place)).mkdir()
        pd.DataFrame({"v": [0, 1] * 50, "y": np.arange(100) % (7 + place)}).to_csv(folder / "a.csv")
        (folder / "experiment.toml").write_text(
            'assignments = {table="a.csv", variant="v"}\nmetrics.y.mean = "y"'
        )
    assert (
        undilute.review(undilute.analyze_all(sorted(tmp_path.glob("*/*.toml")))).settings["experiments"] == 3
    )
