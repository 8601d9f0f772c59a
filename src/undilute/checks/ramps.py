"""The phases that the units' times of entry suggest, for the user to check and paste."""

from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise

import numpy as np

from undilute.records import CHECK_ALPHA
from undilute.sources.activity import SLOT, local_days
from undilute.spec import values
from undilute.spec.values import HOUR, MINUTE, SECOND
from undilute.stats import drift
from undilute.stats.moments import Array
from undilute.units.building import Units


@dataclass(frozen=True)
class Entries:
    """How many units entered each arm, from each moment on."""

    moments: Array
    counts: Array  # moment × arm

    @classmethod
    def of(cls, rows: Array, arms: int) -> Entries:
        moments, places = np.unique(rows[:, 0], return_inverse=True)
        counts = np.zeros((len(moments), arms))
        counts[places, rows[:, 1]] = rows[:, 2]
        return cls(moments, counts)

    def between(self, start: float, end: float) -> Entries:
        chosen = (self.moments >= start) & (self.moments < end)
        return Entries(self.moments[chosen], self.counts[chosen])

    def drift_p(self, zone: str) -> float:
        return drift.drift_p(self.counts, local_days(self.moments, zone))

    def changes(self, zone: str) -> list[int]:
        return drift.changes(self.counts, local_days(self.moments, zone), CHECK_ALPHA)


def phases(units: Units) -> list[dict[str, object]]:
    zone, entries = units.plan.span.zone, _finest(units)
    starts = [values.instant(values.day_of(entries.moments[0], zone), zone)]
    for following in [*entries.moments[entries.changes(zone)], np.inf][1:]:
        if (stretch := entries.between(starts[-1], following)).drift_p(zone) < CHECK_ALPHA:
            starts.append(_roundest(stretch, zone))
    found: list[dict[str, object]] = []
    for start, end in pairwise([*starts, np.inf]):
        split = drift.round_split(entries.between(start, end).counts.sum(0)).tolist()
        shares = [int(share) if share.is_integer() else share for share in split]
        found.append(
            {"start": _written(int(start), zone), "split": dict(zip(units.labels, shares, strict=True))}
        )
    return found


def _finest(units: Units) -> Entries:
    """To the second around each change. A slot in which the split changed would pass for a phase."""
    rows = units.entries(SLOT)
    coarse = Entries.of(rows, len(units.labels))
    slots = {
        int(coarse.moments[cut - back]) for cut in coarse.changes(units.plan.span.zone) for back in (0, 1)
    }
    fine = [units.entries(SECOND, (slot, slot + SLOT)) for slot in slots]
    return Entries.of(np.vstack([rows[~np.isin(rows[:, 0], list(slots))], *fine]), len(units.labels))


def _roundest(entries: Entries, zone: str) -> int:
    """The roundest moment at which the split could have changed."""
    best, plausible = drift.plausible_changes(entries.counts)
    likeliest = int(entries.moments[best])
    day = values.day_of(likeliest, zone)
    midnight = values.instant(day, zone)
    for step in (values.just_after(day, zone) - midnight, HOUR, SLOT, MINUTE):
        below = likeliest - (likeliest - midnight) % step
        for moment in sorted((below, below + step), key=lambda one: abs(one - likeliest)):
            if moment <= entries.moments[-1] and plausible[entries.moments.searchsorted(moment)]:
                return moment
    return likeliest


def _written(moment: int, zone: str) -> date | datetime:
    time = values.local(moment, zone).replace(tzinfo=None)
    return time.date() if values.instant(time.date(), zone) == moment else time
