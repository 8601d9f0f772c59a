"""What the verbs share: an engine for a spec, checks of arguments, and the result of an answer."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from typing import Any

from undilute import progress
from undilute.analysis.plan import Plans, plan_analysis
from undilute.analysis.run import analyse
from undilute.engines.base import Engine
from undilute.engines.connecting import connect
from undilute.errors import UndiluteError
from undilute.output import expanded
from undilute.records import Answer
from undilute.result import Result
from undilute.result import load as load_result
from undilute.spec import values
from undilute.spec.load import in_its_file, located, to_toml
from undilute.spec.models import Experiment
from undilute.stats.posterior import Prior
from undilute.units.sql.explain import what_ran
lazy from undilute.sources import locations, queries

Tables = Mapping[str, Any] | None
Moment = date | datetime | str | None


@contextmanager
def opened_for(experiment: Experiment, tables: Tables, engine: Any, **resources: Any) -> Iterator[Engine]:
    opened = connect(engine, tables, experiment.folder, experiment.window.timezone, **resources)
    with progress.shown(), opened, in_its_file(experiment.file, experiment.origins):
        yield opened


def result_of(answer: Answer, engine: Engine, experiment: Experiment | None = None) -> Result:
    answer.sql = what_ran(engine)
    answer.inputs = [os.path.abspath(path) for path in engine.files]  # noqa: PTH100
    if experiment:
        answer.spec = to_toml(experiment)
        answer.inputs = sorted({*answer.inputs, *map(os.path.abspath, _named_files(experiment))})
    return Result(**vars(answer))


def _named_files(experiment: Experiment) -> Iterator[str]:
    """The spec and every file that it names, in queries too, so that no output can replace one."""
    yield from map(str, experiment.files)
    if isinstance(prior := experiment.analysis.prior, str):
        yield str(experiment.folder / expanded(prior))
    for source in filter(
        None, (experiment.assignments, *experiment.events.values(), *experiment.attributes.values())
    ):
        folder = source.folder_from(experiment.folder)
        yield from (
            queries.named_files(source.query, folder)
            if source.query
            else locations.find(source.table or "", folder)
        )


def _priors(experiment: Experiment) -> dict[str, Prior]:
    given = experiment.analysis.prior or {}
    if isinstance(given, dict):
        return {name: Prior(one.mean, one.sd) for name, one in given.items()}
    with located("analysis.prior"):
        saved = load_result(experiment.folder / expanded(given))
        require(saved.kind == "review", f"{given} is not a review. Save one with `undilute review --json`.")
    return {one.metric: Prior(one.mean or 0, one.scale, one.degrees) for one in saved.priors if one.scale}


def analysed(
    engine: Engine, experiment: Experiment, look: date | datetime | None, *, with_ids: bool = False
) -> tuple[Result, Plans]:
    priors = _priors(experiment)
    plans = plan_analysis(engine, experiment, look, with_ids=with_ids)
    answer = analyse(plans, priors)
    answer.settings["as_of"] = look and look.isoformat()
    return result_of(answer, engine, experiment), plans


def look_of(value: Moment) -> date | datetime | None:
    try:
        return None if value is None else values.moment(value)
    except ValueError as error:
        raise UndiluteError(f"as_of: {error}") from None


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UndiluteError(message)
