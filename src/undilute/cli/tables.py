"""`analyze` on one table, whose flags stand in for a spec."""

import json
import re
from pathlib import Path
from typing import Any

import click

import undilute
from undilute.cli.options import READING, deliver, exit_if_invalid
from undilute.errors import UndiluteError
lazy from undilute import output
lazy from undilute.report import terminal
lazy from undilute.result import as_csv
lazy from undilute.spec.load import load
lazy from undilute.spec.models import Experiment
lazy from undilute.starter import trial


def deliver_summaries(file: str, flags: dict[str, Any], outputs: dict[str, Any]) -> None:
    if others := flags.keys() - {"control", "primary", "split", "encoding", "decimal", "sheet"}:
        raise UndiluteError(f"--{min(others).replace('_', '-')} needs rows, so it cannot go with --summary.")
    found = undilute.analyze_summary(file, **flags)
    if not isinstance(found, list):
        deliver(found, **outputs)
        return
    if outputs["html"] or outputs["plot"]:
        raise UndiluteError("--html and --plot take one experiment. Save them all with --json, for `review`.")
    if outputs["csv"]:
        output.write(outputs["csv"], as_csv(found), found[0].inputs)
    if outputs["as_json"]:
        click.echo(json.dumps([one.to_dict() for one in found], indent=1))
    for result in () if outputs["as_json"] else found:
        terminal.show(result, terminal.console(), details=outputs["details"])
        click.echo()
    exit_if_invalid(found, strict=outputs["strict"])


def split_of(shares: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in share for share in shares):
        raise UndiluteError(
            "Write --split once for each variant, like --split control=90 --split treatment=10."
        )
    return {name: size for name, _, size in (share.rpartition("=") for share in shares)}


def _metric_of(text: str) -> dict[str, Any]:
    found = re.fullmatch(r"(.+):(?:median|p(\d+\.?\d*))", text, re.IGNORECASE)
    if found and not 0 < float(found[2] or 50) < 100:
        raise UndiluteError(f"--metric {text}: a percentile lies between 0 and 100, like p99.9.")
    return {"mean": found[1], "quantile": float(found[2] or 50) / 100} if found else {"mean": text}


def spec_with_flags(file: str, flags: dict[str, Any]) -> Experiment:
    if others := flags.keys() - {"control"}:
        raise UndiluteError(
            f"--{min(others).replace('_', '-')} is for a table without a spec. Set it in {file}."
        )
    experiment = load(file)
    if not (flags and experiment.assignments):
        return experiment
    return experiment.whole.changed(assignments=experiment.assignments.model_copy(update=flags))


def spec_of_flags(table: str, flags: dict[str, Any]) -> dict[str, Any]:
    if "variant" not in flags or "metric" not in flags:
        reading = {key: flags[key] for key in READING if key in flags}
        advice = trial.suggested_command(table, reading)
        raise UndiluteError(f"To analyse a table without a spec, give --variant and --metric. {advice}")
    covariates = list(flags.pop("covariate", ()))
    metrics = {text: _metric_of(text) | {"covariates": covariates} for text in flags.pop("metric")}
    analysis = {"primary": flags.pop("primary", None), "segments": list(flags.pop("segment", ()))}
    return {
        "name": Path(table).name,
        "assignments": {"table": table, **flags},
        "metrics": metrics,
        "analysis": analysis,
    }
