"""Findings about time: what falls outside the window, and what the logs do not reach."""

from undilute.analysis import clocks
from undilute.analysis.prepared import Prepared
from undilute.records import Finding
from undilute.spec import values
from undilute.sql.assigned import ASSIGNED, LEAD, Status
from undilute.sql.events import Events
from undilute.sql.outcome import total
from undilute.sql.tallies import LIVE
from undilute.sql.units import UNITS, by_part

_MANY_ROWS = 30
_LONG_WEEKEND = 3.5 * values.DAY


def audit(prepared: Prepared) -> list[Finding]:
    checks = _late, _follow_up, _early, _lead, _stale, _uncut
    return [finding for check in checks for finding in check(prepared)]


def _late(prepared: Prepared) -> list[Finding]:
    log, period = prepared.bound.assignments, prepared.plan.period
    if not log.clock or period.end is None or period.end != period.stop:
        return []
    [(late,)] = prepared.engine.fetch(f"SELECT COUNT(*) FROM {log.rows} WHERE __start >= {period.end}")
    message = f"{late:,} rows of the assignments come after the window's end, and are left out."
    return [Finding("late_assignments", "info", None, message)] if late else []


def _early(prepared: Prepared) -> list[Finding]:
    start, first = prepared.plan.period.start, prepared.census.first_assigned
    if start is None or first is None or first + LEAD * prepared.plan.led >= start:
        return []
    own = bool(prepared.bound.assignments.measures)
    message = "Some units were assigned before the window's start. Their events count from the start" + (
        ", but every row of the assignments counts. To cut those too, read them as [events]." if own else "."
    )
    return [Finding("early_assignments", "warning" if own else "info", None, message)]


def _lead(prepared: Prepared) -> list[Finding]:
    message = (
        "Many triggers are logged just before their unit's assignment, as if by the same request. "
        "Those units' events count from that trigger."
    )
    return [Finding("trigger_before_assignment", "info", None, message)] if prepared.plan.led else []


def _stale(prepared: Prepared) -> list[Finding]:
    """Sources that stop days before the others, though at their pace they would have had many more rows."""
    plan, census, findings = prepared.plan, prepared.census, []
    timed = {one.log.key: one for one in plan.sources if one.log.clock and not one.log.is_assignments}
    if census.first_assigned is None or len(timed) + bool(plan.assignments.clock) < 2:
        return []
    since = census.first_assigned
    followed = plan.period.follow and (census.last_assigned or 0) + plan.period.follow
    needed = min(filter(None, (prepared.latest, plan.period.stop, followed)), default=since)
    for key, source in timed.items():
        last = prepared.last_times[key] or since
        if not (source.log.measures and since < last < needed - _LONG_WEEKEND):
            continue
        if _live_rows(prepared, source) * (needed - last) / (last - since) > _MANY_ROWS:
            message = (
                f"[{key}] stops at {clocks.spelled(last, plan.period.zone)}, so its metrics miss the last "
                f"{(needed - last) // values.DAY} days that the other logs cover. Export it again, or set "
                "`as_of` to its last day."
            )
            findings.append(Finding("source_stops_early", "warning", None, message))
    return findings


def _live_rows(prepared: Prepared, source: Events) -> float:
    rows = total(by_part(source, f"{source.log.stage}_rows"), LIVE)
    return float(prepared.engine.fetch(f"SELECT SUM({rows}) FROM {UNITS}")[0][0])


def _follow_up(prepared: Prepared) -> list[Finding]:
    period, follow = prepared.plan.period, prepared.experiment.window.follow
    messages = []
    if waiting := prepared.census.by_status[Status.STILL_FOLLOWED].sum():
        messages.append(
            f"{waiting:,} units have not yet been followed for {follow}, and are left out. "
            "Wait to count them."
        )
    if period.follow and prepared.latest is not None:
        logged = values.end_of_day(prepared.latest, period.zone) + period.clock_change
        if (prepared.census.last_assigned or 0) + period.follow > logged:
            cut_short = f"__status = {int(Status.ANALYSED)} AND __since + {period.follow} > {logged}"
            [(units,)] = prepared.engine.fetch(f"SELECT COUNT(*) FROM {ASSIGNED} WHERE {cut_short}")
            messages.append(
                f"The logs stop before {units:,} units have been followed for {follow}. They are counted as "
                "they stand; set `as_of` to the logs' last day to leave them out."
            )
    return [Finding("incomplete_follow_up", "warning", None, message) for message in messages]


def _uncut(prepared: Prepared) -> list[Finding]:
    """Rows without a time cannot be held to the window."""
    period = prepared.plan.period
    timed = prepared.bound.assignments.clock or any(at is not None for at in (period.start, period.stop))
    return [
        Finding(
            "untimed_events",
            "warning",
            None,
            f"[{log.key}] has no `time`, so all its rows count, whenever they happened. "
            "Name its time column.",
        )
        for log in prepared.bound.events
        if timed and not log.clock
    ]
