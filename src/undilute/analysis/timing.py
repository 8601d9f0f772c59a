"""Findings about time: what falls outside the window, and what cannot be held to it."""

from undilute.analysis import variants
from undilute.analysis.prepared import Prepared
from undilute.records import Finding
from undilute.sql.assigned import Status


def audit(prepared: Prepared) -> list[Finding]:
    checks = _late, _unplanned, _follow_up, _early, _uncut
    return [finding for check in checks for finding in check(prepared)] + prepared.ending.findings


def _late(prepared: Prepared) -> list[Finding]:
    log, period = prepared.bound.assignments, prepared.plan.period
    if not log.clock or period.end is None or period.end != period.stop:
        return []
    [(late,)] = prepared.engine.fetch(f"SELECT COUNT(*) FROM {log.rows} WHERE __start >= {period.end}")
    message = f"{late:,} rows of the assignments come after the window's end, and are left out."
    return [Finding("late_assignments", "info", None, message)] if late else []


def _unplanned(prepared: Prepared) -> list[Finding]:
    units = int(prepared.census.by_status[Status.UNPLANNED].sum())
    message = f"{units:,} units entered before the first phase, or in an arm that their phase plans at 0"
    if variants.is_many(units, prepared.census.by_status.sum()):
        advice = "Correct `phases` or, if they are no part of this experiment, leave them out with `where`."
        return [Finding("unplanned_units", "invalid", None, f"{message}. {advice}")]
    return [Finding("unplanned_units", "info", None, f"{message}, and are left out.")] if units else []


def _early(prepared: Prepared) -> list[Finding]:
    period, first = prepared.plan.period, prepared.census.first_assigned
    if period.start is None or first is None or first + period.lead + period.led >= period.start:
        return []
    own = bool(prepared.bound.assignments.measures)
    message = "Some units were assigned before the window's start. Their events count from the start" + (
        ", but every row of the assignments counts. To cut those too, read them as [events]." if own else "."
    )
    return [Finding("early_assignments", "warning" if own else "info", None, message)]


def _follow_up(prepared: Prepared) -> list[Finding]:
    period, waiting = prepared.plan.period, prepared.census.by_status[Status.STILL_FOLLOWED].sum()
    message = (
        f"{waiting:,} units have not been followed for {prepared.experiment.window.follow}, and are left out."
    )
    if period.matured != period.stop:
        message += (
            f" The logs are complete through {prepared.ending.progress.through}; if they hold every row up "
            "to a later day, give that as their `through`."
        )
    return [Finding("incomplete_follow_up", "info", None, message)] if waiting else []


def _uncut(prepared: Prepared) -> list[Finding]:
    """Rows without a time cannot be held to the window. Only a `follow` makes it sure that they should be."""
    period, deciding, findings = prepared.plan.period, prepared.experiment.deciding, []
    if not prepared.bound.assignments.clock and period.start is None and period.stop is None:
        return []
    for log in (log for log in prepared.bound.events if not log.clock):
        message = f"[{log.key}] has no `time`, so all its rows count, whenever they happened."
        if period.follow and not log.through and any(one.name in deciding for one in log.measures):
            advice = (
                "To apply `follow`, name its time column. If it was applied in the export, give `through`."
            )
            findings.append(Finding("untimed_events", "invalid", None, f"{message} {advice}"))
        else:
            advice = "If it holds rows from outside the experiment, name its time column."
            findings.append(Finding("untimed_events", "info", None, f"{message} {advice}"))
    return findings
