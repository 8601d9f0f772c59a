"""Arithmetic on a unit's values, as data. Metrics and methods are written in it, and a unit table runs it.

What is known is worked out at once: `x * ONE` is `x`, and a value that is never missing is always `present`.
A condition is a column of 1 and 0.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

CONDITIONS = frozenset(
    {">", ">=", "=", "<>", "and", "or", "not", "present", "finite", "in", "given condition"}
)
LEAVES = frozenset({"name", "given", "given condition"})


class Column:
    __slots__ = ("inputs", "key", "may_miss", "op", "presence", "support")

    def __init__(self, op: str, *inputs: Any, may_miss: bool = False) -> None:
        self.op, self.inputs, self.may_miss = op, inputs, may_miss
        self.key: str = f"{op}{inputs}"
        # The condition, of the form `a = b`, outside which it is 0. Products with another b's need no sum.
        self.support: Column | None = self if op == "=" else None
        # What a large constant in this column comes multiplied by, and so what a shift must be.
        self.presence: Column | None = None

    def __repr__(self) -> str:
        return self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column) and self.key == other.key

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def yes_no(self) -> bool:
        if self.op == "where":
            return bool(self.inputs[1].yes_no and self.inputs[2].yes_no)
        return self.op in CONDITIONS or self in (ZERO, ONE)

    def __add__(self, other: Operand) -> Column:
        other = _column(other)
        return self if other == ZERO else other if self == ZERO else _combined("+", self, other)

    def __sub__(self, other: Operand) -> Column:
        return self if _column(other) == ZERO else _combined("-", self, _column(other))

    def __mul__(self, other: Operand) -> Column:
        other = _column(other)
        if ZERO in (self, other):
            return ZERO
        return self if other == ONE else other if self == ONE else _combined("*", self, other)

    def __truediv__(self, other: Operand) -> Column:
        """0 where the divisor is."""
        other = _column(other)
        if ZERO in (self, other):
            return ZERO
        return self if other == ONE else where(other.differs(0), _combined("/", self, other))

    def __mod__(self, other: int) -> Column:
        return _combined("%", self, constant(other))

    def __abs__(self) -> Column:
        return self if self == ZERO else Column("abs", self, may_miss=self.may_miss)

    def floor(self) -> Column:
        return Column("floor", self, may_miss=self.may_miss)

    def scrambled(self, seed: int) -> Column:
        """A whole number in [0, 2³¹) that looks random."""
        return Column("scrambled", self, constant(seed))

    def __gt__(self, other: Operand) -> Column:
        other = _column(other)
        if self.is_constant and other.is_constant:
            return constant(int(self.inputs[0] > other.inputs[0]))
        return Column(">", self, other)

    def __lt__(self, other: Operand) -> Column:
        return _column(other) > self

    def __ge__(self, other: Operand) -> Column:
        return Column(">=", self, _column(other))

    def equals(self, other: Operand | str) -> Column:
        return Column("=", self, _column(other))

    def differs(self, other: Operand) -> Column:
        other = _column(other)
        return (
            constant(int(self != other))
            if self.is_constant and other.is_constant
            else Column("<>", self, other)
        )

    def is_in(self, values: Iterable[int]) -> Column:
        return Column("in", self, *map(constant, values))

    def __and__(self, other: Column) -> Column:
        return self * other if self.is_constant or other.is_constant else Column("and", self, other)

    def __or__(self, other: Column) -> Column:
        return self + other if ZERO in (self, other) else Column("or", self, other)

    def __invert__(self) -> Column:
        return constant(1 - self.inputs[0]) if self.is_constant else Column("not", self)

    def present(self) -> Column:
        if self.op == "only":
            return where(self.inputs[0], self.inputs[1].present())
        return Column("present", self) if self.may_miss else ONE

    def finite(self) -> Column:
        return ONE if self.is_constant else Column("finite", self)

    def filled(self, value: float | str = 0) -> Column:
        if self.op == "only":
            return where(self.inputs[0], self.inputs[1].filled(value), constant(value))
        return Column("fill", self, constant(value)) if self.may_miss else self

    def only(self, condition: Column) -> Column:
        """Missing where the condition fails."""
        if self.op == "only":
            return Column("only", condition & self.inputs[0], self.inputs[1], may_miss=True)
        return self if condition == ONE else Column("only", condition, self, may_miss=True)

    def given(self, condition: Column) -> Column:
        """0 where the condition fails."""
        if condition in (self.support, ONE):
            return self
        column = where(condition, self)
        return column if self.yes_no else column.scaled_by((self.presence or ONE).given(condition))

    def scaled_by(self, presence: Column) -> Column:
        """The same column, knowing its `presence`."""
        column = Column(self.op, *self.inputs, may_miss=self.may_miss)
        column.support, column.presence = self.support, presence
        return column

    def renamed(self, names: dict[str, str]) -> Column:
        if self.op == "name":
            return named(names.get(self.inputs[0], self.inputs[0]), may_miss=self.may_miss)
        inputs = (one.renamed(names) if isinstance(one, Column) else one for one in self.inputs)
        return Column(self.op, *inputs, may_miss=self.may_miss)


Operand = Column | float
Pair = tuple[Column, Column]  # a numerator and a denominator


def constant(value: float | str) -> Column:
    return Column(
        "constant", int(value) if value in (0, 1) else value if isinstance(value, int | str) else float(value)
    )


def named(name: str, *, may_miss: bool = False) -> Column:
    return Column("name", name, may_miss=may_miss)


def _column(value: Operand | str) -> Column:
    return value if isinstance(value, Column) else constant(value)


def _combined(op: str, one: Column, other: Column) -> Column:
    column = Column(op, one, other, may_miss=one.may_miss or other.may_miss)
    if op == "*" or one.support == other.support:
        column.support = one.support or other.support
    return column


ZERO, ONE = constant(0), constant(1)
NOTHING = ZERO.only(ZERO)  # missing in every row
TRIGGERED, UNTRIGGERED = named("triggered").equals(1), named("triggered").equals(0)


def where(condition: Column, value: Operand, otherwise: Operand = 0) -> Column:
    value, otherwise = _column(value), _column(otherwise)
    if condition.is_constant or value == otherwise:
        return value if condition == ONE else otherwise
    if (value, otherwise) == (ONE, ZERO):
        return condition
    column = Column("where", condition, value, otherwise, may_miss=value.may_miss or otherwise.may_miss)
    if otherwise == ZERO:
        column.support = condition.support or value.support
    return column


def total(columns: Iterable[Column]) -> Column:
    terms = [column for column in columns if column != ZERO]
    if len(terms) < 2:
        return terms[0] if terms else ZERO
    return Column("+", *terms, may_miss=any(term.may_miss for term in terms))


def extreme(op: str, *columns: Operand) -> Column:
    """The "max" or "min" of those that are present."""
    inputs = list(map(_column, columns))
    return (
        inputs[0] if len(inputs) == 1 else Column(op, *inputs, may_miss=all(one.may_miss for one in inputs))
    )


def linear(slopes: Iterable[float], columns: Iterable[Column], level: float) -> Column:
    return total(column * slope for slope, column in zip(slopes, columns, strict=True)) + level


def choice(column: Column, values: Iterable[int | str], results: Sequence[Column]) -> Column:
    """The result that stands in the place of the column's value."""
    if len(set(results)) == 1:
        return results[0]
    cases = (one for pair in zip(map(constant, values), results, strict=True) for one in pair)
    return Column("choice", column, *cases)


def first_of[Case: IntEnum](cases: dict[Case, Column]) -> Column:
    """The number of the first condition that holds, or 0."""
    possible = [one for case, condition in cases.items() if condition != ZERO for one in (condition, case)]
    return Column("first", *possible) if possible else ZERO


@lru_cache(maxsize=4_096)
def leaves(column: Column) -> frozenset[Column]:
    """The named columns and users' expressions that it is made of."""
    if column.op in LEAVES:
        return frozenset([column])
    return frozenset(*leaves(one) for one in column.inputs if isinstance(one, Column))


def names_in(columns: Iterable[Column]) -> list[str]:
    return sorted({leaf.inputs[0] for column in columns for leaf in leaves(column)})
