"""The delta method: any smooth function of cell means carries its own gradient."""

from dataclasses import dataclass

import numpy as np

from undilute.stats.moments import Array, divide


@dataclass(frozen=True)
class Quantity:
    """A value per batch item, with its derivatives by cell means and by the strata's shares."""

    value: Array
    by_mean: Array
    by_share: Array

    def times(self, factor: Array) -> Quantity:
        """Multiply by a number that is taken as fixed."""
        return Quantity(
            self.value * factor, self.by_mean * factor[:, None, None, None], self.by_share * factor[:, None]
        )

    def plus(self, constant: float) -> Quantity:
        return self.valued(self.value + constant)

    def valued(self, value: Array) -> Quantity:
        return Quantity(value, self.by_mean, self.by_share)

    def __add__(self, other: Quantity) -> Quantity:
        return Quantity(
            self.value + other.value, self.by_mean + other.by_mean, self.by_share + other.by_share
        )

    def __sub__(self, other: Quantity) -> Quantity:
        return Quantity(
            self.value - other.value, self.by_mean - other.by_mean, self.by_share - other.by_share
        )

    def __mul__(self, other: Quantity) -> Quantity:
        return (self.times(other.value) + other.times(self.value)).valued(self.value * other.value)

    def __truediv__(self, other: Quantity) -> Quantity:
        ratio = divide(self.value, other.value, np.nan)
        return (self - other.times(ratio)).times(divide(1.0, other.value, np.nan)).valued(ratio)

    def __abs__(self) -> Quantity:
        return self.times(np.sign(self.value))
