"""The columns of the assignments and of [attributes] that serve as covariates, strata and segments."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from undilute import limits
from undilute.engines.base import Engine
from undilute.engines.sql import nested, same, select
from undilute.errors import UndiluteError
from undilute.sources.logs import Attribute, Log
from undilute.sources.tables import NUMERIC, Needs, Role, Table, cleaned
from undilute.spec.load import located
from undilute.spec.models import Experiment, Source
from undilute.spec.values import DAY
lazy from undilute.sources import ids
lazy from undilute.sources.ids import IdColumn


@dataclass(frozen=True)
class Attributes:
    """By the spec's name for the column. A whole number that makes strata is both a number and a label."""

    numbers: dict[str, Attribute] = field(default_factory=dict)
    labels: dict[str, Attribute] = field(default_factory=dict)
    segments: dict[str, Attribute] = field(default_factory=dict)
    dates: set[str] = field(default_factory=set)  # the numbers that are days since 1970

    def __iter__(self) -> Iterator[Attribute]:
        return iter([*self.numbers.values(), *self.labels.values(), *self.segments.values()])


def _named(experiment: Experiment, table: Table) -> Iterator[tuple[str, str, Role]]:
    """Each key, its column, and how that is read. Strata that are not cut may need its text."""
    for by in experiment.analysis.groupings:
        yield from (("analysis.segments", name, "number" if bins else "label") for name, bins in by.items())
    for key, metric in experiment.metrics.items():
        yield from ((f"metrics.{key}.covariates", name, "value") for name in metric.covariates)
        strata = experiment.strata_of(metric)
        if strata and (strata.by != "history" or table.lookup(strata.by)):
            yield f"metrics.{key}.strata.by", strata.by, "value" if strata.is_cut else "text"


def uses(experiment: Experiment, table: Table) -> Iterator[tuple[str, Role]]:
    """Of this table's columns. Where there are [attributes], another table may have the rest."""
    for key, name, role in _named(experiment, table):
        with located(key):
            column = table.lookup(name) if experiment.attributes else table.find(name)
        yield from ((column, role), (column, "value" if role == "text" else role)) if column else ()


def joined(engine: Engine, experiment: Experiment, table: Table, unit: str | None) -> Table:
    """The assignments with the columns that the spec takes from [attributes], or NULL for no row."""
    for name, source in experiment.attributes.items() if any(_named(experiment, table)) else ():
        assert unit is not None and experiment.assignments is not None
        with located(f"attributes.{name}"):
            named = source.unit or experiment.assignments.unit
            table = _with(
                engine, experiment, IdColumn(table, unit), source.model_copy(update={"unit": named})
            )
    return table


def _with(engine: Engine, experiment: Experiment, ours: IdColumn, source: Source) -> Table:
    unit, quote = source.unit or "", engine.dialect.quote
    table = engine.open(source, [unit])
    needs = Needs().add(use for use in uses(experiment, table) if use[0] != table.find(unit))
    if not needs.roles:
        return ours.table
    if twice := [name for name in needs.roles if ours.table.lookup(name)]:
        raise UndiluteError(
            f"{twice[0]!r} is in the assignments or another table too. Rename one, in a `query`."
        )
    wanted = needs.uses
    table = engine.read(table, source, needs.add([(table.find(unit), "label")]))
    theirs = IdColumn(table, table.read_as(unit, "label"))
    if found := ids.placeholders(engine, theirs, sentinels=False):
        table = ids.without(table, found)
    own_id, their_id = (ids.identifier(engine, one, [ours, theirs]) for one in (ours, theirs))
    columns = dict.fromkeys(*(name, table.read_as(name, role)) for name, role in wanted)
    listed = {"undilute_id": their_id} | same(*map(quote, columns))
    rows = nested(select(listed, f"{table.sql} AS _source", f"WHERE {their_id} IS NOT NULL"), "listed")
    if repeated := engine.fetch(
        f"SELECT undilute_id FROM {rows} GROUP BY 1 HAVING COUNT(*) > 1 ORDER BY 1 LIMIT 1"
    ):
        raise UndiluteError(
            f"{table.name} has several rows for {unit} {str(repeated[0][0])!r}. Keep one row per unit, with "
            "`where` or a `query`."
        )
    keyed = nested(select({"*": "*", "undilute_own": own_id}, f"{ours.table.sql} AS _source"), "assigned")
    if not engine.fetch(f"SELECT 1 FROM {keyed} JOIN {rows} ON undilute_own = undilute_id LIMIT 1"):
        raise UndiluteError(f"no {unit} of {table.name} is an assigned unit's. Check `unit`.")
    kinds = ours.table.columns | {name: table.columns[name] for name in columns}
    sql = select(same(*map(quote, kinds)), f"{keyed} LEFT JOIN {rows} ON undilute_own = undilute_id")
    return replace(ours.table, sql=f"({sql})", columns=kinds)


def read(engine: Engine, experiment: Experiment, log: Log) -> Attributes:
    found, table, dialect = Attributes(), log.table, engine.dialect
    for key, name, role in _named(experiment, table):
        with located(key):
            column = _stratifying(engine, table, name) if role == "text" else table.read_as(name, role)
        kind, sql = table.columns[column], dialect.quote(column)
        if kind == "other":
            raise UndiluteError(f"{key}: {name!r} holds neither numbers nor labels.")
        log.read.add(column)
        text = dialect.as_text(cleaned(table, column, dialect), kind)
        if role == "label":
            found.segments.setdefault(name, Attribute(f"segment{len(found.segments)}", text, numeric=False))
        elif kind == "text" or (role == "text" and kind != "float"):
            found.labels.setdefault(name, Attribute(f"label{len(found.labels)}", text, numeric=False))
        if role != "label" and kind != "text":
            if kind not in NUMERIC:  # such as the day of signing up
                found.dates.add(name)
                moment = dialect.microseconds(sql, kind, experiment.window.timezone)
                sql = f"{moment} / {dialect.number(DAY)}"
            number = Attribute(f"number{len(found.numbers)}", dialect.as_double(sql, kind), numeric=True)
            found.numbers.setdefault(name, number)
    return found


def _stratifying(engine: Engine, table: Table, name: str) -> str:
    """Strata that are not cut take 1.1 and 1.10 for two labels, as no column of numbers holds both."""
    number, text, quote = table.read_as(name, "value"), table.read_as(name, "text"), engine.dialect.quote
    if number == text or table.columns[number] != "float":
        return number
    [(numbers, texts)] = engine.fetch(
        f"SELECT COUNT(DISTINCT {quote(number)}), COUNT(DISTINCT {quote(text)}) "
        f"FROM {table.sql} AS _source WHERE {quote(number)} IS NOT NULL"
    )
    return text if numbers < texts <= limits.STRATA else number
