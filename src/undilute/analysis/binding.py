"""Match the spec to the data: find each table and column, and learn how it holds ids and times."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from undilute import limits
from undilute.checks import repeats
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.records import Finding
from undilute.sources import activity, clocks, ids
from undilute.sources.activity import SLOT, Activity
from undilute.sources.ids import IdColumn
from undilute.spec.load import located
from undilute.spec.models import Experiment, Metric, Source
from undilute.spec.values import DAY
from undilute.sql import expressions, logs
from undilute.sql.assigned import Attribute
from undilute.sql.expressions import Expression
from undilute.sql.logs import Clock, Log, Measure
from undilute.sql.table import NUMERIC, Needs, Role, Table, when


@dataclass
class Bound:
    assignments: Log
    events: list[Log]
    activity: dict[str, Activity] = field(default_factory=dict)  # of each timed source, by its key
    findings: list[Finding] = field(default_factory=list)
    # By the spec's name for the column: covariates and strata of either kind, then segments.
    numbers: dict[str, Attribute] = field(default_factory=dict)
    labels: dict[str, Attribute] = field(default_factory=dict)
    segments: dict[str, Attribute] = field(default_factory=dict)

    @property
    def attributes(self) -> list[Attribute]:
        return [*self.numbers.values(), *self.labels.values(), *self.segments.values()]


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
    bound = _bind_all([own, *others])
    own.bind_attributes(bound)
    bound.findings += repeats.review(engine, own.log, own.possible_ids)
    return bound


def bind_events(engine: Engine, experiment: Experiment) -> Bound:
    """Every source of events, where there are no assignments yet. The first stands in their place."""
    binders = [_Binder(engine, experiment, name, source) for name, source in experiment.events.items()]
    for binder in binders:
        if "unit" not in binder.named:
            raise UndiluteError(f"{binder.key}.unit: name the column of unit ids.")
    return replace(_bind_all(binders), events=[binder.log for binder in binders])


def _bind_all(binders: "list[_Binder]") -> Bound:
    for binder in binders:
        binder.open()
    for binder in binders:
        binder.bind_ids(binders)
        binder.bind_expressions()
    timed = {
        binder.key: binder.refine_clock(binders, binder.log.clock) for binder in binders if binder.log.clock
    }
    first, *others = (binder.log for binder in binders)
    return Bound(first, others, timed, [finding for binder in binders for finding in binder.findings])


def open_table(
    engine: Engine, source: Source, columns: dict[str, Role], required: Iterable[str] = ()
) -> Table:
    """A table outside an experiment's plan. `columns` maps each wanted name to its role in `Needs`."""
    return with_roles(engine, engine.open(source, list(columns)), source, columns, required)


def with_roles(
    engine: Engine, table: Table, source: Source, columns: dict[str, Role], required: Iterable[str]
) -> Table:
    for name in required:  # while the error can still list every column
        table.find(name)
    uses = [(column, role) for name, role in columns.items() if (column := table.lookup(name))]
    return engine.read(table, source, Needs().add(uses))


