"""The day on which a log falls silent, from its rows per day.

The silence is the longest last stretch in which each day holds under a tenth of what was due. What is due
comes only from the days before the stretch, so neither a stray row from the future nor a weekend can move it.
"""

import math
from dataclasses import dataclass

import numpy as np

from undilute.stats.moments import Array

_QUIET = 0.1  # of what was due
_CHANCE = 0.001
_RECENT = 28  # the days that say what is due
_LONGEST_WAIT = 366


@dataclass(frozen=True)
class Reach:
    """Days of a log. A dense one is complete through `surely`; of a sparse one, a range is all we know."""

    active: int  # the last with its usual rows
    surely: int  # the same, and the days after it on which nothing was due
    possibly: int  # the last whose silence chance can explain


def reach(days: Array, rows: Array) -> Reach:
    """`days` holds the days that have rows, in order."""
    # Rows that come over a year after the bulk of the log have a made-up time, such as 2099, however many.
    era = np.append(0, np.diff(days) > _LONGEST_WAIT).cumsum()
    real = era <= np.bincount(era, rows).argmax()
    days, rows = days[real], rows[real]
    first = _first_active(days, rows)
    days, rows = days[first:], rows[first:]
    last = _last_active(days, rows)
    recent = _recent(days, rows, last)
    due = np.resize(_due(recent), _LONGEST_WAIT)
    usual = recent[_due(recent)[np.arange(-len(recent), 0) % 7] > 0]
    # No row where this many were due, allowing for how few rows set the rate; or as many empty days in a row
    # as the log has shown, for rows that come in clumps.
    chance = np.maximum(
        (1 + due.cumsum() / recent.sum()) ** -recent.sum(), np.mean(usual == 0) ** (due > 0).cumsum()
    )
    active = int(days[last])
    return Reach(active, active + int(np.argmax(due > 0)), active + int((chance >= _CHANCE).sum()))


def gaps(days: Array, rows: Array, first: int, stop: int) -> Array:
    """The quiet days from `first` to before `stop` that have busy days on both sides."""
    calendar = np.arange(max(first - _RECENT, int(days[0])), stop)
    chosen = (days >= first - _RECENT) & (days < stop)
    if not chosen.any():
        return calendar[:0]
    daily = np.bincount(days[chosen] - calendar[0], rows[chosen], len(calendar))
    usual = np.resize([np.median(daily[day::7]) for day in range(min(7, len(daily)))], len(daily))
    due = np.min([usual, np.maximum.accumulate(daily), np.maximum.accumulate(daily[::-1])[::-1]], 0)
    beyond_chance = np.exp(-_QUIET * due) < _CHANCE
    return np.asarray(calendar[(daily < _QUIET * due) & beyond_chance & (calendar >= first)])


def first_day(days: Array, rows: Array) -> int:
    return int(days[_first_active(days, rows)])


def _first_active(days: Array, rows: Array) -> int:
    """The same rule in a mirror, so that a stray row from the past does not thin out what is due."""
    return len(days) - 1 - _last_active(-days[::-1], rows[::-1])


def _last_active(days: Array, rows: Array) -> int:
    # A lone row says nothing, even in a log so sparse that it is over a tenth of a day.
    several = np.where(rows > 1, rows, 0)
    most_after = np.maximum.accumulate(several[::-1])[::-1][1:]
    for last in np.flatnonzero(most_after < _QUIET * np.maximum.accumulate(rows)[:-1]).tolist():
        recent, later = _recent(days, rows, last), days[last + 1 :] - days[last] - 1
        due = _due(recent)
        weeks, rest = divmod(later[-1] + 1, 7)
        quiet = several[last + 1 :] < _QUIET * np.where(due > 0, due, recent.mean())[later % 7]
        if quiet.all() and rows[last + 1 :].sum() < _QUIET * (weeks * due.sum() + due[:rest].sum()):
            return int(last)
    return len(days) - 1


def _recent(days: Array, rows: Array, last: int) -> Array:
    """The rows on each of the days up to `days[last]`, empty ones too."""
    first = max(days[0], days[last] - _RECENT + 1)
    chosen = slice(np.searchsorted(days, first), last + 1)
    return np.bincount(days[chosen] - first, rows[chosen])


def _due(recent: Array) -> Array:
    """For each of the next seven days: its weekday's usual rows, or an average day's if that is unknown."""
    weekdays = [recent[(len(recent) + ahead) % 7 :: 7] for ahead in range(7)]
    due = np.array([(np.median(seen) or seen.mean()) if len(seen) else recent.mean() for seen in weekdays])
    empty = sum(len(seen) for seen in weekdays if not seen.any())
    days_off = math.exp(-empty * recent[recent > 0].mean()) < _CHANCE and np.mean(recent > 0) >= 0.5
    return due if days_off else np.where(due > 0, due, recent.mean())
