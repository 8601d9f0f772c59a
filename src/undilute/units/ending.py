"""Whether an experiment has ended: its deciding sources are complete through the window's last day.

The clock is never read, so a rerun gives the same verdict.
"""

from dataclasses import dataclass, field
from datetime import date, timedelta

import numpy as np

from undilute.metrics.windows import Span, earliest
from undilute.records import Progress
from undilute.spec import values
from undilute.spec.values import DAY, HOUR
from undilute.stats.moments import Array
lazy from undilute.sources.activity import Activity, as_date, day_start, local_days
lazy from undilute.stats import silence


@dataclass(frozen=True)
class Logged:
    """What is known of how far one source goes."""

    name: str
    activity: Activity | None  # None without times
    through: date | None
    decides: bool
    enrols: bool = False  # enrolment may close early, so its end says nothing of the other sources'


@dataclass(frozen=True)
class _Extent:
    """Moments, each just after a day."""

    active: int
    surely: int
    possibly: int


@dataclass(frozen=True)
class Ending:
    span: Span
    complete: int | None = None  # up to this moment, every deciding source that can tell has its rows
    waiting: str | None = None  # why it has not ended
    last_active: int | None = None  # just after the last day on which any source has its usual rows
    behind: list[tuple[Logged, date]] = field(default_factory=list)  # sources that stop before the others
    followed: int | None = None  # `complete`, less the hours that an export's last day lacks
    on_course: bool = False  # it waits only because the logs, all together, plainly stop before the end
    gaps: list[tuple[Logged, list[date]]] = field(default_factory=list)  # days that a source seems to lack

    @property
    def last_whole_day(self) -> date | None:
        return None if self.followed is None else values.day_of(self.followed, self.span.zone) - timedelta(1)

    @property
    def progress(self) -> Progress:
        through, end = (
            None if moment is None else values.day_of(moment - 1, self.span.zone)
            for moment in (self.complete, self.span.end)
        )
        left = max((end - through).days, 0) if end and through else None
        return Progress(str(through) if through else None, str(end) if end else None, left)


def find(sources: list[Logged], span: Span) -> Ending:
    extents = {one.name: extent for one in sources if (extent := _extent(one, span))}
    complete = {name: _settled(extent, sources, extents, span) for name, extent in extents.items()}
    deciding = [one for one in sources if one.decides]
    reached = earliest(*(complete.get(one.name) for one in deciding), span.as_of)
    # Without an end, the source that goes furthest shows how long the experiment ran. An export's last day
    # is partial, so another may fall one day short of it.
    last_active = max((extent.active for extent in extents.values()), default=None)
    needed = span.end or (last_active and last_active - DAY - HOUR)
    if needed is not None and span.as_of is not None:
        needed = min(needed, span.as_of)
    short = [one for one in sources if one.name in complete and needed and complete[one.name] < needed]
    furthest = max(complete.values(), default=0)
    behind = [one for one in short if not one.enrols and complete[one.name] < furthest]
    stops = [(one, _day(complete[one.name], span)) for one in behind]
    late = [one for one in short if one.decides and (span.end is not None or one.through is None)]
    untimed = [one for one in deciding if one.name not in complete and span.end is not None]
    cuts = (
        one.activity.cut_short(reached) for one in deciding if reached and one.activity and not one.through
    )
    waiting = _waiting(late, untimed, complete, span)
    plainly = all(extents[one.name].possibly < (span.end or 0) and one not in behind for one in late)
    followed, gaps = earliest(reached, *cuts), _gaps(sources, complete, span)
    return Ending(span, reached, waiting, last_active, stops, followed, plainly and not untimed, gaps)


def _gaps(sources: list[Logged], complete: dict[str, int], span: Span) -> list[tuple[Logged, list[date]]]:
    entries = (
        int(one.activity.starts[0])
        for one in sources
        if one.enrols and one.activity and len(one.activity.rows)
    )
    began, found = span.start or next(entries, None), []
    for one in sources:
        if one.activity and one.name in complete and not one.through and (one.decides or not one.enrols):
            days, rows = one.activity.by_day()
            ends = began or one.activity.starts[0], earliest(complete[one.name], span.stop)
            if missing := silence.gaps(days, rows, *local_days(np.array(ends), span.zone)).tolist():
                found.append((one, [as_date(day) for day in missing]))
    return found


def _extent(source: Logged, span: Span) -> _Extent | None:
    if source.through is not None:
        return _Extent(*[values.just_after(source.through, span.zone)] * 3)
    if source.activity is None or not len(source.activity.rows):
        return None
    # Where the window ends within a day, so do the days that are counted, or its last would look thin.
    offset = 0
    if span.end is not None:
        offset = span.end - values.instant(values.day_of(span.end, span.zone), span.zone)
    days, rows = source.activity.by_day(offset)
    whole = _reach(days, rows, span.zone, offset)
    if span.end is None or whole.active <= span.end:
        return whole
    # Rows from after the window must not hide a silence at the end of it.
    inside = days < local_days(np.array([span.end - offset]), span.zone)[0]
    own = _reach(days[inside], rows[inside], span.zone, offset) if inside.any() else whole
    return own if own.possibly < span.end else whole


def _reach(days: Array, rows: Array, zone: str, offset: int) -> _Extent:
    found = silence.reach(days, rows)
    ends = found.active, found.surely, found.possibly
    return _Extent(*(day_start(day + 1, zone) + offset for day in ends))


def _settled(own: _Extent, sources: list[Logged], extents: dict[str, _Extent], span: Span) -> int:
    """A source too sparse to tell takes the other sources' day, or `as_of`, as far as its silence allows."""
    clear = {name: extent.surely for name, extent in extents.items() if extent.surely == extent.possibly}
    others = [clear[one.name] for one in sources if one.name in clear and not one.enrols]
    moments = others or [*clear.values(), *filter(None, [span.as_of])]
    return min(max([own.surely, *moments]), own.possibly)


def _waiting(late: list[Logged], untimed: list[Logged], complete: dict[str, int], span: Span) -> str | None:
    if late:
        source = min(late, key=lambda one: complete[one.name])
        goal = "the other logs go on" if span.end is None else f"the last day is {_day(span.end, span)}"
        advice = "" if source.through else " If it holds every row up to a later day, give that as `through`."
        day = _day(complete[source.name], span)
        return f"{source.name} is complete only through {day}, and {goal}.{advice}"
    if span.as_of is not None and (span.end is None or span.as_of < span.end):
        return f"This is a look as of {_day(span.as_of, span)}, before the end."
    if untimed:
        return (
            f"{untimed[0].name} has no times to show that it reaches the last day. Once it does, give the "
            "day that it is complete up to as `through`."
        )
    return None


def _day(just_after: int, span: Span) -> date:
    return values.day_of(just_after - 1, span.zone)
