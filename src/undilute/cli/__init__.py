"""The commands. Each is a thin twin of one function in `api`."""

import json
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import undilute
from undilute.cli.options import (
    READING,
    as_json,
    as_of,
    deliver,
    each_files_options,
    engine_options,
    exit_if_invalid,
    output_options,
    reading_options,
    take,
    take_outputs,
)
from undilute.cli.tables import deliver_summaries, spec_of_flags, spec_with_flags, split_of
from undilute.errors import UndiluteError
lazy from undilute import folder as run_folder
lazy from undilute import lab, progress
lazy from undilute.lab import demo as example
lazy from undilute.lab import programme as example_programme
lazy from undilute.records import FORMAT
lazy from undilute.report import terminal
lazy from undilute.report.words import printable
lazy from undilute.result import Result
lazy from undilute.sources import locations
lazy from undilute.starter import trial


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM becomes Ctrl-C, which clients know to cancel their queries for."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _interrupt(number: int, frame: Any) -> None:
    """Through a client's own handler, if it has set one. A background job has none."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _stopping_on_sigterm():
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


@main.command()
@click.argument("folder", metavar="[DIR]", required=False, type=Path)
@click.option("--programme", is_flag=True, help="Write a quarter's experiments, for `run` and `review`.")
@output_options
def demo(folder: Path | None, programme: bool, **options: Any) -> None:
    """Write example logs and their spec, and analyse them."""
    outputs = take_outputs(options)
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
    deliver(result, **outputs)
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
@click.option("--control", metavar="LABEL", help="Control's label.")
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
    outputs = take_outputs(options)
    names = "variant", "metric", "control", "split", "unit", "covariate", "segment", "primary"
    flags = {name: value for name, value in take(options, *names, *READING).items() if value}
    if "split" in flags:
        flags["split"] = split_of(flags["split"])
    if summary:
        deliver_summaries(file, flags | {name: value for name, value in options.items() if value}, outputs)
        return
    is_spec = file.lower().endswith(".toml") or not (flags or Path(file).suffix or _is_table(file))
    spec = spec_with_flags(file, flags) if is_spec else spec_of_flags(file, flags)
    deliver(
        undilute.analyze(spec, daily=daily or bool(outputs["html"] or outputs["plot"]), **options), **outputs
    )


def _is_table(name: str) -> bool:
    return Path(name).is_dir() or locations.format_of(name) == "parquet"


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
    exit_if_invalid([one for one in results if isinstance(one, Result)], strict=strict)


@main.command()
@click.argument("saved", metavar="RESULT.json|DIR...", nargs=-1, required=True)
@output_options
def review(saved: tuple[str, ...], **options: Any) -> None:
    """Find what many experiments add up to, and a prior for the next."""
    deliver(undilute.review(_files_in(saved, "*.json")), **take_outputs(options))


@main.command()
@click.argument("spec")
@click.option("--dialect", metavar="NAME", help="Like postgres, spark or bigquery. By default, the engine's.")
@as_json
@engine_options
def explain(spec: str, as_json: bool, **options: Any) -> None:
    """Print the SQL that turns the logs into sums."""
    _print_text("sql", undilute.explain(spec, **options), as_json)


@main.command("check-engine")
@click.argument("url")
@as_json
def check_engine(url: str, as_json: bool) -> None:
    """Run known answers in your own engine. It reads no table."""
    checked = undilute.check_engine(url)
    said = f"All {len(checked)} known answers are right."
    click.echo(json.dumps({"format": FORMAT, "checked": checked}) if as_json else said)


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
    outputs = take_outputs(options)
    deliver(undilute.calibrate(spec, **options), **outputs)


@main.command()
@click.argument("spec")
@click.option("--lift", help="The overall lift to detect, like 1%.")
@click.option("--days", type=int, help="How long the experiment may run.")
@click.option("--power", default=0.8, show_default=True, help="The chance of detecting the lift.")
@output_options
@engine_options
def plan(spec: str, **options: Any) -> None:
    """Find the units and days that a lift needs, from history alone."""
    outputs = take_outputs(options)
    deliver(undilute.plan(spec, **options), **outputs)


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
@each_files_options
@output_options
@engine_options
def compare(**options: Any) -> None:
    """Analyse an interleaving experiment."""
    outputs = take_outputs(options)
    deliver(undilute.compare(**options), **outputs)


@main.command()
@click.argument("saved", metavar="RESULT.json")
@output_options
def report(saved: str, **options: Any) -> None:
    """Print or export a result that --json saved."""
    deliver(undilute.load(saved), **take_outputs(options))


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
@click.option("--end", metavar="DATE", help="The experiment's planned end, exclusive.")
@click.option("--control", metavar="LABEL", help="Control's label, if the labels do not tell.")
@click.option("--variant", metavar="COL", help="The column of variants, if it guessed wrong.")
@click.option("--experiment", metavar="NAME", help="Which one, if the assignments hold several.")
@reading_options
@as_json
def init(files: tuple[str, ...], path: Path, as_json: bool, **options: Any) -> None:
    """Look at your files, and write a first spec with its guesses marked."""
    reading = {key: value for key, value in take(options, *READING).items() if value}
    written = trial.write_starter(list(files), path, reading, **options)
    if as_json:
        click.echo(json.dumps({"format": FORMAT, "spec": written.text}))
    click.echo("\n".join(map(printable, written.advice)), err=as_json)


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
