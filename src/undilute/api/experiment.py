"""The verbs for one experiment. Each opens an engine, does one job in it, and closes it again."""

import os
from pathlib import Path
from typing import Any, Literal

from undilute import limits, progress
from undilute.api.session import Moment, Tables, analysed, look_of, opened_for, require, result_of
from undilute.engines.connecting import connect, dialect_named
from undilute.metrics.windows import Span
from undilute.result import Result
from undilute.spec import values
from undilute.spec.load import Spec, load
from undilute.spec.models import Source, Window, validated
lazy from undilute.analysis import explain as explaining
lazy from undilute.comparison import rankers
lazy from undilute.comparison.reading import Request
lazy from undilute.lab import calibration, planning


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
    look = look_of(as_of)
    with opened_for(experiment, tables, engine, memory=memory, threads=threads) as opened:
        return analysed(opened, experiment, look)[0]


def explain(
    spec: Spec, tables: Tables = None, engine: Any = None, dialect: str | None = None, **resources: Any
) -> str:
    """The SQL from raw rows to the sums behind each row, in the engine's dialect or in `dialect`."""
    experiment = load(spec)
    wanted = dialect and dialect_named(dialect)
    with opened_for(experiment, tables, engine, **resources) as opened:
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
    require(splits >= 10, "splits: use at least 10.")
    require(share is None or 0 < share < 1, "share: treatment's share must lie between 0 and 1, like 0.1.")
    require(0 <= seed < 2**31, "seed: use a whole number from 0 to 2,147,483,647.")
    experiment, wanted = load(spec), None if lift is None else values.lift(lift)
    with opened_for(experiment, tables, engine, memory=memory, threads=threads) as opened:
        return result_of(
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
    require(0.5 <= power < 1, "power: it must be at least 0.5 and under 1, like 0.8.")
    require(days is None or 1 <= days <= limits.DAYS, f"days: use a whole number from 1 to {limits.DAYS}.")
    experiment, wanted = load(spec), None if lift is None else values.lift(lift)
    with opened_for(experiment, tables, engine, memory=memory, threads=threads) as opened:
        return result_of(planning.plan(opened, experiment, wanted, days, power), opened, experiment)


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
        reading: `encoding`, `decimal`, `date_format` or `sheet`, for files that cannot tell. With `log_` or
            `outcomes_` before it, one is for that file alone.
    """
    require(0 < alpha <= 0.5, "alpha: it must be above 0 and at most 0.5.")
    require(better in ("higher", "lower"), 'better: it is "higher" or "lower".')
    given = {"log": log, "outcomes": outcomes}
    frames = {name: table for name, table in given.items() if not isinstance(table, str | os.PathLike)}
    keys = {
        name: {"table": name if name in frames else str(table)} | _reading_of(name, reading)
        for name, table in given.items()
    }
    timing = {"through": through, "resolution": resolution, "time": time or "time"}
    sources = validated(Source, keys["log"]), validated(Source, keys["outcomes"] | timing)
    window, look = validated(Window, {"timezone": timezone, "end": end}), look_of(as_of)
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
        return result_of(answer, opened)


def _reading_of(file: str, reading: dict[str, str | None]) -> dict[str, str | None]:
    both = {key: value for key, value in reading.items() if not key.startswith(("log_", "outcomes_"))}
    own = {
        key.removeprefix(f"{file}_"): value for key, value in reading.items() if key.startswith(f"{file}_")
    }
    return both | {key: value for key, value in own.items() if value}
