"""Known answers for the SQL that we rely on, from inline values. They read none of the user's tables."""

import math
import uuid
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import flag, grouped, nested, select, when
from undilute.errors import UndiluteError
from undilute.spec import values

ZONE = "America/St_Johns"  # 3½ hours behind UTC, and 2½ in summer
_WINTER = 1_769_916_600_000_000  # its midnight on 1 February 2026
_SUMMER = 1_782_873_000_000_000  # and on 1 July
_AWKWARD = 'it\'s \\ 100% ${a} {b} -- `値`\n"x"'


class Known(NamedTuple):
    about: str
    sql: str  # one value
    answer: float | str | None


def check_briefly(engine: Engine) -> None:
    """All in one query."""
    known = list(answers(engine))
    try:
        [row] = engine.fetch("SELECT " + ",\n".join(f"{one.sql} AS a{i}" for i, one in enumerate(known)))
    except UndiluteError as error:
        raise UndiluteError(f"{error} `undilute check-engine` tells which SQL it refuses.") from None
    _refuse([wrong for one, found in zip(known, row, strict=True) if (wrong := _mismatch(one, found))])


def check(engine: Engine) -> list[str]:
    """One by one, so that each failure has a name. It returns what was checked."""
    known, failures = list(answers(engine)), []
    engine.fetch("SELECT 1")
    for one in known:
        try:
            failures.append(_mismatch(one, engine.fetch(f"SELECT {one.sql} AS answer")[0][0]))
        except UndiluteError as error:
            failures.append(f"{one.about}: {error}")
    _refuse(list(filter(None, failures)))
    return [one.about for one in known]


def _mismatch(known: Known, found: object) -> str | None:
    if isinstance(known.answer, float) and isinstance(found, float):
        right = math.isclose(found, known.answer, rel_tol=1e-14)
    else:
        right = found == known.answer
    return None if right else f"{known.about} gave {found!r}, not {known.answer!r}."


def _refuse(failures: list[str]) -> None:
    if failures:
        raise UndiluteError(
            f"This engine fails known answers, so its numbers cannot be trusted: {' '.join(failures)}"
        )


def answers(engine: Engine) -> Iterator[Known]:
    for some in (_numbers, _text, _times, _rows):
        yield from some(engine.dialect)
    if engine.keeps_zone:
        yield _day_of_a_moment(engine.dialect, engine.options.zone)


def _instant(dialect: Dialect, moment: int) -> str:
    return f"CAST('{values.local(moment, 'UTC').isoformat(' ')}' AS {dialect.instant})"


def _day_of_a_moment(dialect: Dialect, zone: str) -> Known:
    midnight = values.instant(day := date(2020, 2, 1), zone)
    moments = (dialect.in_zone(_instant(dialect, one), zone) for one in (midnight - 1, midnight))
    return Known("the day of a moment", " * 10 + ".join(dialect.days_since(day, one) for one in moments), -10)


def _numbers(dialect: Dialect) -> Iterator[Known]:
    number, double = dialect.number, dialect.as_double
    nan, infinity, null = double("'NaN'"), double(dialect.infinity), double("NULL")
    yield Known("division", f"{double('1')} / 3", 1 / 3)
    yield Known("a tiny constant", f"{number(1e-60)} / {number(3)}", 1e-60 / 3)
    yield Known("a product", f"{dialect.factor(number(0.1))} * {dialect.factor(number(-3))}", 0.1 * -3)
    yield Known("a yes as a number", double("1 < 2", "boolean"), 1.0)
    yield Known("a number as a yes", flag(dialect.as_boolean("2", "integer")), 1)
    yield Known("NaN as missing", dialect.without_nan(nan), None)
    yield Known("a number that is not NaN", dialect.without_nan(number(2.5)), 2.5)
    yield Known(
        "finite numbers",
        " + ".join(flag(dialect.finite(one)) for one in (nan, infinity, null, number(-2))),
        1,
    )
    yield Known("rounding down", f"CAST(FLOOR({number(-2.5)}) AS {dialect.bigint})", -3)
    yield Known(
        "short floats", " - ".join(flag(dialect.fits_32_bits(number(2**25 + one))) for one in (4, 1)), 1
    )
    yield Known("a long remainder", dialect.remainder(str(2**60 + 3), "1000"), (2**60 + 3) % 1000)
    yield Known("bits", dialect.bit_and("6", 3), 2)
    yield Known("the largest, past NULL", dialect.extreme("GREATEST", [null, number(-2), number(-3)]), -2.0)
    yield Known("the smallest, past NULL", dialect.extreme("LEAST", [number(2), null]), 2.0)
    yield Known("a choice", f"CASE 2 WHEN 1 THEN {number(1)} WHEN 2 THEN {number(0.5)} END", 0.5)
    yield Known("a choice of nothing", "CASE 'c' WHEN 'a' THEN 0 WHEN 'b' THEN 1 END", None)
    yield Known("an unknown condition", flag(f"NOT ({null} > 0)"), 0)


