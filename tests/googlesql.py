"""A stand-in for BigQuery: Google's own client, whose requests ZetaSQL answers in process.

ZetaSQL is the reference for BigQuery's SQL. Jobs and sessions follow the REST API, as far as we use it.
"""

import ctypes
import re
import uuid
from datetime import date, timedelta
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import wasmtime
from google.api_core.exceptions import BadRequest
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery
from zetasql.core import ZetaSqlLocalService
from zetasql.core.exceptions import ServerError
from zetasql.types import LanguageOptions
from zetasql.wasi._pb2.zetasql.local_service import local_service_pb2 as service
from zetasql.wasi._pb2.zetasql.public import options_pb2, type_pb2

LOCATION = "EU"
TYPES = {
    type_pb2.TYPE_INT64: "INTEGER",
    type_pb2.TYPE_DOUBLE: "FLOAT",
    type_pb2.TYPE_BOOL: "BOOLEAN",
    type_pb2.TYPE_STRING: "STRING",
    type_pb2.TYPE_DATE: "DATE",
    type_pb2.TYPE_DATETIME: "DATETIME",
    type_pb2.TYPE_TIMESTAMP: "TIMESTAMP",
}


def kind_of(arrow):
    if pa.types.is_timestamp(arrow):
        return type_pb2.TYPE_TIMESTAMP if arrow.tz else type_pb2.TYPE_DATETIME
    kinds = {"int": type_pb2.TYPE_INT64, "bool": type_pb2.TYPE_BOOL, "string": type_pb2.TYPE_STRING}
    kinds["date"] = type_pb2.TYPE_DATE
    return next((kind for name, kind in kinds.items() if name in str(arrow)), type_pb2.TYPE_DOUBLE)


def put(cell, kind, value):
    if kind == type_pb2.TYPE_TIMESTAMP:
        cell.timestamp_value.FromDatetime(value)
    elif kind == type_pb2.TYPE_DATETIME:
        day = value.year << 9 | value.month << 5 | value.day
        cell.datetime_value.bit_field_datetime_seconds = (
            day << 17 | value.hour << 12 | value.minute << 6 | value.second
        )
        cell.datetime_value.nanos = 1000 * value.microsecond
    elif kind == type_pb2.TYPE_DATE:
        cell.date_value = (value - date(1970, 1, 1)).days
    else:
        setattr(cell, f"{type_pb2.TypeKind.Name(kind).removeprefix('TYPE_').lower()}_value", value)


def from_arrow(table):
    columns, content = {one.name: kind_of(one.type) for one in table.schema}, service.TableContent()
    for record in table.to_pylist():
        row = content.table_data.row.add()
        for kind, value in zip(columns.values(), record.values(), strict=True):
            cell = row.cell.add()
            if value is not None:
                put(cell, kind, value)
    return SimpleNamespace(columns=columns, content=content)


def as_json(cell):
    held = cell.WhichOneof("value")
    if held == "date_value":
        return str(date(1970, 1, 1) + timedelta(cell.date_value))
    return held and str(getattr(cell, held))


def cached():
    """Compiling ZetaSQL takes a minute."""
    config = wasmtime.Config()
    config.cache = True
    return config


class StandIn:
    def __init__(self, tables):
        self.tables = {name: from_arrow(table) for name, table in tables.items()}
        self.sessions, self.jobs = {}, {}
        with mock.patch("zetasql.core.wasm_client.Config", cached):
            self.wasm = wasm = ZetaSqlLocalService().wasm_client

        def address(offset):
            return ctypes.addressof(wasm.memory.data_ptr().contents) + offset

        # Its own copy one byte at a time.
        wasm.write_bytes = lambda start, data: ctypes.memmove(address(start), data, len(data))
        wasm.read_bytes = lambda start, size: ctypes.string_at(address(start), size)
        self.language = LanguageOptions.maximum_features().to_proto()
        self.language.product_mode = options_pb2.PRODUCT_EXTERNAL

    def client(self):
        client = bigquery.Client("shop", AnonymousCredentials())
        client._connection.api_request = self.answer
        return client

    def leftovers(self):
        return list(self.sessions)

    def evaluate(self, sql, tables, zone):
        request = service.EvaluateQueryRequest(sql=sql)
        request.options.default_timezone = zone
        request.options.language_options.CopyFrom(self.language)
        request.simple_catalog.builtin_function_options.language_options.CopyFrom(self.language)
        for name, table in tables.items():
            if re.search(rf"(FROM|JOIN) `?{name}\b", sql):
                listed = request.simple_catalog.table.add(name=name)
                for column, kind in table.columns.items():
                    listed.column.add(name=column).type.type_kind = kind
                request.table_content[name].CopyFrom(table.content)
        try:
            found = self.wasm.call_grpc_func(
                "ZetaSqlLocalService_EvaluateQuery", request, service.EvaluateQueryResponse
            )
        except ServerError as error:
            raise BadRequest(str(error), [{"reason": "invalidQuery", "message": str(error)}]) from None
        names = [
            one.name if one.name[:1] not in ("", "$") else f"f{i}_"
            for i, one in enumerate(found.prepared.columns)
        ]
        assert len(set(names)) == len(names), f"BigQuery refuses a result with two columns of one name: {sql}"
        kinds = (one.type.type_kind for one in found.prepared.columns)
        return SimpleNamespace(columns=dict(zip(names, kinds, strict=True)), content=found.content)

    def run(self, job):
        query, statistics = job["configuration"]["query"], {}
        properties = {one["key"]: one["value"] for one in query.get("connectionProperties", ())}
        session, sql = properties.get("session_id"), query["query"]
        if query.get("createSession"):
            self.sessions[session := uuid.uuid4().hex] = {}
            statistics["sessionInfo"] = {"sessionId": session}
        assert not session or job["jobReference"].get("location") == LOCATION
        tables, zone = (
            self.tables | (self.sessions[session] if session else {}),
            properties.get("time_zone", "UTC"),
        )
        if created := re.fullmatch(r"(?s)CREATE TEMP TABLE (\w+) AS (.*)", sql):
            self.sessions[session][created[1]], sql = (
                self.evaluate(created[2], tables, zone),
                "SELECT 1 LIMIT 0",
            )
        elif sql == "CALL BQ.ABORT_SESSION()":
            del self.sessions[session]
            sql = "SELECT 1 LIMIT 0"
        found = self.evaluate(
            f"SELECT * FROM ({sql}) LIMIT 0" if job["configuration"].get("dryRun") else sql, tables, zone
        )
        schema = {
            "fields": [
                {"name": name, "type": TYPES.get(kind, "RECORD")} for name, kind in found.columns.items()
            ]
        }
        rows = [{"f": [{"v": as_json(cell)} for cell in row.cell]} for row in found.content.table_data.row]
        job["jobReference"]["location"] = LOCATION
        job |= {"status": {"state": "DONE"}, "statistics": statistics | {"query": {"schema": schema}}}
        results = {"jobComplete": True, "schema": schema, "rows": rows, "totalRows": str(len(rows))}
        self.jobs = {job["jobReference"]["jobId"]: (job, results | {"jobReference": job["jobReference"]})}
        return job

    def answer(self, method, path, data=None, **_):
        if method == "POST":
            return self.run(data)
        job, results = self.jobs[path.rpartition("/")[2]]
        return results if "/queries/" in path else job
