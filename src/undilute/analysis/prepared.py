"""Build the unit table in the engine. Every verb starts here."""

import math
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cached_property

import numpy as np

from undilute import progress
from undilute.analysis import clocks, variants
from undilute.analysis.binding import Bound, bind
from undilute.analysis.variants import Variants
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.spec.models import Experiment
from undilute.spec.values import DAY
from undilute.sql import assigned, logs
from undilute.sql.assigned import ASSIGNED, LEAD, NEAR, USABLE, Period, Status
from undilute.sql.outcome import Outcome
from undilute.sql.table import Stage, select, when
from undilute.sql.tallies import tallies
from undilute.sql.units import UNITS, UnitPlan
from undilute.stats.moments import Array


@dataclass
class Census:
    """Counts of the assigned units."""

    by_status: Array  # status × arm
    several: int = 0
    first_assigned: int | None = None
    last_assigned: int | None = None
    gaps: dict[str, int] = field(default_factory=dict)  # missing values, by flat metric or attribute column


@dataclass
class Prepared:
    engine: Engine
    experiment: Experiment
    bound: Bound
    plan: UnitPlan
    variants: Variants
    census: Census

    @property
    def units(self) -> Array:
        """How many are analysed in each arm."""
        return np.asarray(self.census.by_status[Status.ANALYSED])

    def outcome(self, metric: str) -> Outcome:
        prefix = next((measure.prefix for measure in self.plan.flat if measure.name == metric), "")
        return self.plan.outcome(metric, complete=not self.census.gaps.get(f"{prefix}_gaps"))

    def pool_arms(self, *, only_control: bool) -> None:
        """Forget who got which variant, for A/A tests."""
        self.engine.rename(UNITS, "_experiment")
        columns = {name: name for name in self.engine.describe("SELECT * FROM _experiment")} | {"__arm": "0"}
        self.engine.define(Stage(UNITS, select(columns, "_experiment", "WHERE __arm = 0" * only_control)))
        self.census.by_status = self.census.by_status[:, : 1 if only_control else None].sum(1, keepdims=True)

    @cached_property
    def last_times(self) -> dict[str, int | None]:
        """The last time in each log, past the window too."""
        every, since = (self.bound.assignments, *self.bound.events), self.census.first_assigned
        return {
            log.key: clocks.latest(self.engine, log.table, log.clock, since) for log in every if log.clock
        }

    @property
    def latest(self) -> int | None:
        return max((time for time in self.last_times.values() if time is not None), default=None)


