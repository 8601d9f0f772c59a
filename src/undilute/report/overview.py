"""The tables for a meeting: one line a metric, the guardrails, and the variants against each other."""

from collections.abc import Iterator

from undilute import spelling
from undilute.records import Answer, Effect
from undilute.report import words
from undilute.report.tables import (
    Line,
    Section,
    grouped,
    heading,
    headlines,
    interval_column,
    reasons,
    sign_of,
    without_lifts,
)
from undilute.report.words import chance, p_value, percent
from undilute.spelling import amount, counted

_OUTCOMES = {True: "passes", False: "FAILS", None: "undecided"}


def _name(answer: Answer, metric: str) -> str:
    marks = ["primary"] if metric == answer.settings.get("primary") else []
    marks += ["lower is better"] if sign_of(answer, metric) < 0 else []
    return f"{metric} ({', '.join(marks)})" if marks else metric


def metrics(answer: Answer) -> Iterator[Section]:
    by_variant = grouped(headlines(answer) if answer.kind == "analysis" else (), lambda row: row.variant)
    for variant, rows in by_variant.items():
        lines = []
        for row in rows:
            shares = row.metric in answer.settings.get("shares", ())
            values = spelling.values(row.control_value, row.variant_value, shares=shares)
            lifts = percent(row.lift, "+"), words.lifts(row.lift_ci), p_value(row.p_adjusted)
            worth, primary = words.worth(row.variance_reduction), row.metric == answer.settings.get("primary")
            lines.append(Line([_name(answer, row.metric), *values, *lifts, words.multiple(worth)], primary))
        notes = without_lifts((row.metric, row) for row in rows)
        notes += reasons((row.metric, row.unavailable) for row in rows)
        notes += _key(answer) if variant == next(reversed(by_variant)) else []
        columns = ["Metric", "Control", "Variant", "Lift", interval_column(answer), "p", "Worth"]
        yield Section("effects", f"{variant} against {answer.control}", columns, lines, notes)


def _key(answer: Answer) -> list[str]:
    notes = [
        "p is corrected for the number of tests. Worth: how many times the traffic a plain test would need."
    ]
    for metric, units in answer.settings.get("followed", {}).items():
        notes.append(f"{metric} is on the {counted(units, 'unit')} followed for long enough.")
    others = (row for row in headlines(answer) if row.method != "adjusted")
    notes += reasons((row.metric, f"the {row.estimand}.") for row in others)
    if answer.settings.get("sequential"):
        notes.append("Intervals and p-values stay right however often you look.")
    elif answer.settings.get("before_end"):
        notes.append("These numbers are provisional: early looks often show effects that are not there.")
    return notes


def rankers(answer: Answer) -> Iterator[Section]:
    rows = headlines(answer) if answer.kind == "comparison" else []
    lines = [
        Line(
            [
                row.variant,
                amount(row.effect, "+"),
                words.span(row.ci),
                p_value(row.p_adjusted),
                chance(row.chance_to_win),
            ]
        )
        for row in rows
    ]
    if rows:
        drafted = rows[0].method == "preference"
        what = "Net share of units that prefer it" if drafted else f"What showing adds to {rows[0].metric}"
        columns = ["Ranker", "Difference", interval_column(answer), "p", "Chance to win"]
        notes = reasons((row.variant, row.unavailable) for row in rows if not row.ci)
        notes += (
            [] if drafted else ["This is for each item served. The verdict adds up all of a unit's items."]
        )
        yield Section("effects", f"{what}, against {answer.control}", columns, lines, notes)


def guardrails(answer: Answer) -> Iterator[Section]:
    lines = []
    for row in answer.guardrails:
        higher = sign_of(answer, row.metric) > 0
        limit = f"{'above' if higher else 'below'} {percent(row.margin, '+')}"
        worst = row.lift_ci and (min if higher else max)(row.lift_ci)
        cells = limit, percent(row.lift, "+"), percent(worst, "+"), _OUTCOMES[row.passed]
        lines.append(Line([heading(answer, row.metric, row.variant), *cells]))
    unproven = any(row.passed is None for row in answer.guardrails)
    notes = (
        ["At worst is a test of harm alone, so it is nearer than the end of the interval."] if lines else []
    )
    if unproven:
        notes.append("Undecided: it is too early, or too noisy, to show either a pass or a fail.")
    yield Section(
        "guardrails", "Guardrails", ["Metric", "Must stay", "Lift", "At worst", "Result"], lines, notes
    )


def pairs(answer: Answer) -> Iterator[Section]:
    primary, lines = answer.settings.get("primary"), []
    sign = sign_of(answer, primary)
    for row in answer.pairs[::2]:  # each is there both ways round
        if sign * (row.effect or 0) < 0:
            [row] = (one for one in answer.pairs if (one.against, one.variant) == (row.variant, row.against))
        outcome = "wins" if row.wins(sign, answer.settings["alpha"]) else "too close" if row.ci else "no test"
        cells = amount(row.effect, "+"), words.span(row.ci), p_value(row.p_adjusted), outcome
        lines.append(Line([f"{row.variant} against {row.against}", *cells]))
    columns = ["Pair", "Difference", interval_column(answer), "p", "Result"]
    yield Section(
        "pairs", f"The variants against each other, on {primary}", columns, lines, brief=len(lines) <= 6
    )


def chances(answer: Answer) -> Iterator[Section]:
    rows = [row for row in headlines(answer) if row.chance_to_win is not None and answer.kind == "analysis"]
    yearly, priors = answer.settings.get("yearly_units"), answer.settings.get("priors", {})

    def line(row: Effect) -> Line:
        cells = [chance(row.chance_to_win), percent(row.expected_lift, "+"), percent(row.expected_loss)]
        return Line([heading(answer, row.metric, row.variant), *cells])

    notes = ["Expected loss is what shipping costs on average, counting only the cases where it is worse."]
    notes += [
        f"{metric}: the prior takes lifts to be near {percent(one['mean'], '+')}, "
        f"give or take {percent(one['scale'])}."
        for metric, one in priors.items()
    ]
    if {row.metric for row in rows} - priors.keys():
        notes.append(
            f"{'Other priors are' if priors else 'The prior is'} flat: no past experiment tempers a winner."
        )
    columns = ["Metric", "Chance to win", "Expected lift", "Expected loss"]
    yield Section(
        "chances", "Chances", columns, list(map(line, rows)), notes if rows else [], brief=bool(priors)
    )
    if yearly:
        lines = [
            Line(
                [
                    heading(answer, row.metric, row.variant),
                    amount(row.yearly_effect, "+", 3),
                    words.span(row.yearly_ci),
                ]
            )
            for row in headlines(answer)
            if row.yearly_effect is not None
        ]
        columns = ["Metric", "Added", interval_column(answer)]
        yield Section("yearly", f"In a year of {yearly:,} units, if the effect lasts", columns, lines)
