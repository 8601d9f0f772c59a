"""A result as titled tables of text. The terminal and the HTML page both lay these out."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from undilute.methods.registry import METHODS
from undilute.records import Answer, Effect
from undilute.report import words
from undilute.report.words import amount, count, interval, multiple, p_value, percent, with_error

Record = TypeVar("Record")
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Line:
    cells: list[str]  # a single cell is a heading across the table
    strong: bool = False


@dataclass
class Section:
    topic: str  # which chart stands beside it
    title: str
    columns: list[str]
    lines: list[Line]
    notes: list[str] = field(default_factory=list)
    code: str = ""
    brief: bool = True  # shown in the terminal without --details


def grouped(records: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def sections(answer: Answer) -> list[Section]:
    builders = _effects, _rankers, _trigger, _segments, _strata, _frozen, _halves, _days, _calibration, _plan
    return [
        section
        for build in builders
        for section in build(answer)
        if section.lines or section.code or section.notes
    ]


def _reasons(rows: Iterable[tuple[str, str | None]]) -> list[str]:
    by_reason = grouped((row for row in rows if row[1]), lambda row: row[1])
    return [
        f"{', '.join(dict.fromkeys(name for name, _ in named))}: {reason}"
        for reason, named in by_reason.items()
    ]


def shown_rows(rows: list[Effect]) -> list[Effect]:
    """One metric's rows, headline first, without one that only repeats the headline."""
    [headline] = [row for row in rows if row.headline]
    repeats = [
        row
        for row in rows
        if row.method in ("raw", "cuped") and (row.effect, row.se) == (headline.effect, headline.se)
    ]
    return [headline, *(row for row in rows if row is not headline and row not in repeats)]


def _effects(answer: Answer) -> Iterator[Section]:
    everyone = (
        effect for effect in answer.effects if effect.segment is None and _is_supported(effect, answer)
    )
    columns = ["", "Control", "Effect", "Lift", f"{words.level(answer)} interval", "p", "Worth"]
    by_variant = grouped(everyone, lambda effect: effect.variant)
    for variant, effects in by_variant.items():
        lines = []
        for metric, rows in grouped(effects, lambda effect: effect.metric).items():
            lower = metric in answer.settings.get("lower_is_better", ())
            lines.append(Line([f"{metric} (lower is better)" if lower else metric]))
            lines += [_effect_line(row) for row in shown_rows(rows)]
        notes = _reasons((f"{row.metric} {row.method}", row.unavailable) for row in effects)
        notes += _legend(answer) if variant == next(reversed(by_variant)) else []
        yield Section("effects", f"{variant} against {answer.control}", columns, lines, notes)


def _is_supported(effect: Effect, answer: Answer) -> bool:
    """Under any other design, these two rows can favour the wrong ranker."""
    design = {"rct": "epi", "preference": "team_draft"}.get(effect.method)
    return design is None or effect.headline or answer.settings.get("designs") == [design]


def _effect_line(row: Effect) -> Line:
    name = ("▸ " if row.headline else "  ") + row.method
    numbers = [
        amount(row.control_value),
        amount(row.effect, "+"),
        percent(row.lift, "+"),
        interval(row),
        p_value(row.p),
    ]
    return Line([name, *numbers, multiple(words.worth(row.variance_reduction))], row.headline)


def _legend(answer: Answer) -> list[str]:
    plain = "ips" if answer.kind == "comparison" else "a plain test"
    notes = [f"▸ marks the headline. Worth: the traffic that {plain} needs to match it."]
    meanings = {method.name: method.legend for method in METHODS if method.legend} | {
        "rct": "shown against unshown items",
        "preference": "which ranker's items are chosen, not what recommending causes",
    }
    methods = {
        effect.method
        for effect in answer.effects
        if effect.effect is not None and _is_supported(effect, answer)
    }
    notes += [f"{method}: {meaning}." for method, meaning in meanings.items() if method in methods]
    if "ips" in methods:
        notes.append("Lift is over what control's list causes, not over all of the outcome.")
    if answer.settings.get("sequential"):
        notes.append("Intervals and p-values stay right however often you look.")
    if not answer.verdicts:
        notes.append("For a verdict, name a primary metric: analysis.primary, or --primary.")
    return notes


