"""The kinds of value that the spec's keys take, each with its check."""

import codecs
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from undilute import limits
from undilute.errors import suggestion
from undilute.spec import values


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _as_sql(value: object) -> object:
    return str(value).lower() if isinstance(value, int | float) else value


def _duration(text: str) -> str:
    values.duration(text)
    return text


def _not_zero(text: str) -> str:
    if not values.duration(text):
        raise ValueError("It must be longer than 0.")
    return text


def two_arms(split: dict[str, float]) -> dict[str, float]:
    if sum(share > 0 for share in split.values()) < 2:
        raise ValueError("A test needs two variants with a share above 0.")
    return split


def known_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except KeyError, ValueError, OSError:
        raise ValueError(
            f"{name!r} is not a time zone. {suggestion(name, sorted(available_timezones()))}"
        ) from None


def _quantile(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{value:g} is not a quantile. It must lie between 0 and 1, like 0.999.")
    return value


def rising(numbers: Any) -> Any:
    if not isinstance(numbers, float) and list(numbers) != sorted(numbers):
        raise ValueError("The numbers must go from lowest to highest.")
    return numbers


def _scalar_label(value: object) -> object:
    return values.label(value) if isinstance(value, str | int | float) else value


Name = Annotated[str, Field(min_length=1, max_length=1_000)]
Label = Annotated[str, BeforeValidator(_scalar_label)]
Expression = Annotated[
    str, BeforeValidator(_as_sql), Field(min_length=1, max_length=limits.EXPRESSION_CHARACTERS)
]
Delay = Annotated[str, AfterValidator(_duration)]
Duration = Annotated[str, AfterValidator(_not_zero)]
Moment = Annotated[datetime | date, BeforeValidator(values.moment)]
Quantile = Annotated[float, AfterValidator(_quantile)]
Weight = Annotated[float, Field(ge=0, le=1e15)]
Weights = list[Weight] | dict[Label, Weight]


def known_encoding(name: str) -> str:
    """Python's name for it. A file that is said to be latin-1 is Windows-1252, which adds € and ’."""
    try:
        "a".encode(name)
    except LookupError, ValueError:
        raise ValueError(
            f'{name!r} is not an encoding. Write one like "windows-1252" or "shift_jis".'
        ) from None
    found = codecs.lookup(name).name
    return {"iso8859-1": "cp1252", "utf-8-sig": "utf-8"}.get(found, found)
