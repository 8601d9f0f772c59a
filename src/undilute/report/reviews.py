"""The conclusions and tables of a review."""

from collections.abc import Iterator

from undilute.records import Answer
from undilute.report.tables import Line, Section, grouped, interval_column, reasons
from undilute.report.words import count, lifts, percent
from undilute.spelling import NONE, counted

_QUARTILE = (2 / 3) ** 0.5  # of Student's t with 2 degrees of freedom


def conclusions(answer: Answer) -> Iterator[tuple[str, str]]:
    if answer.kind != "review":
        return
    settings = answer.settings
    if settings["decided"]:
        yield (
            "Wins",
            f"{settings['wins']} of {counted(settings['decided'], 'experiment')} won "
            f"({settings['win_rate']:.0%}).",
        )
    else:
        yield "Wins", "No finished experiment has a verdict, so none counts as shipped."
    for row in answer.priors:
        naive = f"The winners' own lifts add up to {percent(row.naive_total, '+')}"
        if row.unavailable:
            yield "Too few", f"{row.metric}: {row.unavailable} {naive}, which their luck will have inflated."
        elif row.shipped:
            total = f"{percent(row.total, '+')} ({lifts(row.total_ci)})"
            yield (
                "Total",
                f"If every winner shipped, together they moved {row.metric} by {total}. {naive}, but that "
                "includes their luck.",
            )


def sections(answer: Answer) -> Iterator[Section]:
    lines = [
        Line(
            [
                row.metric,
                count(row.shipped),
                percent(row.total, "+"),
                lifts(row.total_ci),
                percent(row.naive_total, "+"),
            ]
        )
        for row in answer.priors
    ]
    yield Section(
        "totals",
        "What shipped",
        ["Metric", "Shipped", "Total", interval_column(answer), "Naive total"],
        lines,
    )
    lines = [
        Line(
            [
                row.metric,
                count(row.comparisons),
                percent(row.mean, "+"),
                percent(row.scale and row.scale * _QUARTILE),
            ]
        )
        for row in answer.priors
    ]
    notes = reasons((row.metric, row.unavailable) for row in answer.priors)
    yield Section(
        "priors",
        "What lifts are usual",
        ["Metric", "Comparisons", "Middle lift", "Half lie within"],
        lines,
        notes,
    )
    for metric, rows in grouped(answer.review, lambda row: row.metric).items():
        lines = []
        for row in sorted(rows, key=lambda row: (not row.shipped, -(row.lift or 0))):
            cells = (
                percent(row.lift, "+"),
                percent(row.expected_lift, "+"),
                (row.decision or NONE).replace("_", " "),
            )
            lines.append(Line([f"{row.experiment}, {row.variant}", *cells], row.shipped))
        columns = ["Experiment", "Lift", "Expected lift", "Decision"]
        yield Section("review", f"Each experiment's lift in {metric}", columns, lines, brief=False)
