"""A result as titled tables of text. The terminal and the HTML page both lay these out."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from undilute.methods.registry import METHODS
from undilute.records import Answer, Calibration, Effect, Numbers, Period, Plan, Stratum
from undilute.report import words
from undilute.report.words import amount, count, interval, multiple, p_value, percent, with_error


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


def grouped[Record, Key: Hashable](
    records: Iterable[Record], key: Callable[[Record], Key]
) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def sections(answer: Answer) -> list[Section]:
    builders = (
        _effects,
        _steps,
        _rankers,
        _trigger,
        _segments,
        _strata,
        _frozen,
        _halves,
        _days,
        _calibration,
        _plan,
    )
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
    baselines = [row for row in rows if row.method in {one.name for one in METHODS if one.baseline}]
    repeats = [row for row in baselines if (row.effect, row.se) == (headline.effect, headline.se)]
    return [headline, *(row for row in rows if row is not headline and row not in repeats)]


def _effects(answer: Answer) -> Iterator[Section]:
    everyone = (
        effect for effect in answer.effects if effect.segment is None and _is_supported(effect, answer)
    )
    columns = ["", "Control", "Effect", "Lift", _interval_column(answer), "p", "Worth"]
    by_variant = grouped(everyone, lambda effect: effect.variant)
    for variant, effects in by_variant.items():
        lines = []
        for metric, rows in grouped(effects, lambda effect: effect.metric).items():
            lower = metric in answer.settings.get("lower_is_better", ())
            heading = f"{metric} (lower is better)" if lower else metric
            lines.append(Line([heading + _followed(answer, rows[0])]))
            lines += [_effect_line(row) for row in shown_rows(rows)]
        notes = _reasons((f"{row.metric} {row.method}", row.unavailable) for row in effects)
        notes += _legend(answer) if variant == next(reversed(by_variant)) else []
        yield Section("effects", f"{variant} against {answer.control}", columns, lines, notes)


def _followed(answer: Answer, row: Effect) -> str:
    """How many units a metric has, if its own window leaves out more than the others'."""
    units = answer.settings.get("followed", {}).get(row.metric)
    return "" if units is None else f", on the {units:,} units that were followed long enough"


def _steps(answer: Answer) -> Iterator[Section]:
    columns = ["", "Of all units", "Lift", _interval_column(answer), "p"]
    for metric, rows in grouped(answer.steps, lambda row: row.metric).items():
        lines = []
        for (step, label), own in grouped(rows, lambda row: (row.step, row.label)).items():
            lines.append(Line([f"{step}. {label}"]))
            for row in own:
                compared = ["", "", ""] if row.variant == answer.control else _effect_cells(row)[1:]
                lines.append(Line([f"  {row.variant}", percent(row.share), *compared]))
        yield Section("steps", f"The steps of {metric}", columns, lines)


def _is_supported(effect: Effect, answer: Answer) -> bool:
    """Under any other design, these two rows can favour the wrong ranker."""
    design = {"rct": "epi", "preference": "team_draft"}.get(effect.method)
    return design is None or effect.headline or answer.settings.get("designs") == [design]


def _method_line(row: Effect | Calibration | Plan, *cells: str) -> Line:
    return Line([("▸ " if row.headline else "  ") + row.method, *cells], row.headline)


def _effect_cells(row: Numbers) -> list[str]:
    return [amount(row.effect, "+"), percent(row.lift, "+"), interval(row), p_value(row.p)]


def _effect_line(row: Effect) -> Line:
    worth = multiple(words.worth(row.variance_reduction))
    return _method_line(row, amount(row.control_value), *_effect_cells(row), worth)


def _interval_column(answer: Answer) -> str:
    return f"{words.level(answer)} interval"


def _by_comparison[Compared: (Effect, Period, Stratum)](
    rows: Iterable[Compared],
) -> Iterable[tuple[tuple[str, str], list[Compared]]]:
    return grouped(rows, lambda row: (row.metric, row.variant)).items()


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
    lines = []
    for row in answer.rankers:
        numbers = amount(row.effect, "+"), words.span(row.ci), amount(row.outcome_when_shown)
        lines.append(Line([row.ranker, count(row.units), *numbers]))
    columns = ["Ranker", "Units", "Causes", _interval_column(answer), "When shown"]
    notes = _reasons((row.ranker, row.unavailable) for row in answer.rankers)
    yield Section("rankers", "Each ranker's own effect, per item served", columns, lines, notes)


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
    columns = ["Should not differ", _interval_column(answer), "p", ""]
    note = "A check that passes proves nothing: its interval shows how large a difference could hide."
    yield Section("checks", "Checks", columns, lines, [note] if lines else [], brief=False)


def _difference(answer: Answer, metric: str, variant: str, between: list[str], what: str) -> str:
    tests = (one for one in answer.differences if (one.metric, one.variant) == (metric, variant))
    p = next((one.p for one in tests if one.between == between), None)
    return "" if p is None else f" (test of equal {what}: p {'' if p < 0.001 else '= '}{p_value(p)})"


def _heading(answer: Answer, metric: str, variant: str) -> str:
    return metric if len(answer.units) <= 2 else f"{metric}, {variant}"


