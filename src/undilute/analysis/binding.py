"""Match the spec to the data: find each table and column, and learn how it holds ids and times."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from undilute.analysis import clocks
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.spec.load import located
from undilute.spec.models import Experiment, Metric, Source
from undilute.spec.values import DAY
from undilute.sql import expressions, logs
from undilute.sql.assigned import Attribute
from undilute.sql.expressions import Expression
from undilute.sql.logs import Log, Measure
from undilute.sql.table import NUMERIC, ColumnType, Needs, Table, select


@dataclass
class Bound:
    assignments: Log
    events: list[Log]
    numbers: dict[str, Attribute] = field(default_factory=dict)  # by the spec's name for the column
    labels: dict[str, Attribute] = field(default_factory=dict)


def bind(engine: Engine, experiment: Experiment) -> Bound:
    if experiment.assignments is None:
        raise UndiluteError("assignments: this section is required. It says who got which variant.")
    used = {metric.events for metric in experiment.metrics.values()} | {
        experiment.trigger and experiment.trigger.events
    }
    own = _Binder(engine, experiment, None, experiment.assignments)
    others = [
        _Binder(engine, experiment, name, source)
        for name, source in experiment.events.items()
        if name in used
    ]
    if others and not experiment.assignments.unit:
        raise UndiluteError(
            "assignments.unit: name the column of unit ids, so that events can be matched to units."
        )
    _bind_all([own, *others])
    bound = Bound(own.log, [binder.log for binder in others])
    own.bind_attributes(bound)
    return bound


def bind_events(engine: Engine, experiment: Experiment) -> list[Log]:
    """Every source of events, where there are no assignments yet."""
    binders = [_Binder(engine, experiment, name, source) for name, source in experiment.events.items()]
    for binder in binders:
        if "unit" not in binder.named:
            raise UndiluteError(f"{binder.key}.unit: name the column of unit ids.")
    _bind_all(binders)
    return [binder.log for binder in binders]


def _bind_all(binders: "list[_Binder]") -> None:
    for binder in binders:
        binder.open()
    for binder in binders:
        binder.bind_ids(binders)
        binder.bind_expressions()
    for binder in binders:
        binder.refine_clock(binders)


def open_table(
    engine: Engine, source: Source, columns: dict[str, str], required: Iterable[str] = ()
) -> Table:
    """A table outside an experiment's plan. `columns` maps each wanted name to its role in `Needs`."""
    return with_roles(engine, engine.open(source, list(columns)), source, columns, required)


def with_roles(
    engine: Engine, table: Table, source: Source, columns: dict[str, str], required: Iterable[str]
) -> Table:
    needs = Needs()
    for name in required:  # while the error can still list every column
        table.find(name)
    for name, role in columns.items():
        if column := table.lookup(name):
            getattr(needs, role).add(column)
    return engine.typed(table, source, needs)


