"""An experiment has ended once the sources that decide are complete through its last day."""

import numpy as np
import pandas as pd
import pytest
from support import DAY, START, arms, at, codes, decision, interleaved, message, row

import undilute
from undilute.stats.silence import reach

N = 2_000
USERS = pd.DataFrame({"user": range(N), "variant": arms(N)})
WINDOW = {"start": "2026-02-01", "end": "2026-02-15"}


def log(per_day, first=0, seed=0):
    """This many rows on each day. Treatment's amounts are larger."""
    rng, day = np.random.default_rng(seed), np.repeat(np.arange(len(per_day)), per_day) + first
    user = rng.integers(0, N, len(day))
    amount = 1 + 4 * (USERS["variant"].to_numpy()[user] == "treatment")
    return pd.DataFrame({"user": user, "at": at(day + 0.999 * rng.random(len(day))), "amount": amount})


def analyse(orders, window=WINDOW, views=None, as_of=None, guardrail=None, users=USERS, **keys):
    spec = {
        "assignments": {
            "table": "a",
            "unit": "user",
            "variant": "variant",
            "time": "at" if "at" in users else None,
        },
        "window": window,
        "events": {
            "orders": {"table": "orders", "time": "at"} | keys,
            "views": {"table": "views", "time": "at"},
        },
        "metrics": {"y": {"events": "orders", "sum": "amount"}},
        "analysis": {"primary": "y"},
    }
    if views is not None:
        spec["metrics"]["views"] = {"events": "views", "sum": "amount", "guardrail": guardrail}
    return undilute.analyze(
        spec, {"a": users, "orders": orders} | ({} if views is None else {"views": views}), as_of=as_of
    )


FULL = [500] * 14


@pytest.mark.parametrize(
    ("per_day", "first", "through"),
    [
        (FULL, 0, "2026-02-14"),
        ([500] * 4, 0, "2026-02-04"),
        ([500] * 13, 0, "2026-02-13"),
        ([500] * 4 + [20] * 10, 0, "2026-02-04"),  # late uploads trickle in
        ([500] * 13 + [49], 0, "2026-02-13"),
        ([500] * 13 + [50], 0, "2026-02-14"),
        ([500] * 4 + [0] * 10 + [1], 0, "2026-02-04"),
        ([500] * 4 + [0] * 3_000 + [30], 0, "2026-02-04"),
        ([1] + [0] * 20_000 + [500] * 4, -20_001, "2026-02-04"),
        ([1] + [0] * 9 + [500] * 4, -10, "2026-02-04"),
        ([0, *[500] * 5, 0] * 2, 0, "2026-02-15"),  # weekdays only
        ([5, *[500] * 5, 5] * 2, 0, "2026-02-14"),
        ([0, *[500] * 5, 0, 0, 500, 500], 0, "2026-02-10"),
        ([500] * 20 + [20_000] + [500] * 7, -14, "2026-02-14"),  # a sale, a week before the last day
        ([4] * 4 + [0] * 12 + [1], 0, "2026-02-04"),
    ],
)
def test_the_day_through_which_a_log_is_complete(per_day, first, through):
    result = analyse(log(per_day, first))
    assert result.progress.through == through
    assert (
        (decision(result) == "keep_running")
        == (through < "2026-02-14")
        == ("`through`" in (result.settings["waiting"] or ""))
    )


def test_rows_in_the_silence_count_and_through_has_the_last_word():
    orders = log([2_000] + [20] * 13)
    waiting, declared = analyse(orders), analyse(orders, through="2026-02-14")
    assert (decision(waiting), decision(declared), waiting.effects) == (
        "keep_running",
        "ship",
        declared.effects,
    )
    early = analyse(log(FULL), through="2026-02-10")
    assert (decision(early), early.progress.days_left) == ("keep_running", 4)


def test_as_of_only_makes_the_day_earlier():
    assert decision(analyse(log([500] * 13), as_of="2026-02-20")) == "keep_running"
    assert analyse(log(FULL), as_of="2026-02-05").progress.through == "2026-02-05"


