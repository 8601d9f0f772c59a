"""Each unit's totals as they stood on every day, and in each half of the experiment."""

from datetime import date

from undilute.engines.sql import Stage, flag, nested, same, select, when
from undilute.metrics.windows import LIVE
from undilute.units.sql import events, render
from undilute.units.sql.units import Stages


class DayStages:
    """A unit's state changes only on days when it acts, so one row per change covers every day."""

    def __init__(self, stages: Stages, units: Stage, first_day: date, days: int) -> None:
        self.stages, self.units, self.first_day, self.days = stages, units, first_day, days
        self.plan, self.dialect = stages.plan, stages.dialect
        self.growing = {
            name: counted
            for source in self.plan.added
            for counted, name in source.columns.items()
            if source.log.clock and set(counted.parts) <= set(LIVE) and not counted.is_audit
        }
        self.trigger_is_timed = bool(
            self.plan.firing and self.plan.firing.clock and not self.plan.fires_in_one_row
        )
        self.daily = self._daily()

    def _day(self, microseconds: str) -> str:
        day = self.dialect.days_since(
            self.first_day, self.dialect.local_time(microseconds, self.plan.span.zone)
        )
        return f"CAST(GREATEST({day}, 0) AS INTEGER)"

    @property
    def _entry(self) -> str:
        """The day when a unit is first analysed: under `follow`, when its time has run out."""
        span = self.plan.span
        return self._day(f"(__since + {span.follow - 1 - span.clock_change})" if span.follow else "__since")

    def _merged(self, name: str, value: str) -> str:
        return f"{render.merging(self.growing[name].tally)}({value})"

    def _daily(self) -> Stage:
        missing = self.dialect.as_double("NULL")
        nothing = {name: "0" if counted.tally.adds else missing for name, counted in self.growing.items()}
        changes = [select({"__key": "__key", "__day": self._entry} | nothing, self.units)]
        if self.trigger_is_timed:
            day = {"__key": "__key", "__day": self._day("__first")}
            changes.append(select(day | nothing, self.units, "WHERE triggered = 1"))
        for placed, parts in zip(self.stages.placed, self.stages.parts, strict=True):
            values = {
                name: placed.tally(counted).only(events.within(counted, placed.source)).of_one_row()
                for counted, name in placed.source.columns.items()
                if name in self.growing
            }
            if values:
                columns = {name: render.value(column, self.dialect) for name, column in values.items()}
                day = {"__key": "__key", "__day": self._day("__time")}
                changes.append(select(day | nothing | columns, parts, "WHERE __left_out = 0 AND __era = 0"))
        sums = {name: self.dialect.as_double(self._merged(name, name)) for name in self.growing}
        sql = select(
            same("__key", "__day") | sums,
            nested("\nUNION ALL\n".join(changes), "changes"),
            "GROUP BY __key, __day",
        )
        about = "Totals per unit and day. Entering and triggering change a unit's state too."
        return Stage("_daily", about, sql, (self.units, *self.stages.parts), kept=True)

    def states(self) -> Stage:
        window = "PARTITION BY __key ORDER BY __day"
        running = {
            name: f"{self._merged(name, name)} OVER ({window} ROWS UNBOUNDED PRECEDING)"
            for name in self.growing
        }
        until = f"COALESCE(LEAD(__day) OVER ({window}), {self.days})"
        so_far = select({"__whose": "__key", "__day": "__day", "__until": until} | running, self.daily)
        added = (name for source in self.plan.added for name in source.columns.values())
        columns = same("__key", "__until", *self.stages.fixed_columns(with_ids=False), *added)
        columns |= {name: f"so_far.{name}" for name in self.growing} | {
            "__from": f"GREATEST(__day, {self._entry})"
        }
        if self.plan.firing:
            by_then = f"triggered = 1 AND {self._day('__first')} <= __day"
            columns["triggered"] = flag(by_then) if self.trigger_is_timed else "triggered"
        joined = f"{nested(so_far, 'so_far')} JOIN {self.units} ON __whose = __key"
        about = "The unit table as it stood from day __from until just before day __until."
        sql = select(columns, joined, f"WHERE {columns['__from']} < __until")
        return Stage("_states", about, sql, (self.daily, self.units), kept=True)

    def halves(self) -> tuple[Stage, list[dict[str, str]]]:
        names, sums = [{name: f"half{half}_{name}" for name in self.growing} for half in range(2)], {}
        for renamed, comparison in zip(names, ("<", ">="), strict=True):
            for name, counted in self.growing.items():
                own = when(f"__day {comparison} {self.days // 2}", name, "0" if counted.tally.adds else None)
                sums[renamed[name]] = self._merged(name, own)
        halves = nested(select({"__whose": "__key"} | sums, self.daily, "GROUP BY __key"), "halves")
        sql = select(same(f"{self.units}.*", *sums), f"{halves} JOIN {self.units} ON __whose = __key")
        return Stage("_halves", "Each half's own totals.", sql, (self.daily, self.units), kept=True), names
