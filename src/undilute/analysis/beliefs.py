"""What a meeting asks of each row: the chance that it wins, what shipping risks, and its yearly effect."""

import math

from undilute.records import Effect
from undilute.stats.posterior import Evidence, Posterior, Prior


def add_chances(effect: Effect, sign: int, bound: float, prior: Prior | None) -> None:
    """`bound` is the normal score that its intervals were drawn at."""
    if effect.score is None:
        return
    if prior is None:
        effect.chance_to_win = math.erfc(-sign * effect.score / math.sqrt(2)) / 2
    if effect.lift is None or effect.lift_ci is None:
        return
    evidence = Evidence.of(effect.lift, effect.lift_ci, bound, effect.score)
    if len(evidence.lifts) > 1:
        posterior = Posterior.of(evidence, prior)
        effect.expected_lift = posterior.mean if prior else effect.lift
        effect.expected_loss = posterior.expected_loss(sign)
        effect.chance_to_win = posterior.chance_to_win(sign) if prior else effect.chance_to_win


def add_yearly(effect: Effect, units: int) -> None:
    if effect.effect is not None:
        effect.yearly_effect = effect.effect * units
        effect.yearly_ci = effect.ci and (effect.ci[0] * units, effect.ci[1] * units)
