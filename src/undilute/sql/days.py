"""Each unit's totals as they stood on every day, and in each half of the experiment."""

from datetime import date

from undilute.sql.events import Events
from undilute.sql.table import Stage, flag, nested, same, select, when
from undilute.sql.units import UNITS, UnitPlan

DAILY, STATES, HALVES = "_daily", "_states", "_halves"


class DayPlan:
    """A unit's state changes only on days when it acts, so one row per change covers every day."""

    def __init__(self, plan: UnitPlan, first_day: date, days: int) -> None:
        self.plan, self.first_day, self.days = plan, first_day, days
        self.timed = [source for source in plan.sources if source.log.clock]
        self.growing = [name for source in self.timed for name in plan.live_tallies(source)]
        added = [
            name for source in plan.sources for name in source.distinct.values() if name not in self.growing
        ]
        self.fixed = [*plan.fixed_columns, *added]
        self.trigger_is_timed = bool(plan.firing and plan.firing.log.clock and not plan.firing.one_row)

    def _day(self, microseconds: str) -> str:
        dialect = self.plan.dialect
        day = dialect.days_since(self.first_day, dialect.local_time(microseconds, self.plan.period.zone))
        return f"CAST(GREATEST({day}, 0) AS INTEGER)"

    def stages(self) -> list[Stage]:
        return [self._daily(), self._states()]

    def _daily(self) -> Stage:
        """Totals per unit and day. Entering and triggering change a unit's state too."""
        nothing = dict.fromkeys(self.growing, "0")
        changes = [self._pieces(source, nothing) for source in self.timed]
        changes.append(select({"__key": "__key", "__day": self._entry} | nothing, UNITS))
        if self.trigger_is_timed:
            changes.append(
                select(
                    {"__key": "__key", "__day": self._day("__first")} | nothing, UNITS, "WHERE triggered = 1"
                )
            )
        sums = {name: self.plan.dialect.as_double(f"SUM({name})") for name in self.growing}
        source = nested("\nUNION ALL\n".join(changes), "changes")
        return Stage(DAILY, select(same("__key", "__day") | sums, source, "GROUP BY __key, __day"), kept=True)

    def _pieces(self, source: Events, nothing: dict[str, str]) -> str:
        values = {
            name: when(
                f"__part IN ({', '.join(str(int(part)) for part in tally.parts)})", tally.of_one_row(), "0"
            )
            for name, tally in self.plan.live_tallies(source).items()
        }
        columns = {"__key": "__key", "__day": self._day("__time")} | nothing | values
        return select(columns, source.parted, "WHERE __left_out = 0 AND __era = 0")

    @property
    def _entry(self) -> str:
        """The day when a unit is first analysed: under `follow`, when its time has run out."""
        follow = self.plan.period.follow
        return (
            self._day(f"(__since + {follow - 1 - self.plan.period.clock_change})" if follow else "__since")
            if self.plan.timed
            else "0"
        )

    def _states(self) -> Stage:
        """The unit table as it stood from day `__from` until just before day `__until`."""
        window = "PARTITION BY __key ORDER BY __day"
        running = {name: f"SUM({name}) OVER ({window} ROWS UNBOUNDED PRECEDING)" for name in self.growing}
        until = f"COALESCE(LEAD(__day) OVER ({window}), {self.days})"
        so_far = select({"__whose": "__key", "__day": "__day", "__until": until} | running, DAILY)
        columns = same("__key", *self.fixed) | {name: f"so_far.{name}" for name in self.growing}
        columns |= {"__from": f"GREATEST(__day, {self._entry})", **same("__until")}
        if self.plan.firing:
            by_then = f"triggered = 1 AND {self._day('__first')} <= __day"
            columns["triggered"] = flag(by_then) if self.trigger_is_timed else "triggered"
        source = f"{nested(so_far, 'so_far')} JOIN {UNITS} ON __whose = __key"
        return Stage(STATES, select(columns, source, f"WHERE {columns['__from']} < __until"), kept=True)

    def half_names(self, half: int) -> dict[str, str]:
        return {name: f"half{half}_{name}" for name in self.growing}

    def halves(self) -> Stage:
        sums = {
            renamed: f"SUM({when(f'__day {comparison} {self.days // 2}', name, '0')})"
            for half, comparison in enumerate(("<", ">="))
            for name, renamed in self.half_names(half).items()
        }
        halves = select({"__whose": "__key"} | sums, DAILY, "GROUP BY __key")
        columns = {f"{UNITS}.*": f"{UNITS}.*"} | same(*sums)
        return Stage(
            HALVES, select(columns, f"{nested(halves, 'halves')} JOIN {UNITS} ON __whose = __key"), kept=True
        )
