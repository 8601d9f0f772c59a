"""The verbs for many experiments."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from undilute import progress
from undilute.api.session import Moment, Tables, analysed, look_of, require, result_of
from undilute.engines.connecting import connect
from undilute.errors import UndiluteError, suggestion
from undilute.result import File, Result, load_all
from undilute.spec.load import Spec, in_its_file, load, located
from undilute.spec.models import Experiment, Source, validated
lazy from undilute.engines import sharing
lazy from undilute.programme import overlap, summaries
lazy from undilute.programme import review as reviewing
lazy from undilute.sources import summaries as summary_rows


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
    require(not isinstance(specs, str | os.PathLike | Mapping | Experiment), "specs: give a list of them.")
    specs, look, found, samples = list(specs), look_of(as_of), list[Result | UndiluteError](), []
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
                    result, plans = analysed(opened, experiment, look, with_ids=True)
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
            require(metric in known, f"metrics: the table has no {metric!r}. {suggestion(metric, known)}")
            require(
                own.keys() <= {"better", "guardrail"},
                f"metrics.{metric}: give only `better` and `guardrail`.",
            )
        for name, rows in found.items():
            with located(name):
                experiment = summaries.spec_of(name or (Path(table).name if is_file else None), rows, given)
                results.append(result_of(summaries.analyse(experiment, rows), opened))
    return results[0] if None in found else results


def review(results: Iterable[Result | UndiluteError | File]) -> Result:
    """The win rate, each metric's learned prior, each lift shrunk by it, and the total of what shipped.

    Args:
        results: Results, or files that they were saved in. The errors of `analyze_all` are passed over.
    """
    given = [results] if isinstance(results, str | os.PathLike | Result) else list(results)
    fit = [one for one in given if not isinstance(one, UndiluteError)]
    require(
        all(isinstance(one, Result | str | os.PathLike) for one in fit),
        "results: give results, or their files.",
    )
    found = [*([one] if isinstance(one, Result) else load_all(one)) for one in fit]
    require(bool(found), "results: there are none to review.")
    answer = reviewing.review([*found])
    answer.inputs = sorted({*one.inputs for one in found})
    if len(fit) < len(given):
        answer.settings["left_out"]["failed"] = len(given) - len(fit)
    return Result(**vars(answer))
