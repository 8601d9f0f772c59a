"""Keys in different sections that have no meaning together."""

from undilute.errors import UndiluteError, suggestion
lazy from undilute.spec.models import Experiment


def check(experiment: Experiment) -> None:
    for name in experiment.metrics:
        _check_ratio(experiment, name)
    for name in experiment.metrics:
        _check_times(experiment, name)
    for name, source in experiment.attributes.items():
        for key in ("time", "session", "id", "through"):
            if getattr(source, key):
                raise UndiluteError(
                    f"attributes.{name}.{key}: this table has one row per unit, so remove it."
                )
    if experiment.assignments and experiment.assignments.totals:
        _check_totals(experiment)


def _check_ratio(experiment: Experiment, name: str) -> None:
    metric, metrics = experiment.metrics[name], experiment.metrics
    for part in metric.ratio_of or ():
        if part not in metrics:
            raise UndiluteError(
                f"metrics.{name}.ratio_of: {part!r} is not a metric. {suggestion(part, metrics)}"
            )
        if not metrics[part].adds_up:
            raise UndiluteError(
                f"metrics.{name}.ratio_of: {part!r} is no total. Name a sum, a count or a share."
            )
    windows = set(map(experiment.window_of, metric.ratio_of or ()))
    if len(windows) > 1 and not (metric.follow or metric.after):
        raise UndiluteError(
            f"metrics.{name}.ratio_of: the two metrics have different windows. Give the ratio its own "
            "`follow`, which both parts then take."
        )


def _check_times(experiment: Experiment, name: str) -> None:
    after, follow = experiment.window_of(name)
    if follow is not None and after >= follow:
        raise UndiluteError(
            f"metrics.{name}.after: it must be shorter than `follow`, which counts from assignment too."
        )
    for metric in map(experiment.metrics.__getitem__, experiment.measured([name])):
        untimed = [one for one in metric.sources if one is None or not experiment.events[one].time]
        if untimed and (after or metric.funnel):
            place = (
                "read [events] with a `time`"
                if untimed[0] is None
                else f"give [events.{untimed[0]}] a `time`"
            )
            raise UndiluteError(
                f"metrics.{name}.{'after' if after else 'funnel'}: this needs times, so {place}."
            )


def _check_totals(experiment: Experiment) -> None:
    """Who is listed is an outcome, so nothing that is known of those units alone may be used."""
    metrics, spec = experiment.metrics.values(), experiment.assignments
    used = {
        "`time` in [assignments]": spec and spec.time,
        "`history`": experiment.window.history,
        "a trigger": experiment.trigger,
        "`covariates`": any(metric.covariates for metric in metrics),
        "`strata`": any(metric.strata for metric in metrics),
        "`focus`": any(metric.focus == "typical" for metric in metrics),
        "`segments`": experiment.analysis.segments,
    }
    for what in filter(used.get, used):
        raise UndiluteError(
            f"assignments.totals: it cannot go with {what}, which the units that are not listed lack. Remove "
            "that, or list every unit."
        )
