"""Which cast turns a column of text into numbers, booleans or times.

A reading is used only if it fits every value. Where two fit and disagree, the user has to choose.
"""

import re
from dataclasses import dataclass

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.engines.sql import when
from undilute.errors import UndiluteError
from undilute.sources.files import TextFile
from undilute.sources.tables import Needs, Role, Table, twin
from undilute.spec.models import Source

DOUBT, ALWAYS = "undilute_doubt", "true"
_SQL = Dialect()
_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', 'none', 'nat', '<na>', '\\n')"
_GAPS = "('NA', 'NaN', 'nan', '<NA>', '#N/A')"
# More digits than a double holds, as in 1000007919.1700000011: an id, which a number would merge with others.
_LONG_ID = "'-?([0-9]{16,}|[0-9]{9,}[.][0-9]{7,}[1-9][0-9]*)'"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_NAMED_MONTHS = ("%d/%b/%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%Y/%b/%d")


@dataclass
class Reading:
    """A cast for each column that needs one, and the conditions that were looked for and that no row met."""

    casts: dict[str, str]
    unseen: list[str]

    def select(self, columns: list[str], source: str, *, flagged: bool = False) -> str:
        """`flagged` adds the column DOUBT, true in a row that would have led to other casts."""
        read = {name: f"undilute_{place}" for place, name in enumerate(self.casts)}
        names = dict.fromkeys([*columns, *self.casts])
        listed = [f"{read.get(name, _SQL.quote(name))} AS {_SQL.quote(name)}" for name in names]
        if flagged:
            doubt = " OR ".join(["false", *self.unseen])
            for name, cast in self.casts.items():  # or DuckDB would cast twice
                doubt = doubt.replace(cast, read[name])
            listed.append(f"{doubt} AS {DOUBT}")
        casts = "".join(f", {cast} AS {read[name]}" for name, cast in self.casts.items())
        return f"SELECT {', '.join(listed)} FROM (SELECT *{casts} FROM {source})"


def read(engine: Engine, table: Table, source: Source, needs: Needs, file: TextFile | None = None) -> Reading:
    """A column takes its first use's reading, and gets a twin for each use that reads it otherwise."""
    found, unseen = dict[str, str](), list[str]()
    for name, role in needs.uses:
        if table.columns[name] != "text":
            continue
        raw = _SQL.quote(name)
        try:
            cast = _TextColumn(engine, table, name, source, file, unseen).read_as(role)
        except UndiluteError:
            if not (needs.lenient and role == "value"):
                raise
            cast = raw
        if found.setdefault(name, cast) != cast:
            found[twin(name, role)] = f"NULLIF(TRIM({raw}), '')" if file and cast == raw else cast
    return Reading({name: cast for name, cast in found.items() if cast != _SQL.quote(name)}, unseen)