class _Binder:
    table: Table
    log: Log

    def __init__(self, engine: Engine, experiment: Experiment, name: str | None, source: Source) -> None:
        self.engine, self.dialect, self.experiment = engine, engine.dialect, experiment
        self.name, self.key = name, "assignments" if name is None else f"events.{name}"
        self.metrics = {key: metric for key, metric in experiment.metrics.items() if metric.events == name}
        self.trigger = (
            experiment.trigger if experiment.trigger and experiment.trigger.events == name else None
        )
        unit = source.unit or (experiment.assignments and experiment.assignments.unit)
        self.source = source.model_copy(update={"unit": unit})
        roles = {"unit": unit, "variant": getattr(source, "variant", None), "time": source.time}
        self.named = {
            role: name
            for role, name in (roles | {"session": source.session, "id": source.id}).items()
            if name
        }

    def open(self) -> None:
        plain = [text for metric in self.metrics.values() for text in metric.expressions]
        with located(self.key):
            self.table = self.engine.open(self.source, [*self.named.values(), *plain])
        for role, name in self.named.items():
            with located(f"{self.key}.{role}"):
                self.named[role] = self.table.find(name)
        needs = self._needs()
        with located(self.key):
            self.table = self.engine.typed(self.table, self.source, needs)
        place = list(self.experiment.events).index(self.name) if self.name else ""
        stage = "_" + re.sub(r"[^a-z0-9]", "", (self.name or "assignments").lower())[:20] + str(place)
        self.log = Log(self.key, stage, self.table)
        if "time" in self.named:
            with located(f"{self.key}.time"):
                self.log.clock = clocks.read(
                    self.engine, self.table, self.named["time"], self.experiment.window.timezone
                )

    def _needs(self) -> Needs:
        needs = Needs(times={self.named["time"]} if "time" in self.named else set())
        tested: set[str] = set()  # for being missing, or covariates: any other use decides their type
        for key, text, metric, role in self._expressions():
            with located(key):
                found = self._read(text, per_session=bool(metric and metric.per))
            counted = set(found.columns) if found.column and role == "values" else found.tested
            getattr(needs, role if found.column else "values").update(
                set(found.columns) - found.textual - counted
            )
            needs.kept |= found.textual
            tested |= counted
        if self.name is None:
            for key, name, role in self._attributes():
                names = tested if key.endswith(".covariates") else getattr(needs, role)
                with located(key):
                    names.add(self.table.find(name))
            if "unit" in self.named and any(
                metric.kind in ("sum", "count") for metric in self.metrics.values()
            ):
                needs.spare |= set(self.table.columns)  # to tell whether whole rows repeat
        ids = {column for role, column in self.named.items() if role != "time"}
        needs.labels = (needs.labels - needs.values) | ids
        needs.values |= tested - needs.labels - needs.kept
        return needs

    def _expressions(self) -> list[tuple[str, str, Metric | None, str]]:
        """Each expression's key and text, its metric if it is a value, and how a bare column is read."""
        found: list[tuple[str, str, Metric | None, str]] = []
        for name, metric in self.metrics.items():
            role = "values" if metric.kind == "count" else "numbers"
            found += [(f"metrics.{name}.{metric.kind}", text, metric, role) for text in _values(metric)]
            found += [(f"metrics.{name}.where", metric.where, None, "numbers")] if metric.where else []
        return found + ([("trigger.when", self.trigger.when, None, "numbers")] if self.trigger else [])

    def _attributes(self) -> list[tuple[str, str, str]]:
        segments = [name for by in self.experiment.analysis.groupings for name in by]
        found = [("analysis.segments", name, "labels") for name in segments]
        for key, metric in self.experiment.metrics.items():
            found += [(f"metrics.{key}.covariates", name, "values") for name in metric.covariates]
            by = (
                metric.strata.by
                if metric.strata
                else "history"
                if self.experiment.wants_typical(metric)
                else None
            )
            if by and (by != "history" or self.table.lookup(by)):
                is_segment = (
                    metric.strata and not (metric.strata.cuts or metric.strata.quantiles) and by in segments
                )
                found.append((f"metrics.{key}.strata.by", by, "labels" if is_segment else "values"))
        return found

    def _read(self, text: str, **options: object) -> Expression:
        return expressions.read(text, self.table, self.dialect, **options)  # type: ignore[arg-type]

    def bind_ids(self, binders: "list[_Binder]") -> None:
        for role in ("unit", "session", "id"):
            if role in self.named:
                peers = [self] if role == "id" else [binder for binder in binders if role in binder.named]
                kinds = {binder.table.columns[binder.named[role]] for binder in peers}
                with located(f"{self.key}.{role}"):
                    setattr(self.log, role, identifier(self.engine, self.table, self.named[role], kinds))
        if self.name is None:
            self.log.extra["__variant"] = self._variant()

    def _variant(self) -> str:
        if "variant" not in self.named:
            return self.dialect.literal("everyone")
        column = logs.cleaned(self.table, self.named["variant"], self.dialect)
        kind = self.table.columns[self.named["variant"]]
        return column if kind in (*NUMERIC, "text") else self.dialect.as_text(column, kind)

    def bind_expressions(self) -> None:
        prefixes = {name: f"m{place}" for place, name in enumerate(self.experiment.metrics)}
        for name, metric in self.metrics.items():
            if metric.per and not self.log.session:
                raise UndiluteError(
                    f'metrics.{name}.per: "session" needs a `session` column in [{self.key}].'
                )
            with located(f"metrics.{name}.where"):
                where = metric.where and self._condition(metric.where)
            with located(f"metrics.{name}.{metric.kind}"):
                values = tuple(self._value(text, metric, where or "") for text in _values(metric))
            self.log.measures.append(
                Measure(name, prefixes[name], metric.kind, values, where, bool(metric.per))
            )
        if self.trigger:
            with located("trigger.when"):
                self.log.fired = self._condition(self.trigger.when)
            if self.log.session:
                self.log.has_loose_rows = any_row(self.engine, self.table, f"{self.log.session} IS NULL")

    def _typed(self, expression: Expression, *, plain: bool = False) -> ColumnType:
        (self.log.read if plain and expression.column else self.log.computed).update(expression.columns)
        if expression.column:
            return self.table.columns[expression.column]
        return self.engine.describe(select({"value": expression.sql}, f"{self.table.sql} AS source"))["value"]

    def _condition(self, text: str) -> str:
        expression = self._read(text)
        kind = self._typed(expression)
        if kind not in NUMERIC:
            raise UndiluteError(
                f"{text!r} is not true or false. Compare it with something, like {text} = 'yes'."
            )
        return self.dialect.as_boolean(expression.sql, kind)

    def _value(self, text: str, metric: Metric, where: str) -> str:
        if text == "1" and metric.kind in ("count", "ratio"):
            if "1" in metric.expressions and self.table.lookup("1"):
                raise UndiluteError("""'1' may be the number or the column. Write '1.0' or '"1"'.""")
            return text
        expression = self._read(text, per_session=bool(metric.per), where=where if metric.per else "")
        kind = self._typed(expression, plain=True)
        if kind not in NUMERIC:
            if metric.kind == "count":
                return expression.sql
            raise UndiluteError(
                f"{text!r} is not a number. Cast it, like CAST({text} AS {self.dialect.double})."
            )
        value = self.dialect.as_double(expression.sql, kind)
        return self.dialect.without_nan(value) if kind == "float" and not expression.column else value

    def refine_clock(self, binders: "list[_Binder]") -> None:
        """Against a finer clock, the assignments' or the trigger's, a time is only as good as its step."""
        others = [one for one in binders if one is not self and (one.name is None or one.trigger)]
        if self.name and self.log.clock and (ticks := [one.tick for one in others if one.tick]):
            self.log.clock = clocks.with_resolution(self.engine, self.table, self.log.clock, min(ticks))

    @cached_property
    def tick(self) -> int | None:
        clock = self.log.clock
        return (
            clocks.with_resolution(self.engine, self.table, clock).tick if clock and not clock.daily else None
        )

    def bind_attributes(self, bound: Bound) -> None:
        for key, name, role in self._attributes():
            column = self.table.find(name)
            kind, sql = self.table.columns[column], self.dialect.quote(column)
            if kind == "other":
                raise UndiluteError(f"{key}: {name!r} holds neither numbers nor labels.")
            self.log.read.add(column)
            if role == "labels" or kind == "text" or (key.endswith(".by") and kind != "float"):
                label = Attribute(f"label{len(bound.labels)}", self.dialect.as_text(sql, kind), numeric=False)
                bound.labels.setdefault(name, label)
            if role != "labels" and kind != "text":
                if kind not in NUMERIC:  # such as the day of signing up
                    sql = f"{self.dialect.microseconds(sql, kind, self.experiment.window.timezone)} / {DAY}"
                number = Attribute(
                    f"number{len(bound.numbers)}", self.dialect.as_double(sql, kind), numeric=True
                )
                bound.numbers.setdefault(name, number)


