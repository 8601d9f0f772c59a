"""Every stage of a plan, down to the one with a row per analysed unit."""

from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, flag, same, select
from undilute.sources import logs
from undilute.units.plan import UnitPlan
from undilute.units.sql import assigned, events
from undilute.units.sql.events import Placed
lazy from undilute.units.sql.days import DayStages


class Stages:
    def __init__(self, plan: UnitPlan, dialect: Dialect) -> None:
        self.plan, self.dialect = plan, dialect
        self.usable = assigned.usable(
            plan.assignments, plan.variants, plan.span.stop, dialect, raw=plan.one_row_each
        )
        self.assigned = assigned.assigned(plan, self.usable, dialect)
        self.placed = [
            Placed(
                plan,
                one,
                self.usable if one.log.is_assignments else logs.rows(one.log, dialect),
                self.assigned,
                dialect,
            )
            for one in plan.added
        ]
        self.triggers = events.triggers(self.placed, plan, self.assigned)
        self.parts = [events.parted(placed, self.triggers) for placed in self.placed]
        self.totals = list(map(events.totals, self.placed, self.parts, strict=True))
        self.days: dict[object, DayStages] = {}

    def fixed_columns(self, *, with_ids: bool) -> list[str]:
        """The unit table's columns that do not come from events."""
        optional = {"__since": self.plan.timed, "__phase": len(self.plan.phases) > 1}
        optional["__unit"] = with_ids and self.plan.assignments.unit is not None
        return ["__arm", *filter(optional.get, optional), *assigned.own_columns(self.plan)]

    def units(self, *, with_ids: bool) -> Stage:
        """Only random splits need the ids."""
        key, joined, inputs = f"{self.assigned}.__key", str(self.assigned), [self.assigned, *self.totals]
        columns = {"__key": key} | same(*self.fixed_columns(with_ids=with_ids))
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
        return Stage("_units", "One row per analysed unit.", sql, tuple(inputs), kept=bool(self.totals))
