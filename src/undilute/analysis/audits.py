"""Findings about the data itself: what was left out, what was missing, and what should not be there."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from undilute.analysis import timing
from undilute.analysis.prepared import Prepared
from undilute.analysis.variants import MANY_UNITS
from undilute.errors import UndiluteError, listing
from undilute.records import Finding, Severity
from undilute.sources import clocks
from undilute.spec import values
from undilute.sql.assigned import USABLE, Status
from undilute.sql.events import Events
from undilute.sql.outcome import total
from undilute.sql.table import nested
from undilute.sql.tallies import LIVE, LeftOut, Part
from undilute.sql.units import by_part
from undilute.stats.moments import Array

# Past this share of a metric, rows that could not be placed in time can move the result.
_MUCH = 0.01


@dataclass(frozen=True)
class _Measured:
    gaps: int
    every: Array  # the sizes of the numerator and denominator
    live: Array  # the same, without history


@dataclass(frozen=True)
class _Sums:
    """Of the rows that count, or that are left out for one reason."""

    rows: int = 0
    live: int = 0
    by_measure: dict[str, _Measured] = field(default_factory=dict)


def audit(prepared: Prepared) -> list[Finding]:
    findings = [
        *prepared.findings,
        *prepared.variants.findings,
        *_multiple_variants(prepared),
        *timing.audit(prepared),
    ]
    findings += _identical_rows(prepared)
    for measure in prepared.plan.flat:
        findings += _gaps(prepared, measure.name, prepared.census.gaps.get(f"{measure.prefix}_gaps", 0))
    for source in prepared.plan.sources:
        findings += [one for one in _events(prepared, source) if one not in findings]
    return findings


def _multiple_variants(prepared: Prepared) -> list[Finding]:
    census, planned = prepared.census, prepared.variants.planned
    if not census.several:
        return []
    tied, share = census.by_status[Status.TIED].sum(), census.several / census.by_status.sum()
    # Those left out are the most active units, and come equally from arms of unequal size.
    invalid = share > MANY_UNITS or (tied and not np.allclose(planned, planned[0, 0]))
    kept = f"{census.several - tied:,} stay in their earliest"
    dropped = f", and {tied:,} with no earliest are left out" if tied else ""
    message = (
        f"{census.several:,} units ({share:.2%}) were seen in several variants: {kept}{dropped}. "
        "Check that assignment is sticky, and that `unit` is what was randomised. If a ramp or a new draw "
        "moved units between arms, keep only the rows of its last phase, with `where`."
    )
    return [Finding("multiple_variants", "invalid" if invalid else "warning", None, message)]


def unmatched_where(prepared: Prepared, name: str) -> list[Finding]:
    """Asked only of a metric that does not vary, since the answer may take a scan."""
    where = prepared.experiment.metrics[name].where
    for log in (prepared.bound.assignments, *prepared.bound.events):
        for measure in log.measures:
            if (
                measure.name == name
                and measure.where
                and not prepared.engine.any_row(log.table, measure.where)
            ):
                message = f"No row of [{log.key}] meets this metric's `where`, {where!r}. Check its spelling."
                return [Finding("where_matches_nothing", "warning", name, message)]
    return []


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
    sums = _sums(prepared, source)
    counted, rows = sums[LeftOut.NO], {reason: one.rows for reason, one in sums.items()}
    # At an early look, a rare source such as refunds may have nothing yet.
    too_early = prepared.plan.period.as_of is not None and len(prepared.plan.sources) > 1
    unplaced = rows[LeftOut.DOUBTFUL]
    if not (counted.live or unplaced or (too_early and rows[LeftOut.UNMATCHED] < sum(rows.values()))):
        raise UndiluteError(_nothing_counts(prepared, source, rows))
    findings = _left_out(prepared, source, sums)
    for name, own in counted.by_measure.items():
        findings += _gaps(prepared, name, own.gaps)
    if source.has_history and counted.rows == counted.live:
        message = (
            f"[{source.log.key}] has no event in any unit's history, so it cannot reduce variance. "
            "Export earlier events too."
        )
        findings.append(Finding("no_history", "warning", None, message))
    return findings


def _sums(prepared: Prepared, source: Events) -> dict[LeftOut, _Sums]:
    def summed(name: str, parts: Iterable[Part]) -> str:
        columns = {part: f"COALESCE({sql}, 0)" for part, sql in by_part(source, name).items()}
        return f"SUM(ABS({total(columns, parts)}))"

    columns = [summed(f"{source.log.stage}_rows", parts) for parts in (Part, LIVE)]
    for measure in source.log.measures:
        gaps = source.columns.get(f"{measure.prefix}_gaps")
        columns.append(f"SUM({source.distinct[gaps]})" if gaps else "0")
        columns += [summed(f"{measure.prefix}_{side}", Part) for side in ("top", "bottom")]
        columns += [summed(f"{measure.prefix}_{side}", LIVE) for side in ("top", "bottom")]
    sums = dict.fromkeys(LeftOut, _Sums())
    query = f"SELECT __left_out, {', '.join(columns)} FROM {source.totals} GROUP BY __left_out"
    for reason, rows, live, *rest in prepared.engine.fetch(query):
        by_measure = np.nan_to_num(np.array(rest, float)).reshape(-1, 5)
        measured = {
            measure.name: _Measured(int(own[0]), own[1:3], own[3:])
            for measure, own in zip(source.log.measures, by_measure, strict=True)
        }
        sums[LeftOut(reason)] = _Sums(int(rows), int(live), measured)
    return sums


def _left_out(prepared: Prepared, source: Events, sums: dict[LeftOut, _Sums]) -> list[Finding]:
    every, doubted = sum(one.rows for one in sums.values()), source.log.clock and source.log.clock.doubted
    step = values.spelled_duration(doubted[0]) if doubted else ""
    notes = {
        LeftOut.UNMATCHED: (
            "unmatched_events",
            "belong to no assigned unit, and are left out. That is normal if the log covers more than the "
            "experiment; otherwise check the ids.",
        ),
        LeftOut.REPEATED: ("duplicate_rows", "repeat an `id`, and count once."),
        LeftOut.UNTIMED: (
            "missing_values",
            "have no time, and are left out. Fix the logging or, if they do not matter, leave them out with "
            "the source's `where`.",
        ),
        LeftOut.DOUBTFUL: (
            "rounded_times",
            "come before their unit's assignment as written, but may come after it if their times were "
            f'rounded down. They are left out. Give the source `resolution = "{step}"` if they were rounded, '
            'or `resolution = "1s"` if they are exact.',
        ),
    }
    findings = []
    for reason, (code, meaning) in notes.items():
        if sums[reason].rows and not (source.log.is_assignments and reason != LeftOut.REPEATED):
            unplaced = reason in (LeftOut.UNTIMED, LeftOut.DOUBTFUL)
            severity = _severity(prepared, sums[reason], sums[LeftOut.NO]) if unplaced else "info"
            message = f"{sums[reason].rows:,} of {every:,} rows of [{source.log.key}] {meaning}"
            findings.append(Finding(code, severity, None, message))
    return findings


def _severity(prepared: Prepared, unplaced: _Sums, counted: _Sums) -> Severity:
    moved = [
        name
        for name, own in unplaced.by_measure.items()
        if name not in counted.by_measure or (own.every > _MUCH * counted.by_measure[name].live).any()
    ]
    if set(moved) & set(prepared.experiment.deciding):
        return "invalid"
    return "warning" if moved else "info"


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
