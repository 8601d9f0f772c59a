"""When a row counts: the experiment's span, and the parts of a unit's own time."""

from dataclasses import dataclass
from datetime import date, datetime
from enum import IntEnum

from undilute.spec import values
from undilute.spec.models import Window


class Part(IntEnum):
    """Where a row falls for its unit."""

    TOUCHED = 0  # treatment may have touched it; without a trigger, the whole experiment
    LATER = 1  # an untriggered session after the first trigger; under session scope only
    BEFORE = 2  # certainly before any trigger
    RECENT = 3  # the last quarter of history
    OLDER = 4


Parts = tuple[Part, ...]
LIVE = (Part.TOUCHED, Part.LATER, Part.BEFORE)
HISTORY = (Part.RECENT, Part.OLDER)


@dataclass(frozen=True)
class Span:
    """The window, in microseconds."""

    zone: str
    start: int | None = None
    end: int | None = None
    as_of: int | None = None
    history: int | None = None
    follow: int | None = None
    after: int = 0
    clock_change: int = 0  # the slack that keeps whole days whole when the clocks change

    @classmethod
    def of(cls, window: Window, as_of: date | datetime | None) -> Span:
        zone = window.timezone
        start, end = (values.instant(value, zone) if value else None for value in (window.start, window.end))
        history, follow = (
            values.duration(text) if text else None for text in (window.history, window.follow)
        )
        return cls(zone, start, end, values.just_after(as_of, zone) if as_of else None, history, follow)

    @property
    def wait(self) -> int:
        """How long a unit must have been in the experiment to be analysed."""
        return self.follow or self.after

    @property
    def stop(self) -> int | None:
        return earliest(self.end, self.as_of)


def earliest(*moments: int | None) -> int | None:
    return min((moment for moment in moments if moment is not None), default=None)