def _text(dialect: Dialect) -> Iterator[Known]:
    text = dialect.literal
    yield Known("awkward text", text(_AWKWARD), _AWKWARD)
    yield Known("letter case", flag("'a' = 'A'"), 0)
    yield Known("a whole float as a label", dialect.as_text(dialect.number(7), "float"), "7")
    yield Known("a fraction as a label", dialect.as_text(dialect.number(1.5), "float"), "1.5")
    yield Known("a yes as a label", dialect.as_text("TRUE", "boolean"), "true")
    yield Known("a blank label", dialect.as_text("' '", "text"), None)
    yield Known("an id that ends in .0", dialect.without_point_zero("'120.0'"), "120")
    yield Known("digits", " - ".join(flag(dialect.made_of(one, "012")) for one in ("'201'", "'2a1'")), 1)
    ids = f"'id {uuid.UUID(int=2**100)}'", "'0-1-2-3-4'"
    yield Known("a UUID", " - ".join(flag(dialect.holds_uuid(one)) for one in ids), 1)
    long_id = "9" * 30
    yield Known(
        "a padded id", f"CAST(CAST('00{long_id}' AS {dialect.long_number}) AS {dialect.string})", long_id
    )
    name = dialect.quote("a b")
    yield Known("a quoted name", f"(SELECT {name} FROM {nested(f'SELECT 3 AS {name}', 'named')})", 3)


def _times(dialect: Dialect) -> Iterator[Known]:
    def local(moment: int) -> str:
        return dialect.local_time(f"CAST({moment} AS {dialect.bigint})", ZONE)

    for season, day, midnight in (
        ("winter", date(2026, 2, 1), _WINTER),
        ("summer", date(2026, 7, 1), _SUMMER),
    ):
        typed = f"CAST({dialect.day(day)} AS DATE)"
        yield Known(f"a date in {season}", dialect.microseconds(typed, "date", ZONE), midnight)
        days = (dialect.days_since(day, local(moment)) for moment in (midnight - 1, midnight))
        yield Known(f"the turn of a day in {season}", " * 10 + ".join(days), -10)
    yield Known(
        "a moment", dialect.microseconds(_instant(dialect, _WINTER + 1), "instant", ZONE), _WINTER + 1
    )
    yield Known("a local time", dialect.microseconds(local(_WINTER + 1), "timestamp", ZONE), _WINTER + 1)
    yield Known("midnight", " - ".join(flag(dialect.is_midnight(local(_WINTER + one))) for one in (0, 1)), 1)
    tomorrow = dialect.microseconds(dialect.next_day(local(_WINTER - 1)), "date", ZONE)
    yield Known("the next day", tomorrow, _WINTER)
    yield Known("a time against a day", flag(f"{local(_SUMMER)} >= {dialect.day(date(2026, 6, 1))}"), 1)


def _rows(dialect: Dialect) -> Iterator[Known]:
    listed = [[key, dialect.number(value)] for key, value in (("1", 4), ("1", 1), ("2", 2), ("4", 8))]
    rows, others = nested(dialect.rows(["k", "v"], listed), "some"), nested("SELECT 1 AS j, 5 AS w", "others")

    def over(value: str, columns: dict[str, str]) -> str:
        return f"(SELECT {value} FROM {nested(select(columns, rows), 'inner')})"

    yield Known("sums", f"(SELECT SUM(v * v) FROM {rows})", 85.0)
    yield Known("a sum of nothing", f"(SELECT SUM({when('k > 9', 'v')}) FROM {rows})", None)
    yield Known("counts", f"(SELECT COUNT({when('k > 1', '1')}) * 10 + COUNT(DISTINCT k) FROM {rows})", 23)
    yield Known(
        "an outer join", f"(SELECT COUNT(w) * 10 + COUNT(*) FROM {rows} LEFT JOIN {others} ON k = j)", 24
    )
    shadowed = grouped({"k": when("k > 1", "k")}, {"v": "MIN(v)", "gap": "MAX(v) - MIN(v)"}, rows)
    yield Known("an alias that is also a column", f"(SELECT SUM(gap) FROM {nested(shadowed, 'groups')})", 3.0)
    yield Known("a union of bits", f"(SELECT {dialect.bit_or}(k) FROM {rows})", 7)
    yield Known("row numbers", over("COUNT(DISTINCT n)", {"n": dialect.row_id()}), 4)
    window = f"PARTITION BY {dialect.partition(dialect.as_double('k'))} ORDER BY v"
    following = {"n": dialect.following("v", window)}
    yield Known("the next row", over("SUM(COALESCE(n, 100))", following), 304.0)
    yield Known(
        "a running sum", over("SUM(n)", {"n": f"SUM(v) OVER ({window} ROWS UNBOUNDED PRECEDING)"}), 16.0
    )
    last = {"v": "v", "n": f"row_number() OVER (ORDER BY {when('k > 1', 'k')} NULLS LAST, v DESC)"}
    yield Known("NULLs last", over("SUM(v * n)", last), 34.0)
    yield Known("a series", f"(SELECT COUNT(*) FROM {dialect.series(11)})", 11)
    halves = {
        "low": f"{dialect.remainder(dialect.scramble('n', 1), '2')}",
        "high": flag(f"{dialect.scramble('n', 2)} >= {2**30}"),
    }
    numbered = nested(select({"n": dialect.row_id()}, dialect.series(400)), "numbered")
    cells = nested(grouped(halves, {"size": "COUNT(*)"}, numbered), "cells")
    yield Known("random halves", f"(SELECT SUM({flag('size BETWEEN 60 AND 140')}) FROM {cells})", 4)
