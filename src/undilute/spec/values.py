"""The small values that a spec spells as text: labels, durations, percentages and moments in time."""

import re
import unicodedata
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from undilute.errors import UndiluteError

SECOND = 1_000_000  # all times are microseconds since 1970, in UTC
MINUTE, HOUR, DAY = 60 * SECOND, 3_600 * SECOND, 86_400 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s|(?-i:m)|h|d|w|(?:second|minute|hour|day|week)s?)", re.IGNORECASE
)


def label(value: object) -> str:
    """A value of the variant column, or of the spec, as the text that we show."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def label_key(text: str) -> str:
    """Labels with the same key are one variant."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(unicodedata.normalize("NFKC", text).lower().split()))


def duration(text: str) -> int:
    found = _DURATION.fullmatch(text.strip())
    seconds = float(found[1]) * _SECONDS[found[2][0].lower()] if found else -1
    if not 0 <= seconds < 4e9:
        raise ValueError(f'{text!r} is not a duration. Write a number and a unit, like "28d", "2w" or "12h".')
    return round(seconds * SECOND)


def spelled_duration(microseconds: int) -> str:
    """In the largest unit that divides it."""
    unit = next((unit for unit in "dhm" if microseconds % (_SECONDS[unit] * SECOND) == 0), "s")
    return f"{microseconds / SECOND / _SECONDS[unit]:f}".rstrip("0").rstrip(".") + unit


def fraction(value: object) -> float:
    """ "-2%" or -0.02. A bare 2 could mean either 2% or 200%, so it is refused."""
    found = re.fullmatch(r"([-+]?\d*\.?\d+(?:e[-+]?\d\d?)?) ?(%?)", str(value).strip().replace("−", "-"))
    if not found or (not found[2] and abs(float(found[1])) >= 1):
        raise ValueError(f'{value!r} is not a clear percentage. Write it like "2%" or "-0.5%".')
    return float(found[1]) / (100 if found[2] else 1)


def lift(value: object) -> float:
    try:
        parsed = fraction(value)
    except ValueError as error:
        raise UndiluteError(f"lift: {error}") from None
    if abs(parsed) < 1e-6 or parsed <= -1:
        raise UndiluteError("lift: it must be above -100%, and at least 0.0001% away from 0.")
    return parsed


def moment(value: object) -> date | datetime:
    if isinstance(value, str):
        try:
            text = value.strip()
            value = date.fromisoformat(text) if len(text) <= 10 else datetime.fromisoformat(text)
        except ValueError:
            pass
    if not isinstance(value, date) or not 1000 < value.year < 9000:
        raise ValueError(
            f"{value!r} is not a date. Write it year first, like 2026-02-01 or 2026-02-01T09:30:00."
        )
    return value


def instant(value: date | datetime, zone: str) -> int:
    """A date is its first moment. A time without a zone is in the experiment's, never the machine's."""
    time = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    aware = time if time.tzinfo else time.replace(tzinfo=ZoneInfo(zone))
    return (aware - _EPOCH) // timedelta(microseconds=1)


def local(microseconds: int, zone: str) -> datetime:
    within_calendar = max(min(int(microseconds), 250_000_000_000 * SECOND), -62_000_000_000 * SECOND)
    return (_EPOCH + timedelta(microseconds=within_calendar)).astimezone(ZoneInfo(zone))


def offset(zone: str) -> int:
    """How far the zone's clocks are ahead of UTC, give or take summer time."""
    return instant(date(2026, 1, 1), "UTC") - instant(date(2026, 1, 1), zone)


def just_after(value: date | datetime, zone: str) -> int:
    """The first moment that is not within this day, or at this time."""
    if isinstance(value, datetime):
        return instant(value, zone) + 1
    return instant(value + timedelta(days=1), zone)


def day_of(microseconds: int, zone: str) -> date:
    return local(microseconds, zone).date()
