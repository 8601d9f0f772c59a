"""From rows of events to totals per unit: place each row in time, find the first trigger, and add up."""

from dataclasses import dataclass, replace
from functools import cached_property

from undilute.sql.assigned import ASSIGNED, USABLE, Period, Status
from undilute.sql.logs import Log, Measure
from undilute.sql.table import Stage, flag, group_by, nested, same, select, when
from undilute.sql.tallies import HISTORY, LIVE, LeftOut, Part, Tally, tallies

TRIGGERED = "_triggered"
_CAN_TRIGGER = f"__left_out IN (0, {int(LeftOut.EARLY)}, {int(LeftOut.DOUBTFUL)})"


@dataclass(frozen=True)
class Firing:
    """Where the trigger comes from."""

    log: Log
    by_session: bool  # session scope
    one_row: bool  # it is a column of a table with one row per unit


@dataclass(frozen=True)
class Events:
    """The stages of one source."""

    log: Log
    period: Period
    firing: Firing | None
    assignment_is_timed: bool
    keys_are_numbers: bool  # from 1 up

    @property
    def totals(self) -> str:
        return f"{self.log.stage}_totals"

    @property
    def parted(self) -> str:
        return f"{self.log.stage}_parts"

    @property
    def fires(self) -> bool:
        return self.log.fired is not None

    @property
    def has_history(self) -> bool:
        return bool(self.period.history and self.log.clock and not self.log.is_assignments)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        present = {
            Part.TOUCHED: True,
            Part.LATER: self._untriggered_session is not None,
            Part.BEFORE: self.firing is not None,
            **dict.fromkeys(HISTORY, self.has_history),
        }
        return tuple(part for part in Part if present[part])

    @property
    def _pieces(self) -> str:
        return f"{self.log.stage}_sessions" if self.log.by_session else f"{self.log.stage}_placed"

    @property
    def _latest(self) -> str:
        return "__latest" if self.log.clock and self.log.clock.doubted else "__time"

    def before_trigger(self) -> list[Stage]:
        stages = [self._placed(), *([self._sessions()] if self.log.by_session else [])]
        return stages + ([self._first_trigger()] if self.fires else [])

    def _placed(self) -> Stage:
        """Each row with its unit's key and its part, or the reason why it is left out."""
        log, reasons = self.log, {LeftOut.UNMATCHED: "__status IS NULL"}
        reasons |= {LeftOut.REPEATED: "__repeat"} if log.id else {}
        reasons |= {LeftOut.UNTIMED: "__time IS NULL"} if log.clock else {}
        if self._latest != "__time" and self.assignment_is_timed:
            analysed = f"__status = {int(Status.ANALYSED)}"
            reasons[LeftOut.DOUBTFUL] = f"{analysed} AND __time < __since AND __latest >= __since"
        reasons |= {LeftOut.OUTSIDE: " OR ".join([f"__status <> {int(Status.ANALYSED)}", *self._outside()])}
        if log.clock and self.period.start is not None and not log.is_assignments:
            reasons[LeftOut.EARLY] = f"__time < {self.period.start} AND __time >= __since"
        cases = " ".join(f"WHEN {condition} THEN {int(reason)}" for reason, condition in reasons.items())
        part = str(int(Part.TOUCHED))
        if self.has_history and self.period.history:
            recent = when(
                f"__time >= __since - {self.period.history // 4}", str(Part.RECENT), str(Part.OLDER)
            )
            part = when(f"{self._latest} >= __since", part, recent)
        columns = {
            "logged.*": "logged.*",
            "__key": "__key",
            "__left_out": f"CASE {cases} ELSE 0 END",
            "__era": part,
        }
        source = f"{USABLE if log.is_assignments else log.rows} AS logged"
        joined = f"{source} LEFT JOIN {ASSIGNED} ON logged.__unit = {ASSIGNED}.__unit"
        return Stage(f"{log.stage}_placed", select(columns, joined))

    def _outside(self) -> list[str]:
        period = self.period
        if not self.log.clock:
            return []
        outside = [] if period.stop is None else [f"__time >= {period.stop}"]
        if not self.assignment_is_timed:
            return outside
        if period.follow:
            outside.append(
                f"__time >= __since + {period.follow + period.clock_change * self.log.clock.daily}"
            )
        return [*outside, f"__time < __since - {period.history if self.has_history else 0}"]

    def _sessions(self) -> Stage:
        """A row per session. One that spans the assignment is cut there, and a loose row stands alone."""
        log, counted = self.log, _CAN_TRIGGER
        keys = {
            "__key": when(counted, "__key"),
            "__left_out": "__left_out",
            "__session": when(counted, "__session"),
        }
        apart = [f"(__era = {int(Part.TOUCHED)})"] if self.has_history else []
        if log.has_loose_rows:
            alone = (["__time"] if log.clock else []) + ([flag(log.fired)] if log.fired else [])
            apart += [when(f"{counted} AND __session IS NULL", sql) for sql in alone]
        columns = keys | {"__era": "MIN(__era)", "__rows": "COUNT(*)"}
        columns |= {"__start": "MIN(__start)", "__time": "MAX(__time)"} if log.clock else {}
        columns |= {self._latest: f"MAX({self._latest})"} if log.clock else {}
        columns |= {"__opened": "MIN(__time)"} if log.clock and self.firing and not self.fires else {}
        columns |= {"__fired": f"MAX({flag(log.fired)})"} if log.fired else {}
        for measure in log.measures:
            if measure.per_session:
                columns |= {f"__{measure.prefix}_{i}": sql for i, sql in enumerate(measure.values)}
                columns |= (
                    {f"__{measure.prefix}_rows": f"COUNT({when(measure.where, '1')})"}
                    if measure.where
                    else {}
                )
            else:
                columns |= {
                    f"__{measure.prefix}_{name}": one.aggregate() for name, one in tallies(measure).items()
                }
        grouping = group_by([*keys.values(), *apart])
        return Stage(self._pieces, select(columns, f"{log.stage}_placed", grouping), kept=self.fires)

    @property
    def _fired(self) -> str:
        fired = "__fired = 1" if self.log.by_session else self.log.fired
        return f"{fired} AND __era = {int(Part.TOUCHED)} "

    def _first_trigger(self) -> Stage:
        columns = {"__whose": "__key", "__first": "MIN(__start)" if self.log.clock else "0"}
        return Stage(
            TRIGGERED,
            select(columns, self._pieces, f"WHERE {self._fired} AND {_CAN_TRIGGER}", "GROUP BY __key"),
            kept=True,
        )

    @property
    def _untriggered_session(self) -> str | None:
        """Under session scope, the condition that a row's session had no trigger, if we can tell."""
        if not (self.firing and self.firing.by_session) or self.firing.one_row:
            return None
        if self.fires:
            return f"NOT COALESCE({self._fired}, FALSE)"
        return "__session IS NOT NULL AND __hit IS NULL" if self._knows_fired_sessions else None

    @property
    def _knows_fired_sessions(self) -> bool:
        """Whether this source's sessions are matched by id with those of the trigger's source."""
        firing = self.firing
        return bool(firing and not (firing.one_row or self.fires) and self.log.session and firing.log.session)

    def _before(self, firing: Firing) -> str:
        """The condition that a row certainly precedes its unit's first trigger."""
        # A row of the assignments may hold outcomes from long after its time.
        if not (self.log.clock and firing.log.clock and (self.fires or not self.log.is_assignments)):
            return "__whose IS NULL"
        earlier = f"{self._latest} < __first"
        if self._knows_fired_sessions:  # a triggered session counts whole, though its rows here come earlier
            earlier += " AND __hit IS NULL"
        elif self.log.by_session and not self.fires:
            # Treatment may decide whether the session under way goes on, so only a later one shows its end.
            order = "PARTITION BY __key, __session IS NULL ORDER BY __opened, __time, __session"
            earlier += f" AND LEAD(__opened) OVER ({order}) < __first"
        return f"__whose IS NULL OR ({earlier})"

    def after_trigger(self) -> Stage:
        """Split the experiment's rows at the first trigger. Ties and doubts go to the touched part."""
        source, part = self._pieces, "__era"
        if firing := self.firing:
            source += f" LEFT JOIN {TRIGGERED} ON __key = __whose"
            source += self._join_fired_sessions(firing) if self._knows_fired_sessions else ""
            later = self._untriggered_session and f" WHEN {self._untriggered_session} THEN {int(Part.LATER)}"
            before = f"WHEN {self._before(firing)} THEN {int(Part.BEFORE)}"
            part = f"CASE WHEN __era > 0 THEN __era {before}{later or ''} ELSE 0 END"
        return Stage(self.parted, select({f"{self._pieces}.*": f"{self._pieces}.*", "__part": part}, source))

    def _join_fired_sessions(self, firing: Firing) -> str:
        theirs = replace(self, log=firing.log)
        fired = select(
            {"__hit_key": "__key", "__hit": "__session"},
            theirs._pieces,
            f"WHERE {theirs._fired} AND __left_out = 0",
        )
        return f" LEFT JOIN {nested(fired, 'hits')} ON __key = __hit_key AND __session = __hit"

    @cached_property
    def columns(self) -> dict[str, Tally]:
        """The unit table's columns from this source. Equal tallies are computed once."""
        live = tuple(part for part in self.parts if part in LIVE)
        rows = Tally("SUM", "__rows") if self.log.by_session else Tally("COUNT", "1")
        found = {}
        for measure in self.log.measures:
            for name, tally in self._tallies(measure).items():
                if name == "gaps":
                    found[f"{measure.prefix}_gaps"] = tally.over(*live)
                else:
                    found |= {
                        f"{measure.prefix}_{name}_{part.name.lower()}": tally.over(part)
                        for part in self.parts
                    }
        found |= {f"{self.log.stage}_rows_{part.name.lower()}": rows.over(part) for part in self.parts}
        if self.fires:
            found |= {f"sessions_{part.name.lower()}": Tally("COUNT", "1", (part,)) for part in live}
            found["sessions_fired"] = Tally("COUNT", when(self._fired, "1"), live)
        return found

    def _tallies(self, measure: Measure) -> dict[str, Tally]:
        prefix = f"__{measure.prefix}"
        if measure.per_session:
            where = "__session IS NOT NULL" + (f" AND {prefix}_rows > 0" if measure.where else "")
            values = tuple("1" if sql == "1" else f"{prefix}_{i}" for i, sql in enumerate(measure.values))
            return tallies(replace(measure, values=values, where=where))
        if self.log.by_session:
            return {name: Tally("SUM", f"{prefix}_{name}") for name in tallies(measure)}
        return tallies(measure)

    @cached_property
    def distinct(self) -> dict[Tally, str]:
        return {tally: name for name, tally in reversed(self.columns.items())}

    def added_up(self) -> Stage:
        """A row per unit, and a row without a key for each reason to leave events out."""
        keys = {"__key": when("__left_out = 0", "__key"), **same("__left_out")}
        sums = {name: tally.aggregate(self.parts) for tally, name in reversed(self.distinct.items())}
        if not self.keys_are_numbers:
            return Stage(
                self.totals, select(keys | sums, self.parted, group_by(list(keys.values()))), kept=True
            )
        # One key hashes faster than two, so the reasons take the negative numbers.
        slot = when("__left_out = 0", "__key", "-__left_out")
        summed = nested(select({"__slot": slot} | sums, self.parted, "GROUP BY __slot"), "summed")
        keys = {"__key": when("__slot > 0", "__slot"), "__left_out": "GREATEST(-__slot, 0)"}
        return Stage(self.totals, select(keys | same(*sums), summed), kept=True)
