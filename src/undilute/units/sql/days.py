"""Each unit's totals as they stood on every day, and in each half of the experiment."""

from datetime import date

from undilute.engines.sql import Stage, flag, grouped, nested, same, select, when
from undilute.units.sql import render
from undilute.units.sql.units import Stages
from undilute.units.table import in_half


class DayStages:
    """A unit's state changes only on days when it acts, so one row per change covers every day."""

    def __init__(self, stages: Stages, units: Stage, first_day: date, days: int) -> None:
        self.stages, self.units, self.first_day, self.days = stages, units, first_day, days
        self.plan, self.dialect = stages.plan, stages.dialect
        self.growing = {name: one for source in self.plan.added for name, one in source.growing.items()}
        self.daily = self._daily()

    def _day(self, microseconds: str) -> str:
        day = self.dialect.days_since(
            self.first_day, self.dialect.local_time(microseconds, self.plan.span.zone)
        )
        return f"CAST(GREATEST({day}, 0) AS {self.dialect.integer})"

    @property
    def _entry(self) -> str:
        return self._day(render.value(self.plan.entry, self.dialect))

    def _merged(self, name: str, value: str) -> str:
        return f"{render.merging(self.growing[name].tally)}({value})"

    def _daily(self) -> Stage:
        missing = self.dialect.as_double("NULL")
        nothing = {
            name: self.dialect.as_double("0") if counted.tally.adds else missing
            for name, counted in self.growing.items()
        }
        changes = [select({"__key": "__key", "__day": self._entry} | nothing, self.units)]
        if self.plan.trigger_is_timed:
            day = {"__key": "__key", "__day": self._day("__first")}
            changes.append(select(day | nothing, self.units, "WHERE triggered = 1"))
        for placed, parts in zip(self.stages.placed, self.stages.parts, strict=True):
            values = {
                name: placed.tally(counted).only(placed.within(counted)).of_one_row()
                for counted, name in placed.source.columns.items()
                if name in self.growing
            }
            if values:
                columns = {name: self.dialect.as_double(placed.sql(one)) for name, one in values.items()}
                day = {"__key": "__key", "__day": self._day("__time")}
                changes.append(select(day | nothing | columns, parts, "WHERE __left_out = 0 AND __era = 0"))
        sums = {name: self.dialect.as_double(self._merged(name, name)) for name in self.growing}
        sql = grouped(same("__key", "__day"), sums, nested("\nUNION ALL\n".join(changes), "changes"))
        about = "Totals per unit and day. Entering and triggering change a unit's state too."
        return Stage("_daily", about, sql, (self.units, *self.stages.parts), kept=True)

    def states(self) -> Stage:
        window = f"PARTITION BY {self.dialect.partition('__key')} ORDER BY __day"
        running = {
            name: f"{self._merged(name, name)} OVER ({window} ROWS UNBOUNDED PRECEDING)"
            for name in self.growing
        }
        until = f"COALESCE({self.dialect.following('__day', window)}, {self.days})"
        so_far = select({"__whose": "__key", "__day": "__day", "__until": until} | running, self.daily)
        added = (name for source in self.plan.added for name in source.columns.values())
        columns = same("__key", "__until", *self.stages.fixed_columns(), *added)
        columns |= {name: f"_so_far.{name}" for name in self.growing} | {
            "__from": f"GREATEST(__day, {self._entry})"
        }
        if self.plan.firing:
            by_then = f"triggered = 1 AND {self._day('__first')} <= __day"
            columns["triggered"] = flag(by_then) if self.plan.trigger_is_timed else "triggered"
        joined = f"{nested(so_far, 'so_far')} JOIN {self.units} ON __whose = __key"
        about = "The unit table as it stood from day __from until just before day __until."
        sql = select(columns, joined, f"WHERE {columns['__from']} < __until")
        return Stage("_states", about, sql, (self.daily, self.units), kept=True)

    def halves(self) -> Stage:
        sums = {}
        for half, comparison in enumerate(("<", ">=")):
            for name, counted in self.growing.items():
                own = when(f"__day {comparison} {self.days // 2}", name, "0" if counted.tally.adds else None)
                sums[in_half(half, name)] = self._merged(name, own)
        halves = nested(select({"__whose": "__key"} | sums, self.daily, "GROUP BY __key"), "halves")
        sql = select(same(f"{self.units}.*", *sums), f"{halves} JOIN {self.units} ON __whose = __key")
        return Stage("_halves", "Each half's own totals.", sql, (self.daily, self.units), kept=True)


def day_stages(stages: Stages, units: Stage, first_day: date, days: int) -> DayStages:
    """The same ones each time, so that the engine keeps their totals once."""
    return stages.days.setdefault((units, first_day, days), DayStages(stages, units, first_day, days))
