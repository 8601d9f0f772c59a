"""Findings about the data itself: what was left out, what was missing, and what should not be there."""

import numpy as np

from undilute.analysis import clocks, timing, variants
from undilute.analysis.prepared import Prepared
from undilute.errors import UndiluteError, listing
from undilute.records import Finding, Severity
from undilute.sql.assigned import USABLE, Status
from undilute.sql.events import Events
from undilute.sql.outcome import total
from undilute.sql.table import nested, select
from undilute.sql.tallies import LIVE, LeftOut, Part
from undilute.sql.units import by_part

# Past this share, leaving units out or in their first variant can move the result.
MANY_UNITS = 0.01


def audit(prepared: Prepared) -> list[Finding]:
    findings = [*prepared.variants.findings, *_multiple_variants(prepared), *timing.audit(prepared)]
    findings += _identical_rows(prepared)
    for measure in prepared.plan.flat:
        findings += _gaps(prepared, measure.name, prepared.census.gaps.get(f"{measure.prefix}_gaps", 0))
    for source in prepared.plan.sources:
        findings += [one for one in _events(prepared, source) if one not in findings]
    return findings


def sample_ratio(prepared: Prepared) -> list[Finding]:
    assert prepared.experiment.assignments is not None
    assigned = prepared.census.by_status[[Status.ANALYSED, Status.STILL_FOLLOWED]].sum(0)
    return variants.sample_ratio(prepared.variants, assigned, prepared.experiment.assignments)


def _multiple_variants(prepared: Prepared) -> list[Finding]:
    census, planned = prepared.census, prepared.variants.planned
    if not census.several:
        return []
    tied, share = census.by_status[Status.TIED].sum(), census.several / census.by_status.sum()
    # Those left out are the most active units, and come equally from arms of unequal size.
    invalid = share > MANY_UNITS or (tied and not np.allclose(planned, planned[0]))
    kept = f"{census.several - tied:,} stay in their earliest"
    dropped = f", and {tied:,} with no earliest are left out" if tied else ""
    message = (
        f"{census.several:,} units ({share:.2%}) were seen in several variants: {kept}{dropped}. "
        "Check that assignment is sticky, and that `unit` is what was randomised."
    )
    return [Finding("multiple_variants", "invalid" if invalid else "warning", None, message)]


def _identical_rows(prepared: Prepared) -> list[Finding]:
    log = prepared.bound.assignments
    adding = [measure.name for measure in log.measures if measure.kind in ("sum", "count")]
    if prepared.plan.one_row_each or log.id or not adding:
        return []
    quote = prepared.engine.dialect.quote
    columns = ", ".join(quote(name) for name, kind in log.table.columns.items() if kind != "other")
    copies = f"SELECT COUNT(*) - 1 AS copies FROM {log.table.sql} AS source GROUP BY {columns}"
    [(repeats,)] = prepared.engine.fetch(f"SELECT SUM(copies) FROM {nested(copies, 'counted')}")
    message = (
        f"{int(repeats):,} rows of the assignments repeat another exactly, and {listing(adding)} counts "
        "them all. If they are not real, remove them or set the source's `id`."
    )
    return [Finding("duplicate_rows", "warning", None, message)] if repeats else []


def _gaps(prepared: Prepared, name: str, count: int) -> list[Finding]:
    metric = prepared.experiment.metrics[name]
    rule = {
        "sum": "count as 0",
        "any": "count as false",
        "mean": "are skipped",
        "ratio": "add 0 to both sides",
    }
    if not count:
        return []
    message = (
        f"{count:,} {'sessions' if metric.per else 'rows'} have no value for {listing(metric.expressions)}, "
        f"and {rule[metric.kind]}. If they mean something else, say so with COALESCE or `where`."
    )
    return [Finding("missing_values", "info", name, message)]