class _Binder:
    table: Table
    log: Log

    def __init__(self, engine: Engine, experiment: Experiment, name: str | None, source: Source) -> None:
        self.engine, self.dialect, self.experiment = engine, engine.dialect, experiment
        self.findings: list[Finding] = []
        self.possible_ids: list[str] = []  # of assignments that name no unit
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
            self.table = self.engine.read(self.table, self.source, needs)
        self.named = {key: self.table.read_as(name, _role_of(key)) for key, name in self.named.items()}
        if self.name is None and "unit" in self.named:
            self._leave_out_placeholders()
        place = list(self.experiment.events).index(self.name) if self.name else ""
        stage = "_" + re.sub(r"[^a-z0-9]", "", (self.name or "assignments").lower())[:20] + str(place)
        self.log = Log(self.key, stage, self.table, through=self.source.through)
        if "time" in self.named:
            with located(f"{self.key}.time"):
                self.log.clock = clocks.read(
                    self.engine,
                    self.table,
                    self.named["time"],
                    self.experiment.window.timezone,
                    self.source.resolution,
                )

    def _leave_out_placeholders(self) -> None:
        if found := ids.placeholders(self.engine, self._id("unit"), sentinels=True):
            self.table = ids.without(self.table, found)
            self.findings.append(found.finding("the assignments", "are left out"))

    def _id(self, key: str) -> IdColumn:
        return IdColumn(self.table, self.named[key])

    def _needs(self) -> Needs:
        needs = Needs().add((column, _role_of(key)) for key, column in self.named.items())
        for key, text, role, per_session in self._expressions():
            with located(key):
                needs.add(self._read(text, role, per_session=per_session).uses)
        if self.name is not None:
            return needs
        for use in self._attributes():
            with located(use.key):
                column = self.table.find(use.name)
            needs.add([(column, use.role), (column, "text" if use.stratifies else use.role)])
        if "unit" not in self.named and "variant" in self.named:
            self.possible_ids = repeats.candidates(self.table, set(needs.roles))
            needs.spare |= set(self.possible_ids)
        elif "unit" in self.named and any(
            metric.kind in ("sum", "count") for metric in self.metrics.values()
        ):
            needs.spare |= set(self.table.columns)  # to tell whether whole rows repeat
        return needs

    def _expressions(self) -> list[tuple[str, str, Role, bool]]:
        """Each expression's key and text, how a bare column is read, and whether it is over a session."""
        found: list[tuple[str, str, Role, bool]] = []
        for name, metric in self.metrics.items():
            key = f"metrics.{name}.{metric.kind}"
            found += [(key, text, _value_role(metric), bool(metric.per)) for text in _values(metric)]
            found += [(f"metrics.{name}.where", metric.where, "number", False)] if metric.where else []
        return found + ([("trigger.when", self.trigger.when, "number", False)] if self.trigger else [])

    def _attributes(self) -> "list[_AttributeUse]":
        segments = [name for by in self.experiment.analysis.groupings for name in by]
        found = [_AttributeUse("analysis.segments", name, "label") for name in segments]
        for key, metric in self.experiment.metrics.items():
            found += [_AttributeUse(f"metrics.{key}.covariates", name, "value") for name in metric.covariates]
            by = metric.strata.by if metric.strata else "history"
            if (metric.strata or self.experiment.wants_typical(metric)) and (
                by != "history" or self.table.lookup(by)
            ):
                found.append(
                    _AttributeUse(
                        f"metrics.{key}.strata.by",
                        by,
                        "value",
                        stratifies=not (metric.strata and metric.strata.is_cut),
                    )
                )
        return found

    def _read(
        self, text: str, role: Role = "number", *, per_session: bool = False, where: str = ""
    ) -> Expression:
        return expressions.read(text, self.table, self.dialect, role, per_session=per_session, where=where)

    def bind_ids(self, binders: "list[_Binder]") -> None:
        if "unit" in self.named:
            self.log.unit = self._matching("unit", binders)
        if "session" in self.named:
            self.log.session = self._or_missing("session", self._matching("session", binders))
        if "id" in self.named:
            self.log.id = self._or_missing("id", self._matching("id", [self]))
        if self.name is None:
            self.log.extra["__variant"] = self._variant()

    def _matching(self, key: str, binders: "list[_Binder]") -> str:
        with located(f"{self.key}.{key}"):
            return ids.identifier(
                self.engine, self._id(key), [one._id(key) for one in binders if key in one.named]
            )

    def _or_missing(self, key: str, sql: str) -> str:
        found = ids.placeholders(self.engine, self._id(key), sentinels=False)
        if found is None:
            return sql
        self.findings.append(found.finding(f"[{self.key}]", f"count as having no `{key}`"))
        return when(f"NOT {found.condition}", sql)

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
                uses = (self._read(text, per_session=bool(metric.per)).uses for text in _values(metric))
            columns = frozenset(column for own in uses for column, _ in own)
            self.log.measures.append(
                Measure(name, prefixes[name], metric.kind, values, where, bool(metric.per), columns)
            )
        if self.trigger:
            with located("trigger.when"):
                self.log.fired = self._condition(self.trigger.when)
            if self.log.session:
                self.log.has_loose_rows = self.engine.any_row(self.table, f"{self.log.session} IS NULL")

    def _condition(self, text: str) -> str:
        expression = self._read(text)
        self.log.computed.update(expression.columns)
        return self.engine.condition(self.table, expression)

    def _value(self, text: str, metric: Metric, where: str) -> str:
        if text == "1" and metric.kind in ("count", "ratio"):
            if "1" in metric.expressions and self.table.lookup("1"):
                raise UndiluteError("""'1' may be the number or the column. Write '1.0' or '"1"'.""")
            return text
        expression = self._read(
            text, _value_role(metric), per_session=bool(metric.per), where=where if metric.per else ""
        )
        (self.log.read if expression.column else self.log.computed).update(expression.columns)
        kind = self.engine.type_of(self.table, expression)
        if kind not in NUMERIC:
            if metric.kind == "count":
                return expression.sql
            raise UndiluteError(
                f"{text!r} is not a number. Cast it, like CAST({text} AS {self.dialect.double})."
            )
        value = self.dialect.as_double(expression.sql, kind)
        return self.dialect.without_nan(value) if kind == "float" and not expression.column else value

    def refine_clock(self, binders: "list[_Binder]", clock: Clock) -> Activity:
        """Against a finer clock, the assignments' or the trigger's, a time is only as good as its step."""
        others = [one for one in binders if one is not self and (one.name is None or one.trigger)]
        ticks = [one.tick for one in others if one.tick] if self.name else []
        if ticks:
            clock = clocks.with_tick(self.engine, self.table, clock)
        found = activity.read(self.engine, self.table, clock, min(ticks, default=SLOT))
        if ticks and not (clock.daily or clock.declared):
            clock = replace(
                clock, doubted=tuple(step for step in found.doubted_steps(clock.tick) if step > min(ticks))
            )
        self.log.clock = clock
        return found

    @cached_property
    def tick(self) -> int | None:
        clock = self.log.clock
        return clocks.with_tick(self.engine, self.table, clock).tick if clock and not clock.daily else None

    def _stratifying(self, name: str) -> str:
        """Strata that are not cut take 1.1 and 1.10 for two labels, as no column of numbers holds both."""
        number, text = (self.table.read_as(name, role) for role in ("value", "text"))
        if number == text or self.table.columns[number] != "float":
            return number
        counts = ", ".join(f"COUNT(DISTINCT {self.dialect.quote(one)})" for one in (number, text))
        known = f"{self.dialect.quote(number)} IS NOT NULL"
        [(numbers, texts)] = self.engine.fetch(
            f"SELECT {counts} FROM {self.table.sql} AS source WHERE {known}"
        )
        return text if numbers < texts <= limits.STRATA else number

    def bind_attributes(self, bound: Bound) -> None:
        for use in self._attributes():
            column = self._stratifying(use.name) if use.stratifies else self.table.read_as(use.name, use.role)
            kind, sql = self.table.columns[column], self.dialect.quote(column)
            if kind == "other":
                raise UndiluteError(f"{use.key}: {use.name!r} holds neither numbers nor labels.")
            self.log.read.add(column)
            text = self.dialect.as_text(sql, kind)
            if use.role == "label":
                bound.segments.setdefault(
                    use.name, Attribute(f"segment{len(bound.segments)}", text, numeric=False)
                )
                continue
            if kind == "text" or (use.stratifies and kind != "float"):
                bound.labels.setdefault(use.name, Attribute(f"label{len(bound.labels)}", text, numeric=False))
            if kind != "text":
                if kind not in NUMERIC:  # such as the day of signing up
                    sql = f"{self.dialect.microseconds(sql, kind, self.experiment.window.timezone)} / {DAY}"
                number = Attribute(
                    f"number{len(bound.numbers)}", self.dialect.as_double(sql, kind), numeric=True
                )
                bound.numbers.setdefault(use.name, number)


@dataclass(frozen=True)
class _AttributeUse:
    key: str  # of the spec
    name: str
    role: Role
    stratifies: bool = False  # by its own values, with no cuts


def _role_of(key: str) -> Role:
    return "time" if key == "time" else "label"


def _value_role(metric: Metric) -> Role:
    return "value" if metric.kind == "count" else "number"


def _values(metric: Metric) -> list[str]:
    return ["1" if metric.kind == "count" and text.strip() == "*" else text for text in metric.expressions]
