"""Columns as NumPy arrays. NaN is missing, a condition is boolean, and a label is its code."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from undilute.columns import LEAVES, Column
from undilute.stats.moments import Array

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": np.fmod,
    "max": np.fmax,
    "min": np.fmin,
}
_COMPARISONS = {">": operator.gt, ">=": operator.ge, "=": operator.eq}


class Block:
    """Some rows. Each column is worked out once, and one that is the same in every row stays one number."""

    def __init__(self, size: int, named: Mapping[str, Any], codes: Mapping[str, int] | None = None) -> None:
        self.size, self.named, self.codes = size, dict(named), {} if codes is None else codes
        self._known: dict[str, Any] = {}

    def __getitem__(self, column: Column) -> Array:
        value = self.value(column)
        return value if np.ndim(value) else np.full(self.size, value)

    def value(self, column: Column) -> Any:
        if column.op in LEAVES:
            return self.named[column.inputs[0]]
        if column.key not in self._known:
            with np.errstate(all="ignore"):  # an infinite value is found in the sums, and reported there
                self._known[column.key] = self._worked_out(column.op, column.inputs)
        return self._known[column.key]

    def holds(self, condition: Column) -> Array:
        truth = self._truth(condition)
        return truth if np.ndim(truth) else np.full(self.size, truth)

    def rows(self, chosen: Array) -> Block:
        """By their places."""
        named = {name: one.take(chosen) if np.ndim(one) else one for name, one in self.named.items()}
        return Block(len(chosen), named, self.codes)

    def only(self, condition: Column) -> Block:
        holds = self.holds(condition)
        return self if holds.all() else self.rows(np.flatnonzero(holds))

    def _truth(self, column: Column) -> Any:
        value = np.asarray(self.value(column))
        return value if value.dtype == bool else np.abs(value) > 0

    def _number(self, column: Column) -> Any:
        """NumPy would add booleans as `or`, and let small whole numbers wrap round."""
        value = np.asarray(self.value(column))
        return value if value.itemsize == 8 else value.astype(float)

    def _worked_out(self, op: str, inputs: tuple[Any, ...]) -> Any:
        if op in _ARITHMETIC:
            return reduce(_ARITHMETIC[op], map(self._number, inputs))
        if op in _COMPARISONS:
            return _COMPARISONS[op](*map(self.value, inputs))
        match op:
            case "constant":
                return self.codes[inputs[0]] if isinstance(inputs[0], str) else inputs[0]
            case "and" | "or":
                return _joined(*map(self._truth, inputs), settled_by=op == "or")
            case "not":
                return ~self._truth(inputs[0])
            case "first":
                return self._first(inputs[::2], inputs[1::2])
            case "where":
                return _either(self._truth(inputs[0]), *map(self.value, inputs[1:]))
            case "only":
                return _either(self._truth(inputs[0]), self._number(inputs[1]), np.nan)
        value, *others = map(self.value, inputs)
        match op:
            case "<>":
                return (value != others[0]) & _present(value)
            case "in":
                return (
                    reduce(operator.or_, (value == one for one in others))
                    if len(others) < 8
                    else np.isin(value, others)
                )
            case "present":
                return _present(value)
            case "finite":
                return np.isfinite(value)
            case "fill":
                return _either(_present(value), value, others[0])
            case "abs":
                return np.abs(value)
            case "floor":
                return np.floor(value)
            case "choice" if others[::2] == list(range(len(others) // 2)) and not any(map(np.ndim, others)):
                return np.array(others[1::2]).take(np.asarray(value, np.intp), mode="clip")
            case "choice":
                return np.select([value == key for key in others[::2]], others[1::2], np.nan)
            case "scrambled":
                return _scrambled(value, others[0])
        assert op == "without NaN"
        return value

    def _first(self, conditions: tuple[Column, ...], cases: tuple[int, ...]) -> Any:
        found: Any = np.int8(0)
        for condition, case in zip(reversed(conditions), reversed(cases), strict=True):
            found = _either(self._truth(condition), np.int8(case), found)
        return found


def _present(value: Any) -> Any:
    missing = np.asarray(value).dtype.kind == "f" and np.isnan(value)
    return ~missing if np.any(missing) else np.True_


def _joined(one: Any, other: Any, *, settled_by: bool) -> Any:
    for constant, rest in ((one, other), (other, one)):
        if not np.ndim(constant):
            return constant if constant == settled_by else rest
    return one | other if settled_by else one & other


def _either(condition: Any, value: Any, otherwise: Any) -> Any:
    """As `np.where`, which is slow on a condition that the processor cannot predict."""
    if not np.ndim(condition):
        return value if condition else otherwise
    kind = np.result_type(value, otherwise)
    value, otherwise = (np.asarray(one, kind).view(f"i{kind.itemsize}") for one in (value, otherwise))
    if not (otherwise.ndim or otherwise):
        return (value * condition.view(np.int8)).view(kind)
    return ((value ^ otherwise) * condition.view(np.int8) ^ otherwise).view(kind)


def _scrambled(value: Array, seed: int) -> Array:
    """As DuckDB's dialect does it, so that a seed gives whole-number ids the same splits here as in SQL."""
    bits = _mixed(_mixed(value.astype(np.int64)) ^ _mixed(np.array([seed])))
    return (bits >> np.uint64(33)).view(np.int64)


def _mixed(numbers: Array) -> Array:
    bits, half = numbers.view(np.uint64), np.uint64(32)
    for _ in range(2):
        bits = (bits ^ (bits >> half)) * np.uint64(0xD6E8FEB86659FD93)
    return np.asarray(bits ^ (bits >> half))
