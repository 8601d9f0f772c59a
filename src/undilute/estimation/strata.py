"""A fit's strata as they were merged: their names, and the estimate within some of them."""

import numpy as np

from undilute.estimation.summary import Summary
from undilute.methods.strata import between, spelling_of
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate
from undilute.stats.moments import Array


def names(summary: Summary) -> dict[int, str]:
    """Of each stratum that is used."""
    strata, [merged] = summary.recipe.strata, summary.fit.merged
    assert strata is not None
    found = {}
    for slot in dict.fromkeys(merged.tolist()):
        members = np.flatnonzero(merged == slot)
        if strata.cuts is None:
            more = f" + {len(members) - 3} more" if len(members) > 3 else ""
            found[slot] = " + ".join(strata.names[one] for one in members[:3]) + more
        else:
            edges = [None, *strata.cuts, None]
            found[slot] = between(edges[members[0]], edges[members[-1] + 1], spelling_of(strata.cuts))
    return found


def within(summary: Summary, arm: int, slots: list[int]) -> Estimate:
    fit = summary.fit
    return summary.estimate(arm, fit.shares * np.isin(np.arange(summary.cells) % fit.width, slots))


def over_phases(fit: Fit, cells: Array) -> Array:
    return np.asarray(fit.by_phase(cells)[0].sum(0))


def each_weight(fit: Fit) -> Array:
    """A merged stratum's weight is spread evenly over its members."""
    [merged] = fit.merged
    return np.asarray(over_phases(fit, fit.weights)[merged] / np.bincount(merged)[merged])
