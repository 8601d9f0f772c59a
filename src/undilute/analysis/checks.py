"""Comparisons that should show no difference between the arms."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

from undilute.analysis.batches import batched
from undilute.analysis.metrics import Setup
from undilute.analysis.numbers import numbers
from undilute.analysis.summary import Method, Summary
from undilute.records import CHECK_ALPHA, Check, Finding
from undilute.sql import recipes
from undilute.sql.recipes import Recipe
from undilute.stats.distributions import normal_bound
from undilute.stats.sequential import Bound


@dataclass(frozen=True)
class Question:
    code: str
    metric: str | None
    compares: str
    recipe: Recipe
    meaning: str = ""  # of a failure, for a routine check, which is shown only if it fails
    among: int = 1  # how many checks share its chance of a false alarm

    @property
    def method(self) -> Method:
        return Method(self.code, self.compares, self.recipe, watches_tail=not self.meaning)


def answer(question: Question, summary: Summary, alpha: float) -> list[Check]:
    """A check for each variant."""
    labels, checks = summary.source.prepared.variants.labels, []
    for arm in range(1, len(labels)) if summary.finite else ():
        [found] = numbers(summary.estimate(arm), Bound(alpha), 0)
        passed = found["p"] is None or found["p"] * question.among >= CHECK_ALPHA
        about: dict[str, Any] = {
            "code": question.code,
            "metric": question.metric,
            "compares": question.compares,
        }
        checks.append(Check(**about, variant=labels[arm], passed=passed, **found))
    return checks


def suspects(summaries: list[Summary]) -> set[Summary]:
    """Those whose arms look unequal to a plain z test, and so are worth the full one."""
    found: set[Summary] = set()
    for batch in batched(summary for summary in summaries if summary.finite):
        for arm in range(1, batch.fit.moments.count.shape[1]):
            gap = batch.fit.for_arm(arm).compare(arm).effect
            unequal = gap.value**2 > normal_bound(CHECK_ALPHA) ** 2 * batch.fit.covariance(gap, gap)
            found.update(compress(batch.members, unequal))
    return found


def failure(checks: list[Check], consequence: str) -> Finding | None:
    """A finding about the variant that differs most, if any fails."""
    failed = [check for check in checks if not check.passed]
    if not failed:
        return None
    worst = min(failed, key=lambda check: check.p or 0.0)
    message = (
        f"The arms differ in {worst.compares}: {worst.variant_value:,.4g} in {worst.variant} against "
        f"{worst.control_value:,.4g} in control ({spelled_p(worst.p or 0.0)}). {consequence}"
    )
    return Finding(worst.code, "warning", worst.metric, message)


def spelled_p(p: float) -> str:
    return "p < 1e-12" if p < 1e-12 else f"p = {p:.2g}"


COUNTED_MOVED = (
    "Treatment changes who is averaged, so this metric cannot decide a verdict. Use a `sum` or "
    "an `any`, which count every unit."
)


def counted(setup: Setup, adjusted: Recipe) -> Question:
    """A mean leaves out units without a value, and treatment can change who those are."""
    compares = "the share of units with a value"
    return Question("denominator_moved", setup.name, compares, recipes.counted(adjusted), COUNTED_MOVED)