def _values(metric: Metric) -> list[str]:
    return ["1" if metric.kind == "count" and text.strip() == "*" else text for text in metric.expressions]


def any_row(engine: Engine, table: Table, condition: str) -> bool:
    return bool(engine.fetch(f"SELECT 1 FROM {table.sql} AS source WHERE {condition} LIMIT 1"))


def identifier(engine: Engine, table: Table, column: str, kinds: set[ColumnType]) -> str:
    """An id that matches ids of these types."""
    if table.columns[column] == "float" and _are_rounded(engine, table, column):
        raise UndiluteError(
            f"{table.name} holds {column!r} as floats, which have rounded ids this long. "
            "Load the column as text or whole numbers."
        )
    return logs.identifier(table, column, kinds, engine.dialect)


def _are_rounded(engine: Engine, table: Table, column: str) -> bool:
    """Past what a double can tell apart or, if every id fits 32 bits exactly, past what those can."""
    sql = logs.cleaned(table, column, engine.dialect)
    if not any_row(engine, table, f"ABS({sql}) > {2**24}"):
        return False
    if any_row(engine, table, f"ABS({sql}) > {2**53}"):
        return True
    if any_row(engine, table, f"{engine.dialect.as_double(f'CAST({sql} AS REAL)')} <> {sql}"):
        return False
    long_ids = f"SELECT DISTINCT {sql} FROM {table.sql} AS source WHERE ABS({sql}) > {2**24} LIMIT 30"
    return len(engine.fetch(long_ids)) == 30
