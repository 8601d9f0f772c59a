"""From rows of events to totals per unit: place each row in time, find the first trigger, and add up."""

from dataclasses import dataclass
from functools import cached_property

from undilute.columns import ONE, Column, named
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, flag, group_by, nested, same, select, when
from undilute.metrics.kind import Tally
from undilute.metrics.windows import Part
from undilute.units.plan import Counted, LeftOut, SourcePlan, UnitPlan
from undilute.units.sql import render
from undilute.units.sql.assigned import first_reason

_CAN_TRIGGER = f"__left_out IN (0, {int(LeftOut.EARLY)}, {int(LeftOut.DOUBTFUL)})"


@dataclass(frozen=True)
class Placed:
    """A source's rows or sessions, set against each unit's assignment."""

    plan: UnitPlan
    source: SourcePlan
    rows: Stage
    assigned: Stage
    dialect: Dialect

    @property
    def latest(self) -> str:
        clock = self.source.log.clock
        return "__latest" if clock and clock.doubted else "__time"

    @cached_property
    def stage(self) -> Stage:
        log, cuts = self.source.log, self.source.cuts
        # A row that may follow the assignment is never history.
        eras = {part: f"{'__time' if cut else self.latest} >= __since + {cut}" for part, cut in cuts.items()}
        columns = same("logged.*", "__key") | {"__left_out": first_reason(self._reasons())}
        columns["__era"] = first_reason(eras | {Part.OLDER: "TRUE"}) if len(eras) > 1 else "0"
        if log.fired:
            columns["__fired"] = flag(f"{log.fired} AND {eras[Part.TOUCHED]}" if len(eras) > 1 else log.fired)
        joined = f"{self.rows} AS logged LEFT JOIN {self.assigned} ON logged.__unit = {self.assigned}.__unit"
        about = "Each row with its unit's key, and whether it is history or why it is left out."
        placed = Stage(f"{log.stage}_placed", about, select(columns, joined), (self.rows, self.assigned))
        return self._sessions(placed) if log.by_session else placed

    def _reasons(self) -> dict[LeftOut, str]:
        log, span, cuts = self.source.log, self.plan.span, self.source.cuts
        reasons, outside = {LeftOut.UNMATCHED: "__status IS NULL"}, ["__status <> 0"]
        if log.id:
            reasons[LeftOut.REPEATED] = "__repeat"
        if log.clock:
            reasons[LeftOut.UNTIMED] = "__time IS NULL"
            outside += [] if span.stop is None else [f"__time >= {span.stop}"]
        if cuts:
            if self.latest != "__time":
                reasons[LeftOut.DOUBTFUL] = "__status = 0 AND __time < __since AND __latest >= __since"
            outside += [] if self.source.until is None else [f"__time >= __since + {self.source.until}"]
            outside.append(f"__time < __since + {min(cuts.values())}")
        reasons[LeftOut.OUTSIDE] = " OR ".join(outside)
        if cuts and span.start is not None and not log.is_assignments:
            reasons[LeftOut.EARLY] = f"__time < {span.start} AND __time >= __since"
        return reasons

    @cached_property
    def in_sessions(self) -> dict[Tally, str]:
        """Where rows are grouped into sessions, the name of each row tally's total in its session."""
        by_row = (
            one.tally for one in self.source.columns if self.source.log.by_session and not one.of_sessions
        )
        return {tally: f"__tally{place}" for place, tally in enumerate(dict.fromkeys(by_row))}

    def _sessions(self, placed: Stage) -> Stage:
        log = self.source.log
        keys = {name: when(_CAN_TRIGGER, name) for name in ("__key", "__session")} | same("__left_out")
        apart = ["(__era = 0)"] if Part.OLDER in self.source.cuts else []
        if log.has_loose_rows:
            alone = [name for name, held in (("__time", log.clock), ("__fired", log.fired)) if held]
            apart += [when(f"{_CAN_TRIGGER} AND __session IS NULL", name) for name in alone]
        columns = keys | {"__era": "MIN(__era)"} | ({"__fired": "MAX(__fired)"} if log.fired else {})
        if log.clock:
            columns |= {
                "__start": "MIN(__start)",
                "__time": "MAX(__time)",
                self.latest: f"MAX({self.latest})",
            }
            columns |= {"__opened": "MIN(__time)"} if self.plan.firing and not log.fired else {}
        columns |= {name: render.aggregate(tally, self.dialect) for tally, name in self.in_sessions.items()}
        for measure in (one for one in log.measures if one.per_session):
            columns |= {f"__{measure.prefix}_{place}": sql for place, sql in enumerate(measure.values)}
            if measure.where:
                columns[f"__{measure.prefix}_rows"] = f"COUNT({when(measure.where, '1')})"
        about = "A row per session. One that spans the assignment is cut there, and a loose row stands alone."
        sql = select(columns, placed, group_by([*keys.values(), *apart]))
        return Stage(f"{log.stage}_sessions", about, sql, (placed,), kept=bool(log.fired))

    def tally(self, counted: Counted) -> Tally:
        """The same tally, over this stage's rows."""
        if counted.of_sessions or counted.tally not in self.in_sessions:
            return counted.tally
        total = named(self.in_sessions[counted.tally], may_miss=True)
        return Tally("sum" if counted.tally.adds else counted.tally.function, total)