@dataclass(frozen=True)
class _TextColumn:
    engine: Engine
    table: Table
    name: str
    source: Source
    file: TextFile | None
    unseen: list[str]

    @property
    def sql(self) -> str:
        return _SQL.quote(self.name) if self.file else f"TRIM(CAST({_SQL.quote(self.name)} AS VARCHAR))"

    def _first(self, condition: str) -> str | None:
        """A value that meets the condition. The scan stops at the first."""
        rows = self.engine.fetch(f"SELECT {self.sql} FROM {self.table.sql} WHERE {condition} LIMIT 1")
        if not rows:
            self.unseen.append(f"({condition})")
        return rows[0][0] if rows else None

    def _example(self, condition: str) -> str | None:
        """The same, but not a missing value."""
        return self._first(when(condition, f"lower({self.sql}) NOT IN {_MISSING}", "false"))

    def _holds_na(self) -> bool:
        return self._first(f"{self.sql} = 'NA'") is not None

    def _fitting(self, reading: str) -> str | None:
        return reading if self._example(f"{reading} IS NULL") is None else None

    def _only(self, readings: list[str], question: str) -> str | None:
        fitting = [reading for reading in readings if self._fitting(reading)]
        if len(fitting) > 1 and (value := self._example(f"{fitting[0]} <> {fitting[1]}")):
            raise UndiluteError(
                f"{self._place(value)}: {value!r} in column {self.name!r} is ambiguous. {question}"
            )
        return fitting[0] if fitting else None

    def _place(self, value: str) -> str:
        return self.file.locate(self.engine, self.name, value) if self.file else self.table.name

    def read_as(self, role: Role) -> str:
        if role == "time":
            return self.time() or self.epoch() or self.refuse("a date", "`date_format`")
        if role == "number":
            return self.whole() or self.number() or self.boolean() or self.refuse("a number")
        if role == "text" or not self.file:  # text that came with its type is otherwise taken at its word
            return _SQL.quote(self.name)
        return self.label() if role == "label" else self.value()

    def whole(self) -> str | None:
        """Only if nothing is lost: 007 and 1.5 are not whole numbers."""
        cast = f"TRY_CAST({self.sql} AS BIGINT)"
        return None if self._example(f"CAST({cast} AS VARCHAR) IS DISTINCT FROM {self.sql}") else cast

    def label(self) -> str:
        """Labels and ids are text. Whole numbers say the same and join faster."""
        text = _SQL.without_point_zero(self.sql)
        cast = f"TRY_CAST({text} AS BIGINT)"
        # Among whole numbers, NA is R's or pandas's gap. Alone, it is Namibia.
        changed = f"CAST({cast} AS VARCHAR) IS DISTINCT FROM {text} AND {self.sql} NOT IN {_GAPS}"
        if self._first(changed) is None and (self._first(f"{cast} IS NOT NULL") or not self._holds_na()):
            return cast
        if rounded := self._example(
            f"{self.sql} ILIKE '_%e+1_' AND TRY_CAST({self.sql} AS DOUBLE) IS NOT NULL"
        ):
            raise UndiluteError(
                f"{self._place(rounded)}: {rounded!r} in column {self.name!r} has lost its last digits, "
                "as long ids do in a spreadsheet. Export the column as text."
            )
        return self.sql

    def _decimal(self, point: str) -> str:
        """A number with this decimal mark, and perhaps the other mark or a space between thousands."""
        thousands = "[, ']" if point == "." else "[. ']"
        text = f"translate({self.sql}, '−\u00a0\u202f', '-  ')"
        grouped = _SQL.literal(f"[-+]?[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+([{point}][0-9]*)?")
        bare = when(
            f"regexp_full_match({text}, {grouped})",
            f"regexp_replace({text}, {_SQL.literal(thousands)}, '', 'g')",
            text,
        )
        return f"TRY_CAST({bare if point == '.' else f'''translate({bare}, ',.', '.x')'''} AS DOUBLE)"

    def number(self) -> str | None:
        if self.source.decimal == ",":  # `compare` may have one setting for two files, and a log has points
            return self._fitting(self._decimal(",")) or self._fitting(f"TRY_CAST({self.sql} AS DOUBLE)")
        # Among semicolons, 1.234 may well be a thousand and more.
        plain_is_clear = self.source.decimal == "." or not (self.file and self.file.delimiter == ";")
        if plain_is_clear and (plain := self._fitting(f"TRY_CAST({self.sql} AS DOUBLE)")):
            return plain
        readings = [self._decimal(point) for point in self.source.decimal or ".,"]
        return self._only(readings, 'Set the source\'s `decimal` to "." or ",".')

    def boolean(self) -> str | None:
        return self._fitting(f"TRY_CAST({self.sql} AS BOOLEAN)")

    def epoch(self) -> str | None:
        return self.whole() or self._fitting(f"TRY_CAST({self.sql} AS DOUBLE)")

    def _iso(self, kind: str) -> str:
        """The guard keeps 03/04/26 from being the year 3. Snowflake leaves a space before the offset."""
        text = (
            rf"regexp_replace({self.sql}, ' ([-+][0-9:]+|Z)$', '\1')" if kind == "TIMESTAMPTZ" else self.sql
        )
        return when(f"{self.sql} LIKE '____-%'", f"TRY_CAST({text} AS {kind})")

    def _spelled(self, *days: str) -> str:
        formats = ", ".join(_SQL.literal(day + clock) for day in days for clock in _CLOCKS)
        text = rf"regexp_replace({self.sql}, '^(\w+)[.-](\w+)[.-](\w+)', '\1/\2/\3')"
        return f"try_strptime({text}, [{formats}])"

    def time(self) -> str | None:
        if given := self.source.date_format:
            formats = ", ".join(_SQL.literal(given + clock) for clock in ([""] if ":" in given else _CLOCKS))
            if found := self._fitting(f"try_strptime({self.sql}, [{formats}])"):
                return found
        # Reading with a zone is slow, and needed only if some value has one.
        zoned = self._example(f"regexp_matches({self.sql}, ':[0-9.]+ ?[-+A-Za-z]')")
        if zoned and (value := self._example(f"{self.sql} SIMILAR TO '.* [ABCIS]ST'")):
            raise UndiluteError(
                f"{self._place(value)}: the zone of {value!r} is ambiguous, since several countries use "
                "those letters. Write an offset like +01:00, or leave the zone out and set `timezone`."
            )
        if (found := self._fitting(self._iso("TIMESTAMPTZ" if zoned else "TIMESTAMP"))) or given:
            return found
        year_first = when(f"{self.sql} SIMILAR TO '[0-9]{{4}}.*'", self._spelled("%Y/%m/%d", "%Y/%b/%d"))
        question = 'Set the source\'s `date_format`, like "%d/%m/%Y" or "%m/%d/%Y".'
        return self._only(
            [
                f"COALESCE({year_first}, "
                f"{self._spelled(f'{order}/%y', f'{order}/%Y', '%d/%b/%y', *_NAMED_MONTHS)})"
                for order in ("%d/%m", "%m/%d")
            ],
            question,
        )

    def value(self) -> str:
        """Whatever type fits. Codes with leading zeros stay text."""
        first = self._example("true")
        if first is None:
            return f"TRY_CAST({self.sql} AS DOUBLE)" if not self._holds_na() else self.sql
        if found := self.whole():
            return found
        if not any(character.isdigit() for character in first):
            long_enough = self._example(f"length({self.sql}) > 1")  # t, f, y and n may be labels
            return (self.boolean() if long_enough else None) or self.sql
        if self._example(f"{self.sql} SIMILAR TO '0[0-9]+' OR {self.sql} SIMILAR TO {_LONG_ID}"):
            return self.sql
        return self.number() or self.time() or self._text_unless_numbers()

    def _text_unless_numbers(self) -> str:
        """A column of numbers with a few typing errors is not a column of labels."""
        numeric = f"COALESCE({self._decimal('.')}, {self._decimal(',')})"
        if self._example(f"{numeric} IS NOT NULL") is None:
            return self.sql
        self.unseen.append(ALWAYS)  # a share takes every row to know
        [(share,)] = self.engine.fetch(
            f"SELECT COUNT({numeric}) / COUNT(*) FROM {self.table.sql} WHERE lower({self.sql}) NOT IN "
            f"{_MISSING}"
        )
        [(levels,)] = self.engine.fetch(f"SELECT approx_count_distinct({self.sql}) FROM {self.table.sql}")
        return self.refuse("a number") if share > 0.9 and levels > 30 else self.sql

    def refuse(self, wanted: str, key: str = "`decimal`") -> str:
        if wanted == "a number":
            readings = [self._decimal("."), self._decimal(",")]
        else:
            readings = [self._iso("TIMESTAMPTZ"), self._spelled("%d/%m/%Y"), self._spelled("%m/%d/%Y")]
        # Blame the first value that the best reading cannot take.
        counts = ", ".join(f"COUNT({reading})" for reading in readings)
        [fitted] = self.engine.fetch(f"SELECT {counts} FROM {self.table.sql}")
        value = self._example(f"{readings[fitted.index(max(fitted))]} IS NULL") or self._example("true") or ""
        advice = f"Correct the value or, if the whole column is spelled so, set the source's {key}."
        if wanted == "a number" and re.search(r"[$€£¥%]", value):
            advice = "Save the numbers without their currency or percent sign."
        raise UndiluteError(
            f"{self._place(value)}: {value!r} in column {self.name!r} is not {wanted}. {advice}"
        )
