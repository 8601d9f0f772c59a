"""The variants against each other, and which of them to ship."""

from collections.abc import Iterator

from undilute.estimation.effects import estimated_by
from undilute.methods.metric import MetricPlan
from undilute.methods.registry import Method
from undilute.records import Answer, Effect, Pair
from undilute.stats.multiple import holm
from undilute.stats.sequential import Bound
from undilute.units.building import Units


def compared(units: Units, metric: MetricPlan, method: Method, bound: Bound) -> Iterator[tuple[str, Effect]]:
    """Each variant takes control's place in turn, so a pair gets the same test as a headline."""
    for base in range(1, len(units.labels) - 1):
        labels = list(units.labels)
        labels[0], labels[base] = labels[base], labels[0]
        for row in estimated_by(units.table.against(base), metric, method, labels, bound):
            if row.arm > base:
                yield labels[0], row.effect


def corrected(found: list[tuple[str, Effect]]) -> list[Pair]:
    """Both ways round, with Holm's correction for the number of pairs."""
    pairs, tested = [], iter(holm([one.p for _, one in found if one.p is not None]))
    for against, one in found:
        p = None if one.p is None else next(tested)
        # Variants that shared no phase have no test, and their difference is that of their times.
        effect = None if p is None else one.effect
        pairs.append(Pair(one.variant, against, effect, one.ci, p))
        opposite = effect and -effect, one.ci and (-one.ci[1], -one.ci[0])
        pairs.append(Pair(against, one.variant, *opposite, p))
    return pairs


def best(answer: Answer, sign: int) -> list[str]:
    """A variant that may not ship puts no other out of the running."""
    shipping = {one.variant for one in answer.verdicts if one.decision == "ship"}
    beaten = {
        one.against
        for one in answer.pairs
        if one.variant in shipping and one.wins(sign, answer.settings["alpha"])
    }
    gains = {one.variant: sign * (one.effect or 0) for one in answer.primary_headlines}
    return sorted((one for one in gains if one in shipping - beaten), key=gains.__getitem__, reverse=True)
