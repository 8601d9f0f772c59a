"""History as an experiment: each unit enters at its first event in the last stretch of the logs."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

import numpy as np

from undilute.analysis.plan import AnalysisPlan, by_window, plan_analysis
from undilute.columns import total
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.lab.rehearsal import Rehearsal, as_reviewed, rehearse
from undilute.methods.metric import MetricPlan
from undilute.metrics.kind import ROWS
from undilute.metrics.windows import Part
from undilute.records import Coverage, Finding
from undilute.sources import visits
from undilute.sources.activity import as_date
from undilute.sources.logs import Log
from undilute.sources.opening import Sources, open_events
from undilute.spec import values
from undilute.spec.models import Analysis, Assignments, Experiment, Metric, Phase, Window
from undilute.spec.values import DAY
from undilute.spelling import counted
from undilute.stats import silence
from undilute.stats.moments import Array
from undilute.units.building import build
from undilute.units.planning import plan_units
from undilute.units.table import SINCE

_ROUGH_BELOW = 500  # units
_USUAL_REPLAY = 90  # days
_ALL_HISTORY = "3650d"
_MOST = 0.5


def parts_of(experiment: Experiment) -> Iterator[tuple[Experiment, list[str], bool]]:
    """The experiment for some metrics of one window, their names, and whether timed events can replay them.

    The others need a table of past units.
    """
    timed = {name for name, source in experiment.events.items() if source.time}
    needed = {experiment.trigger.events} if experiment.trigger else set()

    def can_replay(name: str) -> bool:
        return needed | {*experiment.metrics[one].sources for one in experiment.measured([name])} <= timed

    for (after, follow), names in experiment.by_window.items():
        own = {"after": values.spelled_duration(after) if after else None, "follow": None}
        window = experiment.window.model_copy(update={"follow": follow and values.spelled_duration(follow)})
        for replayed in (True, False):
            some = [name for name in names if can_replay(name) == replayed]
            metrics = {
                one: experiment.metrics[one].model_copy(update=own)
                for one in (*some, *experiment.measured(some))
            }
            if some:
                yield experiment.changed(metrics=metrics, window=window, analysis=Analysis()), some, replayed


@dataclass(frozen=True)
class Past:
    """What the spec's assignments tell, where they exist already."""

    arms: int = 2
    unseen: float = 0.0  # the share of their units that no source of events ever holds
    since: int | None = None  # when they began, but for a few early rows such as testers'
    metrics: list[MetricPlan] = field(
        default_factory=list
    )  # as the real arms' checks of the trigger left them
    coverage: Coverage | None = None


def _past(engine: Engine, experiment: Experiment) -> Past:
    spec, timed = experiment.assignments, [name for name, one in experiment.events.items() if one.time]
    counts = {name: ROWS.model_copy(update={"events": name}) for name in timed}
    window = Window(history=_ALL_HISTORY if spec and spec.time else None, timezone=experiment.window.timezone)
    counting = experiment.changed(
        metrics=counts, window=window, trigger=None, attributes={}, analysis=Analysis()
    )
    try:
        table = build(engine, plan_units(engine, counting, compared=False), counting).table
    except UndiluteError:  # a plan is usually made before there are any
        return Past()
    rows = total(table.schema.outcomes[name].totals(tuple(Part)).rows for name in timed)
    [[unseen]], since = (
        table.totals([rows.equals(0)]).values,
        table.quantiles(SINCE, [0.01] if window.history else []),
    )
    past = Past(len(table.units), unseen / table.units.sum(), int(since[0]) if since else None)
    if experiment.trigger and past.arms > 1:
        with suppress(UndiluteError):  # its window may still lie ahead
            [real] = plan_analysis(engine, experiment).ready
            past = replace(past, metrics=real.metrics, coverage=real.coverage)
    return past


