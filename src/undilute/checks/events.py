"""Findings about the rows that metrics are made of: what was left out, missing or repeated."""

from collections.abc import Iterator

from undilute.errors import listing
from undilute.estimation.effects import Estimated, infinite
from undilute.methods.metric import MetricPlan
from undilute.metrics.kind import kind_of
from undilute.metrics.windows import Part
from undilute.records import Finding, Severity
from undilute.spec import values
from undilute.spelling import counted, left_out, verb
from undilute.units.building import Units
from undilute.units.census import RowCounts
from undilute.units.plan import LeftOut, SourcePlan
lazy from undilute.sources.ids import Placeholders

# Past this share of a metric, rows that could not be placed in time can move the result.
MUCH = 0.01


def audit(units: Units) -> list[Finding]:
    findings = [*_sources(units), *_identical_rows(units)]
    for source, counts in units.rows:
        findings += [one for one in _left_out(units, source, counts) if one not in findings]
    return [*findings, *_gaps(units)]


def placeholder_ids(found: Placeholders, place: str, key: str) -> Finding:
    rows = sum(found.rows.values())
    then = left_out(rows) if key == "unit" else f"{verb(rows, 'counts', 'count')} as having no `{key}`"
    message = (
        f"{counted(rows, 'row')} of {place} {verb(rows, 'has', 'have')} the placeholder "
        f"{listing(found.rows)} for an id, and {then}."
    )
    return Finding("placeholder_ids", "info", None, message)


def untimed_events(place: str, advice: str, severity: Severity = "info") -> Finding:
    message = f"{place} has no `time`, so all its rows count, whenever they happened. {advice}"
    return Finding("untimed_events", severity, None, message)


def missing_values(what: str, severity: Severity = "info", metric: str | None = None) -> Finding:
    return Finding("missing_values", severity, metric, what)


def rounded_times(rows: str, step: int, severity: Severity) -> Finding:
    message = (
        f"{rows} as written, but may come after it if times were rounded down. Such rows are left out. "
        f'Give the source `resolution = "{values.spelled_duration(step)}"` if they were rounded, or '
        '`resolution = "1s"` if they are exact.'
    )
    return Finding("rounded_times", severity, None, message)


def _deciding(units: Units) -> set[str]:
    """The metrics whose rows a verdict reads."""
    return set(units.experiment.measured(units.experiment.deciding))


def _sources(units: Units) -> Iterator[Finding]:
    plan, span = units.plan, units.plan.span
    for (source, key), found in plan.sources.placeholders.items():
        yield placeholder_ids(found, f"[{source}]", key)
    for logged, day in plan.ending.behind:
        message = (
            f"{logged.name} is complete only through {day}, so its metrics miss the later days. Export it "
            "again or, if it holds every row, give its `through`."
        )
        yield Finding("source_stops_early", "info" if logged.decides else "warning", None, message)
    for logged, days in plan.ending.gaps:
        named = ", ".join(map(str, days[:5])) + (f" and {len(days) - 5} more" if days[5:] else "")
        message = (
            f"{logged.name} has under a tenth of its usual rows on {named}, so its metrics miss those "
            "days. Export it again or, if it holds every row, give its `through`."
        )
        yield Finding("source_has_gap", "warning", None, message)
    for log in plan.sources.events if plan.timed or span.stop is not None else ():
        decides = any(one.name in _deciding(units) for one in log.measures)
        # Only a `follow` makes it sure that the rows should be held to a window.
        if not log.clock and span.follow and decides and not log.through:
            advice = (
                "To apply `follow`, name its time column. If it was applied in the export, give `through`."
            )
            yield untimed_events(f"[{log.key}]", advice, "invalid")
        elif not log.clock:
            yield untimed_events(
                f"[{log.key}]", "If it holds rows from outside the experiment, name its time column."
            )


def _identical_rows(units: Units) -> Iterator[Finding]:
    log = units.plan.assignments
    adding = [measure.name for measure in log.measures if measure.kind.counts_repeats]
    if adding and not (units.plan.one_row_each or log.id) and (repeats := units.identical_rows()):
        message = (
            f"{counted(repeats, 'row')} of the assignments {verb(repeats, 'repeats', 'repeat')} another "
            f"exactly, and {listing(adding)} counts "
            "them all. If they are not real, remove them or set the source's `id`."
        )
        yield Finding("duplicate_rows", "warning", None, message)


