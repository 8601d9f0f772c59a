"""What to add up for each unit, as data. The rules of time stand here, and an executor only applies them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Literal

from undilute.columns import NOTHING, ONE, ZERO, Column, named, where
from undilute.metrics.kind import Tallies, Tally, Totals
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import HISTORY, LIVE, Part, Parts, Span, earliest
from undilute.sources.logs import Log, Measure, given, given_condition
from undilute.sources.opening import Sources
from undilute.sources.variants import Variants
from undilute.spec.models import Experiment
from undilute.spec.values import SECOND
from undilute.units.ending import Ending

Scope = Literal["user", "session"]
# A pile this narrow is counted. A wider one may be a session that led up to the assignment, so the user says.
_COUNTED_PILE = 128 * SECOND
FIRED = named("__fired").equals(1)
# Of a row: the first and last moments at which it may have happened, and the history that it is in, or 0.
START, TIME = (named(name, may_miss=True) for name in ("__start", "__time"))
ERA = named("__era")
# When a unit reached a funnel's last step: in the experiment, certainly before its trigger, and in history.
REACHED = {"__reached": LIVE, "__reached_before": (Part.BEFORE,), "__reached_earlier": HISTORY}


class Status(IntEnum):
    """Of an assigned unit."""

    ANALYSED = 0
    TIED = 1  # in several variants, and no earliest
    STILL_FOLLOWED = 2
    UNPLANNED = 3  # entered before the first phase, or in an arm that its phase plans at 0


class LeftOut(IntEnum):
    """Why a row does not count."""

    NO = 0
    UNMATCHED = 1
    REPEATED = 2
    UNTIMED = 3
    OUTSIDE = 4
    EARLY = 5  # after assignment but before the window or `after`. It can still trigger.
    DOUBTFUL = 6  # before assignment as written, and after it if its time was rounded. It can trigger too.


@dataclass(frozen=True)
class Counted:
    """A column of the unit table: a tally over the rows, or the sessions, in some parts."""

    tally: Tally
    parts: Parts
    of_sessions: bool = False
    is_audit: bool = False  # no metric is made of it


@dataclass(frozen=True)
class SourcePlan:
    log: Log
    parts: Parts
    cuts: dict[Part, int]  # where each begins, from the unit's assignment, latest first
    until: int | None  # and where the unit's time ends
    shares_sessions: bool  # its session ids are matched with those of the trigger's source
    previous: SourcePlan | None = None  # of a funnel's later step, whose rows alone it reads

    def reached(self, measure: Measure) -> dict[str, Column]:
        """From the previous source's totals: when each unit reached the step before this measure."""
        assert self.previous is not None
        steps = (one for one in self.previous.log.measures if one.name == measure.name)
        prefix = next(one.prefix for one in steps if one.step == measure.step - 1)
        columns = {name: self.previous.column(f"{prefix}{name}") for name in REACHED}
        return {name: NOTHING if column == ZERO else column for name, column in columns.items()}

    @cached_property
    def _wanted(self) -> dict[str, Counted]:
        live, rows = tuple(part for part in self.parts if part in LIVE), Tally("count", ONE)
        wanted: dict[str, Counted] = {}
        for measure in self.log.measures:
            tallies, gaps = self._tallies(measure)
            for name, tally in zip(Tallies._fields, tallies, strict=True):
                if tally:
                    wanted |= {
                        _name(measure.prefix, name, part): Counted(tally, (part,), measure.per_session)
                        for part in self.parts
                    }
            if gaps:
                wanted[f"{measure.prefix}_gaps"] = Counted(gaps, live, measure.per_session, is_audit=True)
            for name, parts in REACHED.items() if measure.leads_on else ():
                if own := tuple(part for part in parts if part in self.parts):
                    first = Tally("min", START.only(self.among(measure)))
                    wanted[f"{measure.prefix}{name}"] = Counted(first, own, is_audit=True)
        wanted |= {_name(self.log.stage, "rows", part): Counted(rows, (part,)) for part in self.parts}
        if self.log.fired:
            wanted |= {
                _name("", "sessions", part): Counted(rows, (part,), self.log.by_session) for part in live
            }
            wanted["_sessions_fired"] = Counted(rows.only(FIRED), live, self.log.by_session)
        return wanted

    @cached_property
    def columns(self) -> dict[Counted, str]:
        """Equal tallies are computed once, under the first one's name."""
        return dict(reversed({counted: name for name, counted in reversed(self._wanted.items())}.items()))

    @property
    def growing(self) -> dict[str, Counted]:
        """The columns that change from day to day."""
        live = ((name, one) for one, name in self.columns.items() if set(one.parts) <= set(LIVE))
        return {name: one for name, one in live if self.log.clock and not one.is_audit}

    def column(self, name: str) -> Column:
        counted = self._wanted.get(name)
        return named(self.columns[counted], may_miss=not counted.tally.adds) if counted else ZERO

    def by_part(self, prefix: str, name: str) -> dict[Part, Column]:
        return {part: self.column(_name(prefix, name, part)) for part in self.parts}

    def among(self, measure: Measure) -> Column:
        """The rows, or sessions, that it reads."""
        if measure.per_session:
            has_rows = named(f"__{measure.prefix}_rows") > 0 if measure.where else ONE
            return named("__session", may_miss=True).present() & has_rows
        among = given_condition(measure.where)
        if self.previous:  # a row at the very time of the last step may have followed it
            now, _, earlier = (named(name, may_miss=True) for name in REACHED)
            among &= TIME >= where(ERA > 0, earlier, now)
        return among & named(measure.first_flag).equals(1) if measure.label else among

    def values(self, measure: Measure) -> list[Column]:
        if not measure.per_session:
            return list(map(given, measure.values))
        names = (f"__{measure.prefix}_{place}" for place in range(len(measure.values)))
        return [
            ONE if sql == "1" else named(name, may_miss=True)
            for sql, name in zip(measure.values, names, strict=True)
        ]

    def observed(self, measure: Measure) -> Column:
        """The value that a row gives to a quantile."""
        return self.values(measure)[0].only(self.among(measure))

    def _tallies(self, measure: Measure) -> tuple[Tallies, Tally | None]:
        return tallies_of(measure, self.values(measure), self.among(measure))

    def outcome(self, measure: Measure) -> Outcome:
        names = (measure.prefix, "amount"), (measure.prefix, "size"), (self.log.stage, "rows")
        columns = [self.by_part(*name) for name in names]
        parts = {part: Totals(*(column[part] for column in columns)) for part in self.parts}
        return Outcome(measure.kind, self._tallies(measure)[0], parts)