def _segments(answer: Answer) -> Iterator[Section]:
    headlines = (effect for effect in answer.effects if effect.segment and effect.headline)
    columns = ["", "Units", "Effect", "Lift", _interval_column(answer), "p", "Corrected"]
    for by, effects in grouped(headlines, lambda effect: tuple(effect.segment or ())).items():
        lines = []
        for (metric, variant), rows in _by_comparison(effects):
            test = _difference(answer, metric, variant, list(by), "effects")
            lines.append(Line([_heading(answer, metric, variant) + test]))
            for row in rows:
                name = "  " + words.segment(row.segment or {})
                units = count((row.control_units or 0) + (row.variant_units or 0))
                lines.append(Line([name, units, *_effect_cells(row), p_value(row.p_adjusted)]))
        notes = _reasons(
            (words.segment(row.segment or {}), row.unavailable) for row in effects if row.effect is None
        )
        yield Section("segments", f"By {' × '.join(by)}", columns, lines, notes)


def _strata(answer: Answer) -> Iterator[Section]:
    note = "Shares are of the units, the metric's total, the effect's variance and the headline's weight."
    columns = ["Stratum", "Units", "Total", "Variance", "Weight", "Lift", _interval_column(answer)]
    for (metric, variant), rows in _by_comparison(answer.strata):
        title, lines = f"Strata of {_heading(answer, metric, variant)}", []
        for row in rows:
            shares = row.share_of_units, row.share_of_total, row.share_of_variance, row.weight
            cells = (words.NONE if share is None else f"{share:.1%}" for share in shares)
            lines.append(Line([row.stratum, *cells, percent(row.lift, "+"), interval(row)]))
        yield Section("strata", title, columns, lines, [note], brief=False)


def _frozen(answer: Answer) -> Iterator[Section]:
    advice = "To fix these before the next experiment, put them in place of the metric's `cap` and `strata`."
    for one in answer.frozen:
        taken = f"The cap changed {count(one.capped_units)} units and took {percent(one.capped_share)}"
        notes = [advice] if one.capped_units is None else [f"{taken} of the total.", advice]
        yield Section("frozen", f"What {one.metric} used", [], [], notes, one.toml, brief=False)


def _halves(answer: Answer) -> Iterator[Section]:
    columns, lines = ["", "Lift", _interval_column(answer)], []
    for (metric, variant), rows in _by_comparison(answer.halves):
        test = _difference(answer, metric, variant, ["first half", "second half"], "lifts")
        lines.append(Line([_heading(answer, metric, variant) + test]))
        for row in rows:
            days = f"  {row.first_day} to {row.last_day}"
            lines.append(Line([days, percent(row.lift, "+"), interval(row)]))
    yield Section("days", "Over time: each half on its own", columns, lines, brief=False)


def _days(answer: Answer) -> Iterator[Section]:
    columns, lines = ["", "Lift", _interval_column(answer), "p"], []
    for (metric, variant), rows in _by_comparison(answer.daily):
        lines.append(Line([_heading(answer, metric, variant)]))
        for row in rows:
            lines.append(Line([f"  {row.last_day}", percent(row.lift, "+"), interval(row), p_value(row.p)]))
    yield Section("daily", "As it stood on each day", columns, lines, brief=False)


def _calibration(answer: Answer) -> Iterator[Section]:
    if not answer.calibration:
        return
    settings, lines = answer.settings, []
    for metric, rows in grouped(answer.calibration, lambda row: row.metric).items():
        lift = next((row.lift for row in rows if row.lift is not None), None)
        injected = "" if lift is None else f", with a lift of {percent(lift, '+')} injected"
        lines.append(Line([metric + injected]))
        for row in rows:
            names = "false_wins", "false_losses", "coverage", "power"
            rates = [with_error(getattr(row, name), getattr(row, f"{name}_error")) for name in names]
            worth = multiple(row.traffic_multiple)
            lines.append(_method_line(row, *rates, percent(row.detectable_lift), worth))
    notes = _reasons((f"{row.metric} {row.method}", row.unavailable) for row in answer.calibration)
    notes.append(
        f"False wins and losses should each be near {percent(settings['alpha'] / 2)}, and coverage near "
        f"{words.level(answer)}. ± is the simulation's own error. Detects: the lift for 80% power. "
        "Worth: the traffic that raw needs to match."
    )
    title = f"{settings['splits']:,} random splits, {percent(settings['share'])} to treatment"
    columns = ["", "False wins", "Losses", "Coverage", "Power", "Detects", "Worth"]
    yield Section("calibration", title, columns, lines, notes)


def _plan(answer: Answer) -> Iterator[Section]:
    if not answer.plan:
        return
    settings, lines = answer.settings, []
    for metric, rows in grouped(answer.plan, lambda row: row.metric).items():
        sought = "" if rows[0].lift is None else f", for a lift of {percent(rows[0].lift, '+')}"
        lines.append(Line([metric + sought]))
        for row in rows:
            counts = map(count, (row.units, row.days, row.units_by_then))
            lines.append(_method_line(row, *counts, percent(row.detectable_lift)))
    watched = f"an experiment of {settings['days']} days" if settings.get("days") else "a table like this one"
    notes = _reasons((f"{row.metric} {row.method}", row.unavailable) for row in answer.plan)
    notes.append(
        f"Units needed, and the smallest lift that it detects, are for {watched}. "
        "Days come from replaying history."
    )
    code = f"planned_units = {settings['planned_units']}" if settings.get("planned_units") else ""
    title = f"For {percent(settings['power'])} power at the {words.level(answer)} level"
    title += ", looking at any time" if settings["sequential"] else ""
    columns = ["", "Units needed", "Days needed", "Units by then", "Detects"]
    yield Section("plan", title, columns, lines, notes, code)
