"""The tables and conclusions of `calibrate` and `plan`."""

import math
from collections.abc import Iterator

from undilute.records import Answer, Calibration, Plan
from undilute.report import words
from undilute.report.tables import Line, Section, grouped, method_line, reasons
from undilute.report.words import count, multiple, percent, with_error
from undilute.spelling import counted

_BY_CHANCE = 3  # simulation errors
_NEAR_ENOUGH = 1.2  # times the promised rate of errors
_FEWEST_SPLITS = 500
_WEEK = 7
_DURATIONS = (3, 7, 14, 21, 28, 42, 56, 84)


def conclusions(answer: Answer) -> Iterator[tuple[str, str]]:
    """Each is a label and a sentence."""
    yield from (_trust(row, answer) for row in answer.calibration if row.headline)
    rows = sorted(answer.plan, key=lambda row: row.metric != answer.settings.get("primary"))
    yield from (("Plan", _needed(row, answer)) for row in rows if row.headline)


def _trust(row: Calibration, answer: Answer) -> tuple[str, str]:
    alpha, splits = answer.settings["alpha"], answer.settings["splits"]
    if row.false_wins is None or row.false_losses is None or not row.spread:
        return "Untested", f"{row.metric}: {row.unavailable}"

    def too_often(rate: float, promised: float) -> bool:
        return rate > max(
            promised + _BY_CHANCE * math.sqrt(promised * (1 - promised) / splits), promised * _NEAR_ENOUGH
        )

    found = (
        f"With no real change, it showed a win {row.false_wins:.1%} of the time and a loss "
        f"{row.false_losses:.1%}, where {alpha / 2:.1%} each is expected."
    )
    if row.coverage is not None:
        found += f" With a real one, its interval held the truth {row.coverage:.1%} of the time."
    if too_often(max(row.false_wins, row.false_losses), alpha / 2) or too_often(
        1 - (row.coverage or 1), alpha
    ):
        advice = "Use more units, an even split or a `cap`."
        return "Do not trust", f"{row.metric} errs more often than it should. {found} {advice}"
    if splits < _FEWEST_SPLITS:
        return "Too few splits", f"{row.metric} needs {_FEWEST_SPLITS} splits or more to be judged. {found}"
    return (
        "Trust",
        f"{row.metric} errs no more than it should, allowing for the simulation's own error. {found}",
    )


def _needed(row: Plan, answer: Answer) -> str:
    power, days = f"{answer.settings['power']:.0%} of the time", answer.settings.get("days")
    if row.lift is None or not row.units:
        within = f"In {counted(days, 'day')}" if days else "With as many units as this table"
        smallest = f"{within}, a change of {percent(row.detectable_lift)} in {row.metric} is found {power}."
        return " ".join(
            filter(None, [smallest if row.detectable_lift else f"{row.metric}:", row.unavailable])
        )
    goal = f"To find a change of {percent(row.lift, '+')} in {row.metric} {power}"
    if not row.days:
        return f"{goal}, you need {row.units:,} units. {row.unavailable or ''}".strip()
    length = f"{counted(row.days, 'day')} ({count(row.units_by_then)} units)"
    if row.days < _WEEK:
        length += ", though only a whole week shows how weekdays and weekends differ"
    if row.expected_days is None:
        return f"{goal}, run for {length}."
    stops = f"If it is real, daily looks stop after {row.expected_days:.1f} days on average."
    return f"{goal}, plan for {length}. {stops}"


def calibration(answer: Answer) -> Iterator[Section]:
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
            lines.append(method_line(row, *rates, percent(row.detectable_lift), worth))
    notes = reasons((f"{row.metric} {row.method}", row.unavailable) for row in answer.calibration)
    notes.append(
        f"False wins and losses should each be near {percent(settings['alpha'] / 2)}, and coverage near "
        f"{words.level(answer)}. ± is the simulation's own error. Detects: the lift for 80% power. "
        "Worth: the traffic that raw needs to match."
    )
    title = f"{settings['splits']:,} random splits, {percent(settings['share'])} to treatment"
    columns = ["Method", "False wins", "False losses", "Coverage", "Power", "Detects", "Worth"]
    yield Section("calibration", title, columns, lines, notes)


def plan(answer: Answer) -> Iterator[Section]:
    if not answer.plan:
        return
    settings = answer.settings
    level = f"{words.level(answer)} intervals and {settings['power']:.0%} power"
    if settings["sequential"]:
        level += (
            ", with daily looks up to window.end"
            if settings.get("spends_alpha")
            else ", with looks at any time"
        )
    notes = [f"▸ is the method that decides, and raw is a plain test. For {level}."]
    sought = [row for row in answer.plan if row.lift is not None]
    code = (
        f"planned_units = {settings['planned_units']}  # under [analysis]"
        if settings.get("planned_units")
        else ""
    )
    lines = []
    for metric, rows in grouped(sought, lambda row: row.metric).items():
        lines.append(Line([f"{metric}, for a lift of {percent(rows[0].lift, '+')}"]))
        lines += [method_line(row, count(row.days), count(row.units_by_then or row.units)) for row in rows]
    if lines:
        why_not = reasons((f"{row.metric} {row.method}", row.unavailable) for row in sought)
        yield Section(
            "plan", "What the lift needs", ["Method", "Days", "Units"], lines, why_not + notes, code
        )
    lines = []
    for metric, rows in grouped(answer.plan, lambda row: row.metric).items():
        lines.append(Line([metric]))
        lines += [method_line(row, percent(row.detectable_lift), count(row.units)) for row in rows]
    title = f"In {counted(settings['days'], 'day')}" if settings.get("days") else "With a table like this one"
    columns = ["Method", "Smallest lift found", "Units that the lift needs"]
    yield Section(
        "size", title, columns, lines, [] if sought else notes, brief=not (sought or answer.durations)
    )
    yield from _durations(answer)


def _durations(answer: Answer) -> Iterator[Section]:
    for metric, rows in grouped(answer.durations, lambda row: row.metric).items():
        by_day, methods = grouped(rows, lambda row: row.days), list(dict.fromkeys(row.method for row in rows))
        needed = {row.days for row in answer.plan if row.metric == metric and row.headline}
        lines = []
        for days in sorted(by_day.keys() & {*_DURATIONS, *needed, max(by_day), answer.settings.get("days")}):
            lifts = {row.method: row.detectable_lift for row in by_day[days]}
            cells = count(by_day[days][0].units), *(percent(lifts.get(method)) for method in methods)
            lines.append(Line([str(days), *cells], days in needed))
        columns = ["Days", "Units", *(f"Smallest lift, {method}" for method in methods)]
        yield Section("durations", f"What other durations find in {metric}", columns, lines)
