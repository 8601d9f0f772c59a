"""Run a `UnitPlan`, for the unit table and the counts of what it left out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from undilute import progress
from undilute.columns import ONE, TRIGGERED, UNTRIGGERED, ZERO, Column, named, total
from undilute.engines.base import Engine
from undilute.engines.duck import DuckDB
from undilute.engines.sql import Stage
from undilute.errors import UndiluteError
from undilute.metrics.outcome import Outcome
from undilute.metrics.outcomes import defined
from undilute.metrics.windows import HISTORY, Part
from undilute.sources import repeats
from undilute.sources.logs import Measure
from undilute.spec import values
from undilute.spec.models import Experiment
from undilute.stats.moments import Array
from undilute.units import census, kernel
from undilute.units.arrays.reading import SqlBuilt
from undilute.units.arrays.stores import Labels
from undilute.units.census import Enrolled, RowCounts
from undilute.units.layout import COUNT, Aggregate, Layout
from undilute.units.plan import LeftOut, SourcePlan, Status, UnitPlan, tallies_of
from undilute.units.sql.units import Stages
from undilute.units.table import MISSING, Rows, Schema, Sessions, UnitTable
lazy from undilute.units.kernel.run import Kernel, NoRoom
lazy from undilute.units.sql import assigned, mismatch
lazy from undilute.units.sql.table import SqlRows, SqlTable


@dataclass(frozen=True)
class Built:
    """What an executor makes of a plan."""

    assigned: Rows  # every assigned unit, with its status
    totals: list[Rows]  # of each added source: a row per unit, and per reason to leave rows out
    table: Callable[[Schema, Array], UnitTable]  # from its schema and sizes


@dataclass(frozen=True)
class Units:
    experiment: Experiment
    plan: UnitPlan
    table: UnitTable
    enrolled: Enrolled
    _built: Built
    _engine: Engine
    _stages: Stages

    @property
    def labels(self) -> list[str]:
        return self.plan.variants.labels

    @cached_property
    def rows(self) -> list[tuple[SourcePlan, dict[LeftOut, RowCounts]]]:
        """Of each source that is read whole. One of which nothing counts is an error."""
        found = []
        for placed, totals in zip(self._stages.placed, self._built.totals, strict=True):
            if placed.source.previous is None:
                found.append((placed.source, counts := census.row_counts(placed.source, totals)))
                rows = {reason: one.rows for reason, one in counts.items()}
                if not (counts[LeftOut.NO].live or rows[LeftOut.DOUBTFUL] or self._may_be_empty(rows)):
                    first = self.enrolled.first
                    raise UndiluteError(
                        mismatch.nothing_counts(self._engine, self._stages, placed, rows, first)
                    )
        return found

    def _may_be_empty(self, rows: dict[LeftOut, int]) -> bool:
        """At an early look or in one metric's own window, a rare source such as refunds may have nothing."""
        span = self.plan.span
        early = span.as_of is not None and len(self.plan.added) > 1
        narrow = span.after > 0 or len(self.experiment.by_window) > 1
        placed = rows[LeftOut.NO] + rows[LeftOut.OUTSIDE] + rows[LeftOut.EARLY]
        return (early or narrow) and placed > 0

    def entries(self, length: int, between: tuple[int, int] | None = None) -> Array:
        return census.entries(self.plan, self._built.assigned, length, between)

    def identical_rows(self) -> int:
        return repeats.identical_rows(self._engine, self.plan.assignments.table)

    def unmet(self, metric: str) -> Measure | None:
        """The metric, or a step of it, if no row meets its condition."""
        own = ((log, one) for log in self.plan.sources.logs for one in log.measures if one.name == metric)
        return next(
            (one for log, one in own if one.where and not self._engine.any_row(log.table, one.where)), None
        )


def build(engine: Engine, plan: UnitPlan, experiment: Experiment, *, with_ids: bool = False) -> Units:
    stages = Stages(plan, engine.dialect, with_ids=with_ids)
    units = stages.units()
    engine.log.append(units)
    progress.step("Adding up each unit's events")
    built = _by_kernel(engine, stages, units) or _by_sql(engine, stages, units)
    enrolled = census.enrolled(plan, built.assigned)
    if not enrolled.by_status[Status.ANALYSED].any():
        raise _nobody_left(plan, enrolled.by_status)
    table = built.table(_schema(plan, experiment, set()), enrolled.by_status[Status.ANALYSED])
    if with_gaps := _with_gaps(table, plan, experiment):
        table = table.described(_schema(plan, experiment, with_gaps))
    return Units(experiment, plan, table, enrolled, built, engine, stages)


def _by_sql(engine: Engine, stages: Stages, units: Stage) -> Built:
    def table(schema: Schema, sizes: Array) -> UnitTable:
        if isinstance(engine, DuckDB):
            built = SqlBuilt(engine, stages, units, Labels(), int(sizes.sum()))
            if found := built.table(schema, sizes):
                return found
        return SqlTable(engine, units, stages, schema, sizes)

    return Built(SqlRows(engine, stages.assigned), [SqlRows(engine, one) for one in stages.totals], table)


