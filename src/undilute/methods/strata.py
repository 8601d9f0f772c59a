"""Turn a metric's `strata` into a column, names and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from undilute import limits
from undilute.columns import Column, choice, constant, total, where
from undilute.errors import UndiluteError, listing
from undilute.methods.recipe import Stratification
from undilute.metrics.outcome import Outcome
from undilute.metrics.windows import HISTORY
from undilute.spec import values
from undilute.spec.fields import Weights
from undilute.spec.models import AUTO_QUANTILES, Bins, Metric, Strata
from undilute.units.table import MISSING, UnitTable


@dataclass(frozen=True)
class Stratified:
    strata: Stratification
    by: str
    weights: tuple[float, ...] | None
    typical_weights: tuple[float, ...] | None

    def spelled(self, weights: list[float]) -> Any:
        """Weights as the spec takes them."""
        return dict(zip(self.strata.names, weights, strict=True)) if self.strata.cuts is None else weights


def stratified(table: UnitTable, metric: Metric, outcome: Outcome, spec: Strata) -> Stratified | None:
    """None where there is nothing to make them from."""
    numbers, labels = table.schema.numbers, table.schema.labels
    covariates = [numbers[name] for name in metric.covariates if name in numbers]
    if spec.by in numbers and (spec.is_cut or spec.by not in labels):
        strata = _by_cuts(table, numbers[spec.by], spec)
    elif spec.by in labels:
        strata = _by_labels(table, labels[spec.by], spec)
    elif outcome.has_history or covariates:
        strata = _by_cuts(table, outcome.value(HISTORY)[0] if outcome.has_history else covariates[0], spec)
    else:
        return None
    return Stratified(strata, spec.by, _weights(spec.weights, strata), _weights(spec.typical_weights, strata))


def _by_cuts(table: UnitTable, value: Column, spec: Strata) -> Stratification:
    """A stratum holds the values above one cut and up to the next. Missing values go to the lowest."""
    # Sums differ in their last digits with row order, which must not move a unit across a cut.
    [[size, units]] = table.totals([where(value.finite(), abs(value)), value.finite()]).values
    slack = 1e-11 * size / max(units, 1)
    floor = [0.0] if spec.by == "history" else []  # those who spent nothing stand apart
    if spec.cuts is not None:
        cuts = spec.cuts if not floor or 0 in spec.cuts else sorted([0.0, *spec.cuts])
    else:
        among = value.finite() & (value > slack) if floor else value.finite()
        found = table.quantiles(
            value.only(among), list(AUTO_QUANTILES if spec.quantiles is None else spec.quantiles)
        )
        cuts = floor + [float(f"{cut:.13g}") for cut in found]
    names = tuple(between(*ends, spelling_of(cuts)) for ends in pairwise([None, *cuts, None]))
    return Stratification(total(value > cut + slack + 1e-12 * abs(cut) for cut in cuts), names, tuple(cuts))


def cuts_of(table: UnitTable, bins: Bins) -> list[float]:
    spec = Strata(by="a number", quantiles=bins.quantiles, cuts=bins.cuts)
    return list(_by_cuts(table, table.schema.numbers[bins.by], spec).cuts or ())


def binned(table: UnitTable, bins: Bins, *, dates: bool) -> tuple[Column, list[str]]:
    """A number as a label, and the labels in their order. Dates are numbers of days."""
    assert bins.cuts is not None  # `cuts_of` found them once, for every window
    number, cuts = table.schema.numbers[bins.by], bins.cuts
    found = _by_cuts(table, number, Strata(by="a number", cuts=cuts))
    spell = _spelled_date if dates else spelling_of(cuts)
    names = [between(*ends, spell) for ends in pairwise([None, *cuts, None])]
    label = choice(found.stratum, range(len(names)), list(map(constant, names)))
    return where(number.present(), label, constant(MISSING)), [*names, MISSING]


def _spelled_date(days: float) -> str:
    return f"{values.local(round(days * values.DAY), 'UTC'):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


def spelling_of(cuts: Sequence[float]) -> Callable[[float], str]:
    """With the digits that tell these cuts apart."""
    spellings = (f"{{:,.{digits}g}}".format for digits in range(6, 18))
    return next(spell for spell in spellings if len(set(map(spell, cuts))) == len(set(cuts)))


def between(low: float | None, high: float | None, spell: Callable[[float], str]) -> str:
    if low is None:
        return "all" if high is None else f"up to {spell(high)}"
    return f"over {spell(low)}" if high is None else f"{spell(low)} to {spell(high)}"


def _by_labels(table: UnitTable, label: Column, spec: Strata) -> Stratification:
    if spec.cuts is not None or spec.quantiles is not None:
        raise UndiluteError(f"{spec.by!r} holds labels, so it takes no `cuts` or `quantiles`.")
    seen = {name for (name,) in table.counts([label], spec.by)}
    seen |= {
        name for given in (spec.weights, spec.typical_weights) if isinstance(given, dict) for name in given
    }
    names = sorted(seen, key=lambda name: (name == MISSING, len(name) if name.isdigit() else 0, name))
    limits.at_most(limits.STRATA, len(names), "strata", "For a number, give `quantiles` or `cuts`.")
    return Stratification(choice(label, names, list(map(constant, range(len(names))))), tuple(names))


def _weights(given: Weights | None, strata: Stratification) -> tuple[float, ...] | None:
    if given is None:
        return None
    if isinstance(given, dict):
        if set(given) != set(strata.names):
            raise UndiluteError(
                f"The weights are for {listing(given)}, but the strata are {listing(strata.names)}."
            )
        given = [given[name] for name in strata.names]
    if len(given) != len(strata.names) or not sum(given):
        raise UndiluteError(
            f"{len(given)} weights summing to {sum(given):g} do not fit the {len(strata.names)} strata "
            f"{listing(strata.names)}. Give one for each, in that order."
        )
    if sum(given) < 2 and abs(sum(given) - 1) > 0.02:
        raise UndiluteError(
            f"The weights sum to {sum(given):g}. Give shares that sum to 1, or counts of units."
        )
    return tuple(weight / sum(given) for weight in given)