def _gaps(units: Units) -> Iterator[Finding]:
    schema = units.table.schema
    gaps = {name: column for name, column in schema.gaps.items() if not column.is_constant}
    for name, count in zip(gaps, units.table.totals([*gaps.values()]).values[0] if gaps else (), strict=True):
        metric = units.experiment.metrics[name]
        message = (
            f"{counted(count, 'session' if metric.per else 'row')} {verb(count, 'has', 'have')} no value for "
            f"{listing(metric.expressions)}. Such values {kind_of(metric).missing}. If they mean "
            "something else, say so with COALESCE or `where`."
        )
        if count:
            yield missing_values(message, metric=name)


def _left_out(units: Units, source: SourcePlan, counts: dict[LeftOut, RowCounts]) -> Iterator[Finding]:
    log, used, every = source.log, counts[LeftOut.NO], sum(one.rows for one in counts.values())
    whole = f"{counted(every, 'row')} of [{log.key}]"

    def said(reason: LeftOut, one: str, several: str) -> str:
        rows = counts[reason].rows
        return f"{rows:,} of {whole} {verb(rows, one, several)}"

    # At a peek, these may be units that are merely assigned later.
    if (rows := counts[LeftOut.UNMATCHED].rows) and not (log.is_assignments or units.plan.ending.waiting):
        message = (
            f"{said(LeftOut.UNMATCHED, 'belongs', 'belong')} to no assigned unit, and {left_out(rows)}. That "
            "is normal if the log covers more than the experiment; otherwise check the ids."
        )
        yield Finding("unmatched_events", "info", None, message)
    if counts[LeftOut.REPEATED].rows:
        message = f"{said(LeftOut.REPEATED, 'repeats', 'repeat')} an `id`. Each id counts once."
        yield Finding("duplicate_rows", "info", None, message)
    if rows := counts[LeftOut.UNTIMED].rows:
        message = (
            f"{said(LeftOut.UNTIMED, 'has', 'have')} no time, and {left_out(rows)}. Fix the logging or, if "
            "such rows do not matter, leave them out with the source's `where`."
        )
        yield missing_values(message, _severity(units, counts[LeftOut.UNTIMED], used))
    if counts[LeftOut.DOUBTFUL].rows and log.clock:
        early = said(LeftOut.DOUBTFUL, "comes before its", "come before their")
        severity = _severity(units, counts[LeftOut.DOUBTFUL], used)
        yield rounded_times(f"{early} unit's assignment", log.clock.doubted[0], severity)
    if Part.OLDER in source.parts and (log.measures or log.fired) and used.rows == used.live:
        message = (
            f"[{log.key}] has no event in any unit's history, so it cannot reduce variance. Export earlier "
            "events too."
        )
        yield Finding("no_history", "warning", None, message)


def _severity(units: Units, unplaced: RowCounts, used: RowCounts) -> Severity:
    moved = {
        name for name, (every, _) in unplaced.sizes.items() if (every > MUCH * used.sizes[name][1]).any()
    }
    if moved & _deciding(units):
        return "invalid"
    return "warning" if moved else "info"


def of_metric(units: Units, metric: MetricPlan, rows: list[Estimated]) -> Iterator[Finding]:
    if rows[0].summary is None:
        yield Finding("infinite_values", "warning", metric.name, infinite(metric))
    # Asked only of a metric that does not vary, since the answer may take a scan.
    elif all(row.effect.se is None for row in rows) and (unmet := units.unmet(metric.name)):
        what = f"this metric's `where`, {metric.spec.where!r}"
        if unmet.step:
            what = f"step {unmet.step} of this funnel"
        message = f"No row meets {what}. Check its spelling."
        yield Finding("where_matches_nothing", "warning", metric.name, message)
    if metric.spec.guardrail and metric.spec.sign * metric.spec.guardrail > 0:
        message = (
            f"A guardrail of {metric.spec.guardrail:+.2%} fails unless this metric improves, since "
            f"{metric.spec.better} "
            f'is better. To allow a loss that large, write "{-100 * metric.spec.guardrail:+g}%".'
        )
        yield Finding("guardrail_needs_a_gain", "warning", metric.name, message)
