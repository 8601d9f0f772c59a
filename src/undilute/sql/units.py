"""The unit table: one row per unit, with every total that any method needs."""

from dataclasses import dataclass, replace
from functools import cached_property

from undilute.sql import assigned, logs
from undilute.sql.assigned import ASSIGNED, Attribute, Period, Phases, Status
from undilute.sql.dialect import Dialect
from undilute.sql.events import TRIGGERED, Events, Firing
from undilute.sql.logs import Log, Measure
from undilute.sql.outcome import Outcome, Triggering
from undilute.sql.recipes import Scope
from undilute.sql.table import Stage, flag, same, select, when
from undilute.sql.tallies import LIVE, Part, Tally, tallies

UNITS = "_units"


@dataclass(frozen=True)
class UnitPlan:
    dialect: Dialect
    period: Period
    phases: Phases
    assignments: Log
    events: list[Log]
    attributes: list[Attribute]
    session_scope: bool
    one_row_each: bool  # the assignments need no grouping
    keeps_ids: bool  # random splits hash them, and nothing else needs them
    trusting: bool = False  # assume that no value is missing, and drop rows that say otherwise

    @cached_property
    def firing(self) -> Firing | None:
        log = next((log for log in (self.assignments, *self.events) if log.fired), None)
        return Firing(log, self.session_scope, log.is_assignments and self.one_row_each) if log else None

    @property
    def timed(self) -> bool:
        """Whether units have a moment of assignment."""
        return self.assignments.clock is not None or self.period.start is not None

    @property
    def scope(self) -> Scope:
        return "session" if self.firing and self.firing.by_session and not self.firing.one_row else "user"

    @cached_property
    def sources(self) -> list[Events]:
        """Assignments with several rows per unit are added up like any other events."""
        own = self.assignments
        grouped = [own] if not self.one_row_each and (own.measures or own.fired) else []
        return [
            Events(log, self.period, self.firing, self.timed, self.dialect.numbers_units)
            for whole in grouped + self.events
            for log in self._pieces_of(whole)
        ]

    def _pieces_of(self, log: Log) -> list[Log]:
        """Another source's trigger splits rows at its time but keeps sessions whole, so read them apart."""
        by_row = [measure for measure in log.measures if not measure.per_session]
        if not self.firing or log.fired or len(by_row) in (0, len(log.measures)):
            return [log]
        by_session = [measure for measure in log.measures if measure.per_session]
        return [replace(log, measures=by_row), replace(log, measures=by_session, stage=f"{log.stage}_whole")]

    @property
    def flat(self) -> list[Measure]:
        """Metrics that are read straight from each unit's one row."""
        return self.assignments.measures if self.one_row_each else []

    def flat_tallies(self, measure: Measure) -> dict[str, Tally]:
        """With no value missing, there are no gaps to count and a mean has no denominator."""
        needless = ("gaps", "bottom" if measure.kind == "mean" else "") if self.trusting else ()
        return {name: tally for name, tally in tallies(measure).items() if name not in needless}

    def assigning(self, arm: str) -> list[Stage]:
        log = self.assignments
        numbered = not log.unit or (self.dialect.numbers_units and bool(self.sources))
        key = self.dialect.row_id() if numbered else "__unit"
        own = self._own_columns() if self.one_row_each else None
        kept = bool(self.sources) or not self.one_row_each
        stages = [
            logs.rows(log, self.dialect, trusting=self.trusting),
            assigned.usable(log, self.period, arm),
        ]
        if self.firing and self.period.led:
            stages += assigned.leading_triggers(
                self.firing.log, self.dialect, self.period, one_row_each=self.one_row_each
            )
        attributes = list(map(self._finite, self.attributes))
        return stages + assigned.assigned(log, self.period, self.phases, attributes, own, key, kept=kept)

    def _finite(self, attribute: Attribute) -> Attribute:
        if self.trusting or not attribute.numeric:
            return attribute
        return replace(attribute, sql=when(self.dialect.finite(attribute.sql), attribute.sql))

    def _own_columns(self) -> dict[str, str]:
        fired = self.assignments.fired
        columns = {"__fired": flag(fired)} if fired else {}
        for measure in self.flat:
            for name, tally in self.flat_tallies(measure).items():
                as_it_is = self.trusting and tally.function == "SUM"
                columns[f"{measure.prefix}_{name}"] = tally.sql if as_it_is else tally.of_one_row()
        return columns

    def adding_up(self) -> list[Stage]:
        stages = [logs.rows(one.log, self.dialect) for one in self.sources if not one.log.is_assignments]
        if self.firing and self.firing.one_row and self.sources:
            first = {"__whose": "__key", "__first": "__since" if self.assignments.clock else "0"}
            stages.append(Stage(TRIGGERED, select(first, ASSIGNED, "WHERE __fired = 1")))
        stages += [stage for source in self.sources for stage in source.before_trigger()]
        return stages + [
            stage for source in self.sources for stage in (source.after_trigger(), source.added_up())
        ]

    def units(self) -> Stage:
        joins, columns = "", {"__key": f"{ASSIGNED}.__key"} | same(*self.fixed_columns)
        for source in self.sources:
            joins += f"\nLEFT JOIN {source.totals} ON {ASSIGNED}.__key = {source.totals}.__key"
            columns |= {
                name: self.dialect.as_double(f"COALESCE({name}, 0)") for name in source.distinct.values()
            }
        if self.firing and self.firing.one_row:
            columns |= {"triggered": "__fired"}
        elif self.firing:
            joins += f"\nLEFT JOIN {TRIGGERED} ON {ASSIGNED}.__key = __whose"
            columns |= {"triggered": flag("__whose IS NOT NULL"), "__first": "__first"}
        conditions = [f"__status = {int(Status.ANALYSED)}", *(self._completeness() if self.trusting else [])]
        return Stage(
            UNITS, select(columns, ASSIGNED + joins, f"WHERE {' AND '.join(conditions)}"), bool(self.sources)
        )

    @property
    def fixed_columns(self) -> list[str]:
        """The unit table's columns that do not come from events."""
        names = [
            "__arm",
            *(["__phase"] if self.phases.count > 1 else []),
            *(["__since"] if self.timed else []),
            *(["__unit"] if self.assignments.unit and self.keeps_ids else []),
        ]
        own = [f"{measure.prefix}_{name}" for measure in self.flat for name in self.flat_tallies(measure)]
        return [*names, *(attribute.name for attribute in self.attributes), *own]

    def _completeness(self) -> list[str]:
        numbers = [attribute.name for attribute in self.attributes if attribute.numeric]
        numbers += [f"{one.prefix}_top" for one in self.flat if one.kind in ("sum", "mean", "ratio")]
        return [f"{name} IS NOT NULL" for name in numbers]

    def outcome(self, metric: str, *, complete: bool = False) -> Outcome:
        """`complete` says that every unit has a value, so that a mean of one row needs no denominator."""
        for source in self.sources:
            for measure in source.log.measures:
                if measure.name == metric:
                    return self._added_outcome(source, measure)
        [measure] = [one for one in self.flat if one.name == metric]
        names = [name for name in self.flat_tallies(measure) if name != "gaps"]
        if complete and measure.kind == "mean" and not measure.where and not self.firing:
            return Outcome("sum", {Part.TOUCHED: f"{measure.prefix}_top"})
        split = {name: self._split_row(f"{measure.prefix}_{name}") for name in names}
        return Outcome(measure.kind, split["top"], split.get("bottom", {}))

    def _split_row(self, sql: str) -> dict[Part, str]:
        if not self.firing:
            return {Part.TOUCHED: sql}
        return {Part.TOUCHED: when("triggered = 1", sql, "0"), Part.BEFORE: when("triggered = 1", "0", sql)}

    def _added_outcome(self, source: Events, measure: Measure) -> Outcome:
        names = (f"{measure.prefix}_top", f"{measure.prefix}_bottom", f"{source.log.stage}_rows")
        top, bottom, rows = (by_part(source, name) for name in names)
        return Outcome(measure.kind, top, bottom, rows)

    @property
    def triggering(self) -> Triggering | None:
        if not self.firing:
            return None
        if self.firing.one_row:
            return Triggering(self._split_row(self.dialect.as_double("1")), "triggered")
        [source] = [source for source in self.sources if source.fires]
        return Triggering(by_part(source, "sessions"), source.distinct[source.columns["sessions_fired"]])

    def live_tallies(self, source: Events) -> dict[str, Tally]:
        """The source's columns that grow as the experiment runs."""
        growing = {name: tally for tally, name in source.distinct.items() if set(tally.parts) <= set(LIVE)}
        return {name: tally for name, tally in growing.items() if not name.endswith("_gaps")}


def by_part(source: Events, name: str) -> dict[Part, str]:
    wanted = {part: source.columns.get(f"{name}_{part.name.lower()}") for part in source.parts}
    return {part: source.distinct[tally] for part, tally in wanted.items() if tally}
