"""A source bound to its table, and the stage that gives its rows in one shape on every engine.

Our own columns start with two underscores and our stages with one, so they cannot hide the user's.
"""

from dataclasses import dataclass, field
from datetime import date

from undilute.spec import values
from undilute.spec.models import Kind
from undilute.spec.values import DAY, HOUR, MINUTE
from undilute.sql.dialect import Dialect
from undilute.sql.table import ColumnType, Stage, Table, nested, select, when


@dataclass(frozen=True)
class Clock:
    """How a source tells the time."""

    column: str
    kind: ColumnType
    zone: str
    microseconds_per_step: float = 1  # for times given as a count since 1970
    daily: bool = False
    tick: int = 1  # a step under a day that divides every time, in microseconds
    declared: int | None = None  # the source's `resolution`. Times that fall on it were rounded.
    doubted: tuple[int, ...] = ()  # steps on which more times fall than chance explains, longest first

    def start(self, dialect: Dialect) -> str:
        column = dialect.quote(self.column)
        if self.kind not in ("integer", "float"):
            return dialect.microseconds(column, self.kind, self.zone)
        step = self.microseconds_per_step
        if self.kind == "integer" and step >= 1:
            return f"(CAST({column} AS BIGINT) * {int(step)})"
        return f"CAST(FLOOR({dialect.without_nan(dialect.as_double(column))} * {step}) AS BIGINT)"

    def local(self, dialect: Dialect) -> str:
        if self.kind in ("date", "timestamp"):
            return dialect.quote(self.column)
        return dialect.local_time(self.start(dialect), self.zone)

    def at_midnight(self, dialect: Dialect) -> str:
        return f"{self.local(dialect)} = CAST(CAST({self.local(dialect)} AS DATE) AS TIMESTAMP)"

    def grids(self, step: int, dialect: Dialect) -> list[str]:
        """Each way to fall on this step. Hours may be UTC's or the zone's, half an hour apart in India."""
        origins = sorted({0, values.offset(self.zone) % HOUR % step if step < DAY else 0})
        return [f"({self.start(dialect)} + {origin}) % {min(step, DAY)} = 0" for origin in origins]

    def on_step(self, step: int, dialect: Dialect) -> str:
        return " OR ".join(self.grids(step, dialect))

    def _end_of_day(self, dialect: Dialect) -> str:
        return f"({dialect.microseconds(dialect.next_day(self.local(dialect)), 'date', self.zone)} - 1)"

    def _rounded_to(self, step: int, otherwise: str, dialect: Dialect) -> str:
        """The end of this step, for a time that falls on its start."""
        ends = when(self.on_step(step, dialect), f"{self.start(dialect)} + {step - 1}", otherwise)
        if step < DAY or self.zone == "UTC":
            return ends
        # Every zone's midnight is on a quarter of UTC's hour, and asking the zone is slow.
        midnight = when(self.at_midnight(dialect), f"{self._end_of_day(dialect)} + {step - DAY}", ends)
        return when(self.on_step(15 * MINUTE, dialect), midnight, otherwise)

    def last(self, dialect: Dialect) -> str:
        """The last moment at which the row could have happened, so that no later event passes for history."""
        if self.daily:
            return self._end_of_day(dialect)
        exact = self.start(dialect) if self.tick == 1 else f"({self.start(dialect)} + {self.tick - 1})"
        return self._rounded_to(self.declared, exact, dialect) if self.declared else exact

    def latest(self, dialect: Dialect) -> str:
        """The same, if every time that looks rounded was."""
        sql = self.last(dialect)
        for step in reversed(self.doubted):
            sql = self._rounded_to(step, sql, dialect)
        return sql


@dataclass(frozen=True)
class Measure:
    """A metric's expressions, as SQL over its source's rows or sessions."""

    name: str
    prefix: str  # of its columns in the unit table
    kind: Kind
    values: tuple[str, ...]
    where: str | None
    per_session: bool
    columns: frozenset[str] = frozenset()  # that its values read


@dataclass
class Log:
    """The assignments or one source of events."""

    key: str  # where the spec defines it
    stage: str
    table: Table
    computed: set[str] = field(default_factory=set)  # columns that expressions compute with
    read: set[str] = field(default_factory=set)  # columns that are used as they are
    unit: str | None = None
    session: str | None = None
    id: str | None = None
    clock: Clock | None = None
    through: date | None = None
    measures: list[Measure] = field(default_factory=list)
    fired: str | None = None
    has_loose_rows: bool = False  # some row has no session
    extra: dict[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> str:
        return f"{self.stage}_rows"

    @property
    def is_assignments(self) -> bool:
        return self.key == "assignments"

    @property
    def by_session(self) -> bool:
        fires_in_sessions = self.fired is not None and self.session is not None
        return fires_in_sessions or any(measure.per_session for measure in self.measures)


def cleaned(table: Table, name: str, dialect: Dialect) -> str:
    """NaN is missing."""
    column = dialect.quote(name)
    return dialect.without_nan(dialect.as_double(column)) if table.columns[name] == "float" else column


def _operand(table: Table, name: str, dialect: Dialect) -> str:
    """For users' expressions: whole numbers cannot overflow, and decimals stay exact for `a + b = c`."""
    column, kind = dialect.quote(name), table.columns[name]
    if kind == "float":
        return when(f"{cleaned(table, name, dialect)} IS NOT NULL", column)
    return f"CAST({column} AS BIGINT)" if kind == "integer" else column


def rows(log: Log, dialect: Dialect, *, trusting: bool = False) -> Stage:
    """`trusting` leaves NaN in plain columns, where it will show in the sums."""
    columns = {
        dialect.quote(name): dialect.quote(name) if trusting else cleaned(log.table, name, dialect)
        for name in sorted(log.read)
    }
    columns |= {dialect.quote(name): _operand(log.table, name, dialect) for name in sorted(log.computed)}
    ours = {"__unit": log.unit, "__session": log.session, "__id": log.id, **log.extra}
    if log.clock:
        ours |= {"__start": log.clock.start(dialect), "__time": log.clock.last(dialect)}
        ours |= {"__latest": log.clock.latest(dialect)} if log.clock.doubted else {}
    columns |= {name: sql for name, sql in ours.items() if sql}
    sql = select(columns or {"__one": "1"}, f"{log.table.sql} AS source")
    if log.id:
        # Ordering by every column makes the row that counts the same in any row order.
        first = ["__time"] if log.clock else []
        sortable = [name for name in columns if log.table.columns.get(name[1:-1]) != "other"]
        order = ", ".join(f"{name} NULLS LAST" for name in dict.fromkeys(first + sortable))
        repeat = f"(__id IS NOT NULL AND row_number() OVER (PARTITION BY __id ORDER BY {order}) > 1)"
        sql = select({"*": "*", "__repeat": repeat}, nested(sql, "numbered"))
    return Stage(log.rows, sql)
