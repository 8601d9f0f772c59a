"""A source bound to its table, and the stage that gives its rows in one shape on every engine.

Our own columns start with two underscores and our stages with one, so they cannot hide the user's.
"""

from dataclasses import dataclass, field

from undilute.spec.models import Kind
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
    partly_daily: bool = False  # many rows, but not all, have a day and no time
    tick: int = 1  # the resolution of times finer than a day, in microseconds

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

    def last(self, dialect: Dialect) -> str:
        """The last moment at which the row could have happened, so that no later event passes for history."""
        exact = self.start(dialect) if self.tick == 1 else f"({self.start(dialect)} + {self.tick - 1})"
        day = f"({dialect.microseconds(dialect.next_day(self.local(dialect)), 'date', self.zone)} - 1)"
        return (
            day if self.daily else when(self.at_midnight(dialect), day, exact) if self.partly_daily else exact
        )


@dataclass(frozen=True)
class Measure:
    """A metric's expressions, as SQL over its source's rows or sessions."""

    name: str
    prefix: str  # of its columns in the unit table
    kind: Kind
    values: tuple[str, ...]
    where: str | None
    per_session: bool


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


def identifier(table: Table, name: str, kinds: set[ColumnType], dialect: Dialect) -> str:
    """An id in a form that matches the same id in sources whose ids have these types."""
    column, kind = cleaned(table, name, dialect), table.columns[name]
    if kinds <= {"integer", "float"}:
        mixed = kind == "float" and len(kinds) > 1
        return when(f"{column} = FLOOR({column})", f"CAST({column} AS BIGINT)") if mixed else column
    if kinds == {"text"}:
        return f"NULLIF(CAST({column} AS {dialect.string}), '')"
    text = dialect.as_text(column, kind)
    return dialect.without_point_zero(text) if kind == "text" else text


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
