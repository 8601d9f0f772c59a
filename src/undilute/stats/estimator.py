"""The one estimator: adjust each arm's means within strata, average the strata, and compare the arms."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from undilute.stats.delta import Quantity
from undilute.stats.moments import (
    BASE_DENOMINATOR,
    BASE_NUMERATOR,
    COUNTED,
    COVARIATES,
    DENOMINATOR,
    FIRST_COVARIATE,
    INFORMATIVE,
    NUMERATOR,
    ROUNDING,
    Array,
    Moments,
    divide,
    regress,
    residual_slopes,
)
lazy from undilute.stats import strata

UNITS_PER_COVARIATE = 8
_FEW_CLUSTERS = 30
_SPOILT = 1.25  # the variance under the shared θ, over that under a pair's own
_ARMS = {"pooled": slice(None), "control": slice(0, 1), "treatment": slice(1, None)}


@dataclass(frozen=True)
class Fitting:
    """Everything about a method but its columns.

    `form` says how the comparison becomes the reported effect: as it is; `rebased` on another metric;
    `diluted` by the share of units compared; or per `complier`, where only treatment logs the trigger.
    """

    form: Literal["plain", "rebased", "diluted", "complier"] = "plain"
    theta: str = "pooled"
    required: int = 0  # leading covariates that stay however few the units
    structural: int = 0  # of those, how many explain the uninformative units and cost no freedom
    strata: Literal["none", "ordered", "labels"] = "none"
    phases: int = 1
    weights: tuple[float, ...] | None = None
    per_unit: bool = False  # the weights multiply each stratum's units, as within a segment
    typical: bool = False
    counted_only: bool = False  # units without a value take no part in the fit
    offsets: tuple[float, ...] = (0.0,) * 6  # what each numerator was shifted by, per unit of its denominator
    covariate_shifts: tuple[float, ...] = (0.0,)


@dataclass(frozen=True)
class Comparison:
    """One variant against control."""

    control: Quantity
    variant: Quantity
    effect: Quantity
    base: Quantity  # what the lift is relative to
    stretch: Array  # the reported effect over the difference of the compared columns


class Fit:
    """A method fitted to a batch of summaries. `untriggered` gives `typical` its weights under a trigger."""

    def __init__(self, fitting: Fitting, moments: Moments, untriggered: Moments | None = None) -> None:
        if fitting.counted_only:  # every column of the others is 0
            moments = Moments(moments.total[..., COUNTED], moments.total, moments.products)
        self.fitting, pooled = fitting, moments.over_phases(fitting.phases)
        self.merged = np.zeros(pooled.count[:, 0].shape, int)  # the stratum that each is counted in
        if fitting.strata != "none":
            reluctantly = bool(fitting.weights) and not fitting.typical
            self.merged = strata.merge_thin(pooled, fitting.strata == "ordered", reluctantly=reluctantly)
        self.width: int = pooled.count.shape[-1]  # the strata of one phase
        self.slots = np.hstack([self.merged + phase * self.width for phase in range(fitting.phases)])
        self.moments = moments if self.width == 1 else moments.regrouped(self.slots)
        self.everyone = self.moments.pooled(1)[:, 0]
        self.units = self.everyone.count.sum(-1)
        self.shares = divide(self.everyone.count, self.units[:, None])
        self._chosen = self._chosen_weights(pooled, (untriggered or moments).over_phases(fitting.phases))
        self._weigh(np.ones(self.shares.shape, bool))
        self.usable, self.theta, self.rank = self._coefficients(np.ones(len(self.units), bool))
        if (overshot := self._overshoots()).any():
            self.usable, self.theta, self.rank = self._coefficients(~overshot)

    @property
    def own_shares(self) -> bool:
        """Whether strata count by their shares of the experiment."""
        return self._chosen is None

    def by_phase(self, cells: Array) -> Array:
        """From batch × (phase, stratum) to batch × phase × stratum."""
        return cells.reshape(len(cells), self.fitting.phases, -1)

    def _chosen_weights(self, pooled: Moments, reference: Moments) -> Array | None:
        if self.fitting.weights is not None:
            given = np.array(self.fitting.weights) * (pooled.count.sum(1) if self.fitting.per_unit else 1)
            return strata.merged_weights(given, self.merged)
        if not self.fitting.typical:
            return None
        weights = strata.precision_weights(reference.regrouped(self.merged), self.fitting.offsets[NUMERATOR])
        return np.where(weights.any(-1, keepdims=True), weights, self.by_phase(self.shares).sum(1))

    def _weigh(self, compared: Array) -> None:
        """A stratum's weight is spread over the phases in which it is `compared`, by their units."""
        counts, kept = self.by_phase(self.everyone.count), self.by_phase(compared)
        whole = (counts * kept.any(2, keepdims=True)).sum(1) if self._chosen is None else self._chosen
        weights = whole[:, None] * divide(counts * kept, (counts * kept).sum(1, keepdims=True))
        self.compared = compared
        self.weights = divide(weights, weights.sum((1, 2), keepdims=True)).reshape(compared.shape)
        # What multiplies each stratum's means. `typical` weights values, so it divides out denominators.
        self.loadings = self.weights
        if self.fitting.typical:
            self.loadings = divide(self.weights, self.everyone.mean[..., DENOMINATOR])

    def _coefficients(self, welcome: Array) -> tuple[Array, Array, Array]:
        """θ per stratum, from within-arm cross-products, on as many covariates as the units support.

        A batch item where they are not `welcome` gets only the required ones.
        """
        if self.moments.total.shape[-1] == FIRST_COVARIATE:
            return (
                np.zeros((*self.shares.shape, 0), bool),
                np.zeros((*self.shares.shape, 0, 2)),
                np.zeros(self.shares.shape),
            )
        fitted = self.moments[:, _ARMS[self.fitting.theta]]
        cross = fitted.cross.sum(1)
        among = cross[..., COVARIATES, COVARIATES]
        # A constant that was shifted to 0 may keep its last digits.
        leftover = (ROUNDING * np.array(self.fitting.covariate_shifts)) ** 2 * fitted.count.sum(1)[..., None]
        noise = ROUNDING * fitted.squares.sum(1)[..., COVARIATES] + leftover
        varies = np.diagonal(among, axis1=-2, axis2=-1) > noise
        required = np.arange(varies.shape[-1]) < self.fitting.required
        spare = fitted.total[..., INFORMATIVE].sum(1) - 2 * (fitted.count > 0).sum(1)
        affordable = np.cumsum(varies & ~required, -1) <= (spare // UNITS_PER_COVARIATE)[..., None]
        usable = varies & (required | (affordable & welcome[:, None, None]))
        theta, rank = regress(among, usable, cross[..., COVARIATES, : DENOMINATOR + 1])
        return usable, theta, np.maximum(rank - usable[..., : self.fitting.structural].sum(-1), 0)

    def _overshoots(self) -> Array:
        """Whether adjusting takes an arm's denominator towards 0, as a crawler's history can."""
        if not self.theta[..., DENOMINATOR].any():
            return np.zeros(len(self.units), bool)
        sizes = self.moments.mean[..., DENOMINATOR]
        adjusted = np.stack([self._adjusted(DENOMINATOR, arm) for arm in range(sizes.shape[1])], 1)
        adjusted, plain, overall = (
            (self.loadings[:, None] * one * (self.moments.count > 0)).sum(-1)
            for one in (adjusted, sizes, self.everyone.mean[:, None, :, DENOMINATOR])
        )
        least = np.minimum(plain, overall)
        return np.asarray(((least > 0) & (adjusted < least / 2)).any(1))

    def comparable(self, arm: int) -> Array:
        """The cells in which both this arm and control have the units to show their noise."""
        return np.asarray((self.evidence[:, [0, arm]] >= 2).all(1))

    def for_arm(self, arm: int) -> Fit:
        """The fit for this arm against control, without the phases that lack either."""
        fit = copy(self)
        fit.theta = self._theta_for(arm)
        if self.fitting.phases > 1:
            comparable = self.by_phase(self.comparable(arm))
            fit._weigh((comparable | ~comparable.any(1, keepdims=True)).reshape(self.shares.shape))
        return fit

    def _theta_for(self, arm: int) -> Array:
        """The shared θ, or that of this arm and control alone where a whale in another has spoilt it."""
        is_papers = self.fitting.required > self.fitting.structural
        if (
            self.moments.count.shape[1] == 2
            or self.fitting.theta != "pooled"
            or is_papers
            or not self.theta.size
        ):
            return self.theta
        pair = self.moments[:, [0, arm]]
        cross, totals = pair.cross.sum(1), pair.total.sum(1)
        own, rank = regress(cross[..., COVARIATES, COVARIATES], self.usable, cross[..., COVARIATES, :2])
        value = divide(totals[..., NUMERATOR], totals[..., DENOMINATOR])

        def residual_squares(theta: Array) -> Array:
            slopes = residual_slopes(theta, value)
            return np.asarray(np.einsum("bsi,bsij,bsj->bs", slopes, cross, slopes))

        by_chance = divide(4 * rank, np.maximum(self.evidence[:, [0, arm]].sum(1) - 2 - rank, 0), np.inf)
        least = np.maximum(residual_squares(own), ROUNDING * pair.squares.sum(1)[..., NUMERATOR])
        spoilt = divide(residual_squares(self.theta), least) > _SPOILT + by_chance
        return np.where(spoilt[..., None, None], own, self.theta)

    def _adjusted(self, column: int, arm: int) -> Array:
        """ȳ − θ'(x̄ − x̄ over all arms) in each stratum."""
        gap = self.moments.mean[:, arm, :, COVARIATES] - self.everyone.mean[..., COVARIATES]
        return np.asarray(self.moments.mean[:, arm, :, column] - (self.theta[..., column] * gap).sum(-1))

    def mean(self, column: int, arm: int, loadings: Array | None = None) -> Quantity:
        """The strata's means, averaged by their weights. Only the compared columns are adjusted."""
        loadings = self.loadings if loadings is None else loadings
        slope = np.zeros(self.moments.mean.shape)
        slope[:, arm, :, column] = 1.0
        values = self.moments.mean[:, arm, :, column]
        if column <= DENOMINATOR and self.theta.size:
            theta, values = self.theta[..., column], self._adjusted(column, arm)
            pull = divide(self.moments.count, self.everyone.count[:, None])
            pull[:, arm] -= 1.0
            slope[..., COVARIATES] = pull[..., None] * theta[:, None]
        # Only the experiment's own shares are random; given and precision weights define the estimand.
        by_share = values * (divide(loadings, self.shares) if self.own_shares else 0.0)
        return Quantity((loadings * values).sum(-1), slope * loadings[:, None, :, None], by_share)

    def ratio(self, numerator: int, arm: int, loadings: Array | None = None) -> Quantity:
        """An arm's value, still shifted: differences are taken before the offset can round them away."""
        top = self.mean(numerator, arm, loadings)
        if self.shares.shape[1] == 1 and self._counts_units(numerator + 1):
            return top
        return top / self.mean(numerator + 1, arm, loadings)

    def _counts_units(self, column: int) -> bool:
        """Whether the column is 1 for every unit, and no arm is empty."""
        count, sums = (
            self.moments.count,
            (self.moments.total[..., column], self.moments.products[..., column, column]),
        )
        return bool(count.all() and (sums[0] == count).all() and (sums[1] == count).all())

    def compare(self, arm: int, loadings: Array | None = None) -> Comparison:
        offsets, form = self.fitting.offsets, self.fitting.form
        control = self.ratio(NUMERATOR, 0, loadings)
        effect = self.ratio(NUMERATOR, arm, loadings) - control
        control, stretch = control.plus(offsets[NUMERATOR]), np.ones(len(self.units))
        if form == "diluted":
            share = self._overall_mean(DENOMINATOR)
            effect, stretch = effect * share, share.value
        if form == "complier":
            rate = self.mean(BASE_DENOMINATOR, arm) / self.mean(DENOMINATOR, arm)
            effect, stretch = effect / rate, divide(1.0, rate.value, np.nan)
            control = self.ratio(BASE_NUMERATOR, arm).plus(offsets[BASE_NUMERATOR]) - effect
        elif form != "plain":
            control = self.ratio(BASE_NUMERATOR, 0).plus(offsets[BASE_NUMERATOR])
        base = self._absolute_control(control) if self.fitting.typical and loadings is None else abs(control)
        return Comparison(control, control + effect, effect, base, stretch)

    def part(self, column: int, arm: int) -> Quantity:
        """An arm's mean numerator or denominator, per unit."""
        size = self.mean(DENOMINATOR, arm)
        if column == DENOMINATOR:
            return size
        return self.mean(NUMERATOR, arm) + size.times(
            np.full(len(self.units), self.fitting.offsets[NUMERATOR])
        )

    def _overall_mean(self, column: int) -> Quantity:
        slope = np.zeros(self.moments.mean.shape)
        slope[..., column] = divide(self.moments.count, self.everyone.count[:, None]) * self.weights[:, None]
        by_share = self.everyone.mean[..., column] * divide(self.weights, self.shares)
        return Quantity((slope * self.moments.mean).sum((1, 2, 3)), slope, by_share)

    def _absolute_control(self, control: Quantity) -> Quantity:
        """Σ w·|control value|, so that a stratum of refunds cannot cancel one of purchases."""
        means, offset = self.moments.mean[:, 0], self.fitting.offsets[NUMERATOR]
        signed = self.loadings * np.sign(means[..., NUMERATOR] + offset * means[..., DENOMINATOR])
        shift = self.mean(DENOMINATOR, 0, signed).times(np.full(control.value.shape, offset))
        return (self.mean(NUMERATOR, 0, signed) + shift) / self.mean(DENOMINATOR, 0)

    @cached_property
    def evidence(self) -> Array:
        """The units in each cell whose values can tell us about the noise."""
        return np.asarray(np.rint(self.moments.total[..., [COUNTED, INFORMATIVE]].min(-1)))

    @cached_property
    def _per_square(self) -> Array:
        """Turns a cell's sum of squares into the sample variance of its mean."""
        return divide(_bessel(self.moments.total[..., COUNTED]), self.moments.count**2)

    def cell_covariance(self, one: Quantity, other: Quantity) -> Array:
        spread = (self.moments.cross @ other.by_mean[..., None])[..., 0]
        return np.asarray((one.by_mean * spread).sum(-1) * self._per_square)

    def covariance_with(self, one: Quantity, other: Quantity, joint: Moments) -> Array:
        """With a quantity of another fit to the same units. `joint` has our columns, then that fit's."""
        ours, joint = one.by_mean.shape[-1], joint if self.width == 1 else joint.regrouped(self.slots)
        cells = np.einsum("basi,basij,basj->bas", one.by_mean, joint.cross[..., :ours, ours:], other.by_mean)
        return np.asarray((cells * self._per_square).sum((1, 2)) + self.share_covariance(one, other))

    def share_covariance(self, one: Quantity, other: Quantity) -> Array:
        if self.shares.shape[1] == 1:
            return np.zeros(self.units.shape)
        left, right = (q.by_share - (self.shares * q.by_share).sum(-1, keepdims=True) for q in (one, other))
        return divide((self.shares * left * right).sum(-1), self.units)

    def covariance(self, one: Quantity, other: Quantity) -> Array:
        """From sample variances, with θ taken as fixed."""
        return np.asarray(self.cell_covariance(one, other).sum((1, 2)) + self.share_covariance(one, other))

    def rounding(self, quantity: Quantity) -> Array:
        """The variance below which we cannot tell noise from floating-point error."""
        gross = ((quantity.by_mean**2 * self.moments.squares).sum(-1) * self._per_square).sum((1, 2))
        return np.asarray(
            ROUNDING * gross + divide((1e-14 * self.fitting.offsets[NUMERATOR]) ** 2, self.units)
        )

    def small_sample(self, cells: Array) -> tuple[Array, Array]:
        """Welch–Satterthwaite degrees of freedom, and the factor that a fitted θ hides in the variance.

        With r residual degrees of freedom and k covariates, residuals shrink by (r − k) / r, and the
        error in θ adds (r − 1) / (r − 1 − k). Both are 1 without covariates.
        """
        residual = np.maximum(self.evidence[:, _ARMS[self.fitting.theta]] - 1, 0).sum(1)
        kept, hidden = (
            np.maximum(1 - self.rank / np.maximum(r, 1), 0.05)[:, None] for r in (residual, residual - 1)
        )
        # A few uneven clusters are worth (Σd)² / Σd² equal ones. The large ones also pull the ratio towards
        # themselves, which takes Bessel's correction a second time.
        equal = divide(self.moments.total[..., DENOMINATOR] ** 2, self.moments.squares[..., DENOMINATOR])
        units = np.where(equal < _FEW_CLUSTERS, np.minimum(self.evidence, equal), self.evidence)
        freedom = np.maximum(units - 1, 0)
        few = _bessel(units) ** 2 / _bessel(self.evidence) / _bessel(self.moments.total[..., COUNTED])
        total = cells.sum((1, 2))
        degrees = divide(total**2, (cells**2 / np.maximum(freedom * kept, 1.0)).sum((1, 2)), 1.0)
        return np.maximum(degrees, 1.0), divide((cells * few / (kept * hidden)).sum((1, 2)), total, 1.0)


def _bessel(count: Array) -> Array:
    return np.asarray(np.maximum(count, 2) / np.maximum(count - 1, 1))
