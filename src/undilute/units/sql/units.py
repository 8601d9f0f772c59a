"""Every stage of a plan, down to the one with a row per analysed unit."""

from undilute.columns import Column
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, flag, in_order, nested, same, select
from undilute.sources import logs
from undilute.sources.logs import Measure
from undilute.units.plan import SourcePlan, UnitPlan
from undilute.units.sql import assigned, events, render
from undilute.units.sql.events import Placed
lazy from undilute.units.placing import COUNTS
lazy from undilute.units.sql.days import DayStages


class Stages:
    def __init__(self, plan: UnitPlan, dialect: Dialect, *, with_ids: bool = False) -> None:
        """Only random splits and buckets need the ids."""
        self.plan, self.dialect, self.with_ids = plan, dialect, with_ids
        self.usable = assigned.usable(
            plan.assignments, plan.variants, plan.span.stop, dialect, raw=plan.one_row_each
        )
        self.assigned = assigned.assigned(plan, self.usable, dialect)
        self.placed = [Placed(plan, one, self._rows(one), self.assigned, dialect) for one in plan.added]
        self.triggers = events.triggers(self.placed, plan, self.assigned)
        self.parts: list[Stage] = []
        self.totals: list[Stage] = []
        for placed in self.placed:
            step = placed.source.previous
            previous = self.totals[plan.added.index(step)] if step else None
            self.parts.append(events.parted(placed, self.triggers, previous))
            self.totals.append(events.totals(placed, self.parts[-1]))
        self.observed = {
            one.name: self._observed(placed, parts, one)
            for placed, parts in zip(self.placed, self.parts, strict=True)
            for one in placed.source.log.measures
            if one.kind.keeps_rows
        }
        self.days: dict[object, DayStages] = {}

    def _rows(self, source: SourcePlan) -> Stage:
        rows = self.usable if source.log.is_assignments else logs.rows(source.log, self.dialect)
        if not (source.previous and (where := source.log.measures[0].where)):
            return rows
        sql = f"SELECT * FROM {rows} WHERE {where}"
        return Stage(f"{source.log.stage}_met", "The rows that are this step of a funnel.", sql, (rows,))

    def _observed(self, placed: Placed, parts: Stage, measure: Measure) -> Stage:
        value = placed.source.observed(measure)
        columns = {"__key": "__key", "__value": placed.sql(value), "__part": "__part"}
        columns |= same("__time") if placed.source.log.clock else {}
        sql = select(columns, parts, f"WHERE {render.condition(COUNTS & value.present(), self.dialect)}")
        return Stage(
            f"_{measure.prefix}_values", "The values that a quantile is of.", sql, (parts,), kept=True
        )

    def with_values(self, units: Stage, metric: str) -> Stage:
        """Each of a quantile's values, beside its unit's columns."""
        values = self.observed[metric]
        own = same("__value", "__part", *(["__time"] if metric in self.plan.timed_metrics else []))
        owned = nested(select({"__owner": "__key"} | own, values), "owned")
        sql = select(same(f"{units}.*") | own, f"{owned} JOIN {units} ON __owner = __key")
        return Stage(f"_joined{len(in_order([units]))}", "Each value with its unit.", sql, (values, units))

    def with_counts(self, units: Stage, metric: str, conditions: dict[str, Column]) -> Stage:
        """The units, and how many of their values meet each condition."""
        rows = self.with_values(units, metric)
        sums = {name: f"SUM({render.value(one, self.dialect)})" for name, one in conditions.items()}
        counts = nested(select({"__counted": "__key"} | sums, rows, "GROUP BY __key"), "counts")
        columns = same(f"{units}.*") | {name: self.dialect.as_double(f"COALESCE({name}, 0)") for name in sums}
        sql, name = (
            select(columns, f"{units} LEFT JOIN {counts} ON __key = __counted"),
            f"_counted{len(in_order([units]))}",
        )
        return Stage(name, "Each unit's values above a quantile.", sql, (units, rows), kept=True)

    def fixed_columns(self) -> list[str]:
        """The unit table's columns that do not come from events."""
        optional = {"__since": self.plan.timed, "__phase": len(self.plan.phases) > 1}
        optional["__unit"] = self.with_ids and self.plan.assignments.unit is not None
        return ["__arm", *filter(optional.get, optional), *assigned.own_columns(self.plan)]

    def units(self) -> Stage:
        key, joined, inputs = f"{self.assigned}.__key", str(self.assigned), [self.assigned, *self.totals]
        columns = {"__key": key} | same(*self.fixed_columns())
        for source, totals in zip(self.plan.added, self.totals, strict=True):
            joined += f"\nLEFT JOIN {totals} ON {key} = {totals}.__key"
            for counted, name in source.columns.items():
                columns[name] = self.dialect.as_double(f"COALESCE({name}, 0)" if counted.tally.adds else name)
        if self.plan.fires_in_one_row:
            columns["triggered"] = "__fired"
        elif self.triggers:
            joined += f"\nLEFT JOIN {self.triggers.firsts} ON {key} = __whose"
            columns |= {"triggered": flag("__whose IS NOT NULL"), "__first": "__first"}
            inputs.append(self.triggers.firsts)
        sql = select(columns, joined, "WHERE __status = 0")
        if self.plan.unlisted:
            sql = self._with_unlisted(sql, list(columns))
        numbered = self.plan.unlisted or not (self.plan.assignments.unit or self.dialect.numbers_units)
        kept = bool(self.totals) or (bool(numbered) and self.with_ids)
        return Stage("_units", "One row per analysed unit.", sql, tuple(inputs), kept)

    def _with_unlisted(self, listed: str, names: list[str]) -> str:
        """The units that `totals` adds have no rows. Having no ids either, all are numbered afresh."""
        zeros = {
            name for one in self.plan.added for counted, name in one.columns.items() if counted.tally.adds
        }
        names = [name for name in names if name not in ("__key", "__unit")]
        some = [select(same(*names) | {"__listed": "1"}, nested(listed, "listed"))]
        for arm, units in enumerate(self.plan.unlisted):
            nothing = {name: "0" if name in zeros else "NULL" for name in names} | {"__arm": str(arm)}
            nothing |= {"__since": str(self.plan.span.start)} if self.plan.timed else {}
            some.append(select(nothing | {"__listed": "0"}, self.dialect.series(units)))
        return select(
            {"*": "*", "__key": self.dialect.row_id()}, nested("\nUNION ALL\n".join(some), "everyone")
        )