def _rankers(answer: Answer) -> Iterator[Section]:
    lines = [
        Line(
            [
                row.ranker,
                count(row.units),
                amount(row.effect, "+"),
                words.span(row.ci),
                amount(row.outcome_when_shown),
            ]
        )
        for row in answer.rankers
    ]
    columns = ["Ranker", "Units", "Causes", f"{words.level(answer)} interval", "When shown"]
    notes = _reasons((row.ranker, row.unavailable) for row in answer.rankers)
    yield Section("rankers", "Each ranker's own effect, per item served", columns, lines, notes)


def _trigger(answer: Answer) -> Iterator[Section]:
    if coverage := answer.coverage:
        sessions = "" if coverage.sessions is None else f" and {percent(coverage.sessions)} of sessions"
        passed = [check.passed for check in answer.checks if check.variant is not None]
        checked = f" {sum(passed)} of {len(passed)} checks pass." if passed else ""
        note = f"{percent(coverage.units)} of units{sessions} trigger, under {coverage.scope} scope.{checked}"
        yield Section("trigger", "Trigger", [], [], [note])
    several = len(answer.units) > 2
    lines = [
        Line([
            " · ".join(filter(None, [check.metric, check.compares, check.variant if several else None])),
            words.span(check.ci),
            p_value(check.p),
            "passes" if check.passed else "FAILS",
        ])
        for check in answer.checks
    ]  # fmt: skip
    columns = ["Should not differ", f"{words.level(answer)} interval", "p", ""]
    note = "A check that passes proves nothing: its interval shows how large a difference could hide."
    yield Section("checks", "Checks", columns, lines, [note] if lines else [], brief=False)


def _difference(answer: Answer, metric: str, variant: str, between: list[str], what: str) -> str:
    p = next(
        (
            one.p
            for one in answer.differences
            if (one.metric, one.variant, one.between) == (metric, variant, between)
        ),
        None,
    )
    return "" if p is None else f" (test of equal {what}: p {'' if p < 0.001 else '= '}{p_value(p)})"


def _heading(answer: Answer, metric: str, variant: str) -> str:
    return metric if len(answer.units) <= 2 else f"{metric}, {variant}"


def _segments(answer: Answer) -> Iterator[Section]:
    headlines = (effect for effect in answer.effects if effect.segment and effect.headline)
    columns = ["", "Units", "Effect", "Lift", f"{words.level(answer)} interval", "p", "Corrected"]
    for by, effects in grouped(headlines, lambda effect: tuple(effect.segment or ())).items():
        lines = []
        for (metric, variant), rows in grouped(
            effects, lambda effect: (effect.metric, effect.variant)
        ).items():
            lines.append(
                Line(
                    [
                        _heading(answer, metric, variant)
                        + _difference(answer, metric, variant, list(by), "effects")
                    ]
                )
            )
            for row in rows:
                units = count((row.control_units or 0) + (row.variant_units or 0))
                numbers = [
                    units,
                    amount(row.effect, "+"),
                    percent(row.lift, "+"),
                    interval(row),
                    p_value(row.p),
                    p_value(row.p_adjusted),
                ]
                lines.append(Line(["  " + words.segment(row.segment or {}), *numbers]))
        notes = _reasons(
            (words.segment(row.segment or {}), row.unavailable) for row in effects if row.effect is None
        )
        yield Section("segments", f"By {' × '.join(by)}", columns, lines, notes)


def _strata(answer: Answer) -> Iterator[Section]:
    shares_note = (
        "Shares are of the units, the metric's total, the effect's variance and the headline's weight."
    )
    columns = ["Stratum", "Units", "Total", "Variance", "Weight", "Lift", f"{words.level(answer)} interval"]
    for (metric, variant), rows in grouped(answer.strata, lambda row: (row.metric, row.variant)).items():
        lines = []
        for row in rows:
            shares = (
                f"{share:.1%}" if share is not None else words.NONE
                for share in (row.share_of_units, row.share_of_total, row.share_of_variance, row.weight)
            )
            lines.append(Line([row.stratum, *shares, percent(row.lift, "+"), interval(row)]))
        yield Section(
            "strata",
            f"Strata of {_heading(answer, metric, variant)}",
            columns,
            lines,
            [shares_note],
            brief=False,
        )


