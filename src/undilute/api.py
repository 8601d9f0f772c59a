"""The verbs. Each opens an engine, does one job in it, and closes it again."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import Any, Literal

from undilute import limits, progress
from undilute.analysis.plan import Plans, plan_analysis
from undilute.analysis.run import analyse
from undilute.engines.base import Engine
from undilute.engines.connecting import connect, dialect_named
from undilute.errors import UndiluteError, suggestion
from undilute.metrics.windows import Span
from undilute.output import expanded
from undilute.records import Answer
from undilute.result import File, Result, load_all
from undilute.result import load as load_result
from undilute.spec import values
from undilute.spec.load import Spec, in_its_file, load, located, to_toml
from undilute.spec.models import Experiment, Source, Window, validated
from undilute.stats.posterior import Prior
from undilute.units.sql.explain import what_ran
lazy from undilute.analysis import explain as explaining
lazy from undilute.comparison import rankers
lazy from undilute.comparison.reading import Request
lazy from undilute.engines import sharing
lazy from undilute.lab import calibration, planning
lazy from undilute.programme import overlap, summaries
lazy from undilute.programme import review as reviewing
lazy from undilute.sources import locations, queries
lazy from undilute.sources import summaries as summary_rows

Tables = Mapping[str, Any] | None
Moment = date | datetime | str | None


@contextmanager
def _session(experiment: Experiment, tables: Tables, engine: Any, **resources: Any) -> Iterator[Engine]:
    opened = connect(engine, tables, experiment.folder, experiment.window.timezone, **resources)
    with progress.shown(), opened, in_its_file(experiment.file, experiment.origins):
        yield opened


def _result(answer: Answer, engine: Engine, experiment: Experiment | None = None) -> Result:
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
        folder = experiment.folder / expanded(source.folder or "")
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
        _require(saved.kind == "review", f"{given} is not a review. Save one with `undilute review --json`.")
    return {one.metric: Prior(one.mean or 0, one.scale, one.degrees) for one in saved.priors if one.scale}


def _analysed(
    engine: Engine, experiment: Experiment, look: date | datetime | None, *, with_ids: bool = False
) -> tuple[Result, Plans]:
    priors = _priors(experiment)
    plans = plan_analysis(engine, experiment, look, with_ids=with_ids)
    answer = analyse(plans, priors)
    answer.settings["as_of"] = look and look.isoformat()
    return _result(answer, engine, experiment), plans


def analyze(
    spec: Spec,
    tables: Tables = None,
    engine: Any = None,
    as_of: Moment = None,
    *,
    daily: bool = False,
    memory: str | None = None,
    threads: int | None = None,
) -> Result:
    """Estimate each variant's effect on each metric, check the data, and decide.

    Args:
        spec: A TOML file, a dict with the same keys, or an `Experiment`.
        tables: Frames or DuckDB relations, by the names that the spec's `table` keys use.
        engine: A DuckDB connection, a `SparkSession` or a URL. By default, embedded DuckDB.
        as_of: Look at the data as it stood at the end of this day.
        daily: Also replay the experiment day by day, as the spec's `analysis.daily` does.
        memory: Embedded DuckDB's limit, like "4GB". Past it, work spills to a temporary folder.
        threads: How many threads embedded DuckDB uses.
    """
    experiment = load(spec)
    if daily:
        experiment = experiment.changed(analysis=experiment.analysis.model_copy(update={"daily": True}))
    look = _as_of(as_of)
    with _session(experiment, tables, engine, memory=memory, threads=threads) as opened:
        return _analysed(opened, experiment, look)[0]


def analyze_all(
    specs: Iterable[Spec],
    tables: Tables = None,
    engine: Any = None,
    as_of: Moment = None,
    *,
    memory: str | None = None,
    threads: int | None = None,
) -> list[Result | UndiluteError]:
    """`analyze` for each spec, in order. One that fails gives its error, and costs no other its result.

    On DuckDB, experiments share the reading of their sources. Those that share units are tested against each
    other. One without a `name` takes its file's.
    """
    _require(not isinstance(specs, str | os.PathLike | Mapping | Experiment), "specs: give a list of them.")
    specs, look, found, samples = list(specs), _as_of(as_of), list[Result | UndiluteError](), []
    with progress.shown(), sharing.turns(engine, tables, memory=memory, threads=threads) as turn:
        for place, spec in enumerate(specs, 1):
            try:
                experiment = load(spec)
                name = experiment.name or (experiment.file.stem if experiment.file else None)
                with (
                    progress.within(f"{place} of {len(specs)}, {name or 'unnamed'}"),
                    turn(experiment.folder, experiment.window.timezone) as opened,
                    in_its_file(experiment.file, experiment.origins),
                ):
                    result, plans = _analysed(opened, experiment, look, with_ids=True)
                    if sample := overlap.sample(plans, overlap.KEPT_UNITS // len(specs)):
                        samples.append((result, sample))
                    del plans  # or its units would be held through the next one's turn
                result.name = name
                found.append(result)
            except UndiluteError as error:
                found.append(UndiluteError(str(error)))  # without the frames that it holds on to
        progress.step("Testing the experiments against each other")
        overlap.review([*samples])
    return found


def analyze_summary(
    table: Any,
    control: str | None = None,
    primary: str | None = None,
    *,
    split: Mapping[str, float] | None = None,
    metrics: Mapping[str, Mapping[str, Any]] | None = None,
    alpha: float = 0.05,
    **reading: str | None,
) -> Result | list[Result]:
    """Analyse rows of `variant`, `metric`, `units`, `mean` and `variance`: a list, if they have `experiment`.

    Args:
        table: A file, a frame or a list of dicts.
        split: The planned shares, if they were not equal.
        metrics: `better` and `guardrail` for any of them, like {"latency": {"better": "lower"}}.
        reading: `encoding` or `decimal`, for files that cannot tell.
    """
    is_file = isinstance(table, str | os.PathLike)
    keys = {"table": str(table) if is_file else "the table"} | reading
    given: dict[str, Any] = {
        "assignments": keys | {"control": control, "split": split},
        "metrics": metrics or {},
    }
    given["analysis"] = {"primary": primary, "alpha": alpha}
    with connect(None, {} if is_file else {"the table": table}, Path(), "UTC") as opened:
        found, results = summary_rows.read(opened, validated(Source, keys)), []
        known = {*one for one in found.values()}
        for metric, own in (metrics or {}).items():
            _require(metric in known, f"metrics: the table has no {metric!r}. {suggestion(metric, known)}")
            _require(
                own.keys() <= {"better", "guardrail"},
                f"metrics.{metric}: give only `better` and `guardrail`.",
            )
        for name, rows in found.items():
            with located(name):
                experiment = summaries.spec_of(name or (Path(table).name if is_file else None), rows, given)
                results.append(_result(summaries.analyse(experiment, rows), opened))
    return results[0] if None in found else results


def review(results: Iterable[Result | UndiluteError | File]) -> Result:
    """The win rate, each metric's learned prior, each lift shrunk by it, and the total of what shipped.

    Args:
        results: Results, or files that they were saved in. The errors of `analyze_all` are passed over.
    """
    given = [results] if isinstance(results, str | os.PathLike | Result) else list(results)
    fit = [one for one in given if not isinstance(one, UndiluteError)]
    _require(
        all(isinstance(one, Result | str | os.PathLike) for one in fit),
        "results: give results, or their files.",
    )
    found = [*([one] if isinstance(one, Result) else load_all(one)) for one in fit]
    _require(bool(found), "results: there are none to review.")
    answer = reviewing.review([*found])
    answer.inputs = sorted({*one.inputs for one in found})
    if len(fit) < len(given):
        answer.settings["left_out"]["failed"] = len(given) - len(fit)
    return Result(**vars(answer))


def explain(
    spec: Spec, tables: Tables = None, engine: Any = None, dialect: str | None = None, **resources: Any
) -> str:
    """The SQL from raw rows to the sums behind each row, in the engine's dialect or in `dialect`."""
    experiment = load(spec)
    wanted = dialect and dialect_named(dialect)
    with _session(experiment, tables, engine, **resources) as opened:
        return explaining.explain(opened, experiment, wanted or opened.dialect)


