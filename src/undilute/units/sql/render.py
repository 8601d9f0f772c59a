"""Columns and tallies as SQL."""

from enum import IntEnum
from functools import lru_cache

from undilute.columns import CONDITIONS, Column
from undilute.engines.dialect import Dialect
from undilute.engines.sql import flag, when
from undilute.metrics.kind import Tally

_FUNCTIONS = {"abs": "ABS", "floor": "FLOOR", "fill": "COALESCE"}


@lru_cache(maxsize=4_096)
def value(column: Column, dialect: Dialect) -> str:
    op, inputs = column.op, column.inputs
    if op in CONDITIONS:
        return flag(condition(column, dialect))
    if op in ("name", "given", "constant"):
        return dialect.constant(inputs[0]) if column.is_constant else str(inputs[0])
    if op in ("where", "only"):
        return when(condition(inputs[0], dialect), *(value(one, dialect) for one in inputs[1:]))
    if op == "first":
        conditions = (condition(one, dialect) for one in inputs[::2])
        return first_reason(dict(zip(inputs[1::2], conditions, strict=True)))
    first, *others = (value(one, dialect) for one in inputs)
    if op == "choice":
        cases = (f"WHEN {key} THEN {result}" for key, result in zip(others[::2], others[1::2], strict=True))
        return f"CASE {first} {' '.join(cases)} END"
    if op == "without NaN":
        return dialect.without_nan(first)
    if op == "scrambled":
        return dialect.scramble(first, int(others[0]))
    if op in ("max", "min"):
        return dialect.extreme("GREATEST" if op == "max" else "LEAST", [first, *others])
    if op == "%":
        return dialect.remainder(first, others[0])
    if op == "/":  # not of whole numbers
        return f"({dialect.as_double(first)} / {others[0]})"
    if op in _FUNCTIONS:
        return f"{_FUNCTIONS[op]}({', '.join([first, *others])})"
    return f"({f' {op} '.join([first, *others])})"


def condition(column: Column, dialect: Dialect) -> str:
    op, inputs = column.op, column.inputs
    if op == "given condition":
        return str(inputs[0])
    if op in ("and", "or"):
        return f"({f' {op.upper()} '.join(condition(one, dialect) for one in inputs)})"
    if column.is_constant:
        return "TRUE" if inputs[0] else "FALSE"
    if op == "not" and inputs[0].op == "present":
        return f"{value(inputs[0].inputs[0], dialect)} IS NULL"
    if op == "not":
        return f"{value(inputs[0], dialect)} = 0"
    if op not in CONDITIONS:
        return f"{value(column, dialect)} <> 0"
    first, *others = (value(one, dialect) for one in inputs)
    if op == "in":
        return f"{first} IN ({', '.join(others)})"
    if op in ("present", "finite"):
        return f"{first} IS NOT NULL" if op == "present" else dialect.finite(first)
    return f"{first} {op} {others[0]}"


def first_reason[Case: IntEnum](reasons: dict[Case, str]) -> str:
    """The number of the first condition that holds, or 0."""
    cases = (f"\n    WHEN {sql} THEN {int(one)} /* {one.name.lower()} */" for one, sql in reasons.items())
    return f"CASE{''.join(cases)}\n    ELSE 0 END" if reasons else "0"


def aggregate(tally: Tally, dialect: Dialect) -> str:
    return f"{tally.function.upper()}({value(tally.of, dialect)})"


def merging(tally: Tally) -> str:
    """The function that gives a tally from its values on some pieces."""
    return "SUM" if tally.adds else tally.function.upper()