def test_only_the_sources_that_decide_are_waited_for():
    stale = analyse(log(FULL), views=log([500] * 4))
    assert decision(stale) == "ship" and "source_stops_early" in codes(stale, "warning")
    assert decision(analyse(log(FULL), views=log([500] * 4), guardrail="-5%")) == "keep_running"
    assert decision(analyse(log(FULL), users=USERS.assign(at=START + DAY / 3))) == "ship"  # enrolment closed


def test_a_sparse_source_takes_the_others_day_as_far_as_chance_allows():
    quiet, stalled = log([2] * 12), log([2] * 6)
    assert analyse(quiet).progress.through == "2026-02-12"
    assert analyse(quiet, views=log(FULL)).progress.through == "2026-02-14"
    assert analyse(quiet, as_of="2026-02-14").progress.through == "2026-02-14"
    assert decision(analyse(stalled, views=log(FULL))) == "keep_running"


@pytest.mark.parametrize(("rate", "clump"), [(0.3, 1), (1, 1), (3, 1), (10, 1), (1, 20), (100, 1)])
def test_chance_seldom_passes_for_silence(rate, clump):
    rng, short = np.random.default_rng(0), []
    for rows in clump * rng.poisson(rate, (500, 28)):
        short.append(reach(np.flatnonzero(rows), rows[rows > 0]).possibly < 27)
    assert np.mean(short) <= 0.01


def test_without_an_end_a_look_is_final_unless_a_source_that_decides_lags():
    window = {"start": "2026-02-01"}
    result = analyse(log([500] * 4), window)
    assert decision(result) == "ship" and "counts as final" in result.verdicts[0].reason
    assert [decision(analyse(log([500] * days), window, log(FULL))) for days in (12, 13)] == [
        "keep_running",
        "ship",
    ]


def test_a_window_that_ends_within_a_day():
    orders = log([500] * 15)
    window = WINDOW | {"end": "2026-02-15T01:00:00", "timezone": "Asia/Tokyo"}
    assert decision(analyse(orders[orders["at"] < window["end"]], window)) == "ship"


def test_follow_leaves_out_units_that_the_logs_have_not_followed():
    users = USERS.assign(at=at(np.arange(N) / N * 10))
    result = analyse(log([500] * 10), {"follow": "4d"}, users=users)
    assert sum(result.units.values()) == (users["at"] <= at(6)).sum()
    assert row(result).control_value == pytest.approx(4 * 500 / N, rel=0.15)


def test_compare_follows_the_same_rule():
    served, outcomes, _ = interleaved(1_000)
    outcomes["time"] = at(np.random.default_rng(0).uniform(0.1, 10, len(outcomes)))

    def compare(rows=outcomes, **options):
        return undilute.compare(served, rows, "bought", "old", **options)

    assert decision(compare(end="2026-02-11")) == decision(compare()) != "keep_running"
    assert decision(compare(end="2026-02-15")) == "keep_running"
    assert decision(compare(end="2026-02-15", through="2026-02-14")) == decision(compare())
    assert decision(compare(outcomes.drop(columns="time"), end="2026-02-11")) == "keep_running"
    early = compare(as_of="2026-02-05")
    assert decision(early) == "keep_running"
    assert early.effects[0].effect == pytest.approx(
        compare(outcomes[outcomes["time"] < "2026-02-06"]).effects[0].effect
    )


def test_days_missing_within_the_window_are_named():
    holed = log([500] * 7 + [0, 12, 0] + [500] * 4)
    assert "2026-02-08, 2026-02-09, 2026-02-10" in message(analyse(holed), "source_has_gap")
    assert "source_has_gap" in codes(analyse(holed), "warning")
    assert "source_has_gap" not in codes(analyse(holed, through="2026-02-14"))


@pytest.mark.parametrize(
    "per_day,first",
    [
        (([500] * 5 + [0, 0]) * 2 + [500], 0),
        ([2, 0, 3, 1, 0, 0, 4, 3, 2, 0, 5, 1, 0, 2], 0),
        ([int(4_000 / 1.8**day) for day in range(14)], 0),
        ([int(4_000 / 1.8**day) for day in range(14)][::-1], 0),
        ([500] * 3 + [0] + [500] * 17, -7),
    ],
    ids=["weekends", "sparse", "dying away", "growing", "before the window"],
)
def test_days_that_were_not_due_are_no_gap(per_day, first):
    assert "source_has_gap" not in codes(analyse(log(per_day, first)))
