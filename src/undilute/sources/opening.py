"""Match the spec to the data: find each table and column, and learn how it holds ids and times."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from undilute.engines.base import Engine
from undilute.engines.sql import when
from undilute.errors import UndiluteError
from undilute.metrics.kind import kind_of
from undilute.sources.attributes import Attributes
from undilute.sources.expressions import Expression
from undilute.sources.logs import Log, Measure
from undilute.sources.repeats import Repeats
from undilute.sources.tables import NUMERIC, Needs, Role, Table, cleaned
from undilute.spec.load import located
from undilute.spec.models import Experiment, Metric, Source
lazy from undilute.sources import activity, attributes, clocks, expressions, ids, repeats, scans
lazy from undilute.sources.ids import IdColumn, Placeholders


@dataclass(frozen=True)
class Sources:
    assignments: Log
    events: list[Log]
    attributes: Attributes = field(default_factory=Attributes)
    placeholders: dict[tuple[str, str], Placeholders] = field(default_factory=dict)  # by source and key
    repeats: Repeats | None = None

    @property
    def logs(self) -> list[Log]:
        return [self.assignments, *self.events]


def open_sources(engine: Engine, experiment: Experiment) -> Sources:
    if experiment.assignments is None:
        raise UndiluteError("assignments: this section is required. It says who got which variant.")
    used = {*one.sources for one in experiment.metrics.values()}
    used |= {experiment.trigger.events} if experiment.trigger else set()
    own = _Opener(engine, experiment, None, experiment.assignments)
    others = [
        _Opener(engine, experiment, name, one) for name, one in experiment.events.items() if name in used
    ]
    if (others or experiment.attributes) and not experiment.assignments.unit:
        raise UndiluteError(
            "assignments.unit: name the column of unit ids, so that other tables can be matched to units."
        )
    log, *events = _open_all([own, *others])
    placeholders = {
        (one.key, key): found for one in (own, *others) for key, found in one.placeholders.items()
    }
    log.table = attributes.joined(engine, experiment, log.table, own.named.get("unit"))
    found = attributes.read(engine, experiment, log)
    return Sources(log, events, found, placeholders, repeats.find(engine, log, own.possible_ids))


def open_events(engine: Engine, experiment: Experiment) -> list[Log]:
    """Every source of events, where there are no assignments yet."""
    openers = [_Opener(engine, experiment, name, source) for name, source in experiment.events.items()]
    for opener in openers:
        if "unit" not in opener.named:
            raise UndiluteError(f"{opener.key}.unit: name the column of unit ids.")
    return _open_all(openers)


def _open_all(openers: list[_Opener]) -> list[Log]:
    """Ids and clocks are set against the other sources', so each step waits for all of them."""
    assignments = None
    for opener in openers:
        opener.open(assignments)
        assignments = assignments if opener.name else opener.log
    for opener in openers:
        opener.match_ids(openers)
        opener.read_expressions()
    for opener in openers:
        opener.refine_clock(openers)
    return [opener.log for opener in openers]


def with_roles(
    engine: Engine, table: Table, source: Source, roles: dict[str, Role], required: Iterable[str]
) -> Table:
    """For a table outside an experiment's plan."""
    for name in required:  # while the error can still list every column
        table.find(name)
    uses = [(column, role) for name, role in roles.items() if (column := table.lookup(name))]
    return engine.read(table, source, Needs().add(uses))


