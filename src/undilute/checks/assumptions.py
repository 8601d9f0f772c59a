"""Where the data speaks against the trigger, though not enough to drop it, the verdict does without it.

The trigger's checks have only the plain comparison's power, so a hint is all the warning that there will be.
"""

from undilute.analysis.checks import spelled_p
from undilute.analysis.effects import Row
from undilute.records import Check
from undilute.spec.models import Experiment
from undilute.stats.distributions import normal_bound, two_sided_p

_UNEQUAL_RATES = 0.01


def doubt(experiment: Experiment, headline: Row, rows: list[Row], checks: list[Check]) -> str | None:
    """Why this headline should not decide."""
    if not headline.rests_on_trigger:
        return None
    name, variant = headline.key
    then = f"so {name} is judged without the trigger."
    for row in rows:
        if row.key == headline.key and row.effect.method == "outside" and row.estimate:
            score = experiment.metrics[name].sign * row.estimate.score()[0]
            if score < -normal_bound(experiment.analysis.alpha):
                return f"It looks worse outside the trigger ({spelled_p(two_sided_p(score))}), {then}"
    for check in (one for one in checks if one.code == "trigger_imbalance" and one.metric is None):
        if check.variant == variant and check.p is not None and check.p < _UNEQUAL_RATES:
            return f"The arms may trigger at different rates ({spelled_p(check.p)}), {then}"
    return None