def _by_kernel(engine: Engine, stages: Stages, units: Stage) -> Built | None:
    if not (isinstance(engine, DuckDB) and kernel.applies(engine, stages)):
        return None
    try:
        done = Kernel(engine, stages, units)
    except NoRoom:
        return None
    return Built(done.assigned, done.totals, done.table)


def _with_gaps(table: UnitTable, plan: UnitPlan, experiment: Experiment) -> set[str]:
    """The numbers from the assignments that are ever missing or not finite. Only those need guarding.

    The same pass takes the sums that a plain analysis asks for next, so a table without gaps is read once.
    """
    read, numbers, layout = assigned.flat_values(plan), plan.sources.attributes.numbers, Layout()
    names = [*read.values(), *(attribute.name for attribute in numbers.values())]
    slots = [(layout.total(named(name)), layout.slot(Aggregate("count", (named(name),)))) for name in names]
    if not names:
        return set()
    for measure in plan.flat if not (plan.firing or plan.added) else ():
        own = [named(read[sql]) for sql in measure.values if sql in read]
        known = [
            named(numbers[one].name) for one in experiment.metrics[measure.name].covariates if one in numbers
        ]
        for one, other in combinations_with_replacement(own + known, 2):
            layout.product(one, other)
        for one in own:
            layout.largest_square(one)
    sums = table.moments(layout, (table.schema.arm, table.schema.phase), "sums for everyone").values.sum(0)
    whole = (np.isfinite(sums[total]) and sums[count] == sums[COUNT] for total, count in slots)
    return {name for name, is_whole in zip(names, whole, strict=True) if not is_whole}


def _schema(plan: UnitPlan, experiment: Experiment, with_gaps: set[str]) -> Schema:
    tallied: dict[str, list[Outcome]] = {}
    earlier: dict[str, Column] = {}
    gaps: dict[str, Column] = {}
    sessions = None
    for source in plan.added:
        for one in source.log.measures:
            tallied.setdefault(one.name, []).append(source.outcome(one))
        if Part.OLDER in source.parts and not source.previous:
            rows = source.by_part(source.log.stage, "rows")
            earlier.setdefault(source.log.key, total(rows[part] for part in HISTORY))
        gaps |= {one.name: source.column(f"{one.prefix}_gaps") for one in source.log.measures}
        if source.log.fired:
            sessions = Sessions(source.by_part("", "sessions"), source.column("_sessions_fired"))
    if plan.fires_in_one_row:
        sessions = Sessions({Part.TOUCHED: TRIGGERED, Part.BEFORE: UNTRIGGERED}, TRIGGERED)
    read = {
        sql: Column("without NaN", named(name), may_miss=True) if name in with_gaps else named(name)
        for sql, name in assigned.flat_values(plan).items()
    }
    for one in plan.flat:
        among = named(f"{one.prefix}_where").equals(1) if one.where else ONE
        among &= named("__listed").equals(1) if plan.unlisted else ONE
        tallies, lacking = tallies_of(one, [read.get(sql, ONE) for sql in one.values], among)
        tallied[one.name] = [Outcome.of_one_row(one.kind, tallies, triggers=plan.firing is not None)]
        gaps[one.name] = lacking.of_one_row() if lacking else ZERO
    attributes = plan.sources.attributes
    numbers = {
        key: named(one.name).only(named(one.name).finite() if one.name in with_gaps else ONE)
        for key, one in attributes.numbers.items()
    }
    labels, segments = (
        {key: named(one.name, may_miss=True).filled(MISSING) for key, one in some.items()}
        for some in (attributes.labels, attributes.segments)
    )
    phase = named("__phase") if len(plan.phases) > 1 else ZERO
    identity = named("__unit" if plan.assignments.unit and not plan.unlisted else "__key")
    outcomes = {name: defined(experiment, name, tallied) for name in plan.metrics}
    gaps = {name: gaps[name] for name in experiment.measured(plan.metrics)}
    return Schema(
        named("__arm"), phase, identity, outcomes, gaps, earlier, sessions, numbers, labels, segments
    )


class StillFollowed(UndiluteError):
    """No unit has been in the experiment for long enough."""


def _nobody_left(plan: UnitPlan, by_status: Array) -> UndiluteError:
    if by_status[Status.STILL_FOLLOWED].any():
        return StillFollowed(
            f"No unit's follow-up of {values.spelled_duration(plan.span.wait)} has run out by the window's "
            "end, `as_of`, or the last day that the logs are complete for. Look later, shorten "
            f"`{'follow' if plan.span.follow else 'after'}` or, if the logs hold every row up to a "
            "later day, give that as their `through`."
        )
    if by_status[Status.UNPLANNED].any():
        return UndiluteError(
            "assignments.phases: no unit entered in a phase that plans its variant. Check each `start`."
        )
    return UndiluteError(
        "assignments: every unit is in several variants at once. Check `unit`, or give `time` so the "
        "earliest counts."
    )
