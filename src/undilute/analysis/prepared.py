"""Build the unit table in the engine. Every verb starts here."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime

import numpy as np

from undilute import progress
from undilute.analysis import variants
from undilute.analysis.binding import Bound, bind
from undilute.analysis.variants import Variants
from undilute.checks import ending, lead
from undilute.checks.ending import Ending, Logged
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.records import Finding
from undilute.spec import values
from undilute.spec.models import Experiment
from undilute.spec.values import DAY
from undilute.sql import assigned, logs
from undilute.sql.assigned import ASSIGNED, USABLE, Period, Phases, Status
from undilute.sql.outcome import Outcome
from undilute.sql.table import Stage, select
from undilute.sql.tallies import tallies
from undilute.sql.units import UNITS, UnitPlan
from undilute.stats.moments import Array


@dataclass
class Census:
    """Counts of the assigned units."""

    by_status: Array  # status × phase × arm
    several: int = 0
    first_assigned: int | None = None
    last_assigned: int | None = None
    gaps: dict[str, int] = field(default_factory=dict)  # missing values, by flat metric or attribute column

    def __post_init__(self) -> None:
        self.entered: Array = self.by_status[Status.ANALYSED].sum(
            1
        )  # by phase, whatever arms are dropped later


@dataclass
class Prepared:
    engine: Engine
    experiment: Experiment
    bound: Bound
    plan: UnitPlan
    variants: Variants
    census: Census
    ending: Ending
    findings: list[Finding]

    @property
    def units(self) -> Array:
        """How many are analysed in each arm."""
        return np.asarray(self.by_phase.sum(0))

    @property
    def by_phase(self) -> Array:
        return np.asarray(self.census.by_status[Status.ANALYSED])

    def outcome(self, metric: str) -> Outcome:
        prefix = next((measure.prefix for measure in self.plan.flat if measure.name == metric), "")
        return self.plan.outcome(metric, complete=not self.census.gaps.get(f"{prefix}_gaps"))

    def pool_arms(self, *, only_control: bool) -> None:
        """Forget who got which variant, for A/A tests."""
        self.engine.rename(UNITS, "_experiment")
        columns = {name: name for name in self.engine.describe("SELECT * FROM _experiment")} | {"__arm": "0"}
        self.engine.define(Stage(UNITS, select(columns, "_experiment", "WHERE __arm = 0" * only_control)))
        self.census.by_status = self.census.by_status[..., : 1 if only_control else None].sum(
            2, keepdims=True
        )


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
    period, findings = _with_lead(engine, bound, period, spec.lead, one_row_each=one_row_each)
    end = ending.find(_logged(experiment, bound), period)
    closed = tuple(tuple(np.flatnonzero(shares == 0).tolist()) for shares in found.planned)
    plan = UnitPlan(
        engine.dialect,
        replace(period, complete=end.complete),
        Phases(tuple(experiment.phase_starts), closed),
        log,
        bound.events,
        bound.attributes,
        session_scope=bool(experiment.trigger and experiment.trigger.scope == "session"),
        one_row_each=one_row_each,
        keeps_ids=not compared,
        trusting=trusting and one_row_each and _is_plain(experiment, bound),
    )
    for stage in plan.assigning(arm):
        engine.define(stage)
    census = _census(engine, plan, found)
    progress.step("Adding up each unit's events")
    for stage in (*plan.adding_up(), plan.units()):
        engine.define(stage)
    return Prepared(engine, experiment, bound, plan, found, census, end, bound.findings + findings)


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


def _with_lead(
    engine: Engine, bound: Bound, period: Period, declared: str | None, *, one_row_each: bool
) -> tuple[Period, list[Finding]]:
    """A `lead` of 0 says that no request is treated before its assignment, however the logs look."""
    period = replace(period, lead=values.duration(declared) if declared else 0)
    own, log = bound.assignments, next((log for log in bound.events if log.fired), None)
    if not (own.clock and log and log.clock) or (declared and not period.lead):
        return period, []
    pile = lead.width(engine, own, log, bound.activity, period.lead, one_row_each=one_row_each)
    counted = replace(period, led=pile) if pile <= lead.COUNTED_WITHIN else period
    return counted, [lead.finding(pile, period.lead)] if pile else []


def _logged(experiment: Experiment, bound: Bound) -> list[Logged]:
    deciding = {name: experiment.metrics[name] for name in experiment.deciding}
    by_trigger = any(metric.uses_trigger for metric in deciding.values())
    return [
        Logged(
            f"[{log.key}]",
            bound.activity.get(log.key),
            log.through,
            any(measure.name in deciding for measure in log.measures)
            or bool(by_trigger and log.fired and not log.is_assignments),
            enrols=log.is_assignments,
        )
        for log in (bound.assignments, *bound.events)
    ]


def _one_row_each(engine: Engine, bound: Bound) -> bool:
    log = bound.assignments
    if not log.unit or log.by_session or log.id:
        return not log.unit
    [(rows, units)] = engine.fetch(f"SELECT COUNT(*), COUNT(DISTINCT __unit) FROM {USABLE}")
    return bool(rows == units)


def _is_plain(experiment: Experiment, bound: Bound) -> bool:
    """Whether the first thing that we ask of the values is their sums, where a gap shows by itself."""
    timed = bound.assignments.clock or experiment.window.follow
    return not (bound.events or bound.labels or bound.segments or timed or experiment.trigger) and all(
        metric.kind in ("sum", "mean", "ratio")
        and not (metric.where or metric.cap or metric.cap_at is not None or metric.strata)
        and not experiment.wants_typical(metric)
        for metric in experiment.metrics.values()
    )


def _census(engine: Engine, plan: UnitPlan, found: Variants) -> Census:
    by_status = np.zeros((len(Status), plan.phases.count, len(found.labels)), int)
    if plan.trusting:
        by_status[Status.ANALYSED] = found.rows
        return Census(by_status)
    gaps = {f"{one.prefix}_gaps": f"SUM({one.prefix}_gaps)" for one in plan.flat if "gaps" in tallies(one)}
    gaps |= {one.name: f"COUNT(*) - COUNT({one.name})" for one in plan.attributes if one.numeric}
    since = "__since" if plan.timed else "CAST(NULL AS BIGINT)"
    phase = "__phase" if plan.phases.count > 1 else "0"
    columns = {"__status": "__status", "__arm": "__arm", "units": "COUNT(*)", "several": "SUM(__several)"}
    columns |= {"earliest": f"MIN({since})", "latest": f"MAX({since})"}
    rows = engine.fetch(
        select(
            columns | {f"n{i}": sql for i, sql in enumerate(gaps.values())} | {"__phase": phase},
            ASSIGNED,
            "GROUP BY __status, __arm" + (", __phase" if plan.phases.count > 1 else ""),
        )
    )
    for status, arm, units, *_, phase in rows:
        by_status[status, phase, arm] = units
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
            "window.follow: no unit's follow-up has run out by the window's end, `as_of`, or the last day "
            "that the logs are complete for. Look later or, if the logs hold every row up to a later day, "
            "give that as their `through`."
        )
    if by_status[Status.UNPLANNED].any():
        return "assignments.phases: no unit entered in a phase that plans its variant. Check each `start`."
    return (
        "assignments: every unit is in several variants at once. Check `unit`, "
        "or give `time` so the earliest counts."
    )
