"""Try a first spec, write it, and say what to do next."""

import os
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from undilute import output, progress
from undilute.analysis.plan import Plans, plan_analysis
from undilute.checks import ramps, split
from undilute.engines.base import Engine
from undilute.engines.connecting import connect
from undilute.errors import UndiluteError, listing
from undilute.spec.models import Experiment, Window, validated
from undilute.spelling import counted
from undilute.starter import columns, grouping, layout, metrics, summaries
from undilute.starter.draft import UNEVEN, Draft
from undilute.starter.layout import Layout
from undilute.units.building import Units


@dataclass(frozen=True)
class Written:
    text: str
    advice: list[str]  # lines, the last of which is the next command


def write_starter(
    paths: list[str],
    target: Path,
    reading: dict[str, str],
    *,
    end: str | None = None,
    control: str | None = None,
    experiment: str | None = None,
    variant: str | None = None,
) -> Written:
    _check_new(target)
    window, relative = validated(Window, {"end": end}), [_relative(path, target.parent) for path in paths]
    with progress.shown(), connect(None, None, target.parent, "UTC") as engine:
        progress.step("Looking at the files")
        found = layout.find(engine, grouping.sources(engine, relative, reading), experiment, variant)
        if len(paths) == 1 and (written := _of_summaries(found, paths[0], target)):
            return written
        if not (found.variants or found.events):
            raise UndiluteError(
                f"No column of {found.own.table.name} looks like variants, and it is no log with ids and "
                "times. Name the column with --variant or, with a file for each arm, put `control` in "
                "the name of control's."
            )
        draft = Draft(found, control, window.end)
        outcome, text = _tried(engine, draft), draft.text()
    output.write(target, text)
    lines = [f"Wrote {target}. {outcome}", *(f"- {question}" for question in draft.questions)]
    lines += [f"- {name} shares no ids with the assignments, and is not used." for name in found.unused]
    command = f"undilute {'analyze' if found.variants else 'calibrate'} {shlex.quote(str(target))}"
    if found.variants and not (control or columns.controls(draft.labels)):
        lines.append(f"- Say which of {listing(draft.labels)} is control.")
        command += " --control LABEL"
    return Written(text, [*lines, "Check its guesses, then run:", f"  {command}"])


def _check_new(target: Path) -> None:
    if target.exists():
        raise UndiluteError(f"{target} exists, and init overwrites nothing. Name another file with --output.")
    if not target.parent.is_dir():
        raise UndiluteError(f"Cannot write {target}: there is no folder {target.parent}.")


def _relative(path: str, folder: Path) -> str:
    return Path(os.path.relpath(output.expanded(path), folder.resolve())).as_posix()


def _of_summaries(found: Layout, path: str, target: Path) -> Written | None:
    """They need no spec."""
    if summaries.is_ready(found.own):
        said, text = f"{path} holds summaries, which need no spec.", ""
    elif text := summaries.reshaped(found) or "":
        _check_new(target := target.with_name(f"{target.stem}-summaries.csv"))
        output.write(target, text)
        said, path = (
            f"Wrote {target}, with each arm's last row. Its figures are taken to cover the whole experiment.",
            str(target),
        )
    else:
        return None
    command = f"undilute analyze {shlex.quote(path)} --summary"
    if (variant := found.variant) and (found.crowd or not text):
        command += f" --control {shlex.quote(next(iter(columns.controls(list(variant.levels))), 'LABEL'))}"
    return Written(text, [f"{said} Run:", f"  {command}"])


def _tried(engine: Engine, draft: Draft) -> str:
    try:
        units = _planned(engine, draft).ready[0].units
        if units.plan.assignments.clock and (phases := _ramp(units)):
            draft.phases = phases
            units = _planned(engine, draft).ready[0].units
    except UndiluteError as error:
        return f"It does not run yet. {error}"
    arms = f" in {listing(units.labels)}, by {draft.layout.variants[0]!r}" if draft.labels else ""
    return f"It runs, on {counted(units.table.units.sum(), 'unit')}{arms}."


def _planned(engine: Engine, draft: Draft) -> Plans:
    """With any control, if none is known."""
    keys = tomllib.loads(draft.text())
    if draft.labels:
        keys["assignments"].setdefault("control", draft.labels[0])
    return plan_analysis(engine, Experiment(**keys), compared=bool(draft.labels))


def _ramp(units: Units) -> list[dict[str, Any]] | None:
    """Only a plain change of the split. A slight one is more likely a loss of units."""
    if not split.drifts(units):
        return None
    phases: list[dict[str, Any]] = ramps.phases(units)
    shares = np.array([list(phase["split"].values()) for phase in phases])
    return phases if (shares.max(0) > UNEVEN * shares.min(0)).any() else None


def suggested_command(path: str, reading: dict[str, str]) -> str:
    """For one table, as a sentence."""
    with connect(None, None, Path(), "UTC") as engine:
        found = layout.find(engine, grouping.sources(engine, [path], reading))
        guesses = metrics.guessed(found)
    if summaries.is_ready(found.own):
        return f"For summaries, run: undilute analyze {shlex.quote(path)} --summary"
    averaged = [one for one in sorted(guesses.metrics, key=lambda one: -one.rank) if "mean" in one.keys]
    if not found.variant or found.experiments or len(averaged) < len(guesses.metrics):
        return f"This one needs a spec. Run: undilute init {shlex.quote(path)}"
    flags = [("variant", found.variant.name), *(("unit", name) for name in found.units[:1])]
    flags.append(("control", next(iter(columns.controls(list(found.variant.levels))), "LABEL")))
    flags += [("metric", one.name) for one in averaged] + [("covariate", one) for one in guesses.covariates]
    flags += [*reading.items(), *([("primary", averaged[0].name)] if len(averaged) > 1 else [])]
    listed = " ".join(f"--{key.replace('_', '-')} {shlex.quote(value)}" for key, value in flags)
    return f"From its values, that may be: undilute analyze {shlex.quote(path)} {listed}"
