"""Comparisons that should show no difference between the arms."""

from dataclasses import dataclass
from typing import Any

from undilute.analysis.metrics import Setup
from undilute.analysis.numbers import numbers
from undilute.analysis.summary import Method, Summary
from undilute.records import CHECK_ALPHA, Check, Finding
from undilute.sql import recipes
from undilute.sql.outcome import ONE
from undilute.sql.recipes import Recipe
from undilute.sql.tallies import HISTORY
from undilute.stats.distributions import normal_bound
from undilute.stats.estimator import Fit
from undilute.stats.sequential import Bound


@dataclass(frozen=True)
class Question:
    code: str
    metric: str | None
    compares: str
    recipe: Recipe
    shown: bool = True  # a check that is not shown is computed only as far as it takes to pass it

    @property
    def method(self) -> Method:
        return Method(self.code, self.compares, self.recipe, watches_tail=self.shown)


def answer(question: Question, summary: Summary, alpha: float) -> list[Check]:
    """A check for each variant."""
    labels, checks = summary.source.prepared.variants.labels, []
    for arm in range(1, len(labels)) if summary.finite else ():
        if not (question.shown or _looks_unequal(summary.fit, arm)):
            continue
        [found] = numbers(summary.estimate(arm), Bound(alpha), 0)
        passed = found["p"] is None or found["p"] >= CHECK_ALPHA
        about: dict[str, Any] = {
            "code": question.code,
            "metric": question.metric,
            "compares": question.compares,
        }
        checks.append(Check(**about, variant=labels[arm], passed=passed, **found))
    return checks


def _looks_unequal(fit: Fit, arm: int) -> bool:
    difference = fit.compare(arm).effect
    return bool(
        difference.value[0] ** 2 > normal_bound(CHECK_ALPHA) ** 2 * fit.covariance(difference, difference)[0]
    )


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
    "Treatment changes who is averaged, so this metric cannot decide a verdict. Use a `sum`, "
    "an `any` or a `ratio`."
)
HISTORY_DIFFERS = (
    "Check the randomisation, whether an earlier test used the same split, and that the value was settled "
    "before assignment. `adjusted` corrects for chance differences only."
)


def routine(setup: Setup, adjusted: Recipe) -> list[tuple[Question, str]]:
    """The checks that every metric gets, each with what its failure means."""
    questions = []
    if setup.outcome.kind == "mean":
        compares = "the share of units with a value"
        questions.append(
            (
                Question("denominator_moved", setup.name, compares, recipes.counted(adjusted), False),
                COUNTED_MOVED,
            )
        )
    if setup.outcome.has_history:
        before = recipes.plain(setup.outcome, parts=HISTORY)
        questions.append(
            (
                Question("history_imbalance", setup.name, "this metric before assignment", before, False),
                HISTORY_DIFFERS,
            )
        )
    for name, (value, *_) in setup.numeric_covariates.items():
        recipe = Recipe((value, value.presence or ONE), counted=value.presence or ONE)
        questions.append(
            (
                Question("history_imbalance", setup.name, f"the covariate {name!r}", recipe, False),
                HISTORY_DIFFERS,
            )
        )
    return questions
