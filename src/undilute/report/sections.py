"""A result's tables in order, and those that hold an analyst's detail."""

from collections.abc import Iterable, Iterator

from undilute.methods.registry import METHODS
from undilute.records import Answer, Effect, Period, Stratum
from undilute.report import answers, overview, rehearsals, reviews, words
from undilute.report.tables import (
    Line,
    Section,
    grouped,
    heading,
    interval_column,
    lift_cells,
    method_line,
    reasons,
    without_lifts,
)
from undilute.report.words import count, lifts, multiple, p_value, percent
from undilute.spelling import NONE, amount, counted


def sections(answer: Answer) -> list[Section]:
    builders = (
        overview.metrics,
        overview.rankers,
        overview.guardrails,
        overview.pairs,
        overview.chances,
        _steps,
        _rankers,
        _segments,
        _trigger,
        _methods,
        _strata,
        _frozen,
        _waiting,
        _halves,
        _days,
        rehearsals.calibration,
        rehearsals.plan,
        reviews.sections,
    )
    return [
        section
        for build in builders
        for section in build(answer)
        if section.lines or section.code or section.notes
    ]


def shown_rows(rows: list[Effect]) -> list[Effect]:
    """One metric's rows, headline first, without one that only repeats the headline."""
    [headline] = [row for row in rows if row.headline]
    baselines = [row for row in rows if row.method in {one.name for one in METHODS if one.baseline}]
    repeats = [row for row in baselines if (row.effect, row.se) == (headline.effect, headline.se)]
    return [headline, *(row for row in rows if row is not headline and row not in repeats)]


def _methods(answer: Answer) -> Iterator[Section]:
    everyone = (
        effect for effect in answer.effects if effect.segment is None and _is_supported(effect, answer)
    )
    columns = [
        "Method",
        "Control",
        "Effect",
        *([] if answer.rankers else ["Lift"]),
        interval_column(answer),
        "p",
        "Worth",
    ]
    by_variant = grouped(everyone, lambda effect: effect.variant)
    for variant, effects in by_variant.items():
        lines = []
        for metric, rows in grouped(effects, lambda effect: effect.metric).items():
            lines.append(Line([metric]))
            lines += [_effect_line(answer, row) for row in shown_rows(rows)]
        notes = reasons((f"{row.metric} {row.method}", row.unavailable) for row in effects)
        notes += without_lifts((f"{row.metric} {row.method}", row) for row in effects if not answer.rankers)
        notes += _legend(answer) if variant == next(reversed(by_variant)) else []
        yield Section("methods", f"Every method, for {variant}", columns, lines, notes, brief=False)


def _steps(answer: Answer) -> Iterator[Section]:
    columns = ["Step", "Of all units", "Lift", interval_column(answer), "p"]
    for metric, rows in grouped(answer.steps, lambda row: row.metric).items():
        lines = []
        for (step, label), own in grouped(rows, lambda row: (row.step, row.label)).items():
            lines.append(Line([f"{step}. {label}"]))
            for row in own:
                compared = ["", "", ""] if row.variant == answer.control else lift_cells(row)
                lines.append(Line([f"  {row.variant}", percent(row.share), *compared]))
        yield Section("steps", f"The steps of {metric}", columns, lines)


def _is_supported(effect: Effect, answer: Answer) -> bool:
    """Under any other design, these two rows can favour the wrong ranker."""
    design = {"rct": "epi", "preference": "team_draft"}.get(effect.method)
    return design is None or effect.headline or answer.settings.get("designs") == [design]


def _effect_line(answer: Answer, row: Effect) -> Line:
    # What a ranker causes is often too near 0 to be the base of a lift.
    cells = [words.span(row.ci), p_value(row.p)] if answer.rankers else lift_cells(row)
    worth = multiple(words.worth(row.variance_reduction))
    return method_line(row, amount(row.control_value), amount(row.effect, "+"), *cells, worth)


def _by_comparison[Compared: (Effect, Period, Stratum)](
    rows: Iterable[Compared],
) -> Iterable[tuple[tuple[str, str], list[Compared]]]:
    return grouped(rows, lambda row: (row.metric, row.variant)).items()


def _legend(answer: Answer) -> list[str]:
    plain = "ips" if answer.kind == "comparison" else "a plain test"
    notes = [f"▸ marks the headline. p is not corrected. Worth: the traffic that {plain} needs to match."]
    meanings = {method.name: method.legend for method in METHODS if method.legend} | {
        "raw": "the plain comparison",
        "cuped": "the same, adjusted for the metric's own history",
        "adjusted": "the same, without any noise that the variant cannot have caused",
        "ips": "each item's outcome when shown less when not, weighted by its chance of being shown",
        "doubly_robust": "the same, without the noise that your prediction explains",
        "rct": "shown against unshown items",
        "preference": "which ranker's items are chosen, not what recommending causes",
    }
    methods = {
        effect.method
        for effect in answer.effects
        if effect.effect is not None and _is_supported(effect, answer)
    }
    notes += [f"{method}: {meaning}." for method, meaning in meanings.items() if method in methods]
    return notes


def _rankers(answer: Answer) -> Iterator[Section]:
    lines = []
    for row in answer.rankers:
        numbers = amount(row.effect, "+"), words.span(row.ci), amount(row.outcome_when_shown)
        lines.append(Line([row.ranker, count(row.units), *numbers]))
    columns = ["Ranker", "Units", "Added by showing", interval_column(answer), "Total if shown"]
    notes = reasons((row.ranker, row.unavailable) for row in answer.rankers)
    meaning = "The last column also counts what people would have done anyway, as a click rate does."
    yield Section("rankers", "Each ranker's items", columns, lines, [meaning, *notes] if lines else [])


