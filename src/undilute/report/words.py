"""Numbers and labels as a reader wants them."""

import math

from undilute.records import Answer, Interval, Numbers
from undilute.spelling import NONE, amount, counted


def printable(text: str) -> str:
    """Control characters from the data are spelled out, so they cannot drive a terminal."""
    return "".join(
        c if c.isprintable() or c in "\u00a0\u3000" else c.encode("unicode_escape").decode() for c in text
    )


def count(value: int | None) -> str:
    return NONE if value is None else f"{value:,}"


def percent(value: float | None, sign: str = "") -> str:
    if value is None:
        return NONE
    size = abs(value) * 100
    if size >= 1e5:
        return f"{value * 100:{sign}.0e}%"
    return f"{value:{sign}.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 or not size else 3}%}"


def span(ends: Interval | None) -> str:
    return NONE if ends is None else f"{amount(ends[0], '+', 3)} to {amount(ends[1], '+', 3)}"


def lifts(ends: Interval | None) -> str:
    return NONE if ends is None else f"{percent(ends[0], '+')} to {percent(ends[1], '+')}"


def size(row: Numbers) -> str:
    if row.lift_ci:
        return f"{percent(row.lift, '+')} ({lifts(row.lift_ci)})"
    return f"{amount(row.effect, '+')} ({span(row.ci)})"


def chance(value: float | None) -> str:
    return NONE if value is None else ">99%" if value > 0.995 else "<1%" if value < 0.005 else f"{value:.0%}"


def test(p: float) -> str:
    return f"p {'<' if p < 0.001 else '='} {p_value(p).lstrip('<')}"


def p_value(p: float | None) -> str:
    return NONE if p is None else "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def multiple(value: float | None) -> str:
    return NONE if value is None else f"{value:,.0f}×" if value >= 10 else f"{value:.1f}×"


def worth(variance_reduction: float | None) -> float | None:
    """The multiple of `raw`'s traffic that would give the same precision."""
    return None if variance_reduction is None or variance_reduction >= 1 else 1 / (1 - variance_reduction)


def with_error(rate: float | None, error: float | None) -> str:
    return NONE if rate is None else f"{rate * 100:.1f}±{(error or 0) * 100:.1f}%"


def level(answer: Answer) -> str:
    percentage = 100 * (1 - answer.settings.get("alpha", 0.05))
    return (
        f"{percentage:.{max(2, 2 - math.floor(math.log10(100 - percentage)))}f}".rstrip("0").rstrip(".") + "%"
    )


def segment(values: dict[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def subtitle(answer: Answer) -> str:
    units = ", ".join(
        f"{name} {units:,}" if answer.control else f"{units:,} {name}" for name, units in answer.units.items()
    )
    if answer.kind == "comparison":
        return f"{max(answer.units.values()):,} units saw a mix of {' and '.join(answer.units)}."
    if answer.kind == "review":
        left_out = ", ".join(f"{count} {reason}" for reason, count in answer.settings["left_out"].items())
        return f"{counted(answer.settings['experiments'], 'experiment')}. Left out: {left_out or 'none'}."
    look = answer.settings.get("as_of")
    sizes = [
        check.p for check in answer.checks if check.code == "sample_ratio_mismatch" and check.p is not None
    ]
    if sizes:
        units += f" (split test: {test(sizes[0])})"
    return (f"Units: {units}." if units else "") + (f" As of {look}." if look else "")
