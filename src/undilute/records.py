"""What the verbs find, as plain records. docs/results.md describes their JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1
Interval = tuple[float, float]
Severity = Literal["info", "warning", "invalid"]
Decision = Literal["ship", "do_not_ship", "keep_running", "inconclusive", "invalid"]
CHECK_ALPHA = 0.001  # statistical checks fire below this p-value


@dataclass(kw_only=True)
class Numbers:
    """A comparison with control. What cannot be had is None, and `unavailable` says why."""

    control_units: int | None = None
    variant_units: int | None = None
    control_value: float | None = None
    variant_value: float | None = None
    effect: float | None = None
    se: float | None = None
    ci: Interval | None = None
    p: float | None = None
    score: float | None = None  # the test's, as a normal score, before any allowance for looks
    lift: float | None = None
    lift_ci: Interval | None = None
    tail_aware: bool = False
    unavailable: str | None = None


@dataclass(kw_only=True)
class Effect(Numbers):
    metric: str
    variant: str
    segment: dict[str, str] | None = None
    method: str
    headline: bool = False
    estimand: str
    variance_reduction: float | None = None
    p_adjusted: float | None = None
    chance_to_win: float | None = None
    expected_loss: float | None = None  # in lift
    expected_lift: float | None = None
    yearly_effect: float | None = None
    yearly_ci: Interval | None = None


@dataclass
class Pair:
    """One variant against another, on the primary metric."""

    variant: str
    against: str
    effect: float | None
    ci: Interval | None
    p_adjusted: float | None

    def wins(self, sign: int, alpha: float) -> bool:
        return self.p_adjusted is not None and self.p_adjusted < alpha and sign * (self.effect or 0) > 0


@dataclass
class Guardrail:
    metric: str
    variant: str
    margin: float
    lift: float | None
    lift_ci: Interval | None  # each end is a one-sided bound
    passed: bool | None  # None if it is shown neither to hold nor to fail


@dataclass(kw_only=True)
class Check(Numbers):
    """Something that should be equal between the arms."""

    code: str
    metric: str | None
    variant: str | None  # None for a test of all the arms at once
    compares: str
    passed: bool


@dataclass(kw_only=True)
class Stratum(Numbers):
    metric: str
    variant: str
    stratum: str
    share_of_units: float
    share_of_total: float | None
    share_of_variance: float | None
    weight: float  # in the headline


@dataclass(kw_only=True)
class Period(Numbers):
    """The headline method on the days from `first_day` to `last_day`."""

    metric: str
    variant: str
    first_day: str
    last_day: str


@dataclass
class FunnelStep(Numbers):
    """Control has a row too, with its share alone."""

    metric: str
    step: int  # from 1
    label: str
    variant: str
    share: float | None  # of all units, that did this step and every one before it


@dataclass
class Difference:
    """A test of whether the effect differs between segments, or between the halves of the experiment."""

    metric: str
    variant: str
    between: list[str]
    p: float | None


@dataclass
class Finding:
    code: str
    severity: Severity
    metric: str | None
    message: str


@dataclass
class Verdict:
    variant: str
    decision: Decision
    reason: str


@dataclass
class Coverage:
    scope: str  # as the spec asks
    units: float
    sessions: float | None
    scope_used: dict[str, str | None]  # by metric, after the checks


@dataclass
class Progress:
    through: str | None  # the last day for which the sources that decide are complete
    end: str | None  # the last planned day
    days_left: int | None


@dataclass
class Frozen:
    """The cuts, caps and weights that a metric used. `toml` can be pasted over its keys in the spec."""

    metric: str
    keys: dict[str, Any]
    toml: str
    capped_units: int | None = None
    capped_share: float | None = None


@dataclass
class Ranker:
    """What recommending a ranker's list causes, per item, on the units where the design can tell."""

    ranker: str
    units: int
    effect: float | None
    ci: Interval | None
    outcome_when_shown: float | None
    unavailable: str | None = None


@dataclass(kw_only=True)
class Calibration:
    metric: str
    method: str
    headline: bool
    lift: float | None = None
    false_wins: float | None = None
    false_wins_error: float | None = None
    false_losses: float | None = None
    false_losses_error: float | None = None
    welch_false_wins: float | None = None
    welch_false_losses: float | None = None
    coverage: float | None = None
    coverage_error: float | None = None
    too_low: float | None = None  # the interval lay wholly below the truth
    too_high: float | None = None
    power: float | None = None
    power_error: float | None = None
    detectable_lift: float | None = None
    detectable_lift_error: float | None = None
    traffic_multiple: float | None = None
    traffic_multiple_error: float | None = None
    spread: float | None = None  # of the A/A estimates
    score_quantiles: list[float] = field(default_factory=list)
    unavailable: str | None = None


@dataclass(kw_only=True)
class Plan:
    metric: str
    method: str
    headline: bool
    lift: float | None = None
    units: int | None = None
    days: int | None = None
    units_by_then: int | None = None
    expected_days: float | None = None  # under α spending, if the lift is real
    detectable_lift: float | None = None
    unavailable: str | None = None


@dataclass
class Duration:
    """What an experiment of this length would detect."""

    metric: str
    method: str
    days: int
    units: int
    detectable_lift: float


@dataclass
class Reviewed:
    experiment: str
    metric: str
    variant: str
    lift: float | None
    expected_lift: float | None
    decision: Decision | None
    shipped: bool  # it counts in the totals


@dataclass(kw_only=True)
class LearnedPrior:
    """Student's t for one metric's lifts, and what the lifts that shipped add up to."""

    metric: str
    comparisons: int
    mean: float | None = None
    scale: float | None = None
    degrees: float | None = None
    shipped: int
    naive_total: float
    total: float | None = None
    total_ci: Interval | None = None
    unavailable: str | None = None


@dataclass(kw_only=True)
class Answer:
    """Everything that one verb found. Sections that do not apply are empty."""

    kind: Literal["analysis", "comparison", "calibration", "plan", "review"] = "analysis"
    name: str | None = None
    control: str | None = None
    units: dict[str, int] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    best: list[str] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    guardrails: list[Guardrail] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    coverage: Coverage | None = None
    progress: Progress | None = None
    strata: list[Stratum] = field(default_factory=list)
    frozen: list[Frozen] = field(default_factory=list)
    steps: list[FunnelStep] = field(default_factory=list)
    daily: list[Period] = field(default_factory=list)
    halves: list[Period] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    rankers: list[Ranker] = field(default_factory=list)
    calibration: list[Calibration] = field(default_factory=list)
    plan: list[Plan] = field(default_factory=list)
    durations: list[Duration] = field(default_factory=list)
    review: list[Reviewed] = field(default_factory=list)
    priors: list[LearnedPrior] = field(default_factory=list)
    spec: str | None = None
    sql: str | None = None
    inputs: list[str] = field(default_factory=list)

    @property
    def headlines(self) -> list[Effect]:
        """For everyone: one for each metric and variant."""
        return [one for one in self.effects if one.headline and one.segment is None]

    @property
    def primary_headlines(self) -> list[Effect]:
        return [one for one in self.headlines if one.metric == self.settings.get("primary")]

    @property
    def is_invalid(self) -> bool:
        return any(finding.severity == "invalid" for finding in self.findings)

    @property
    def worst_findings_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda one: ("invalid", "warning", "info").index(one.severity))
