"""The columns that a trigger gives: the headline's, Deng and Hu's, and those of its checks.

X is the metric, TrX and UnTrX the same on the triggered part and on the rest, and TR the triggered share.
"""

from dataclasses import dataclass, replace

from undilute.columns import ONE, TRIGGERED, UNTRIGGERED, Column, Pair, total, where
from undilute.methods.metric import MetricPlan
from undilute.methods.recipe import Recipe, plain, useful
from undilute.metrics.windows import LIVE, Part, Parts
from undilute.units.plan import Scope


@dataclass(frozen=True)
class Split:
    """A metric, split at the trigger under one scope."""

    metric: MetricPlan
    scope: Scope

    @classmethod
    def of(cls, metric: MetricPlan) -> Split:
        return cls(metric, (metric.trigger and metric.trigger.scope) or "user")

    @property
    def inside(self) -> Parts:
        return (Part.TOUCHED,) if self.scope == "session" else (Part.TOUCHED, Part.LATER)

    @property
    def complement(self) -> Parts:
        return tuple(part for part in LIVE if part not in self.inside)

    def sessions(self, parts: Parts) -> Column:
        assert self.metric.trigger is not None
        return total(column for part, column in self.metric.trigger.sessions.by_part.items() if part in parts)

    def size(self, parts: Parts) -> Column:
        """The metric's denominator or, for a total, the unit's sessions."""
        outcome = self.metric.outcome
        return outcome.totals(parts).size if outcome.kind.has_size else self.sessions(parts)

    @property
    def rate(self) -> Column:
        """TR."""
        return (self.size(self.inside) / self.size(LIVE)).given(TRIGGERED)

    @property
    def touched(self) -> Pair:
        return self.metric.outcome.touched(self.inside)

    @property
    def informative(self) -> Column:
        """The triggered units, but for those with an empty denominator, which say nothing of the noise."""
        return self.size(LIVE).differs(0).given(TRIGGERED) if self.metric.outcome.kind.has_size else TRIGGERED

    @property
    def settled(self) -> tuple[Column, ...]:
        """What is fixed when a unit first triggers. TR is not: treatment may make people trigger again."""
        outcome, before = self.metric.outcome, list[Column]()
        if outcome.has_rows:
            events = outcome.totals((Part.BEFORE,)).rows
            before = [
                *outcome.predictors((Part.BEFORE,)),
                events,
                *([] if outcome.kind.skips_empty else [events > 0]),
            ]
        return _of_triggered(*before, *self.metric.known)

    @property
    def papers_covariates(self) -> tuple[Column, ...]:
        """UnTrX, TR and I(TR = 1). UnTrX is 0 where TR is 1."""
        kind, (outside, size) = self.metric.outcome.kind, self.metric.outcome.value(self.complement)
        outside = outside if kind.has_size else where(self.rate.differs(1), outside)
        return outside, self.rate, self.rate.equals(1), *([size] if kind.is_ratio else [])

    @property
    def session_covariates(self) -> tuple[Column, ...]:
        """X − Y, Model 6's covariates, and TR times what predicts the triggered sessions."""
        outcome = self.metric.outcome
        outside, size = outcome.value(self.complement)
        contribution = outcome.kind.diluted(outcome.totals(self.complement), outcome.totals()) or outside
        scaled = [self.rate * column for column in (outside, *self.metric.known)]
        columns = [contribution, self.rate, *self.papers_covariates, size, *scaled]
        if not outcome.kind.has_size:  # a total grows with the number of triggered sessions, not their share
            sessions = self.sessions(self.inside)
            columns += [sessions, sessions * (outside / self.sessions(self.complement))]
        return tuple(column.given(TRIGGERED) for column in columns if column != ONE)


def _of_triggered(*columns: Column) -> tuple[Column, ...]:
    return useful(*(column.given(TRIGGERED) for column in columns if column != ONE))


def headline(split: Split) -> Recipe:
    outcome = split.metric.outcome
    untriggered = useful(TRIGGERED, *(column.given(UNTRIGGERED) for column in outcome.value()))
    inside = split.session_covariates if split.scope == "session" else ()
    # With few triggered units the later covariates are dropped, so the two that explain most come first.
    recipe = plain(outcome, (*untriggered, *inside[:2], *split.settled, *inside[2:]))
    kept = len(untriggered)
    return replace(
        recipe,
        touched=split.touched,
        informative=split.informative,
        triggered=TRIGGERED,
        required=kept,
        structural=kept,
    )


def triggered(split: Split) -> Recipe:
    """The triggered part of triggered units."""
    amount, size = (column.given(TRIGGERED) for column in split.metric.outcome.value(split.inside))
    return Recipe((amount, size), counted=size if split.metric.outcome.kind.skips_empty else TRIGGERED)


def per_complier(metric: MetricPlan) -> Recipe:
    """The overall effect over treatment's trigger rate, for a trigger that control does not log."""
    amount, size = (column.given(TRIGGERED) for column in metric.outcome.value())
    return replace(plain(metric.outcome, metric.known), base=(amount, size), form="complier")


def outside(split: Split, weight: float) -> Recipe:
    """The metric on the complement, times the complement's `weight` in the whole."""
    recipe = plain(split.metric.outcome, (TRIGGERED, *split.metric.known), split.complement)
    amount, size = recipe.compared
    return replace(
        recipe, compared=(amount * weight, size), base=split.metric.outcome.value(), form="rebased"
    )


def outside_weight(split: Split) -> Pair:
    """Their totals' ratio is the complement's weight: 1 for a total, or its share of the denominator."""
    outcome, own = split.metric.outcome, split.size(split.complement)
    if not outcome.kind.has_size:
        return ONE, ONE
    return own / split.size(LIVE) if outcome.kind.skips_empty else own, outcome.value()[1]


def dilutes_exactly(metric: MetricPlan) -> bool:
    return metric.outcome.kind.diluted(metric.outcome.totals(), metric.outcome.totals()) is not None


def diluted(split: Split) -> Recipe:
    """Means: Y = TR × TrX. Totals: the triggered effect × the triggered share."""
    whole, (part, _) = plain(split.metric.outcome), split.touched
    if not dilutes_exactly(split.metric):
        return Recipe((part, TRIGGERED), base=whole.compared, counted=TRIGGERED, form="diluted")
    return replace(
        whole, compared=(part, whole.compared[1]), touched=split.touched, base=whole.compared, form="rebased"
    )


def as_in_paper(recipe: Recipe, split: Split) -> Recipe:
    """Adjusted by the paper's covariates. None is dropped, and every unit has a value."""
    covariates = useful(*split.papers_covariates)
    return replace(
        recipe,
        covariates=covariates,
        touched=split.touched,
        required=len(covariates),
        informative=recipe.counted,
        counted_only=True,
    )


def among_triggered(pair: Pair, split: Split) -> Recipe:
    """For checks: a value of the triggered units, adjusted by what was settled when they triggered."""
    amount, size = (column.given(TRIGGERED) for column in pair)
    recipe = Recipe((amount, size), (TRIGGERED, *split.settled), required=1, structural=1)
    return replace(recipe, counted=TRIGGERED, informative=TRIGGERED, triggered=TRIGGERED)
