"""Comparisons that should show no difference between the arms."""

from dataclasses import dataclass, field
from typing import Any

from undilute.estimation.fields import fields
from undilute.estimation.summary import Summary
from undilute.methods.recipe import Recipe
from undilute.records import CHECK_ALPHA, Check, Finding, Severity
from undilute.stats.sequential import Bound
from undilute.units.building import Units

Key = tuple[str, str]  # a metric and a variant


@dataclass
class Review:
    """What some checks found."""

    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    blocked: dict[Key, str] = field(default_factory=dict)  # why a metric cannot decide

    def add(self, other: Review) -> None:
        self.checks += other.checks
        self.findings += other.findings
        self.blocked |= other.blocked

    def unlike(self, other: Review) -> Review:
        """Without what the other has said already, of another window's units."""
        asked = [(one.code, one.metric, one.variant, one.compares) for one in other.checks]
        checks = [
            one
            for one in self.checks
            if not one.passed or (one.code, one.metric, one.variant, one.compares) not in asked
        ]
        return Review(checks, [one for one in self.findings if one not in other.findings], self.blocked)


@dataclass(frozen=True)
class Question:
    code: str
    metric: str | None
    compares: str
    recipe: Recipe
    among: int = 1  # how many checks share its chance of a false alarm

    def answer(self, units: Units, summary: Summary) -> list[Check]:
        """A check for each variant."""
        about: dict[str, Any] = {"code": self.code, "metric": self.metric, "compares": self.compares}
        checks = []
        for arm in range(1, len(units.labels)) if summary.finite else ():
            [found] = fields(summary.estimate(arm), Bound(units.experiment.analysis.alpha), 0)
            passed = found["p"] is None or found["p"] * self.among >= CHECK_ALPHA
            checks.append(Check(**about, variant=units.labels[arm], passed=passed, **found))
        return checks


def failure(checks: list[Check], consequence: str, severity: Severity = "warning") -> list[Finding]:
    """A finding about the variant that differs most, if any fails."""
    failed = [check for check in checks if not check.passed]
    if not failed:
        return []
    worst = min(failed, key=lambda check: check.p or 0.0)
    message = (
        f"The arms differ in {worst.compares}: {worst.variant_value:,.4g} in {worst.variant} against "
        f"{worst.control_value:,.4g} in control ({spelled_p(worst.p or 0.0)}). {consequence}"
    )
    return [Finding(worst.code, severity, worst.metric, message)]


def spelled_p(p: float) -> str:
    return "p < 1e-12" if p < 1e-12 else f"p = {p:.2g}"
