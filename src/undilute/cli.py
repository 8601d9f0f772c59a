"""The commands. Each is a thin twin of one function in `api`."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import undilute
from undilute.errors import UndiluteError
lazy from undilute import folder as run_folder
lazy from undilute import lab, output, progress
lazy from undilute.lab import demo as example
lazy from undilute.lab import programme as example_programme
lazy from undilute.records import FORMAT
lazy from undilute.report import terminal
lazy from undilute.report.words import printable
lazy from undilute.result import Result, as_csv
lazy from undilute.sources.starter import write_starter

Command = Callable[..., None]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UndiluteError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("Stopped.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(undilute.__version__, prog_name="undilute")
def main() -> None:
    """Trustworthy answers from online experiments, on far less traffic."""


def _options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else.")
as_of = click.option("--as-of", metavar="DATE", help="Look at the data as it stood at the end of this day.")
engine_options = _options(
    click.option("--engine", metavar="URL", help="postgresql://…, or a Spark master or Connect URL."),
    click.option("--memory", metavar="SIZE", help="Embedded DuckDB's memory limit, like 4GB."),
    click.option("--threads", type=click.IntRange(1, 4096), metavar="N", help="Embedded DuckDB's threads."),
)
output_options = _options(
    as_json,
    click.option("--html", metavar="FILE", help="Write the report."),
    click.option("--csv", metavar="FILE", help="Write the main table."),
    click.option("--plot", metavar="FILE", help="Write the charts, as .png, .svg or .pdf."),
    click.option("--details", is_flag=True, help="Also print checks, strata, days and every segment."),
    click.option("--strict", is_flag=True, help="Exit with 1 if a finding is invalid."),
)
reading_options = _options(
    click.option("--encoding", help="A CSV's encoding, if not UTF-8: latin-1 or utf-16."),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="A CSV's decimal mark, if the file cannot tell."
    ),
    click.option("--date-format", help="A CSV's order of day and month, like %d/%m/%Y."),
)


def _take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def _outputs(options: dict[str, Any]) -> dict[str, Any]:
    return _take(options, "as_json", "html", "csv", "plot", "details", "strict")


def _deliver(result: Result, *, as_json: bool, details: bool, strict: bool, **files: str | None) -> None:
    paths = [Path(path).resolve() for path in files.values() if path]
    if len(set(paths)) < len(paths):
        raise UndiluteError("--html, --csv and --plot each need a file of their own.")
    writers: dict[str, Callable[[str], object]] = {
        "html": result.to_html,
        "csv": result.to_csv,
        "plot": result.plot,
    }
    for kind, path in files.items():
        if path:
            writers[kind](path)
    if as_json:
        click.echo(result.to_json())
    else:
        terminal.show(result, terminal.console(), details=details)
    _exit_if_invalid([result], strict=strict)


def _exit_if_invalid(results: list[Result], *, strict: bool) -> None:
    if strict and any(finding.severity == "invalid" for result in results for finding in result.findings):
        sys.exit(1)


@main.command()
@click.argument("folder", metavar="[DIR]", required=False, type=Path)
@click.option("--programme", is_flag=True, help="Write a quarter's experiments, for `run` and `review`.")
@output_options
def demo(folder: Path | None, programme: bool, **options: Any) -> None:
    """Write example logs and their spec, and analyse them."""
    outputs = _outputs(options)
    folder = folder or Path("undilute-programme" if programme else "undilute-demo")
    if programme:
        example_programme.write(folder)
        place = shlex.quote(str(folder))
        click.echo(f"Wrote {folder}. Try:\n  undilute run {place}/experiments --output {place}/results")
        click.echo(f"  undilute review {place}/results --html {place}/review.html")
        return
    spec, truth = example.write(folder)
    result = undilute.analyze(spec, daily=bool(outputs["html"] or outputs["plot"]))
    if not outputs["as_json"]:
        click.echo(f"# {spec}\n{example.SPEC}\n$ undilute analyze {spec}\n")
    _deliver(result, **outputs)
    if not outputs["as_json"]:
        click.echo(
            "\nThe logs are simulated. True effects: "
            + ", ".join(f"{k} {v:+.2g}" for k, v in truth.items())
            + "."
        )


@main.command()
@click.argument("file", metavar="SPEC|DATA")
@as_of
@click.option("--daily", is_flag=True, help="Replay the experiment day by day. --html and --plot imply it.")
@click.option(
    "--summary", is_flag=True, help="The table has rows of variant, metric, units, mean and variance."
)
@click.option("--variant", metavar="COL", help="Without a spec: the column of variants.")
@click.option(
    "--metric",
    metavar="COL",
    multiple=True,
    help="Without a spec: a column to average, or COL:median, COL:p95. Repeatable.",
)
@click.option("--control", metavar="LABEL", help="Without a spec: control's label.")
@click.option("--split", metavar="LABEL=N", multiple=True, help="Without a spec: a variant's planned share.")
@click.option("--unit", metavar="COL", help="Without a spec: the unit's id, if units have several rows.")
@click.option(
    "--covariate", metavar="COL", multiple=True, help="Without a spec: a column from before assignment."
)
@click.option("--segment", metavar="COL", multiple=True, help="Without a spec: a column to compare within.")
@click.option(
    "--primary", metavar="COL", help="Without a spec: the metric that decides, if there are several."
)
@reading_options
@output_options
@engine_options
def analyze(file: str, daily: bool, summary: bool, **options: Any) -> None:
    """Estimate the effects, check the data and decide, from a spec or from one table."""
    outputs = _outputs(options)
    names = "variant", "metric", "control", "split", "unit", "covariate", "segment", "primary"
    flags = {
        name: value
        for name, value in _take(options, *names, "encoding", "decimal", "date_format").items()
        if value
    }
    if "split" in flags:
        flags["split"] = _split_of(flags["split"])
    if summary:
        _summaries(file, flags | {name: value for name, value in options.items() if value}, outputs)
        return
    is_spec = file.lower().endswith(".toml") or not (flags or Path(file).suffix)
    if is_spec and flags:
        raise UndiluteError(
            f"--{next(iter(flags)).replace('_', '-')} is for a table without a spec. Set it in {file}."
        )
    spec = file if is_spec else _spec_of_flags(file, flags)
    _deliver(
        undilute.analyze(spec, daily=daily or bool(outputs["html"] or outputs["plot"]), **options), **outputs
    )


def _summaries(file: str, flags: dict[str, Any], outputs: dict[str, Any]) -> None:
    if others := flags.keys() - {"control", "primary", "split", "encoding", "decimal"}:
        raise UndiluteError(f"--{min(others).replace('_', '-')} needs rows, so it cannot go with --summary.")
    found = undilute.analyze_summary(file, **flags)
    if not isinstance(found, list):
        _deliver(found, **outputs)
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
    _exit_if_invalid(found, strict=outputs["strict"])


def _split_of(shares: tuple[str, ...]) -> dict[str, str]:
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


def _spec_of_flags(table: str, flags: dict[str, Any]) -> dict[str, Any]:
    if "variant" not in flags or "metric" not in flags:
        raise UndiluteError(
            "To analyse a table without a spec, give --variant and --metric. A spec's name ends in .toml."
        )
    covariates = list(flags.pop("covariate", ()))
    metrics = {text: _metric_of(text) | {"covariates": covariates} for text in flags.pop("metric")}
    analysis = {"primary": flags.pop("primary", None), "segments": list(flags.pop("segment", ()))}
    return {
        "name": Path(table).name,
        "assignments": {"table": table, **flags},
        "metrics": metrics,
        "analysis": analysis,
    }


def _files_in(names: tuple[str, ...], pattern: str) -> list[str]:
    """A folder stands for its files. One that is named twice counts once."""
    paths = (*(sorted(path.glob(pattern)) if path.is_dir() else [path]) for path in map(Path, names))
    if found := {path.resolve(): str(path) for path in paths}:
        return list(found.values())
    raise UndiluteError(f"{names[0]} holds no {pattern} file.")


@main.command()
@click.argument("specs", metavar="SPEC|DIR...", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    "folder",
    metavar="DIR",
    required=True,
    type=Path,
    help="For the results and index.html.",
)
@as_of
@click.option("--strict", is_flag=True, help="Exit with 1 if a finding is invalid.")
@engine_options
def run(specs: tuple[str, ...], folder: Path, strict: bool, **options: Any) -> None:
    """Analyse many experiments, sharing their scans. Exits with 2 if any failed."""
    files = _files_in(specs, "*.toml")
    run_folder.prepare(folder)
    with progress.shown():
        results = undilute.analyze_all(files, **options)
        entries = run_folder.write(folder, files, results)
    terminal.show_run(entries, terminal.console())
    click.echo(f"Wrote {folder / 'index.html'}.", err=True)
    if any(entry.error for entry in entries):
        sys.exit(2)
    _exit_if_invalid([one for one in results if isinstance(one, Result)], strict=strict)


@main.command()
@click.argument("saved", metavar="RESULT.json|DIR...", nargs=-1, required=True)
@output_options
def review(saved: tuple[str, ...], **options: Any) -> None:
    """Find what many experiments add up to, and a prior for the next."""
    _deliver(undilute.review(_files_in(saved, "*.json")), **_outputs(options))


@main.command()
@click.argument("spec")
@click.option("--dialect", metavar="NAME", help="duckdb, postgres or spark. By default, the engine's.")
@as_json
@engine_options
def explain(spec: str, as_json: bool, **options: Any) -> None:
    """Print the SQL that turns the logs into sums."""
    _print_text("sql", undilute.explain(spec, **options), as_json)


def _print_text(key: str, text: str, as_json: bool) -> None:
    click.echo(
        json.dumps({"format": FORMAT, key: text}) if as_json else "\n".join(map(printable, text.split("\n")))
    )


@main.command()
@click.argument("spec")
@click.option("--splits", default=1000, show_default=True, help="How many random splits.")
@click.option("--share", type=float, help="Treatment's share of the units, like 0.1.")
@click.option("--lift", help="The overall lift to inject, like 2%. By default, the smallest detectable.")
@click.option("--seed", default=0, help="The same seed gives the same splits.")
@output_options
@engine_options
def calibrate(spec: str, **options: Any) -> None:
    """Run A/A tests and injected lifts on your own data."""
    outputs = _outputs(options)
    _deliver(undilute.calibrate(spec, **options), **outputs)


@main.command()
@click.argument("spec")
@click.option("--lift", help="The overall lift to detect, like 1%.")
@click.option("--days", type=int, help="How long the experiment may run.")
@click.option("--power", default=0.8, show_default=True, help="The chance of detecting the lift.")
@output_options
@engine_options
def plan(spec: str, **options: Any) -> None:
    """Find the units and days that a lift needs, from history alone."""
    outputs = _outputs(options)
    _deliver(undilute.plan(spec, **options), **outputs)


@main.command()
@click.argument("log")
@click.argument("outcomes")
@click.option("--outcome", metavar="COL", required=True, help="The column of outcomes.")
@click.option("--control", metavar="RANKER", help="The ranker that the others are compared with.")
@click.option(
    "--prediction", metavar="COL", help="A log column that predicts the outcome, made before the draw."
)
@click.option("--unit", metavar="COL", default="unit", help="What the outcomes call the unit's id.")
@click.option("--item", metavar="COL", default="item", help="What the outcomes call the item's id.")
@click.option("--time", metavar="COL", help="What the outcomes call their time.")
@click.option(
    "--better", type=click.Choice(["higher", "lower"]), default="higher", help="The outcome's good direction."
)
@click.option("--alpha", default=0.05, show_default=True, help="The chance of a false alarm.")
@click.option("--end", metavar="DATE", help="The planned end, exclusive. No winner is named before it.")
@click.option("--sequential", is_flag=True, help="Let any daily look up to --end name a winner.")
@as_of
@click.option("--through", metavar="DATE", help="The day up to which the outcomes are complete.")
@click.option("--resolution", metavar="STEP", help="What the outcomes' times were rounded down to, like 1d.")
@click.option("--timezone", default="UTC", show_default=True, help="Of times that have none.")
@reading_options
@output_options
@engine_options
def compare(**options: Any) -> None:
    """Analyse an interleaving experiment."""
    outputs = _outputs(options)
    _deliver(undilute.compare(**options), **outputs)


@main.command()
@click.argument("saved", metavar="RESULT.json")
@output_options
def report(saved: str, **options: Any) -> None:
    """Print or export a result that --json saved."""
    _deliver(undilute.load(saved), **_outputs(options))


@main.command()
@click.argument("files", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    "path",
    default="experiment.toml",
    show_default=True,
    type=Path,
    help="The spec to write.",
)
@as_json
def init(files: tuple[str, ...], path: Path, as_json: bool) -> None:
    """Look at your files and write a commented starter spec."""
    _print_text("spec", write_starter(list(files), path), as_json)
    click.echo(f"Wrote {path}. Check it, then run: undilute analyze {path}", err=True)


@main.command()
@click.option(
    "--data", metavar="PATH", help="Your copy of Complete Journey (a folder) or MovieLens (its ratings file)."
)
@click.option("--lists", metavar="FILE", help="Your own rankers' lists, with columns unit, ranker and item.")
@click.option(
    "--pair", "pairs", nargs=2, multiple=True, metavar="NEW OLD", help="Two rankers to compare. Repeatable."
)
@click.option("--runs", default=10_000, show_default=True, help="Simulated experiments at each size.")
@click.option(
    "--users", multiple=True, type=int, metavar="N", help="A size to simulate. By default, 10 to 2,000."
)
@click.option("--seed", default=0, help="The same seed gives the same study.")
@click.option("--plot", metavar="FILE", help="Write the plot of wrong signs against users.")
@as_json
def study(plot: str | None, as_json: bool, **options: Any) -> None:
    """Simulate A/B tests against interleaving, as in Sato's paper."""
    found = lab.study(**options)
    if plot:
        found.plot(plot)
    click.echo(json.dumps(found.to_dict(), allow_nan=False) if as_json else str(found))
