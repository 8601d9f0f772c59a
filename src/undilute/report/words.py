"""Numbers and labels as a reader wants them."""

import math

from undilute.records import Answer, Interval, Numbers

NONE = "–"


def printable(text: str) -> str:
    """Control characters from the data are spelled out, so they cannot drive a terminal."""
    return "".join(
        c if c.isprintable() or c in "\u00a0\u3000" else c.encode("unicode_escape").decode() for c in text
    )


def amount(value: float | None, sign: str = "") -> str:
    if value is None:
        return NONE
    if 1e4 <= abs(value) < 1e9:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}.4g}" if abs(value) >= 1e-3 else f"{value:{sign}.2g}"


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
    return NONE if ends is None else f"{ends[0]:+.3g} to {ends[1]:+.3g}"


def interval(row: Numbers) -> str:
    """The lift's interval or, failing that, the effect's."""
    return (
        f"{percent(row.lift_ci[0], '+')} to {percent(row.lift_ci[1], '+')}" if row.lift_ci else span(row.ci)
    )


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
    return " · ".join(values.values())


def subtitle(answer: Answer) -> str:
    units = ", ".join(
        f"{name} {units:,}" if answer.control else f"{units:,} {name}" for name, units in answer.units.items()
    )
    if answer.kind == "comparison":
        return (
            f"{max(answer.units.values()):,} units saw a mix of {' and '.join(answer.units)}. "
            "Effects are per item served."
        )
    look = answer.settings.get("as_of")
    sizes = [
        check.p for check in answer.checks if check.code == "sample_ratio_mismatch" and check.p is not None
    ]
    if sizes:
        units += f" (split test: p {'' if sizes[0] < 0.001 else '= '}{p_value(sizes[0])})"
    return (f"Units: {units}." if units else "") + (f" As of {look}." if look else "")
