"""From rows of events to totals per unit: place each row in time, find the first trigger, and add up."""

from dataclasses import dataclass
from functools import cached_property

from undilute.columns import Column
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, flag, grouped, nested, same, select, when
from undilute.sources import logs
from undilute.sources.logs import Measure
from undilute.units.plan import UnitPlan
from undilute.units.sql import render
lazy from undilute.units.placing import CAN_TRIGGER, LEFT_OUT, SESSION, TRIGGERS, Placing


@dataclass(frozen=True)
class Placed(Placing):
    """A source's rows or sessions, set against each unit's assignment."""

    rows: Stage
    assigned: Stage
    dialect: Dialect

    def sql(self, column: Column) -> str:
        return render.value(column, self.dialect)

    @cached_property
    def stage(self) -> Stage:
        log = self.source.log
        placed = self.placed(self.rows, f"{log.stage}_placed")
        return self._sessions(placed) if log.by_session else placed

    def placed(self, rows: Stage, name: str) -> Stage:
        columns = same("_row.*", "__key", *(["__since"] if self.source.cuts else []))
        columns |= {name: self.sql(one) for name, one in self.row_columns.items()}
        joined = f"{rows} AS _row LEFT JOIN {self.assigned} ON _row.__unit = {self.assigned}.__unit"
        about = "Each row with its unit's key, and whether it is history or why it is left out."
        return Stage(name, about, select(columns, joined, self.dialect.fence), (rows, self.assigned))

    def _sessions(self, placed: Stage) -> Stage:
        log, unit = self.source.log, when(render.condition(CAN_TRIGGER, self.dialect), "__key")
        keys = {"__key": unit, "__session": self.sql(SESSION.only(self.gathered))}
        keys |= same("__left_out")
        apart = (one for one in self.apart + self.alone if one != LEFT_OUT)
        keys |= {f"__apart{place}": self.sql(one) for place, one in enumerate(apart)}
        columns = {}
        for name, tally in self.session_columns.items():
            total = render.aggregate(tally, self.dialect)
            columns[name] = f"COALESCE({total}, 0)" if tally.function == "sum" else total
        for measure in (one for one in log.measures if one.per_session):
            columns |= {f"__{measure.prefix}_{place}": sql for place, sql in enumerate(measure.values)}
            if measure.where:
                columns[f"__{measure.prefix}_rows"] = f"COUNT({when(measure.where, '1')})"
        about = "A row per session. One that spans the assignment is cut there, and a loose row stands alone."
        sql = grouped(keys, columns, placed)
        return Stage(f"{log.stage}_sessions", about, sql, (placed,), kept=bool(log.fired))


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
        sql = select(first, assigned, "WHERE __fired = 1")
        return Triggers(Stage("_triggered", about, sql, (assigned,)), assigned)
    [own] = [one for one in placed if one.source.log.fired]
    first = {"__whose": "__key", "__first": "MIN(__start)" if plan.firing.clock else "0"}
    pieces, log = own.stage, own.source.log
    if not (log.by_session or log.is_assignments):  # few rows fire, and only those need placing
        pieces = own.placed(logs.fired_rows(log, own.dialect), f"{log.stage}_fired_placed")
    sql = select(first, pieces, f"WHERE {render.condition(TRIGGERS, own.dialect)}", "GROUP BY __key")
    return Triggers(Stage("_triggered", about, sql, (pieces,), kept=True), pieces)


def parted(placed: Placed, fired: Triggers | None, previous: Stage | None) -> Stage:
    """`previous` has the totals of a funnel's last step."""
    source, pieces = placed.source, placed.stage
    joined, inputs = str(pieces), [pieces]
    if placed.waits_for_next_session:
        unit = placed.dialect.partition("__key")
        order = f"PARTITION BY {unit}, __session IS NULL ORDER BY __opened, __time, __session"
        following = select({"*": "*", "__next_opened": placed.dialect.following("__opened", order)}, pieces)
        joined = nested(following, "ordered")
    columns = same("_ordered.*" if placed.waits_for_next_session else f"{pieces}.*")
    if fired:
        joined, inputs = f"{joined} LEFT JOIN {fired.firsts} ON __key = __whose", [*inputs, fired.firsts]
    if fired and source.shares_sessions:
        hits = {"__hit_key": "__key", "__hit": "__session"}
        hit = nested(select(hits, fired.pieces, "WHERE __fired = 1 AND __left_out = 0"), "hits")
        joined += f" LEFT JOIN {hit} ON __key = __hit_key AND __session = __hit"
        inputs = [*inputs, fired.pieces]
    if previous:
        reached = {name: placed.sql(one) for name, one in source.reached(source.log.measures[0]).items()}
        reached = {name: placed.dialect.as_double(sql) for name, sql in reached.items()}
        joined += (
            f" LEFT JOIN {nested(select({'__who': '__key'} | reached, previous), 'reached')} ON __key = __who"
        )
        columns, inputs = columns | same(*reached), [*inputs, previous]
    about = "Split at the first trigger. Ties and doubts go to part 0, which treatment may have touched."
    sql = select(columns | {"__part": placed.sql(placed.part)}, joined)
    if flags := {one.first_flag: _is_first(placed, one) for one in source.log.measures if one.label}:
        sql = select({"*": "*"} | flags, nested(sql, "parted"))
    return Stage(f"{source.log.stage}_parts", about, sql, tuple(inputs))


def _is_first(placed: Placed, measure: Measure) -> str:
    """Rows that are left out all pass for first, since any of them might have been."""
    value = when(measure.where, measure.label or "") if measure.where else measure.label
    unit, value = map(placed.dialect.partition, ("__key", value or ""))
    rows = f"PARTITION BY {unit}, __left_out, __era = 0, {value} ORDER BY {placed.sql(placed.rank)}"
    return flag(f"__left_out <> 0 OR row_number() OVER ({rows}) = 1")


def totals(placed: Placed, parts: Stage) -> Stage:
    source, dialect = placed.source, placed.dialect
    sums = {
        name: render.aggregate(placed.tally(counted).only(placed.within(counted)), dialect)
        for counted, name in source.columns.items()
    }
    keys = {"__key": when("__left_out = 0", "__key"), **same("__left_out")}
    sql = grouped(keys, sums, parts)
    if dialect.numbers_units:  # one key hashes faster than two, so the reasons take the negative numbers
        slot = {"__slot": when("__left_out = 0", "__key", "-__left_out")}
        keys = {"__key": when("__slot > 0", "__slot"), "__left_out": "GREATEST(-__slot, 0)"}
        sql = select(keys | same(*sums), nested(select(slot | sums, parts, "GROUP BY __slot"), "summed"))
    about = "A row per unit, and a row without a key for each reason to leave rows out."
    return Stage(f"{source.log.stage}_totals", about, sql, (parts,), kept=True)
