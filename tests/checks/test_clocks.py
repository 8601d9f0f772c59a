"""Times are read as written. What may lie on the wrong side of assignment is never history."""

import numpy as np
import pandas as pd
import pytest
from support import arms, at, codes, decision, message, row

import undilute
from undilute import UndiluteError

N = 4_000
RNG = np.random.default_rng(0)
USERS = pd.DataFrame({"user": range(N), "variant": arms(N), "at": at(RNG.uniform(1, 6, N))})
SECOND = pd.Timedelta(seconds=1)


def analyse(events, users=USERS, own=None, window=None, **keys):
    spec = {
        "assignments": {"table": "a", "unit": "user", "variant": "variant", "time": "at"} | (own or {}),
        "window": window or {"history": "7d"},
        "events": {"e": {"table": "e", "time": "at"} | keys},
        "metrics": {"y": {"events": "e", "sum": "amount"}},
        "trigger": {"events": "e", "when": "fired"} if "fired" in events else None,
    }
    return undilute.analyze(spec, {"a": users, "e": events})


@pytest.mark.parametrize(("step", "resolution"), [("D", "1d"), ("h", "1h"), ("15min", "15m"), ("min", "1m")])
@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"])
def test_one_exact_time_among_rounded_ones_is_never_silently_wrong(step, resolution, zone):
    events, window = (
        USERS.assign(at=USERS["at"].dt.floor(step), amount=3.0),
        {"history": "7d", "timezone": zone},
    )
    assert row(analyse(events, window=window), "raw").control_value == 3
    events.loc[0, "at"] = USERS["at"][0] + SECOND
    result = analyse(events, window=window)
    assert decision(result) == "invalid" and f'`resolution = "{resolution}"`' in message(
        result, "rounded_times"
    )
    assert row(analyse(events, window=window, resolution=resolution), "raw").control_value == 3


@pytest.mark.parametrize("units", [10, 199, 200])
def test_a_step_is_a_fact_however_few_the_rows(units):
    events = USERS[:units].assign(at=USERS["at"].dt.floor("h"), amount=3.0)
    assert row(analyse(events, USERS[:units]), "raw").control_value == 3


@pytest.mark.parametrize("billed", [20, 400, N])
def test_a_job_at_midnight_is_read_as_written(billed):
    visits = USERS.assign(at=USERS["at"] + SECOND, amount=0.0)
    bills = USERS[:billed].assign(at=USERS["at"].dt.floor("D") + pd.Timedelta(days=7), amount=30.0)
    result = analyse(pd.concat([visits, bills]), window={"follow": "7d"}, through="2026-02-20")
    found = row(result, "raw")
    assert found.control_value * found.control_units == pytest.approx(
        30 * (bills["variant"] == "control").sum()
    )
    assert not result.findings


@pytest.mark.parametrize(("dated", "severity"), [(39, "info"), (41, "invalid")])
def test_rows_on_either_side_are_neither_history_nor_outcome_until_declared(dated, severity):
    later, earlier = (USERS.assign(at=USERS["at"] + side * SECOND, amount=1.0) for side in (1, -9_000))
    doubtful = USERS[:dated].assign(at=USERS["at"].dt.floor("D"), amount=1.0)
    events = pd.concat([later, earlier.assign(amount=RNG.random(N)), doubtful])
    result, without = analyse(events), analyse(events[:-dated])
    assert codes(result, severity) == {"rounded_times"} and result.effects == without.effects
    assert not analyse(events, resolution="1s").findings


def test_a_rounded_time_is_not_taken_to_precede_the_trigger():
    met, next_day = USERS["user"] % 4 == 0, USERS["at"].dt.floor("D") + pd.Timedelta(days=1)
    triggers = USERS.assign(at=next_day + 40_001 * SECOND, fired=met, amount=RNG.random(N))
    orders = USERS[met].assign(at=next_day, fired=False, amount=lambda table: table["variant"] == "treatment")
    assert row(analyse(pd.concat([triggers, orders.astype({"amount": float})]))).effect == pytest.approx(
        0.25, abs=0.03
    )


def test_a_resolution_that_fits_no_time_is_refused():
    with pytest.raises(UndiluteError, match="resolution"):
        analyse(USERS.assign(at=USERS["at"].dt.floor("D") + pd.Timedelta(hours=2), amount=1), resolution="1d")


@pytest.mark.parametrize(("untimed", "severity"), [(39, "info"), (41, "invalid")])
def test_rows_without_a_time_do_not_stand_beside_a_verdict(untimed, severity):
    events = USERS.assign(amount=RNG.random(N).round())
    result = analyse(
        pd.concat([events.assign(amount=1), events[:untimed].assign(at=None, amount=1)]),
        window={"follow": None},
    )
    assert codes(result, severity) == {"missing_values"}


def logged_late(lags):
    """Half of the first requests trigger, and treatment adds 1 to those. Other triggers come at random."""
    rng, first = np.random.default_rng(1), USERS["user"] % 2 == 0
    requests = USERS.assign(fired=first, amount=1.0 * (first & (USERS["variant"] == "treatment")))
    others = USERS.assign(at=at(rng.uniform(-7, 7, N)), fired=True, amount=0.0)
    return pd.concat([requests, others]), USERS.assign(at=USERS["at"] + pd.to_timedelta(lags, "s"))


@pytest.mark.parametrize("longest", [0.01, 4, 60, 70, 130, 3_600, 6 * 3_600])
@pytest.mark.parametrize("shape", ["fixed", "uniform", "log-normal"])
def test_a_pile_of_triggers_is_counted_whole_or_names_lead(longest, shape):
    draws = {
        "fixed": np.ones(N),
        "uniform": RNG.random(N),
        "log-normal": np.minimum(RNG.lognormal(-3, 1, N), 1),
    }
    events, users = logged_late(longest * draws[shape])
    result = analyse(events, users)
    if decision(result) == "invalid":
        assert longest > 60 and "`lead`" in message(result, "trigger_before_assignment")
        result = analyse(events, users, {"lead": f"{longest + 1}s"})
    assert row(result, "raw").effect == pytest.approx(0.5, abs=0.03) and decision(result) == "ship"


def test_a_lead_of_zero_has_the_last_word_and_a_short_one_does_not():
    events, users = logged_late(np.full(N, 600))
    assert "trigger_before_assignment" not in codes(analyse(events, users, {"lead": "0s"}))
    assert "trigger_before_assignment" in codes(analyse(events, users, {"lead": "10s"}), "invalid")


@pytest.mark.parametrize("hours", [(0, 24), (9, 17), (12, 13)])
@pytest.mark.parametrize("first", [-7, 0])
def test_office_hours_and_the_start_of_a_log_are_no_pile(hours, first):
    rng = np.random.default_rng(0)
    users = USERS.assign(at=at(rng.uniform(*hours, N) / 24))
    day = rng.integers(first, 7, 20 * N) + rng.uniform(*hours, 20 * N) / 24
    events = pd.DataFrame(
        {"user": rng.integers(0, N, 20 * N), "at": at(day), "fired": rng.random(20 * N) < 0.3, "amount": 1}
    )
    assert "trigger_before_assignment" not in codes(analyse(events, users))
