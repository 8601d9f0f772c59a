"""When the data is looked at, and so what each metric must show to be significant."""

from dataclasses import dataclass, field
from datetime import date

from undilute import limits, spelling
from undilute.records import Decision
from undilute.spec import values
from undilute.stats.sequential import Anytime, Bound, Looks, Spending
from undilute.units.ending import Ending


@dataclass(frozen=True)
class Schedule:
    """The planned days, of which `day` are complete. That is 0 if the logs cannot tell."""

    first_day: date
    last_day: date
    day: int

    @classmethod
    def of(cls, ending: Ending, first_entry: int | None) -> Schedule | None:
        span = ending.span
        start = first_entry if span.start is None else span.start
        if start is None or span.end is None:
            return None
        first, last = values.day_of(start, span.zone), values.day_of(span.end - 1, span.zone)
        through = min(ending.last_whole_day or date.min, last) if ending.waiting else last
        return cls(first, last, max((through - first).days + 1, 0))

    @property
    def days(self) -> int:
        return (self.last_day - self.first_day).days + 1

    def spending(self, alpha: float, looks: Looks | None = None) -> Spending:
        limits.at_most(limits.DAYS, self.days, "days with a look", 'Use `sequential = "anytime"`.')
        day = max(self.day, 1)
        return Spending(alpha, looks or Looks.independent(day, self.days), day)

    def __str__(self) -> str:
        return f"Day {self.day} of {self.days}; ends {spelling.day(self.last_day)}."


@dataclass(frozen=True)
class Look:
    alpha: float
    sequential: bool = False
    planned_units: int | None = None
    waiting: str | None = None  # why the experiment has not ended
    has_end: bool = True
    spending: dict[str, Spending] = field(default_factory=dict)  # by metric, where α is spent

    @property
    def before_end(self) -> bool:
        return self.waiting is not None

    @property
    def peeking(self) -> bool:
        """An early look with intervals that are right only once."""
        return self.before_end and not self.sequential

    def bound(self, metric: str) -> Bound:
        """For the intervals that are shown."""
        return (self.deciding(metric) if self.sequential else None) or Bound(self.alpha)

    def deciding(self, metric: str) -> Bound | None:
        """For the verdict. None where this look can conclude nothing."""
        if not (self.sequential or self.before_end):
            return Bound(self.alpha)
        if metric in self.spending:
            return self.spending[metric]
        return Anytime(self.alpha, self.planned_units) if self.planned_units else None

    @property
    def undecided(self) -> Decision:
        return "keep_running" if self.before_end else "inconclusive"


def waiting(ending: Ending, schedule: Schedule | None) -> str | None:
    """How far the experiment has come and, if that is not the plain reason to wait, what is."""
    if not (ending.waiting and schedule and schedule.day):
        return ending.waiting
    return str(schedule) if ending.on_course else f"{schedule} {ending.waiting}"