def calibrate(
    spec: Spec,
    tables: Tables = None,
    splits: int = 1000,
    share: float | None = None,
    lift: float | str | None = None,
    seed: int = 0,
    *,
    engine: Any = None,
    memory: str | None = None,
    threads: int | None = None,
) -> Result:
    """Split the spec's units at random many times, with and without a known lift, and judge each method.

    Args:
        splits: How many random splits to make.
        share: Treatment's share of the units. By default, as the spec plans.
        lift: The overall lift to inject, like 0.02 or "2%". By default, the smallest detectable one.
        seed: The same seed gives the same splits.
    """
    limits.at_most(limits.SPLITS, splits, "splits")
    _require(splits >= 10, "splits: use at least 10.")
    _require(share is None or 0 < share < 1, "share: treatment's share must lie between 0 and 1, like 0.1.")
    _require(0 <= seed < 2**31, "seed: use a whole number from 0 to 2,147,483,647.")
    experiment, wanted = load(spec), None if lift is None else values.lift(lift)
    with _session(experiment, tables, engine, memory=memory, threads=threads) as opened:
        return _result(
            calibration.calibrate(opened, experiment, splits, share, wanted, seed), opened, experiment
        )


def plan(
    spec: Spec,
    tables: Tables = None,
    lift: float | str | None = None,
    *,
    days: int | None = None,
    power: float = 0.8,
    engine: Any = None,
    memory: str | None = None,
    threads: int | None = None,
) -> Result:
    """From history alone: the units and days that a lift needs, and the smallest lift for a given time.

    Args:
        lift: The overall lift to detect, like 0.01 or "1%".
        days: How long the experiment may run. By default the window's length, or else the whole replay.
        power: The chance of detecting the lift.
    """
    _require(0.5 <= power < 1, "power: it must be at least 0.5 and under 1, like 0.8.")
    _require(days is None or 1 <= days <= limits.DAYS, f"days: use a whole number from 1 to {limits.DAYS}.")
    experiment, wanted = load(spec), None if lift is None else values.lift(lift)
    with _session(experiment, tables, engine, memory=memory, threads=threads) as opened:
        return _result(planning.plan(opened, experiment, wanted, days, power), opened, experiment)


