"""The columns of the assignments that serve as covariates, strata and segments."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from undilute import limits
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.sources.logs import Attribute, Log
from undilute.sources.tables import NUMERIC, Role, Table, cleaned
from undilute.spec.load import located
from undilute.spec.models import Experiment
from undilute.spec.values import DAY


@dataclass(frozen=True)
class Attributes:
    """By the spec's name for the column. A whole number that makes strata is both a number and a label."""

    numbers: dict[str, Attribute] = field(default_factory=dict)
    labels: dict[str, Attribute] = field(default_factory=dict)
    segments: dict[str, Attribute] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Attribute]:
        return iter([*self.numbers.values(), *self.labels.values(), *self.segments.values()])


def _named(experiment: Experiment, table: Table) -> Iterator[tuple[str, str, Role]]:
    """Each key, its column, and how that is read. Strata that are not cut may need its text."""
    for by in experiment.analysis.groupings:
        yield from (("analysis.segments", name, "label") for name in by)
    for key, metric in experiment.metrics.items():
        yield from ((f"metrics.{key}.covariates", name, "value") for name in metric.covariates)
        strata = experiment.strata_of(metric)
        if strata and (strata.by != "history" or table.lookup(strata.by)):
            yield f"metrics.{key}.strata.by", strata.by, "value" if strata.is_cut else "text"


def uses(experiment: Experiment, table: Table) -> Iterator[tuple[str, Role]]:
    for key, name, role in _named(experiment, table):
        with located(key):
            column = table.find(name)
        yield from ((column, role), (column, "value" if role == "text" else role))


def read(engine: Engine, experiment: Experiment, log: Log) -> Attributes:
    found, table, dialect = Attributes(), log.table, engine.dialect
    for key, name, role in _named(experiment, table):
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
                sql = f"{dialect.microseconds(sql, kind, experiment.window.timezone)} / {DAY}"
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
        f"FROM {table.sql} AS source WHERE {quote(number)} IS NOT NULL"
    )
    return text if numbers < texts <= limits.STRATA else number
