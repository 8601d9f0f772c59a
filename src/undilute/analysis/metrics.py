"""What each metric needs from the data before any comparison: its covariates, cap and strata."""

from dataclasses import dataclass, replace
from itertools import chain

from undilute.analysis import levels
from undilute.analysis.prepared import Prepared
from undilute.analysis.stratify import Stratified, stratifier, stratify
from undilute.errors import UndiluteError
from undilute.spec.load import located
from undilute.spec.models import Metric, Strata
from undilute.spec.values import DAY
from undilute.sql import recipes
from undilute.sql.outcome import Cap, Column, Outcome
from undilute.sql.summaries import indicator_of
from undilute.sql.table import flag, number, when
from undilute.sql.tallies import HISTORY
from undilute.sql.units import UNITS

# A category's rarer values share one indicator, since each costs a product with every other column.
_MOST_INDICATORS = 32
NO_HISTORY = "needs history: set window.history, or give a numeric covariate from before assignment."


@dataclass(frozen=True)
class Capping:
    cap: Cap
    units: int
    share: float | None  # of the total, that the cap took


@dataclass(frozen=True)
class Setup:
    name: str
    spec: Metric
    outcome: Outcome
    covariates: dict[str, tuple[Column, ...]]  # the user's own, by name
    first_number: tuple[Column, ...]  # of those
    entered: str | None
    capping: Capping | None
    stratified: Stratified | None

    def known(self, outcome: Outcome) -> tuple[Column, ...]:
        """The covariates from before assignment. The user's come early, to be the last that are dropped."""
        history = recipes.history(outcome, self.entered)
        return (*history[:1], *chain(*self.covariates.values()), *history[1:])

    @property
    def own_history(self) -> tuple[Column, ...]:
        """Without events to take it from, the first numeric covariate stands for the metric's history."""
        if self.outcome.has_history:
            return recipes.own_history(self.outcome)
        return self.first_number


def set_up(prepared: Prepared) -> list[Setup]:
    named = dict.fromkeys(
        name for metric in prepared.experiment.metrics.values() for name in metric.covariates
    )
    columns = {name: _covariate(prepared, name) for name in named}
    setups = []
    for name, metric in prepared.experiment.metrics.items():
        outcome = prepared.outcome(name)
        covariates = {covariate: columns[covariate] for covariate in metric.covariates}
        numeric = next((columns[one] for one in covariates if one in prepared.bound.numbers), ())
        with located(f"metrics.{name}.strata"):
            stratified = _stratified(prepared, name, metric)
        capping = _capping(prepared, metric, outcome)
        setups.append(
            Setup(name, metric, outcome, covariates, numeric, _entered(prepared), capping, stratified)
        )
    return setups


def _entered(prepared: Prepared) -> str | None:
    """The day of entry, where it sets how long a unit is watched."""
    first, last = prepared.census.first_assigned, prepared.census.last_assigned
    if prepared.plan.period.follow or first == last:
        return None
    return f"((__since - ({first})) / {number(DAY)})"


def _covariate(prepared: Prepared, name: str) -> tuple[Column, ...]:
    if attribute := prepared.bound.numbers.get(name):
        if not prepared.census.gaps.get(attribute.name):
            return (Column(attribute.name),)
        present = Column.of(f"{attribute.name} IS NOT NULL")
        return Column(f"COALESCE({attribute.name}, 0)", presence=present), present
    label, dialect = prepared.bound.labels[name].name, prepared.engine.dialect
    counts = levels.count(prepared.engine, [label], name)
    fewest = 10 if len(counts) > _MOST_INDICATORS else 1
    common = [value for (value,), units in counts.items() if units >= fewest][:_MOST_INDICATORS]
    return tuple(indicator_of((levels.filled(label, dialect), dialect.literal(value))) for value in common)


def _stratified(prepared: Prepared, name: str, metric: Metric) -> Stratified | None:
    if metric.strata is None and not prepared.experiment.wants_typical(metric):
        return None
    spec = metric.strata or Strata()
    by = stratifier(prepared, name, spec)
    if by is None and (metric.strata or metric.focus == "typical"):
        raise UndiluteError(f"This {NO_HISTORY} Or name a column with {{ by = … }}.")
    if spec.population and spec.weights:
        listed = sum(spec.weights.values() if isinstance(spec.weights, dict) else spec.weights)
        if listed < prepared.units.sum():
            raise UndiluteError(
                f"{spec.population} has {listed:,.0f} rows, fewer than the experiment has units. It must "
                "list every unit of the platform; give counts or shares as `weights` instead."
            )
    return stratify(prepared.engine, by, spec) if by else None


def _capping(prepared: Prepared, metric: Metric, outcome: Outcome) -> Capping | None:
    """One cap for all arms: a quantile of the values that are not zero."""
    engine, given = prepared.engine, metric.cap if metric.cap_at is None else metric.cap_at
    if given is None:
        return None
    value = engine.dialect.as_double(outcome.value()[0].sql)
    ends = list(given) if isinstance(given, tuple) else [given]
    if metric.cap is not None:
        among = f"{value} <> 0 AND {engine.dialect.finite(value)}"
        [(found,)] = engine.fetch(
            f"SELECT {engine.dialect.quantiles(value, ends)} FROM {UNITS} WHERE {among}"
        )
        ends = [float(f"{end:.13g}") for end in found or [0.0] * len(ends)]
    cap = Cap(ends[0] if len(ends) > 1 else None, ends[-1])
    before = engine.dialect.as_double(outcome.value(HISTORY)[0].sql)
    sums = [
        flag(f"ABS({value} - {cap.clip(value)}) > 1e-11 * ABS({value})"),
        f"{value} - {cap.clip(value)}",
        value,
        f"ABS({value})",
        when(engine.dialect.finite(before), f"ABS({before})", "0"),
    ]
    [row] = engine.fetch(
        f"SELECT {', '.join(f'SUM({sql})' for sql in sums)} FROM {UNITS} WHERE {engine.dialect.finite(value)}"
    )
    units, taken, whole, size, size_before = (float(cell or 0) for cell in row)
    scale = float(f"{size_before / size:.6g}") if size and size_before else 1.0
    return Capping(replace(cap, history_scale=scale), int(units), taken / whole if whole else None)
