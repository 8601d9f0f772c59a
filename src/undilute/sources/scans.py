"""How little of a source of events needs scanning, for engines that bill by the scan."""

from dataclasses import replace
from datetime import date, timedelta

from undilute.metrics.kind import kind_of
from undilute.metrics.windows import Span, earliest
from undilute.sources.logs import Log
from undilute.sources.tables import TIMES, ColumnType, Needs, Period, Table
from undilute.spec import values
from undilute.spec.models import Experiment, Source
from undilute.spec.values import DAY
lazy from undilute.sources import activity
lazy from undilute.stats import silence

_MARGIN = 8  # days: for time zones, triggers before assignment, and seeing that the log goes on
_ONE_TABLE = 50  # metrics, for whose columns every engine has room
_USUAL = 35 * DAY  # whether a log has stalled is judged by its weeks before


def of_events(
    needs: Needs, experiment: Experiment, name: str, source: Source, table: Table, assignments: Log
) -> Needs:
    plain = _is_added_once(experiment, name) and _is_as_it_seems(experiment, source, table, assignments.table)
    period = _period(experiment, source, table.find(source.time), assignments) if source.time else None
    return replace(needs, period=period, two_scans=plain)


def _period(experiment: Experiment, source: Source, column: str, assignments: Log) -> Period:
    assert experiment.assignments is not None
    span, entries = Span.of(experiment.window, None), assignments.activity
    began = earliest(span.start, *(entries.starts[:1].tolist() if entries else []))
    first = None
    if began is not None and not source.id:  # an id's first row may be of any age
        before = (span.history or 0) + values.duration(experiment.assignments.lead or "0s")
        first = _day(began - max(before, _USUAL), -_MARGIN)
    stop = None if span.end is None else _day(span.end, _MARGIN)
    # While the experiment runs there is nothing later to leave out, or to go back for.
    return Period(column, first, stop if stop and stop <= date.today() else None)


def stops_short(log: Log, experiment: Experiment) -> bool:
    """Then only later rows can tell a sparse source from one that has stalled."""
    end, zone = Span.of(experiment.window, None).end, experiment.window.timezone
    if end is None or log.through or not (log.activity and len(log.activity.rows)):
        return False
    return activity.day_start(silence.reach(*log.activity.by_day()).surely + 1, zone) < end


def _day(moment: int, later: int) -> date | None:
    """Only in years that every engine has."""
    day = date(1970, 1, 1) + timedelta(min(max(moment // DAY + later, 0), 50_000))
    return day if 1973 < day.year < 2100 else None


def _is_added_once(experiment: Experiment, name: str) -> bool:
    analysis, metrics = (
        experiment.analysis,
        [one for one in experiment.metrics.values() if name in one.sources],
    )
    return not (
        (experiment.trigger and experiment.trigger.events == name)
        or analysis.daily
        or analysis.sequential
        or len(experiment.by_window) > 1
        or len(experiment.metrics) > _ONE_TABLE
        or any(one.per or kind_of(one).ordered or kind_of(one).keeps_rows for one in metrics)
    )


def _is_as_it_seems(experiment: Experiment, source: Source, table: Table, assignments: Table) -> bool:
    """Whether its types leave nothing to ask of its values."""

    def kind(own: Table, column: str | None) -> ColumnType | None:
        return own.columns[own.find(column)] if column else None

    assert experiment.assignments is not None
    unit = kind(assignments, experiment.assignments.unit)
    return (
        not (source.query or source.where or source.id or source.resolution)
        and unit == kind(table, source.unit) != "float"
        and kind(table, source.session) in (None, "integer")
        and kind(table, source.time) in (None, *TIMES)
    )
