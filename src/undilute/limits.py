"""Sizes past which input is refused. Each is above what a real experiment brings."""

from undilute.errors import UndiluteError

VARIANTS = 100
PHASES = 50
METRICS = 500
SOURCES = 100
INCLUDES = 100
SUMMARY_ROWS = 1_000_000
SEGMENTS = 50
COVARIATES = 50
STRATA = 500
STEPS = 20
TOTAL_UNITS = 2_000_000_000
LEVELS = 10_000
DAYS = 731
SPLITS = 100_000
LINE_BYTES = 2_000_000  # of a CSV, as DuckDB has it
SPEC_BYTES = 1_000_000
EXPRESSION_CHARACTERS = 20_000
EXPRESSION_DEPTH = 200
BRACKETS = 30
RANKERS = 20


def at_most(limit: int, count: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise UndiluteError(f"Too many {what}: the limit is {limit:,}. {advice}".strip())
