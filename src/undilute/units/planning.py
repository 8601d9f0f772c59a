"""From a spec to its `UnitPlan`. This asks the sources a few questions, and adds nothing up."""

from dataclasses import replace
from datetime import date, datetime

from undilute import progress
from undilute.engines.base import Engine
from undilute.engines.sql import Stage
from undilute.errors import UndiluteError, listing
from undilute.metrics.windows import Span
from undilute.sources import logs, variants
from undilute.sources.logs import Log
from undilute.sources.opening import Sources, open_sources
from undilute.sources.variants import Variants
from undilute.spec import values
from undilute.spec.load import located
from undilute.spec.models import Assignments, Experiment
from undilute.spec.values import DAY, HOUR
from undilute.units import ending
from undilute.units.ending import Logged
from undilute.units.plan import UnitPlan
lazy from undilute.units.sql import assigned, piles


def plan_units(
    engine: Engine,
    experiment: Experiment,
    as_of: date | datetime | None = None,
    *,
    compared: bool = True,
    sources: Sources | None = None,
) -> UnitPlan:
    """`compared` is off where there need be no variants, as in A/A tests."""
    progress.step("Reading the tables")
    sources, span = sources or open_sources(engine, experiment), Span.of(experiment.window, as_of)
    log, spec = sources.assignments, experiment.assignments
    assert spec is not None
    _check_window(experiment, spec, sources, span, compared)
    if span.zone != "UTC" and (log.clock is None or log.clock.daily):
        span = replace(span, clock_change=HOUR)
    bare = replace(log, read=set(), computed=set())  # ids and times only
    found = _variants(engine, bare, spec, span, compared)
    usable = assigned.usable(bare, found, span.stop, engine.dialect)
    one_row_each, lead = _one_row_each(engine, log, usable), values.duration(spec.lead or "0s")
    firing = next((one for one in sources.events if one.fired), None)
    # A `lead` of 0 says that no request is treated before its assignment, however the logs look.
    searched = firing and (spec.lead is None or lead)
    return UnitPlan(
        sources,
        found,
        span,
        tuple(experiment.phase_starts),
        ending.find(_logged(experiment, sources), span),
        one_row_each,
        session_scope=bool(experiment.trigger and experiment.trigger.scope == "session"),
        lead=lead,
        found_pile=piles.width(engine, log, firing, usable, lead, one_row_each) if firing and searched else 0,
        metrics=tuple(experiment.chosen),
        unlisted=_unlisted(engine, spec, found, usable, one_row_each) if spec.totals else (),
    )


def _unlisted(
    engine: Engine, spec: Assignments, found: Variants, usable: Stage, one_row_each: bool
) -> tuple[int, ...]:
    totals = {values.label_key(label): units for label, units in (spec.totals or {}).items()}
    if totals.keys() != set(map(values.label_key, found.labels)):
        raise UndiluteError(
            f"assignments.totals: it names {listing(spec.totals or ())}, but the variants are "
            f"{listing(found.labels)}. Give each its number of units."
        )
    listed = dict(enumerate(found.rows))
    if not one_row_each:
        listed = dict(engine.fetch(f"SELECT __arm, COUNT(DISTINCT __unit) FROM {usable} GROUP BY 1", usable))
    unlisted = [
        totals[values.label_key(label)] - listed.get(arm, 0) for arm, label in enumerate(found.labels)
    ]
    if min(unlisted) < 0:
        arm = unlisted.index(min(unlisted))
        raise UndiluteError(
            f"assignments.totals: {found.labels[arm]!r} has {listed[arm]:,} units in the table, more than "
            "its total. If a unit can have several rows, name `unit`."
        )
    return tuple(unlisted)


def _check_window(
    experiment: Experiment, spec: Assignments, sources: Sources, span: Span, compared: bool
) -> None:
    log = sources.assignments
    if compared and not spec.variant:
        raise UndiluteError(
            "assignments.variant: name the column of variants. With no experiment yet, use `calibrate` or "
            "`plan`."
        )
    lengths = {"window.history": span.history, "window.follow": span.follow}
    for name, metric in experiment.metrics.items():
        given = {"follow": metric.follow, "after": metric.after}
        lengths |= {f"metrics.{name}.{key}": values.duration(text) for key, text in given.items() if text}
    for key in filter(lengths.get, lengths):
        if not (log.clock or experiment.window.start):
            raise UndiluteError(
                f"{key}: this needs the moment of assignment. Set assignments.time or window.start."
            )
    for name, metric in experiment.metrics.items():
        after, follow = experiment.window_of(name)
        read = (
            one for one in sources.events if {m.name for m in one.measures} & {*experiment.measured([name])}
        )
        if follow and follow - after < DAY and any(one.clock and one.clock.daily for one in read):
            key = f"metrics.{name}.follow" if metric.follow or metric.after else "window.follow"
            raise UndiluteError(f"{key}: events are dated only by day, so it must be at least a day.")
    if not log.unit and log.by_session:
        raise UndiluteError("assignments.unit: sessions belong to units, so name the column of unit ids.")
    if not log.unit and log.id:
        raise UndiluteError(
            "assignments.id: without `unit` each row is a unit. Name this column as `unit` instead."
        )


def _variants(engine: Engine, log: Log, spec: Assignments, span: Span, compared: bool) -> Variants:
    rows, in_time = logs.rows(log, engine.dialect), assigned.in_time(log, span.stop)
    by_key, unusable = variants.count(engine, rows, in_time, assigned.complete(log), "variant", spec.variant)
    when = " before the window's end or `as_of`" if log.clock and span.stop is not None else ""
    if not by_key:
        raise UndiluteError(f"assignments: {log.table.name} has no row with a unit and a variant{when}.")
    with located("assignments"):
        found = variants.arrange(by_key, spec)
    if compared and len(found.labels) < 2:
        raise UndiluteError(
            f"assignments.variant: every unit assigned{when} is in {listing(found.labels)}. A test needs "
            "two variants."
        )
    late = 0
    if log.clock and span.end is not None and span.end == span.stop:
        [(late,)] = engine.fetch(f"SELECT COUNT(*) FROM {rows} WHERE __start >= {span.end}", rows)
    return replace(found, unusable=unusable, late=late)


def _one_row_each(engine: Engine, log: Log, usable: Stage) -> bool:
    if not log.unit or log.by_session or log.id:
        return not log.unit
    return engine.all_differ("__unit", usable)


def _logged(experiment: Experiment, sources: Sources) -> list[Logged]:
    by_trigger = any(experiment.metrics[name].uses_trigger for name in experiment.deciding)
    deciding = experiment.measured(experiment.deciding)

    def decides(log: Log) -> bool:
        fires = by_trigger and log.fired is not None and not log.is_assignments
        return fires or any(measure.name in deciding for measure in log.measures)

    return [
        Logged(f"[{log.key}]", log.activity, log.through, decides(log), log.is_assignments)
        for log in sources.logs
    ]