def compare(
    log: Any,
    outcomes: Any,
    outcome: str,
    control: str | None = None,
    prediction: str | None = None,
    *,
    unit: str = "unit",
    item: str = "item",
    time: str | None = None,
    better: Literal["higher", "lower"] = "higher",
    alpha: float = 0.05,
    sequential: bool = False,
    end: Moment = None,
    as_of: Moment = None,
    through: Moment = None,
    resolution: str | None = None,
    timezone: str = "UTC",
    tables: Tables = None,
    engine: Any = None,
    memory: str | None = None,
    threads: int | None = None,
    **reading: str | None,
) -> Result:
    """Analyse an interleaving experiment: which ranker's recommendations cause more of the outcome?

    Args:
        log: What `Interleaving.records` gave: a file, a frame, a list of dicts or a table's name.
        outcomes: Rows of `unit`, `item`, the outcome and optionally `time`. No row means 0.
        outcome: The column of outcomes: yes/no or amounts.
        control: The ranker that the others are compared with.
        prediction: A log column that predicts the outcome, made before the draw.
        unit, item, time: What the outcomes call these columns. A time like `ordered_at` is found unnamed.
        sequential: Spend α over daily looks up to `end`, so that any of them may name a winner.
        end: The planned end, exclusive. There is no winner until the outcomes are complete up to it.
        as_of: Look at the data as it stood at the end of this day.
        through: The day up to which the outcomes are complete, where they cannot tell.
        resolution: The step that the outcomes' times were rounded down to, like "1d".
        reading: `encoding`, `decimal` or `date_format`, for files that cannot tell.
    """
    _require(0 < alpha <= 0.5, "alpha: it must be above 0 and at most 0.5.")
    _require(better in ("higher", "lower"), 'better: it is "higher" or "lower".')
    given = {"log": log, "outcomes": outcomes}
    frames = {name: table for name, table in given.items() if not isinstance(table, str | os.PathLike)}
    keys = {
        name: {"table": name if name in frames else str(table)} | reading for name, table in given.items()
    }
    timing = {"through": through, "resolution": resolution, "time": time or "time"}
    sources = validated(Source, keys["log"]), validated(Source, keys["outcomes"] | timing)
    window, look = validated(Window, {"timezone": timezone, "end": end}), _as_of(as_of)
    names = {"unit": unit, "item": item} | ({"time": time} if time else {})
    label = None if control is None else values.label(control)
    request = Request(
        *sources, outcome, label, prediction, names, Span.of(window, look), better, alpha, sequential
    )
    opened = connect(
        engine, {**(tables or {}), **frames}, Path(), window.timezone, memory=memory, threads=threads
    )
    with progress.shown(), opened:
        answer = rankers.compare(opened, request)
        answer.settings["as_of"] = look and look.isoformat()
        return _result(answer, opened)


def _as_of(value: Moment) -> date | datetime | None:
    try:
        return None if value is None else values.moment(value)
    except ValueError as error:
        raise UndiluteError(f"as_of: {error}") from None


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise UndiluteError(message)