def _events(prepared: Prepared, source: Events) -> list[Finding]:
    rows = by_part(source, f"{source.log.stage}_rows")
    gaps = {
        m.name: source.distinct[t]
        for m in source.log.measures
        if (t := source.columns.get(f"{m.prefix}_gaps"))
    }
    counts = {"every": Part, "live": LIVE}
    sums = {
        name: f"SUM({total({p: f'COALESCE({sql}, 0)' for p, sql in rows.items()}, parts)})"
        for name, parts in counts.items()
    }
    sums |= {f"gaps{i}": f"SUM({sql})" for i, sql in enumerate(gaps.values())}
    fetched = prepared.engine.fetch(
        select({"__left_out": "__left_out"} | sums, source.totals, "GROUP BY __left_out")
    )
    by_reason = {row[0]: [int(value or 0) for value in row[1:]] for row in fetched}
    _, live, *missing = by_reason.get(LeftOut.NO, [0] * len(sums))
    left_out = {reason: by_reason.get(reason, [0])[0] for reason in LeftOut}
    # At an early look, a rare source such as refunds may have nothing yet.
    too_early = prepared.plan.period.as_of is not None and len(prepared.plan.sources) > 1
    if not live and not (too_early and left_out[LeftOut.UNMATCHED] < sum(left_out.values())):
        raise UndiluteError(_nothing_counts(prepared, source, left_out))
    findings = _left_out(source, left_out)
    for name, count in zip(gaps, missing, strict=True):
        findings += _gaps(prepared, name, count)
    if source.has_history and left_out[LeftOut.NO] == live:
        message = (
            f"[{source.log.key}] has no event in any unit's history, so it cannot reduce variance. "
            "Export earlier events too."
        )
        findings.append(Finding("no_history", "warning", None, message))
    return findings


def _left_out(source: Events, counts: dict[LeftOut, int]) -> list[Finding]:
    every = sum(counts.values())
    notes: dict[LeftOut, tuple[str, Severity, str]] = {
        LeftOut.UNMATCHED: (
            "unmatched_events",
            "info",
            "belong to no assigned unit, and are left out. That is normal if the log covers more than the "
            "experiment; otherwise check the ids.",
        ),
        LeftOut.REPEATED: ("duplicate_rows", "info", "repeat an `id`, and count once."),
        LeftOut.UNTIMED: (
            "missing_values",
            "warning",
            "have no time, and are left out. Fix the logging if they matter.",
        ),
    }
    return [
        Finding(code, severity, None, f"{counts[reason]:,} of {every:,} rows of [{source.log.key}] {meaning}")
        for reason, (code, severity, meaning) in notes.items()
        if counts[reason] and not (source.log.is_assignments and reason != LeftOut.REPEATED)
    ]


def _nothing_counts(prepared: Prepared, source: Events, counts: dict[LeftOut, int]) -> str:
    engine, log, period = prepared.engine, source.log, prepared.plan.period
    if not sum(counts.values()):
        return f"{log.key}: {log.table.name} has no rows."
    if counts[LeftOut.UNMATCHED] == sum(counts.values()) or not log.clock:
        theirs, ours = (
            listing(
                unit
                for (unit,) in engine.fetch(f"SELECT DISTINCT __unit FROM {rows} ORDER BY __unit LIMIT 3")
            )
            for rows in (log.rows, USABLE)
        )
        return (
            f"{log.key}: no event belongs to an assigned unit. Its ids look like {theirs}; "
            f"the assignments' like {ours}. Check `unit`."
        )
    first, last = (clocks.extreme(engine, log.table, log.clock, end) for end in ("MIN", "MAX"))
    since = prepared.census.first_assigned if period.start is None else period.start
    return (
        f"{log.key}: no event falls in the experiment. Events run from {clocks.spelled(first, period.zone)} "
        f"to {clocks.spelled(last, period.zone)}; the experiment from "
        f"{'the beginning' if since is None else clocks.spelled(since, period.zone)} to "
        f"{'the end of the logs' if period.stop is None else clocks.spelled(period.stop, period.zone)}. "
        "Check the window and its time zone."
    )