def _frozen(answer: Answer) -> Iterator[Section]:
    for frozen in answer.frozen:
        notes = [
            "To fix these before the next experiment, put them in place of the metric's `cap` and `strata`."
        ]
        if frozen.capped_units is not None:
            notes.insert(
                0,
                f"The cap changed {frozen.capped_units:,} units and took {percent(frozen.capped_share)} of "
                "the total.",
            )
        yield Section("frozen", f"What {frozen.metric} used", [], [], notes, frozen.toml, brief=False)


def _halves(answer: Answer) -> Iterator[Section]:
    lines = []
    for (metric, variant), rows in grouped(answer.halves, lambda row: (row.metric, row.variant)).items():
        lines.append(
            Line(
                [
                    _heading(answer, metric, variant)
                    + _difference(answer, metric, variant, ["first half", "second half"], "lifts")
                ]
            )
        )
        lines += [
            Line([f"  {row.first_day} to {row.last_day}", percent(row.lift, "+"), interval(row)])
            for row in rows
        ]
    yield Section(
        "days",
        "Over time: each half on its own",
        ["", "Lift", f"{words.level(answer)} interval"],
        lines,
        brief=False,
    )


def _days(answer: Answer) -> Iterator[Section]:
    lines = []
    for (metric, variant), rows in grouped(answer.daily, lambda row: (row.metric, row.variant)).items():
        lines.append(Line([_heading(answer, metric, variant)]))
        lines += [
            Line([f"  {row.last_day}", percent(row.lift, "+"), interval(row), p_value(row.p)]) for row in rows
        ]
    yield Section(
        "daily",
        "As it stood on each day",
        ["", "Lift", f"{words.level(answer)} interval", "p"],
        lines,
        brief=False,
    )


def _calibration(answer: Answer) -> Iterator[Section]:
    lines = []
    for metric, rows in grouped(answer.calibration, lambda row: row.metric).items():
        lift = next((row.lift for row in rows if row.lift is not None), None)
        lines.append(
            Line([metric + ("" if lift is None else f", with a lift of {percent(lift, '+')} injected")])
        )
        for row in rows:
            rates = [
                with_error(getattr(row, name), getattr(row, f"{name}_error"))
                for name in ("false_wins", "false_losses", "coverage", "power")
            ]
            name = ("▸ " if row.headline else "  ") + row.method
            lines.append(
                Line(
                    [name, *rates, percent(row.detectable_lift), multiple(row.traffic_multiple)], row.headline
                )
            )
    if lines:
        settings = answer.settings
        notes = _reasons((f"{row.metric} {row.method}", row.unavailable) for row in answer.calibration)
        notes.append(
            f"False wins and losses should each be near {percent(settings['alpha'] / 2)}, and coverage near "
            f"{words.level(answer)}. ± is the simulation's own error. Detects: the lift for 80% power. "
            "Worth: the traffic that raw needs to match."
        )
        title = f"{settings['splits']:,} random splits, {percent(settings['share'])} to treatment"
        yield Section(
            "calibration",
            title,
            ["", "False wins", "Losses", "Coverage", "Power", "Detects", "Worth"],
            lines,
            notes,
        )


def _plan(answer: Answer) -> Iterator[Section]:
    lines = []
    for metric, rows in grouped(answer.plan, lambda row: row.metric).items():
        lines.append(
            Line([metric + ("" if rows[0].lift is None else f", for a lift of {percent(rows[0].lift, '+')}")])
        )
        for row in rows:
            name = ("▸ " if row.headline else "  ") + row.method
            lines.append(
                Line(
                    [
                        name,
                        count(row.units),
                        count(row.days),
                        count(row.units_by_then),
                        percent(row.detectable_lift),
                    ],
                    row.headline,
                )
            )
    if lines:
        settings = answer.settings
        watched = (
            f"an experiment of {settings['days']} days" if settings.get("days") else "a table like this one"
        )
        notes = _reasons((f"{row.metric} {row.method}", row.unavailable) for row in answer.plan)
        notes.append(
            f"Units needed, and the smallest lift that it detects, are for {watched}. "
            "Days come from replaying history."
        )
        code = f"planned_units = {settings['planned_units']}" if settings.get("planned_units") else ""
        title = f"For {percent(settings['power'])} power at the {words.level(answer)} level" + (
            ", looking at any time" if settings["sequential"] else ""
        )
        yield Section(
            "plan", title, ["", "Units needed", "Days needed", "Units by then", "Detects"], lines, notes, code
        )