def _trigger(answer: Answer) -> Iterator[Section]:
    if coverage := answer.coverage:
        sessions = "" if coverage.sessions is None else f" and {percent(coverage.sessions)} of sessions"
        passed = [check.passed for check in answer.checks if check.variant is not None]
        checked = f" {sum(passed)} of {len(passed)} checks pass." if passed else ""
        note = f"{percent(coverage.units)} of units{sessions} trigger, under {coverage.scope} scope.{checked}"
        yield Section("trigger", "Trigger", [], [], [note])
    lines = []
    for check in answer.checks:
        variant = check.variant if len(answer.units) > 2 else None
        name = " · ".join(filter(None, [check.metric, check.compares, variant]))
        outcome = "passes" if check.passed else "FAILS"
        lines.append(Line([name, words.span(check.ci), p_value(check.p), outcome]))
    columns = ["Should not differ", interval_column(answer), "p", "Result"]
    note = "A check that passes proves nothing: its interval shows how large a difference could hide."
    yield Section("checks", "Checks", columns, lines, [note] if lines else [], brief=False)


def _difference(answer: Answer, metric: str, variant: str, between: list[str], what: str) -> str:
    tests = (one for one in answer.differences if (one.metric, one.variant) == (metric, variant))
    p = next((one.p for one in tests if one.between == between), None)
    return "" if p is None else f" (test of equal {what}: {words.test(p)})"


def _segments(answer: Answer) -> Iterator[Section]:
    yield Section("segments", "Segments", [], [], answers.segment_differences(answer))
    headlines = (effect for effect in answer.effects if effect.segment and effect.headline)
    columns = ["Segment", "Units", "Effect", interval_column(answer), "Lift", "p"]
    for by, effects in grouped(headlines, lambda effect: tuple(effect.segment or ())).items():
        lines = []
        for (metric, variant), rows in _by_comparison(effects):
            test = _difference(
                answer, metric, variant, list(by), "effects" if any(row.ci for row in rows) else "lifts"
            )
            lines.append(Line([heading(answer, metric, variant) + test]))
            for row in rows:
                units = count((row.control_units or 0) + (row.variant_units or 0))
                cells = (
                    amount(row.effect, "+"),
                    words.span(row.ci),
                    percent(row.lift, "+"),
                    p_value(row.p_adjusted),
                )
                lines.append(Line([f"  {words.segment(row.segment or {})}", units, *cells]))
        notes = reasons(
            (words.segment(row.segment or {}), row.unavailable) for row in effects if row.effect is None
        )
        yield Section("by segment", f"By {' × '.join(by)}", columns, lines, notes, brief=False)


def _strata(answer: Answer) -> Iterator[Section]:
    note = "Shares are of the units, the metric's total, the effect's variance and the headline's weight."
    columns = ["Stratum", "Units", "Total", "Variance", "Weight", "Lift", interval_column(answer)]
    for (metric, variant), rows in _by_comparison(answer.strata):
        title, lines = f"Strata of {heading(answer, metric, variant)}", []
        for row in rows:
            shares = row.share_of_units, row.share_of_total, row.share_of_variance, row.weight
            cells = (NONE if share is None else f"{share:.1%}" for share in shares)
            lines.append(Line([row.stratum, *cells, percent(row.lift, "+"), lifts(row.lift_ci)]))
        yield Section("strata", title, columns, lines, [note], brief=False)


def _frozen(answer: Answer) -> Iterator[Section]:
    advice = "To fix these before the next experiment, put them in place of the metric's `cap` and `strata`."
    for one in answer.frozen:
        taken = (
            f"The cap changed {counted(one.capped_units or 0, 'unit')} and took {percent(one.capped_share)}"
        )
        notes = [advice] if one.capped_units is None else [f"{taken} of the total.", advice]
        yield Section("frozen", f"What {one.metric} used", [], [], notes, one.toml, brief=False)


def _waiting(answer: Answer) -> Iterator[Section]:
    if reason := answer.settings.get("waiting"):
        yield Section("waiting", "Why this is not the end", [], [], [reason], brief=False)


def _halves(answer: Answer) -> Iterator[Section]:
    columns, lines = ["Days", "Lift", interval_column(answer)], []
    for (metric, variant), rows in _by_comparison(answer.halves):
        test = _difference(answer, metric, variant, answers.HALVES, "lifts")
        lines.append(Line([heading(answer, metric, variant) + test]))
        for row in rows:
            days = f"  {row.first_day} to {row.last_day}"
            lines.append(Line([days, percent(row.lift, "+"), lifts(row.lift_ci)]))
    yield Section("days", "Over time: each half on its own", columns, lines, brief=False)


def _days(answer: Answer) -> Iterator[Section]:
    columns, lines = ["Up to", "Lift", interval_column(answer), "p"], []
    for (metric, variant), rows in _by_comparison(answer.daily):
        lines.append(Line([heading(answer, metric, variant)]))
        for row in rows:
            lines.append(
                Line([f"  {row.last_day}", percent(row.lift, "+"), lifts(row.lift_ci), p_value(row.p)])
            )
    yield Section("daily", "As it stood on each day", columns, lines, brief=False)