class _Opener:
    table: Table
    log: Log

    def __init__(self, engine: Engine, experiment: Experiment, name: str | None, source: Source) -> None:
        self.engine, self.dialect, self.experiment = engine, engine.dialect, experiment
        self.name, self.key = name, "assignments" if name is None else f"events.{name}"
        self.metrics = {key: metric for key, metric in experiment.metrics.items() if name in metric.sources}
        self.trigger = (
            experiment.trigger if experiment.trigger and experiment.trigger.events == name else None
        )
        unit = source.unit or (experiment.assignments and experiment.assignments.unit)
        self.source = source.model_copy(update={"unit": unit})
        keys = "unit", "variant", "time", "session", "id"
        self.named: dict[str, str] = {
            key: column for key in keys if (column := getattr(self.source, key, None))
        }
        self.placeholders: dict[str, Placeholders] = {}
        self.possible_ids: list[str] = []  # of assignments that name no unit

    def open(self, assignments: Log | None) -> None:
        plain = [text for metric in self.metrics.values() for text in metric.expressions]
        with located(self.key):
            self.table = self.engine.open(self.source, [*self.named.values(), *plain])
        whole, named, needs = self.table, self.named, self._needs()
        if self.name and assignments:
            needs = scans.of_events(needs, self.experiment, self.name, self.source, whole, assignments)
        self._read(whole, named, needs)
        period = needs.period
        if self.table.period and period and period.stop and scans.stops_short(self.log, self.experiment):
            self._read(whole, named, replace(needs, period=replace(period, stop=None)))

    def _read(self, whole: Table, named: dict[str, str], needs: Needs) -> None:
        with located(self.key):
            self.table = self.engine.read(whole, self.source, needs)
        self.named = {key: self.table.read_as(name, _role_of(key)) for key, name in named.items()}
        if self.name is None and "unit" in self.named and (found := self._placeholders("unit")):
            self.table = ids.without(self.table, found)
        stage = "_" + _sql_name(self.name, list(self.experiment.events)) if self.name else "_assignment"
        self.log = Log(self.key, stage, self.table, through=self.source.through)
        if time := self.named.get("time"):
            with located(f"{self.key}.time"):
                zone = self.experiment.window.timezone
                clock, resolution = (
                    clocks.as_stored(self.engine, self.table, time, zone),
                    self.source.resolution,
                )
                read = partial(activity.read, self.engine, self.table, clock)
                self.log.activity = self.engine.remembered((self.table.sql, clock), read)
                self.log.clock = clocks.resolved(
                    self.engine, self.table, clock, self.log.activity, resolution
                )

    def _needs(self) -> Needs:
        needs = Needs()
        for key, name in self.named.items():
            with located(f"{self.key}.{key}"):
                needs.add([(self.table.find(name), _role_of(key))])
        for key, text, role, per_session in self._expressions():
            with located(key):
                needs.add(
                    expressions.read(text, self.table, self.dialect, role, per_session=per_session).uses
                )
        if self.name is not None:
            return needs
        needs.add(attributes.uses(self.experiment, self.table))
        if "unit" not in self.named and "variant" in self.named:
            self.possible_ids = repeats.candidates(self.table, set(needs.roles))
            needs.spare |= set(self.possible_ids)
        elif "unit" in self.named and any(kind_of(one).counts_repeats for one in self.metrics.values()):
            needs.spare |= set(self.table.columns)  # to tell whether whole rows repeat
        return needs

    def _expressions(self) -> Iterator[tuple[str, str, Role, bool]]:
        """Each expression's key and text, how a bare column is read, and whether it is over a session."""
        for name, metric in self.metrics.items():
            for text in _values(metric):
                yield f"metrics.{name}.{metric.kind}", text, _value_role(metric), bool(metric.per)
            if metric.where and metric.events == self.name:
                yield f"metrics.{name}.where", metric.where, "number", False
            for step in (one for one in metric.steps if one.events == self.name and one.where):
                yield f"metrics.{name}.funnel", step.where or "", "number", False
        if self.trigger:
            yield "trigger.when", self.trigger.when, "number", False

    def _id(self, key: str) -> IdColumn:
        return IdColumn(self.table, self.named[key])

    def _placeholders(self, key: str) -> Placeholders | None:
        if found := ids.placeholders(self.engine, self._id(key), sentinels=key == "unit"):
            self.placeholders[key] = found
        return found

    def match_ids(self, openers: list[_Opener]) -> None:
        self.log.unit, self.log.session = self._matching("unit", openers), self._matching("session", openers)
        self.log.id = self._matching("id", [self])
        if column := self.named.get("variant"):
            sql, kind = cleaned(self.table, column, self.dialect), self.table.columns[column]
            self.log.variant = sql if kind in (*NUMERIC, "text") else self.dialect.as_text(sql, kind)
        elif self.name is None:
            self.log.variant = self.dialect.literal("everyone")

    def _matching(self, key: str, openers: list[_Opener]) -> str | None:
        if key not in self.named:
            return None
        with located(f"{self.key}.{key}"):
            sql = ids.identifier(
                self.engine, self._id(key), [one._id(key) for one in openers if key in one.named]
            )
        found = None if key == "unit" else self._placeholders(key)
        return when(f"NOT {found.condition}", sql) if found else sql

    def read_expressions(self) -> None:
        self.log.measures = [*self._measures(name, metric) for name, metric in self.metrics.items()]
        if self.trigger:
            with located("trigger.when"):
                self.log.fired = self._condition(self.trigger.when)
            if self.log.session:
                self.log.has_loose_rows = self.engine.any_row(self.table, f"{self.log.session} IS NULL")

    def _measures(self, name: str, metric: Metric) -> list[Measure]:
        if metric.per and not self.log.session:
            raise UndiluteError(f'metrics.{name}.per: "session" needs a `session` column in [{self.key}].')
        with located(f"metrics.{name}.where"):
            where = self._condition(metric.where) if metric.where and metric.events == self.name else None
        with located(f"metrics.{name}.{metric.kind}"):
            found = [self._value(text, metric, where or "") for text in _values(metric)]
        prefix, values = _sql_name(name, list(self.experiment.metrics)), tuple(one.sql for one in found)
        columns = frozenset(column for one in found for column, _ in one.uses)
        aggregates = tuple(one.aggregate for one in found if one.aggregate)
        plain = aggregates if len(aggregates) == len(found) else ()
        measure = Measure(name, prefix, kind_of(metric), values, where, bool(metric.per), columns, plain)
        if metric.funnel:
            with located(f"metrics.{name}.funnel"):
                return list(self._steps(measure, metric))
        return [replace(measure, label=self._label(metric)) if measure.kind.once_per_value else measure]

    def _label(self, metric: Metric) -> str:
        found = expressions.read(metric.expressions[0], self.table, self.dialect, _value_role(metric))
        kind = self.engine.type_of(self.table, found)
        if not found.columns or kind == "other":
            raise UndiluteError(
                f"metrics: {found.text!r} holds no values to tell apart. Name a column, like an id."
            )
        return self.dialect.without_nan(self.dialect.as_double(found.sql)) if kind == "float" else found.sql

    def _steps(self, measure: Measure, metric: Metric) -> Iterator[Measure]:
        for place, step in enumerate(metric.steps, 1):
            if step.events == self.name:
                conditions = filter(None, [measure.where, step.where and self._condition(step.where)])
                where, prefix = " AND ".join(conditions) or None, f"{measure.prefix}__{place}"
                last = place == len(metric.steps)
                yield replace(
                    measure, prefix=prefix, values=("1",), where=where, step=place, leads_on=not last
                )

    def _condition(self, text: str) -> str:
        expression = expressions.read(text, self.table, self.dialect)
        self.log.computed.update(expression.columns)
        return self.engine.condition(self.table, expression)

    def _value(self, text: str, metric: Metric, where: str) -> Expression:
        """As a number that is missing where it is NaN."""
        kind = kind_of(metric)
        if text == "1" and (kind.any_type or kind.is_ratio):
            if "1" in metric.expressions and self.table.lookup("1"):
                raise UndiluteError("""'1' may be the number or the column. Write '1.0' or '"1"'.""")
            return Expression(text, text, (), aggregate=("max", "1"))
        role, per_session = _value_role(metric), bool(metric.per)
        found = expressions.read(
            text, self.table, self.dialect, role, per_session=per_session, where=where if per_session else ""
        )
        (self.log.read if found.column else self.log.computed).update(found.columns)
        held = self.engine.type_of(self.table, found)
        if held in NUMERIC:
            value = self.dialect.as_double(found.sql, held)
            may_be_nan = held == "float" and not found.column
            return replace(found, sql=self.dialect.without_nan(value) if may_be_nan else value)
        if not kind.any_type:
            raise UndiluteError(
                f"{text!r} is not a number. Cast it, like CAST({text} AS {self.dialect.double})."
            )
        return replace(found, sql=when(f"{found.sql} IS NOT NULL", "1"), aggregate=None)

    def refine_clock(self, openers: list[_Opener]) -> None:
        """Against another clock, the assignments' or the trigger's, a time is only as good as its step."""
        others = [one for one in openers if one is not self and (one.name is None or one.trigger)]
        ticks = [one.log.tick for one in others if one.log.tick] if self.name else []
        if self.log.clock and self.log.activity and ticks:
            self.log.clock = self.log.activity.doubting(self.log.clock, min(ticks))


def _sql_name(name: str, among: list[str]) -> str:
    """The name itself, where it is safe in SQL and differs from the others."""
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower())[:24].strip("_")
    return (
        name
        if name == plain and name[0].isalpha() and name != "assignment"
        else f"n{among.index(name)}__{plain}"
    )


def _role_of(key: str) -> Role:
    return "time" if key == "time" else "label"


def _value_role(metric: Metric) -> Role:
    if kind_of(metric).once_per_value:
        return "label"
    return "value" if kind_of(metric).any_type else "number"


def _values(metric: Metric) -> list[str]:
    return ["1" if kind_of(metric).any_type and text.strip() == "*" else text for text in metric.expressions]