def _name(prefix: str, name: str, part: Part) -> str:
    return f"{prefix}_{name}_{part.name.lower()}"


def tallies_of(measure: Measure, values: list[Column], among: Column) -> tuple[Tallies, Tally | None]:
    """The metric's own tallies, and the count of its rows that lack a value."""
    amount, size = measure.kind.tallies(*values)
    complete = ONE
    for value in values:
        complete &= value.present()
    gaps = Tally("count", ONE.only(among & ~complete)) if measure.kind.missing and complete != ONE else None
    return Tallies(amount.only(among), size and size.only(among)), gaps


@dataclass(frozen=True)
class UnitPlan:
    sources: Sources
    variants: Variants
    span: Span
    phases: tuple[int, ...]  # when each starts; none if they are not declared
    ending: Ending
    one_row_each: bool  # the assignments need no grouping
    session_scope: bool
    lead: int  # treatment may begin this long before the assignment is logged
    found_pile: int  # how far before that triggers pile up
    metrics: tuple[str, ...]  # those that share its window
    unlisted: tuple[int, ...] = ()  # each arm's units that have no row, where `totals` says so

    @property
    def pile(self) -> int:
        """A trigger up to this long before `lead` is the unit's moment of assignment."""
        return self.found_pile if self.found_pile <= _COUNTED_PILE else 0

    @property
    def assignments(self) -> Log:
        return self.sources.assignments

    @property
    def timed(self) -> bool:
        """Whether units have a moment of assignment."""
        return self.assignments.clock is not None or self.span.start is not None

    @property
    def matured(self) -> int | None:
        """A unit whose `follow` runs past this is left out."""
        return earliest(self.span.stop, self.ending.followed)

    @property
    def entry(self) -> Column:
        """The moment from which a unit is analysed: under `follow`, when its time has run out."""
        span = self.span
        return named("__since") + (span.wait - 1 - span.clock_change if span.wait else 0)

    @property
    def timed_metrics(self) -> set[str]:
        return {one.name for source in self.added if source.log.clock for one in source.log.measures}

    @property
    def trigger_is_timed(self) -> bool:
        return bool(self.firing and self.firing.clock and not self.fires_in_one_row)

    @cached_property
    def firing(self) -> Log | None:
        return next((log for log in self.sources.logs if log.fired), None)

    @property
    def fires_in_one_row(self) -> bool:
        return self.firing is self.assignments and self.one_row_each

    @property
    def scope(self) -> Scope:
        return "session" if self.firing and self.session_scope and not self.fires_in_one_row else "user"

    @property
    def flat(self) -> list[Measure]:
        """Metrics that are read straight from each unit's one row."""
        return self.assignments.measures if self.one_row_each else []

    @cached_property
    def added(self) -> list[SourcePlan]:
        """The sources whose rows are added up. Assignments with several rows per unit are one."""
        own = self.assignments
        grouped = [own] if not self.one_row_each and (own.measures or own.fired) else []
        found = [self._source(log) for whole in grouped + self.sources.events for log in self._pieces(whole)]
        steps = [(one, log) for log in self.sources.events for one in log.measures if one.step > 1]
        for step, log in sorted(steps, key=lambda pair: pair[0].step):
            before = step.name, step.step - 1
            [previous] = [one for one in found if before in ((m.name, m.step) for m in one.log.measures)]
            alone = replace(log, measures=[step], fired=None, stage=f"_{step.prefix}__step")
            found.append(replace(self._source(alone), previous=previous))
        return found

    def _pieces(self, log: Log) -> list[Log]:
        """A source is read once for each way in which its metrics need its rows placed."""
        log = replace(log, measures=[one for one in log.measures if one.step <= 1])
        pieces: dict[str, list[Measure]] = {"": []} if log.fired or not log.measures else {}
        for measure in log.measures:
            pieces.setdefault(self._piece_of(measure, log), []).append(measure)
        return [
            replace(log, measures=some, stage=log.stage + name, fired=None if name else log.fired)
            for name, some in pieces.items()
        ]

    def _piece_of(self, measure: Measure, log: Log) -> str:
        if measure.per_session:  # another source's trigger splits rows at its time, but keeps sessions whole
            return "__whole" if self.firing and not log.fired else ""
        in_sessions = log.by_session and (bool(log.fired) or not self.firing)
        if measure.kind.ordered and (in_sessions or self.scope == "session"):
            return "__ordered"
        return "__apart" if measure.kind.keeps_rows and in_sessions else ""

    def _source(self, log: Log) -> SourcePlan:
        span, firing, cuts, until = self.span, self.firing, {}, None
        if log.clock and self.timed:
            cuts[Part.TOUCHED] = 0
            if span.history and not log.is_assignments:
                cuts |= {Part.RECENT: -(span.history // 4), Part.OLDER: -span.history}
            if span.follow:
                until = span.follow + (span.clock_change if log.clock.daily else 0)
        shares = bool(
            firing and not log.fired and not self.fires_in_one_row and log.session and firing.session
        )
        is_ordered = any(measure.kind.ordered for measure in log.measures)
        present = {
            Part.TOUCHED: True,
            Part.LATER: self.scope == "session" and (bool(log.fired) or shares) and not is_ordered,
            Part.BEFORE: firing is not None,
            **dict.fromkeys(HISTORY, Part.OLDER in cuts),
        }
        return SourcePlan(log, tuple(part for part in Part if present[part]), cuts, until, shares)

    @property
    def width(self) -> int:
        """About how many columns its widest stage has."""
        return (
            sum(len(one.columns) for one in self.added) + 2 * len(self.flat) + len([*self.sources.attributes])
        )

    def narrowed(self, experiment: Experiment, names: Sequence[str]) -> UnitPlan:
        """For some metrics of one window. Other sources stay for their history."""
        window = experiment.window_of(names[0])
        measured = experiment.measured(names)
        own, *events = (
            replace(log, measures=[one for one in log.measures if one.name in measured])
            for log in self.sources.logs
        )
        events = [log for log in events if log.measures or log.fired or (log.clock and self.span.history)]
        sources = replace(self.sources, assignments=own, events=events)
        span = replace(self.span, after=window.after, follow=window.follow)
        return replace(self, sources=sources, span=span, metrics=tuple(names))
