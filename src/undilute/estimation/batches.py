"""Many summaries as one batch. On so few numbers, NumPy's time goes by the call and not by the size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from undilute.estimation.summary import Summary
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate, Tails
from undilute.stats.moments import Moments


@dataclass
class Batch:
    """Summaries with the same fitting and the same views. Each has a run of the batch's items."""

    members: list[Summary]

    @cached_property
    def fit(self) -> Fit:
        joined = map(Moments.joined, zip(*(member.moments for member in self.members), strict=True))
        return Fit(self.members[0].fitting, *joined)

    @property
    def _views(self) -> int:
        return len(self.fit.units) // len(self.members)

    def estimate(self, arm: int) -> Estimate:
        tails = Tails(
            np.repeat([member.reach for member in self.members], self._views, 0),
            self.members[0].table.sizes,
            lambda item: self.members[item // self._views].extremes(item % self._views),
            lambda item: self.members[item // self._views].never_negative,
        )
        return Estimate(self.fit, arm, tails)

    def by_member[Item](self, items: Sequence[Item]) -> dict[Summary, Sequence[Item]]:
        views = self._views
        return {member: items[i * views : (i + 1) * views] for i, member in enumerate(self.members)}


def batched(summaries: Iterable[Summary]) -> list[Batch]:
    alike: dict[object, Batch] = {}
    for summary in summaries:
        key = summary.fitting, *(moments.total.shape for moments in summary.moments)
        alike.setdefault(key, Batch([])).members.append(summary)
    return list(alike.values())
