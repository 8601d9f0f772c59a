"""Numbers and lists as a reader wants them, in verdicts, findings and reports alike."""

from collections.abc import Iterable
from datetime import date

NONE = "–"


def amount(value: float | None, sign: str = "", digits: int = 4) -> str:
    if value is None:
        return NONE
    if 10**digits <= abs(value) < 1e12:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}.{digits}g}" if abs(value) >= 1e-3 else f"{value:{sign}.{digits - 2}g}"


def values(before: float | None, after: float | None, *, shares: bool) -> tuple[str, str]:
    """Two values of a metric, with the digits to tell them apart."""
    for digits in range(4, 9):
        first, second = (
            f"{100 * one:.{digits - 1}g}%" if shares and one is not None else amount(one, digits=digits)
            for one in (before, after)
        )
        if first != second or before == after:
            break
    return first, second


def day(value: date) -> str:
    return f"{value.day} {value:%B}"


def joined(names: Iterable[str], word: str = "and") -> str:
    *first, last = names
    return f"{', '.join(first)} {word} {last}" if first else last


def counted(number: float, thing: str) -> str:
    return f"{number:,.0f} {thing}{'' if number == 1 else 's'}"


def verb(number: float, one: str, several: str) -> str:
    return one if number == 1 else several


def left_out(number: float) -> str:
    return f"{verb(number, 'is', 'are')} left out"