def prepare(
    engine: Engine,
    experiment: Experiment,
    as_of: date | datetime | None = None,
    *,
    compared: bool = True,
    trusting: bool = False,
    bound: Bound | None = None,
) -> Prepared:
    """With `trusting`, a plain table is not searched for gaps; `summary.Gaps` tells if it had some."""
    progress.step("Reading the tables")
    period = Period.of(experiment.window, as_of)
    bound = bound or bind(engine, experiment)
    log, spec = bound.assignments, experiment.assignments
    assert spec is not None
    _check_window(experiment, bound, compared)
    if period.follow and period.follow < DAY and any(one.clock and one.clock.daily for one in bound.events):
        raise UndiluteError("window.follow: events are dated only by day, so it must be at least a day.")
    if period.zone != "UTC" and (log.clock is None or log.clock.daily):
        period = replace(period, clock_change=DAY // 24)
    engine.define(
        logs.rows(replace(log, read=set(), computed=set()), engine.dialect)
    )  # ids and times only, so far
    found = variants.read(engine, log, period, spec, compared=compared)
    arm = assigned.arm(found.spellings, engine.dialect)
    engine.define(assigned.usable(log, period, arm))
    one_row_each = _one_row_each(engine, bound)
    plan = UnitPlan(
        engine.dialect,
        period,
        log,
        bound.events,
        [*bound.numbers.values(), *bound.labels.values()],
        session_scope=bool(experiment.trigger and experiment.trigger.scope == "session"),
        one_row_each=one_row_each,
        keeps_ids=not compared,
        trusting=trusting and one_row_each and _is_plain(experiment, bound),
        led=_triggers_lead(engine, bound),
    )
    for stage in plan.assigning(arm):
        engine.define(stage)
    census = _census(engine, plan, found)
    progress.step("Adding up each unit's events")
    for stage in (*plan.adding_up(), plan.units()):
        engine.define(stage)
    return Prepared(engine, experiment, bound, plan, found, census)


def _check_window(experiment: Experiment, bound: Bound, compared: bool) -> None:
    window, spec = experiment.window, experiment.assignments
    if compared and not (spec and spec.variant):
        raise UndiluteError(
            "assignments.variant: name the column of variants. With no experiment yet, "
            "use `calibrate` or `plan`."
        )
    for key in ("history", "follow"):
        if getattr(window, key) and not (bound.assignments.clock or window.start):
            raise UndiluteError(
                f"window.{key}: this needs the moment of assignment. Set assignments.time or window.start."
            )
    if not bound.assignments.unit and bound.assignments.by_session:
        raise UndiluteError("assignments.unit: sessions belong to units, so name the column of unit ids.")
    if not bound.assignments.unit and bound.assignments.id:
        raise UndiluteError(
            "assignments.id: without `unit` each row is a unit. Name this column as `unit` instead."
        )


def _triggers_lead(engine: Engine, bound: Bound) -> bool:
    """A service may log its trigger and then, on looking up the variant, the assignment.

    That request was treated, and must not pass for history. It shows as a pile of triggers just before
    assignments, against those a moment earlier.
    """
    own, log = bound.assignments, next((log for log in bound.events if log.fired), None)
    if not (own.clock and log and log.clock) or own.clock.daily or log.clock.daily:
        return False
    for stage in assigned.near_triggers(log, engine.dialect, 2 * LEAD):
        engine.define(stage)
    [(close, both)] = engine.fetch(f"SELECT COUNT({when(f'__lag <= {LEAD}', '1')}), COUNT(*) FROM {NEAR}")
    return bool(2 * close - both > max(3.3 * math.sqrt(both), both / 2))


def _one_row_each(engine: Engine, bound: Bound) -> bool:
    log = bound.assignments
    if not log.unit or log.by_session or log.id:
        return not log.unit
    [(rows, units)] = engine.fetch(f"SELECT COUNT(*), COUNT(DISTINCT __unit) FROM {USABLE}")
    return bool(rows == units)


def _is_plain(experiment: Experiment, bound: Bound) -> bool:
    """Whether the first thing that we ask of the values is their sums, where a gap shows by itself."""
    timed = bound.assignments.clock or experiment.window.follow
    return not (bound.events or bound.labels or timed or experiment.trigger) and all(
        metric.kind in ("sum", "mean", "ratio")
        and not (metric.where or metric.cap or metric.cap_at is not None or metric.strata)
        and not experiment.wants_typical(metric)
        for metric in experiment.metrics.values()
    )


def _census(engine: Engine, plan: UnitPlan, found: Variants) -> Census:
    by_status = np.zeros((len(Status), len(found.labels)), int)
    if plan.trusting:
        by_status[Status.ANALYSED] = found.rows
        return Census(by_status)
    gaps = {f"{one.prefix}_gaps": f"SUM({one.prefix}_gaps)" for one in plan.flat if "gaps" in tallies(one)}
    gaps |= {one.name: f"COUNT(*) - COUNT({one.name})" for one in plan.attributes if one.numeric}
    since = "__since" if plan.timed else "CAST(NULL AS BIGINT)"
    columns = {"__status": "__status", "__arm": "__arm", "units": "COUNT(*)", "several": "SUM(__several)"}
    columns |= {"earliest": f"MIN({since})", "latest": f"MAX({since})"}
    rows = engine.fetch(
        select(
            columns | {f"n{i}": sql for i, sql in enumerate(gaps.values())},
            ASSIGNED,
            "GROUP BY __status, __arm",
        )
    )
    for status, arm, units, *_ in rows:
        by_status[status, arm] = units
    analysed = [row for row in rows if row[0] == Status.ANALYSED]
    if not analysed:
        raise UndiluteError(_nobody_left(by_status))
    times = [int(time) for row in analysed for time in row[4:6] if time is not None]
    counts = {name: int(sum(row[6 + i] for row in analysed)) for i, name in enumerate(gaps)}
    return Census(
        by_status,
        int(sum(row[3] for row in rows)),
        min(times, default=None),
        max(times, default=None),
        counts,
    )


def _nobody_left(by_status: Array) -> str:
    if by_status[Status.STILL_FOLLOWED].any():
        return (
            "window.follow: no unit's follow-up has run out by the window's end or `as_of`. Shorten it, "
            "or look later."
        )
    return (
        "assignments: every unit is in several variants at once. Check `unit`, "
        "or give `time` so the earliest counts."
    )
