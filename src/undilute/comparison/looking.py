"""The scores that a look at an interleaving test may see, and the bound that they must pass."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import numpy as np

from undilute import progress
from undilute.analysis import spending
from undilute.analysis.looks import Schedule
from undilute.columns import ONE, Column, named
from undilute.comparison.reading import Request
from undilute.comparison.scores import Scores
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.spec import values
from undilute.stats.moments import Array, divide
from undilute.stats.sequential import Bound, Looks


def read(engine: Engine, request: Request) -> tuple[Scores, Bound]:
    scores = Scores.read(engine, request)
    if not request.sequential:
        return scores, Bound(request.alpha)
    ending = scores.scored.ending
    schedule = Schedule.of(ending, scores.scored.first_served)
    if schedule is None:
        raise UndiluteError(
            "sequential: this needs `end` (--end), and times in both the log and the outcomes."
        )

    def as_of(day: int) -> Scores:
        progress.step(f"Replaying day {day} of {schedule.day}")
        moment = values.just_after(schedule.first_day + timedelta(day - 1), request.span.zone)
        return Scores.read(engine, replace(request, span=replace(request.span, as_of=moment)))

    if (
        ending.waiting and schedule.day
    ):  # α is spent once a day, so every look within a day sees the same rows
        scores = as_of(schedule.day)
        scores = replace(scores, scored=replace(scores.scored, ending=ending))
    [[units]] = scores.table.totals([ONE]).values
    bucket = spending.buckets(named("__unit"), units)
    names = scores.table.totals([ONE], [bucket]).keys[:, 0]
    influences = np.zeros((max(schedule.day, 1), len(names)))
    influences[-1] = _influences(scores, bucket, names)
    for day in range(1, schedule.day):
        with suppress(UndiluteError):  # a day that could not be analysed had no test
            influences[day - 1] = _influences(as_of(day), bucket, names)
    return scores, schedule.spending(request.alpha, Looks(schedule.days, influences @ influences.T))


def _influences(scores: Scores, bucket: Column, names: Array) -> Array:
    """Of each bucket of units, on the headlines."""
    found = np.zeros(len(names))
    for arm in range(1, len(scores.scored.rankers)):
        keys, sums = scores.table.totals(scores.recipe(scores.headline, arm).compared, [bucket])
        total, units = sums.T
        found[names.searchsorted(keys[:, 0])] += total - units * divide(total.sum(), units.sum())
    return found