class History:
    def __init__(self, engine: Engine, experiment: Experiment, duration: int | None) -> None:
        self.past = _past(engine, experiment)
        self.engine, self.findings, self.window = engine, list[Finding](), experiment.window
        self.experiment = experiment.changed(
            events={name: source for name, source in experiment.events.items() if source.time},
            metrics={
                name: self._without_columns(name, metric) for name, metric in experiment.metrics.items()
            },
        )
        self.logs = open_events(engine, self.experiment)
        self._choose_days(duration or self._window_days(), self.past)

    def _assigned_from(self, past: Past, first: date, last: date) -> date | None:
        """A log of orders alone would plan for an experiment that assigns people when they order.

        The assignments stand in for it if they began between these days.
        """
        if past.unseen < _MOST:
            return None
        began = None if past.since is None else values.local(past.since, self.window.timezone).date()
        usable = began is not None and first <= began <= last
        then = "They are replayed." if usable else "Add a source of visits, or the plan errs short."
        message = f"{past.unseen:.0%} of the assignments' units are in no source of events. {then}"
        self.findings.append(Finding("unseen_units", "info" if usable else "warning", None, message))
        return began if usable else None

    def _without_columns(self, name: str, metric: Metric) -> Metric:
        by_column = metric.strata is not None and metric.strata.by != "history"
        if metric.covariates or by_column:
            message = (
                "Covariates and strata from the assignments do not exist yet, "
                "so the plan does without them and errs long."
            )
            self.findings.append(Finding("planned_without_columns", "info", name, message))
        return metric.model_copy(update={"covariates": [], "strata": None if by_column else metric.strata})

    def _window_days(self) -> int | None:
        start, end, zone = self.window.start, self.window.end, self.window.timezone
        return (
            max(round((values.instant(end, zone) - values.instant(start, zone)) / DAY), 1)
            if start and end
            else None
        )

    def _choose_days(self, duration: int | None, past: Past) -> None:
        """Replay what every source covers before the window, leaving at most half of it for covariates."""
        zone = self.window.timezone
        spans = [self._span(log) for log in self.logs if log.clock and (log.measures or log.fired)]
        first, stop = max(start for start, _ in spans), min(end for _, end in spans) + timedelta(days=1)
        wanted = values.duration(self.window.history) // DAY if self.window.history else 0
        follow = math.ceil(max(one.follow or one.after for one in self.experiment.by_window) / DAY)
        self.assigned_from = self._assigned_from(past, first - timedelta(1), stop - timedelta(follow + 1))
        if self.assigned_from:
            first, wanted = max(first, self.assigned_from), 0
        elif self.window.start and first < (
            start := values.local(values.instant(self.window.start, zone), zone).date()
        ):
            stop = min(stop, start)
        logged = (stop - first).days
        if logged < 1:
            raise UndiluteError("events: the sources have no day in common, so there is nothing to replay.")
        self.days = min(logged - min(wanted, logged // 2), max(duration or 0, _USUAL_REPLAY + follow))
        self.duration = min(duration or self.days, self.days)
        if self.duration <= follow:
            raise UndiluteError(
                f"follow: no unit is followed for {counted(follow, 'day')} within the "
                f"{counted(self.duration, 'day')} planned or replayed. Allow more days, export more history, "
                "or shorten the longest `follow` or `after`."
            )
        self.first, self.stop, self.follow = first, stop, follow
        if duration and duration > self.days:
            message = (
                f"History can replay only {self.days} of the {counted(duration, 'day')} asked for, "
                f"so the figures are for {self.days}. Export more of it."
            )
            self.findings.append(Finding("short_history", "warning", None, message))

    def _span(self, log: Log) -> tuple[date, date]:
        """The first and last days on which the source has its usual rows."""
        assert log.activity is not None
        days, rows = log.activity.by_day()
        if not len(days):
            raise UndiluteError(f"{log.key}: no row has a time, so there is no history to plan from.")
        first, last = silence.first_day(days, rows), silence.reach(days, rows).active
        if log.through:
            zone = self.window.timezone
            return as_date(first), values.day_of(values.just_after(log.through, zone) - 1, zone)
        if stray := int(rows[(days < first) | (days > last)].sum()):
            message = (
                f"[{log.key}] has its usual rows from {as_date(first)} to {as_date(last)}. The {stray:,} "
                "outside those days are not replayed."
            )
            self.findings.append(Finding("stray_times", "info", None, message))
        return as_date(first), as_date(last)

    def start(self, days: int) -> date:
        """The latest days are most like the coming ones, but real assignments must run from their start."""
        return self.first if self.assigned_from else self.stop - timedelta(days=days)

    def recent_units(self, days: int) -> Array:
        """For each length up to `days`, how many units the last days would have brought."""
        if self.assigned_from:
            return np.full(days, np.inf)
        start, stop = (
            values.instant(day, self.window.timezone) for day in (self.start(self.days), self.stop)
        )
        ago, units = visits.last_seen(self.engine, self.logs, start, stop).T
        return np.bincount(ago + max(self.follow - 1, 0), units, days).cumsum()[:days]

    def replay(self, days: int) -> tuple[AnalysisPlan, Rehearsal]:
        start, sources = self.start(days), None
        experiment = self.experiment.changed(
            window=self.window.model_copy(update={"start": start, "end": start + timedelta(days=days)})
        )
        if not self.assigned_from:
            entries = Assignments(
                table="history", unit="unit", time="entered", lead="0s", phases=self._phases(days)
            )
            experiment = experiment.changed(assignments=entries)
            first_seen = visits.entries(self.engine, self.logs, values.instant(start, self.window.timezone))
            sources = Sources(first_seen, [log for log in self.logs if log.measures or log.fired])
        plan = plan_units(self.engine, experiment, compared=False, sources=sources)
        [found] = by_window(self.engine, plan, experiment, with_ids=True).ready
        rehearsal = rehearse(found, removes_effects=False)
        metrics = [
            as_reviewed(one, real) for one, real in zip(rehearsal.metrics, self.past.metrics, strict=False)
        ]
        return found, replace(rehearsal, metrics=metrics or rehearsal.metrics)

    def rough(self, rehearsal: Rehearsal) -> list[Finding]:
        """What is wrong with the replayed data, but for what only our own window causes."""
        ours = "late_assignments", "unmatched_events", "incomplete_follow_up"
        findings = [finding for finding in rehearsal.findings if finding.code not in ours]
        if (units := rehearsal.entered.sum()) < _ROUGH_BELOW:
            message = f"The plan rests on only {counted(units, 'unit')}, so it is rough. Export more history."
            findings.append(Finding("short_history", "warning", None, message))
        return findings

    def _phases(self, days: int) -> list[Phase] | None:
        """The planned ramp, begun on the replay's first day."""
        zone, starts = self.window.timezone, self.experiment.phase_starts
        if not (self.experiment.assignments and self.experiment.assignments.phases):
            return None
        shift = values.instant(self.start(days), zone) - starts[0]
        return [
            phase.model_copy(update={"start": values.local(start + shift, zone)})
            for phase, start in zip(self.experiment.assignments.phases, starts, strict=True)
        ]
