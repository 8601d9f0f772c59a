"""BigQuery, through Google's client. It is tested only on a stand-in, so known answers run first."""

import math
from contextlib import suppress
from datetime import date
from typing import Any

from undilute.engines.base import Row
from undilute.engines.dialect import Dialect, extreme_of_present, with_backslashes
from undilute.engines.remote import Remote, parts_of
from undilute.engines.sql import when
from undilute.errors import UndiluteError, extra
from undilute.sources.tables import ColumnType

_TYPES: dict[str, ColumnType] = {
    **dict.fromkeys(("INTEGER", "INT64"), "integer"),
    **dict.fromkeys(("FLOAT", "FLOAT64", "NUMERIC", "BIGNUMERIC"), "float"),
    **dict.fromkeys(("BOOLEAN", "BOOL"), "boolean"),
    "STRING": "text",
    "DATE": "date",
    "DATETIME": "timestamp",
    "TIMESTAMP": "instant",
}


class BigQueryDialect(Dialect):
    name = "bigquery"
    double = "FLOAT64"
    integer = bigint = "INT64"
    string = "STRING"
    timestamp = "DATETIME"
    long_number = "BIGNUMERIC"
    infinity = "'inf'"
    has_quantiles = False
    instant = "TIMESTAMP"
    _first_group = r"'\\1'"

    def quote(self, name: str) -> str:
        return with_backslashes(self.stored(name), "`")

    def stored(self, name: str) -> str:
        """No column's name may hold a dot, not even one of ours that stands for a nested field."""
        return name.replace(".", "__")

    def qualified(self, name: str) -> str:
        return with_backslashes(name, "`")

    def _quoted(self, text: str) -> str:
        return with_backslashes(text).replace("\n", r"\n").replace("\r", r"\r")

    def rows(self, names: list[str], rows: list[list[str]]) -> str:
        structs = (", ".join(map("{} AS {}".format, row, names, strict=True)) for row in rows)
        return f"SELECT * FROM UNNEST([{', '.join(f'STRUCT({one})' for one in structs)}])"

    def series(self, rows: int) -> str:
        """An array holds about a million values at most."""
        side = f"UNNEST(GENERATE_ARRAY(0, {(width := math.isqrt(rows) + 1) - 1}))"
        return f"{side} AS _high CROSS JOIN {side} AS _low WHERE _high * {width} + _low < {rows}"

    def without_nan(self, sql: str) -> str:
        return when(f"NOT IS_NAN({sql})", sql)

    def remainder(self, sql: str, divisor: str) -> str:
        return f"MOD({sql}, {divisor})"

    def extreme(self, function: str, values: list[str]) -> str:
        return extreme_of_present(function, values)

    def scramble(self, sql: str, seed: int) -> str:
        return f"(FARM_FINGERPRINT(CONCAT('{seed}:', CAST({sql} AS STRING))) & 2147483647)"

    def microseconds(self, sql: str, kind: ColumnType, zone: str) -> str:
        return f"UNIX_MICROS({sql if kind == 'instant' else f'TIMESTAMP({sql}, {self.literal(zone)})'})"

    def local_time(self, microseconds: str, zone: str) -> str:
        return f"DATETIME(TIMESTAMP_MICROS({microseconds}), {self.literal(zone)})"

    def day(self, day: date) -> str:
        """Text takes the type of whichever column it meets."""
        return self.literal(day.isoformat())

    def next_day(self, sql: str) -> str:
        return f"DATE_ADD(CAST({sql} AS DATE), INTERVAL 1 DAY)"

    def days_since(self, day: date, local_time: str) -> str:
        return f"DATE_DIFF(CAST({local_time} AS DATE), DATE {self.day(day)}, DAY)"

    def partition(self, sql: str) -> str:
        """It refuses to partition by a float."""
        return f"FORMAT('%T', {sql})"


class BigQuery(Remote):
    title, dialect, is_proven = "BigQuery", BigQueryDialect(), False
    _temporary = "TEMP TABLE"
    _session: str | None = None  # which holds the temporary tables
    _location: str | None = None

    def _connected(self, url: str) -> Any:
        library, (parts, names, options) = extra("google.cloud.bigquery", "bigquery"), parts_of(url)
        client = library.Client(project=parts.netloc or None, location=options.pop("location", None))
        self._cleanup.callback(client.close)
        dataset = {"default_dataset": f"{client.project}.{names[0]}"} if names else {}
        client.default_query_job_config = library.QueryJobConfig(**dataset, **options)
        return client

    def _job(self, sql: str, **settings: Any) -> Any:
        library = extra("google.cloud.bigquery", "bigquery")
        properties = {"time_zone": self.options.zone} | (
            {"session_id": self._session} if self._session else {}
        )
        listed = [library.ConnectionProperty(*pair) for pair in properties.items()]
        config = library.QueryJobConfig(connection_properties=listed, use_legacy_sql=False, **settings)
        return self.client.query(sql, job_config=config, location=self._location)

    def _rows(self, job: Any) -> list[Row]:
        try:
            return [tuple(row) for row in job.result()]
        except KeyboardInterrupt:
            with suppress(Exception):
                job.cancel()
            raise

    def _execute(self, sql: str) -> list[Row]:
        return self._rows(self._job(sql))

    def _said(self, error: Exception) -> str:
        return next((one["message"] for one in getattr(error, "errors", ()) if "message" in one), str(error))

    def _create(self, name: str, sql: str) -> None:
        if self._session is None:
            with self._explained():
                self._begin_session(self._job(sql, dry_run=True).location)
        super()._create(name, sql)

    def _begin_session(self, location: str | None) -> None:
        """A session stays where it began, so it must begin where the data is."""
        self._location = location
        self._rows(job := self._job("SELECT 1", create_session=True))
        self._session = job.session_info.session_id
        self._cleanup.callback(self._end_session)

    def _end_session(self) -> None:
        with suppress(UndiluteError):  # it ends by itself after a day
            self._run("CALL BQ.ABORT_SESSION()")

    def _drop(self, name: str) -> None:
        """It goes with the session."""

    def describe(self, sql: str) -> dict[str, ColumnType]:
        with self._explained():
            fields = self._job(f"SELECT * FROM (\n{sql}\n) WHERE FALSE LIMIT 0", dry_run=True).schema
        return {one.name: _type(one) for one in fields}


def _type(field: Any) -> ColumnType:
    if field.mode == "REPEATED":
        return "other"
    return "integer" if field.precision and not field.scale else _TYPES.get(field.field_type, "other")