@dataclass(frozen=True)
class Triggers:
    firsts: Stage  # of each unit that triggers
    pieces: Stage  # the rows or sessions that fire


def triggers(placed: list[Placed], plan: UnitPlan, assigned: Stage) -> Triggers | None:
    about = "When each unit first triggers."
    if plan.firing is None:
        return None
    if plan.fires_in_one_row:
        first = {"__whose": "__key", "__first": "__since" if plan.firing.clock else "0"}
        return Triggers(
            Stage("_triggered", about, select(first, assigned, "WHERE __fired = 1"), (assigned,)), assigned
        )
    [pieces] = [one.stage for one in placed if one.source.log.fired]
    first = {"__whose": "__key", "__first": "MIN(__start)" if plan.firing.clock else "0"}
    sql = select(first, pieces, f"WHERE __fired = 1 AND {_CAN_TRIGGER}", "GROUP BY __key")
    return Triggers(Stage("_triggered", about, sql, (pieces,), kept=True), pieces)


def parted(placed: Placed, fired: Triggers | None) -> Stage:
    source, pieces = placed.source, placed.stage
    joined, inputs, part = str(pieces), [pieces], "__era"
    if fired:
        joined, inputs = f"{joined} LEFT JOIN {fired.firsts} ON __key = __whose", [*inputs, fired.firsts]
        if source.shares_sessions:
            hits = {"__hit_key": "__key", "__hit": "__session"}
            hit = nested(select(hits, fired.pieces, "WHERE __fired = 1 AND __left_out = 0"), "hits")
            joined += f" LEFT JOIN {hit} ON __key = __hit_key AND __session = __hit"
            inputs = [*inputs, fired.pieces]
        parts = {Part.BEFORE: _before(placed)}
        if Part.LATER in source.parts:
            parts[Part.LATER] = (
                "__fired = 0" if source.log.fired else "__session IS NOT NULL AND __hit IS NULL"
            )
        part = when("__era > 0", "__era", first_reason(parts))
    about = "Split at the first trigger. Ties and doubts go to part 0, which treatment may have touched."
    sql = select(same(f"{pieces}.*") | {"__part": part}, joined)
    return Stage(f"{source.log.stage}_parts", about, sql, tuple(inputs))


def _before(placed: Placed) -> str:
    """The condition that a row certainly precedes its unit's first trigger."""
    log, firing = placed.source.log, placed.plan.firing
    # A row of the assignments may hold outcomes from long after its time.
    if not (log.clock and firing and firing.clock and (log.fired or not log.is_assignments)):
        return "__whose IS NULL"
    earlier = f"{placed.latest} < __first"
    if placed.source.shares_sessions:  # a triggered session counts whole, though its rows here come earlier
        earlier += " AND __hit IS NULL"
    elif log.by_session and not log.fired:
        # Treatment may decide whether the session under way goes on, so only a later one shows its end.
        order = "PARTITION BY __key, __session IS NULL ORDER BY __opened, __time, __session"
        earlier += f" AND LEAD(__opened) OVER ({order}) < __first"
    return f"__whose IS NULL OR ({earlier})"


def within(counted: Counted, source: SourcePlan) -> Column:
    """The condition that a row is in the tally's parts."""
    part = named("__part")
    if set(source.parts) <= set(counted.parts):
        return ONE
    return (
        part.equals(int(counted.parts[0])) if len(counted.parts) == 1 else part < int(max(counted.parts)) + 1
    )


def totals(placed: Placed, parts: Stage) -> Stage:
    source, dialect = placed.source, placed.dialect
    sums = {
        name: render.aggregate(placed.tally(counted).only(within(counted, source)), dialect)
        for counted, name in source.columns.items()
    }
    keys = {"__key": when("__left_out = 0", "__key"), **same("__left_out")}
    sql = select(keys | sums, parts, group_by(list(keys.values())))
    if dialect.numbers_units:  # one key hashes faster than two, so the reasons take the negative numbers
        summed = select(
            {"__slot": when("__left_out = 0", "__key", "-__left_out")} | sums, parts, "GROUP BY __slot"
        )
        keys = {"__key": when("__slot > 0", "__slot"), "__left_out": "GREATEST(-__slot, 0)"}
        sql = select(keys | same(*sums), nested(summed, "summed"))
    about = "A row per unit, and a row without a key for each reason to leave rows out."
    return Stage(f"{source.log.stage}_totals", about, sql, (parts,), kept=True)
