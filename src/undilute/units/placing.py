"""Where a row falls in its unit's time, or why it is left out. SQL and the kernel both run these columns."""

from dataclasses import dataclass
from functools import cached_property

from undilute.columns import ONE, ZERO, Column, constant, first_of, named, where
from undilute.metrics.kind import Tally
from undilute.metrics.windows import HISTORY, Part
from undilute.sources.logs import given_condition
from undilute.units.plan import ERA, FIRED, START, TIME, Counted, LeftOut, SourcePlan, UnitPlan

SESSION = named("__session", may_miss=True)
# Of its unit. A row of no unit has no status.
SINCE, STATUS, FIRST_TRIGGER = (named(name, may_miss=True) for name in ("__since", "__status", "__first"))
HIT = named("__hit", may_miss=True).present()  # the row's session fired in the trigger's source
NEXT_OPENED = named("__next_opened", may_miss=True)  # when the unit's next session began
# What `Placing` makes of those.
LEFT_OUT, PART = named("__left_out"), named("__part")
COUNTS = LEFT_OUT.equals(0)
CAN_TRIGGER = LEFT_OUT.is_in([0, int(LeftOut.EARLY), int(LeftOut.DOUBTFUL)])
TRIGGERS = FIRED & CAN_TRIGGER


@dataclass(frozen=True)
class Placing:
    plan: UnitPlan
    source: SourcePlan

    @property
    def latest(self) -> Column:
        clock = self.source.log.clock
        return named("__latest", may_miss=True) if clock and clock.doubted else TIME

    @cached_property
    def row_columns(self) -> dict[str, Column]:
        """What each row gets, once it knows its unit."""
        log, cuts = self.source.log, self.source.cuts
        # A row that may follow the assignment is never history.
        eras = {part: (TIME if cut else self.latest) >= SINCE + cut for part, cut in cuts.items()}
        has_history = len(eras) > 1
        columns = {"__left_out": first_of(self._reasons())}
        columns["__era"] = first_of(eras | {Part.OLDER: ONE}) if has_history else ZERO
        if log.fired:
            columns["__fired"] = given_condition(log.fired) & (eras[Part.TOUCHED] if has_history else ONE)
        return columns

    def _reasons(self) -> dict[LeftOut, Column]:
        log, span, cuts = self.source.log, self.plan.span, self.source.cuts
        reasons, outside = {LeftOut.UNMATCHED: ~STATUS.present()}, STATUS > 0
        if log.id:
            reasons[LeftOut.REPEATED] = given_condition("__repeat")
        if log.clock:
            reasons[LeftOut.UNTIMED] = ~TIME.present()
            outside |= ZERO if span.stop is None else TIME >= span.stop
        if cuts:
            if self.latest != TIME:
                reasons[LeftOut.DOUBTFUL] = STATUS.equals(0) & (TIME < SINCE) & (self.latest >= SINCE)
            outside |= ZERO if self.source.until is None else TIME >= SINCE + self.source.until
            outside |= TIME < SINCE + min(cuts.values())
        reasons[LeftOut.OUTSIDE] = outside
        if cuts and log.clock and not log.is_assignments:
            early = ZERO if span.start is None else TIME < span.start
            if span.after:
                early |= TIME < SINCE + (span.after + (span.clock_change if log.clock.daily else 0))
            reasons[LeftOut.EARLY] = early & (TIME >= SINCE)
        return reasons

    @property
    def gathered(self) -> Column:
        """The rows that are taken a session at a time. History's need be only for a metric of sessions."""
        return CAN_TRIGGER if self._measures_sessions else CAN_TRIGGER & ERA.equals(0)

    @property
    def _measures_sessions(self) -> bool:
        return any(measure.per_session for measure in self.source.log.measures)

    @property
    def apart(self) -> list[Column]:
        """What cuts a unit's session in pieces: the assignment, and a reason to leave some rows out."""
        if Part.OLDER not in self.source.cuts:
            return [LEFT_OUT]
        return [LEFT_OUT, ERA.equals(0) if self._measures_sessions else ERA]

    @property
    def alone(self) -> list[Column]:
        """What keeps apart the rows that have no session."""
        log, loose = self.source.log, self.gathered & ~SESSION.present()
        keys = [column for column, held in ((TIME, log.clock), (named("__fired"), log.fired)) if held]
        return [column.only(loose) for column in keys] if log.has_loose_rows else []

    @cached_property
    def session_columns(self) -> dict[str, Tally]:
        """A session is placed as a row is, by these."""
        log, columns = self.source.log, {"__era": Tally("min", ERA)}
        if log.fired:
            columns["__fired"] = Tally("max", named("__fired"))
        if log.clock:
            columns |= {"__start": Tally("min", START)}
            columns |= {one.inputs[0]: Tally("max", one) for one in (TIME, self.latest)}
        if self.waits_for_next_session:
            columns["__opened"] = Tally("min", TIME)
        return columns | {name: tally for tally, name in self._in_sessions.items()}

    @cached_property
    def _in_sessions(self) -> dict[Tally, str]:
        """Where rows are gathered into sessions, the name of each row tally's total in its session."""
        by_row = (one.tally for one in self.source.columns if not one.of_sessions)
        tallies = dict.fromkeys(by_row) if self.source.log.by_session else {}
        return {tally: f"__tally{place}" for place, tally in enumerate(tallies)}

    def tally(self, counted: Counted) -> Tally:
        """The same tally over sessions, where rows are gathered into them."""
        if counted.of_sessions or counted.tally not in self._in_sessions:
            return counted.tally
        total = named(self._in_sessions[counted.tally], may_miss=not counted.tally.adds)
        return Tally("sum" if counted.tally.adds else counted.tally.function, total)

    @property
    def _has_before(self) -> bool:
        """Whether a triggered unit's rows can be put in order with its trigger."""
        log, firing = self.source.log, self.plan.firing
        # A row of the assignments may hold outcomes from long after its time.
        return bool(log.clock and firing and firing.clock and (log.fired or not log.is_assignments))

    @property
    def waits_for_next_session(self) -> bool:
        """Treatment may decide whether the session under way goes on, so only a later one shows its end."""
        log = self.source.log
        return self._has_before and log.by_session and not (log.fired or self.source.shares_sessions)

    @cached_property
    def part(self) -> Column:
        """Split at the first trigger. Ties and doubts go to the part that treatment may have touched."""
        if self.plan.firing is None:
            return ERA
        earlier = self.latest < FIRST_TRIGGER if self._has_before else ZERO
        if self.source.shares_sessions:  # a triggered session counts whole, though its rows here come earlier
            earlier &= ~HIT
        if self.waits_for_next_session:
            earlier &= NEXT_OPENED < FIRST_TRIGGER
        if self.source.previous:
            earlier &= TIME >= named("__reached_before", may_miss=True)
        parts = {Part.BEFORE: ~FIRST_TRIGGER.present() | earlier}
        if Part.LATER in self.source.parts:
            parts[Part.LATER] = ~FIRED if self.source.log.fired else SESSION.present() & ~HIT
        return where(ERA > 0, ERA, first_of(parts))

    @property
    def rank(self) -> Column:
        """Of a unit's rows with one value, the lowest counts: the first, or in history the last.

        It is a whole number, with 7 less the part in its lowest three bits.
        """
        return (abs(TIME - SINCE) * 8 if self.source.cuts else ZERO) + (constant(7) - PART)

    def within(self, counted: Counted) -> Column:
        """The condition that a row is in the tally's parts."""
        if set(self.source.parts) <= set(counted.parts):
            return ONE
        if len(counted.parts) == 1:
            return PART.equals(int(counted.parts[0]))
        return ERA > 0 if counted.parts == HISTORY else ERA.equals(0)
