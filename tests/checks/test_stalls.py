"""Exports that stop early or are rounded in ways that a first glance misses."""

import numpy as np
import pandas as pd
import pytest

import undilute

UNITS = 6_000
VARIANTS = np.where(np.arange(UNITS) % 2, "treatment", "control")


def at(days):
    return np.datetime64("2026-02-01", "us") + (np.asarray(days) * 86400e6).astype("timedelta64[us]")


def analyze(entered, units, times, window, ids=None):
    spec = {
        "assignments": {"table": "a", "unit": "u", "variant": "v", "time": "t"},
        "events": {"e": {"table": "e", "time": "t"}},
        "window": window,
        "metrics": {"y": {"events": "e", "count": "*"}},
    }
    assigned = pd.DataFrame({"u": np.arange(UNITS) if ids is None else ids, "v": VARIANTS, "t": at(entered)})
    return undilute.analyze(spec, {"a": assigned, "e": pd.DataFrame({"u": units, "t": times})})


def test_follow_leaves_out_units_whose_time_runs_into_a_partly_exported_day():
    entered = np.random.default_rng(0).uniform(0, 10, UNITS)
    bought = entered + np.where(VARIANTS == "treatment", 0.1, 0.9)  # everyone buys once, in treatment sooner
    seen = bought < 9.4
    raw = analyze(entered, np.flatnonzero(seen), at(bought[seen]), {"follow": "1d"}).effects[0]
    assert (raw.control_value, raw.variant_value) == (1, 1)


def test_rows_from_after_the_window_do_not_hide_a_stalled_export():
    rng = np.random.default_rng(0)
    days = np.append(rng.uniform(0, 8, UNITS), rng.uniform(20, 21, 900))
    result = analyze(np.zeros(UNITS), rng.integers(UNITS, size=len(days)), at(days), {"end": "2026-02-15"})
    assert result.progress.days_left == 6
    assert result.verdicts[0].decision == "keep_running"


@pytest.mark.parametrize(("hours", "origin"), [(2, 0), (6, 0), (6, 1), (24, 5)])
def test_times_rounded_to_any_step_lose_no_event_after_assignment(hours, origin):
    entered = np.random.default_rng(0).uniform(0, 10, UNITS)
    floored = ((entered + 0.01) * 24 - origin) // hours * hours + origin
    times = np.datetime64("2026-02-01", "us") + floored.astype("timedelta64[h]")
    raw = analyze(entered, np.arange(UNITS), times, {}).effects[0]
    assert (raw.control_value, raw.variant_value) == (1, 1)


def test_one_odd_id_does_not_stop_padded_ids_from_matching():
    ids = [f"{unit:06}" for unit in range(UNITS - 1)] + ["test-account"]
    raw = analyze(np.zeros(UNITS), np.arange(UNITS), at(np.linspace(0.1, 5, UNITS)), {}, ids).effects[0]
    assert raw.control_value == 1


def test_a_covariate_that_treatment_moved_only_in_triggered_units_is_invalid():
    rng = np.random.default_rng(0)
    met, x = rng.random(UNITS) < 0.03, rng.normal(size=UNITS)
    table = {"v": VARIANTS, "met": met, "y": x + rng.normal(size=UNITS) / 3}
    table["x"] = x - (met & (VARIANTS == "treatment"))
    spec = {"assignments": {"table": "a", "variant": "v"}, "trigger": {"when": "met"}}
    result = undilute.analyze(spec | {"metrics": {"y": {"sum": "y", "covariates": ["x"]}}}, {"a": table})
    assert result.verdicts[0].decision == "invalid"


def test_repeated_ids_are_found_behind_other_id_columns():
    table = {f"{name}_id": np.arange(UNITS) for name in ("row", "order", "request")}
    table |= {"userid": np.arange(UNITS) % 200, "v": VARIANTS, "y": np.arange(UNITS) % 7}
    spec = {"assignments": {"table": "a", "variant": "v"}, "metrics": {"y": {"sum": "y"}}}
    assert undilute.analyze(spec, {"a": table}).verdicts[0].decision == "invalid"


def test_a_broken_link_in_a_folder_is_an_error(tmp_path):
    pd.DataFrame({"v": VARIANTS, "y": 1}).to_csv(tmp_path / "a.csv")
    (tmp_path / "b.csv").symlink_to(tmp_path / "gone")
    spec = {"assignments": {"table": str(tmp_path), "variant": "v"}, "metrics": {"y": {"sum": "y"}}}
    with pytest.raises(undilute.UndiluteError, match="is gone"):
        undilute.analyze(spec)


@pytest.mark.parametrize(("last_day", "decision"), [(5, "keep_running"), (14, "ship")])
def test_compare_waits_for_outcomes_that_stop_before_the_log(last_day, decision):
    rng = np.random.default_rng(0)
    served, shows_new = rng.uniform(0, 14, UNITS), rng.random(UNITS) < 0.5
    both = {"unit": np.arange(UNITS), "time": at(served), "propensity": 0.5}
    log = pd.concat(
        pd.DataFrame(both | {"ranker": name, "item": name, "shown": shown})
        for name, shown in (("old", ~shows_new), ("new", shows_new))
    )
    bought = pd.DataFrame({"unit": np.arange(UNITS), "item": "new", "time": at(served + 1e-3), "y": 1})
    result = undilute.compare(log, bought[shows_new & (served < last_day)], "y", "old")
    assert result.verdicts[0].decision == decision


def test_a_nested_field_that_older_files_lack_needs_a_fill(tmp_path):
    for name, extra in (("old", {}), ("new", {"test": False})):
        rows = {"v": VARIANTS, "y": np.arange(UNITS) % 7, "p": [{"plan": name, "tags": [1]} | extra] * UNITS}
        pd.DataFrame(rows).to_parquet(tmp_path / f"{name}.parquet")
    source, metrics = {"table": str(tmp_path), "variant": "v"}, {"y": {"count": "*", "where": "NOT p.test"}}
    with pytest.raises(undilute.UndiluteError, match=r"no column 'p\.test'"):
        undilute.analyze({"assignments": source, "metrics": metrics})
    filled = undilute.analyze({"assignments": source | {"fill": {"p.test": False}}, "metrics": metrics})
    assert filled.effects[0].control_value == 1


def test_a_second_download_that_was_compressed_is_a_copy(tmp_path):
    for name in ("a.csv", "a (1).csv.gz"):
        pd.DataFrame({"v": VARIANTS, "y": 1}).to_csv(tmp_path / name)
    spec = {"assignments": {"table": str(tmp_path), "variant": "v"}, "metrics": {"y": {"sum": "y"}}}
    with pytest.raises(undilute.UndiluteError, match="count twice"):
        undilute.analyze(spec)


def test_a_clump_of_rows_from_the_far_future_does_not_complete_a_follow_up():
    entered = np.random.default_rng(0).uniform(0, 10, UNITS)
    bought = entered + np.where(VARIANTS == "treatment", 0.1, 2.9)
    units = np.append(np.flatnonzero(bought < 9), np.zeros(900, int))
    times = at(np.append(bought[bought < 9], np.full(900, 27_000)))
    raw = analyze(entered, units, times, {"follow": "3d"}).effects[0]
    assert (raw.control_value, raw.variant_value) == (1, 1)
