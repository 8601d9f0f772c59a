"""A source bound to its table, and the stage that gives its rows in one shape on every engine.

Our own columns start with two underscores and our stages with one, so they cannot hide the user's.
"""

from dataclasses import dataclass, field, replace
from datetime import date

from undilute.columns import ONE, Column
from undilute.engines.dialect import Dialect
from undilute.engines.sql import Stage, nested, select
from undilute.metrics.kind import MetricKind
from undilute.sources.tables import Table, cleaned, operand
lazy from undilute.sources.activity import Activity
lazy from undilute.sources.clocks import Clock


@dataclass(frozen=True)
class Measure:
    """A metric's expressions, as SQL over its source's rows or sessions."""

    name: str
    prefix: str  # of its columns in the unit table
    kind: MetricKind
    values: tuple[str, ...]
    where: str | None
    per_session: bool
    columns: frozenset[str]  # that its values read
    aggregates: tuple[tuple[str, str], ...] = ()  # each value's function and argument, if all are that plain
    label: str | None = None  # the value in its own type, where only whether two are equal matters
    step: int = 0  # its place in a funnel, from 1
    leads_on: bool = False  # another step follows it

    @property
    def first_flag(self) -> str:
        """The name of the column that is 1 in a unit's first row with each `label`."""
        return f"__{self.prefix}_first"


@dataclass(frozen=True)
class Attribute:
    """A column of the assignments that is read from a unit's earliest row."""

    name: str  # in the unit table
    sql: str
    numeric: bool


def given(sql: str) -> Column:
    """A user's expression, as a column of the rows."""
    return ONE if sql == "1" else Column("given", sql, may_miss=True)


def given_condition(sql: str | None) -> Column:
    return ONE if sql is None else Column("given condition", sql)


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
    activity: Activity | None = None
    through: date | None = None
    measures: list[Measure] = field(default_factory=list)
    fired: str | None = None
    has_loose_rows: bool = False  # some row has no session
    variant: str | None = None

    @property
    def is_assignments(self) -> bool:
        return self.key == "assignments"

    @property
    def tick(self) -> int | None:
        """The step that its times of day are on, where they were not declared to be rounded."""
        if self.clock is None or self.activity is None or self.clock.daily:
            return None
        return 1 if self.clock.declared else self.activity.tick

    @property
    def by_session(self) -> bool:
        fires_in_sessions = self.fired is not None and self.session is not None
        return fires_in_sessions or any(measure.per_session for measure in self.measures)


def fired_rows(log: Log, dialect: Dialect) -> Stage:
    every = rows(replace(log, stage=f"{log.stage}__any"), dialect, fenced=False)
    sql = f"SELECT * FROM {every} WHERE {log.fired} {dialect.fence}"
    return Stage(f"{log.stage}_fired", "The rows that meet the trigger's condition.", sql, (every,))


def rows(log: Log, dialect: Dialect, *, raw: bool = False, fenced: bool = True) -> Stage:
    """`raw` leaves NaN in the columns that are used as they are, since most have none."""
    columns = {
        dialect.quote(name): dialect.quote(name) if raw else cleaned(log.table, name, dialect)
        for name in sorted(log.read)
    }
    columns |= {dialect.quote(name): operand(log.table, name, dialect) for name in sorted(log.computed)}
    ours = {"__unit": log.unit, "__session": log.session, "__id": log.id, "__variant": log.variant}
    if log.clock:
        ours |= {"__start": log.clock.start(dialect), "__time": log.clock.last(dialect)}
        ours |= {"__latest": log.clock.latest(dialect)} if log.clock.doubted else {}
    columns |= {name: sql for name, sql in ours.items() if sql}
    sql = select(columns or {"__one": "1"}, f"{log.table.sql} AS _source", dialect.fence if fenced else "")
    if log.id:
        # Ordering by every column makes the row that counts the same in any row order.
        first = ["__time"] if log.clock else []
        sortable = [name for name in columns if log.table.columns.get(name[1:-1]) != "other"]
        order = ", ".join(f"{name} NULLS LAST" for name in dict.fromkeys(first + sortable))
        place = f"row_number() OVER (PARTITION BY {dialect.partition('__id')} ORDER BY {order})"
        repeat = f"(__id IS NOT NULL AND {place} > 1)"
        sql = select({"*": "*", "__repeat": repeat}, nested(sql, "numbered"))
    return Stage(f"{log.stage}_rows", f"The rows of [{log.key}]. Times are microseconds since 1970.", sql)
