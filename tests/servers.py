"""Each engine, holding the conformance tables. One that is missing is skipped, with the reason.

UNDILUTE_POSTGRES is the URL of a role that may create databases. UNDILUTE_TRINO is the URL of a Trino with a
catalog `memory`, which `.ci/trino` starts.
"""

import json
import os
import shutil
import socket
import uuid
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any
from urllib.parse import urlsplit

import duckdb
import pyarrow as pa
import pytest
from conformance import TABLES

from undilute.engines.connecting import dialect_named

PASSWORD = "hunter2-secret"
CONNECT_PORT = "spark.connect.grpc.binding.port"


@dataclass
class Server:
    dialect: str
    engine: Any
    query: Any  # runs SQL, for its rows
    leftovers: Any = list  # lists what undilute has made and not dropped
    tables: dict = field(default_factory=lambda: TABLES)  # as it holds them
    reader: Any = None  # the same, for a role that may create nothing
    url: str = ""
    load: Any = None  # adds a table


def on_duckdb(folder):
    connection = duckdb.connect()
    for name, table in TABLES.items():
        connection.from_arrow(table).create(name)

    def query(sql):
        return connection.sql(sql).fetchall()

    yield Server("duckdb", connection, query, lambda: query("FROM duckdb_tables() WHERE temporary"))


def on_postgres(folder):
    psycopg = pytest.importorskip("psycopg", reason="PostgreSQL needs the extra postgres")
    url = os.environ.get("UNDILUTE_POSTGRES") or pytest.skip("UNDILUTE_POSTGRES names no PostgreSQL server")
    name, server = f"undilute_{uuid.uuid4().hex}", urlsplit(url)
    roles = [f"{name}_writer", f"{name}_reader"]
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        for role in roles:
            admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        admin.execute(f"REVOKE TEMPORARY ON DATABASE {name} FROM PUBLIC")
        admin.execute(f"GRANT TEMPORARY ON DATABASE {name} TO {roles[0]}")
        with psycopg.connect(server._replace(path=name).geturl(), autocommit=True) as owner:
            owner.execute("CREATE EXTENSION citext")
            owner.execute("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC")
            for table in TABLES:
                copy_table(owner, table, TABLES[table])
            owner.execute("ANALYZE")

            def query(sql):
                cursor = owner.execute(sql.encode())
                return cursor.fetchall() if cursor.description else []

            writer, reader = (
                f"postgresql://{one}:{PASSWORD}@{server.hostname}:{server.port}/{name}" for one in roles
            )
            ours = "SELECT relname FROM pg_class WHERE relname LIKE 'undilute%'"
            yield Server(
                "postgres",
                writer,
                query,
                lambda: query(ours),
                reader=reader,
                url=writer,
                load=partial(copy_table, owner),
            )
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        admin.execute(f"DROP ROLE {', '.join(roles)}")


def columns_of(table, dialect, types):
    """For CREATE TABLE. `types` renames DuckDB's."""
    relation, quote = duckdb.from_arrow(table), dialect_named(dialect).quote
    kinds = (str(kind).replace("_NS", "") for kind in relation.types)
    return {quote(name): types.get(kind, kind) for name, kind in zip(relation.columns, kinds, strict=True)}


def listed(columns):
    return ", ".join(f"{name} {kind}" for name, kind in columns.items())


def copy_table(connection, name, table):
    connection.execute(f"CREATE TABLE {name} ({listed(columns_of(table, 'postgres', {'DOUBLE': 'FLOAT8'}))})")
    with connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
        for record in table.to_pylist():
            copy.write_row(list(record.values()))


def on_clickhouse(folder):
    pytest.importorskip("chdb", reason="ClickHouse needs the extra dev, for chdb")
    library = pytest.importorskip("clickhouse_connect", reason="ClickHouse needs the extra clickhouse")
    with library.get_client(interface="chdb", path=str(folder), query_limit=3) as client:
        for name, table in TABLES.items():
            duckdb.from_arrow(table).write_parquet(path := str(folder / f"{name}.parquet"))
            # As in real tables, a column is Nullable only if it has to be.
            whole = (
                dialect_named("clickhouse").quote(one)
                for one in table.column_names
                if not table[one].null_count
            )
            never_null = ", ".join(f"assumeNotNull({one}) AS {one}" for one in whole)
            rows = f"SELECT * REPLACE ({never_null}) FROM file('{path}')"
            client.command(f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY tuple() AS {rows}")

        def query(sql):
            return json.loads(client.raw_query(sql, fmt="JSONCompact"))["data"]

        ours = "SELECT name FROM system.tables WHERE name LIKE 'undilute%'"
        in_utc = {name: with_zones(table) for name, table in TABLES.items()}
        yield Server("clickhouse", client, query, lambda: query(ours), in_utc)


def with_zones(table):
    """ClickHouse has no time without a zone."""
    zoned = pa.timestamp("us", "UTC")
    return table.cast(
        pa.schema(one.with_type(zoned) if pa.types.is_timestamp(one.type) else one for one in table.schema)
    )


def on_trino(folder):
    library = pytest.importorskip("trino.dbapi", reason="Trino needs the extra trino")
    url = urlsplit(os.environ.get("UNDILUTE_TRINO") or pytest.skip("UNDILUTE_TRINO names no Trino server"))
    schema = f"test_{uuid.uuid4().hex}"
    connection = library.connect(
        url.hostname, url.port, "test", catalog="memory", schema=schema, timezone="Asia/Kolkata"
    )

    def query(sql):
        return connection.cursor().execute(sql).fetchall()

    query(f"CREATE SCHEMA {schema}")
    for name, table in TABLES.items():
        send_to_trino(query, name, table)
    yield Server(
        "trino",
        connection,
        query,
        lambda: query("SHOW TABLES LIKE 'undilute%'"),
        url=f"trino://test@{url.netloc}/memory/{schema}",
    )
    assert query("SELECT current_timezone()") == [["Asia/Kolkata"]]
    for (name,) in query("SHOW TABLES"):
        query(f"DROP TABLE {name}")
    query(f"DROP SCHEMA {schema}")


def send_to_trino(query, name, table):
    """As delimited text, which it takes far faster than VALUES."""
    precise = {"TIMESTAMP": "TIMESTAMP(6)", "TIMESTAMP WITH TIME ZONE": "TIMESTAMP(6) WITH TIME ZONE"}
    columns = columns_of(table, "trino", precise | {'"NULL"': "DOUBLE"})
    query(f"CREATE TABLE {name} ({listed(columns)})")
    casts = ", ".join(f"CAST(NULLIF(v[{i}], 'None') AS {kind})" for i, kind in enumerate(columns.values(), 1))
    for rows in batched(table.to_pylist(), 4_000, strict=False):
        text = dialect_named("trino").literal("~".join("|".join(map(str, row.values())) for row in rows))
        lines = f"SELECT split(line, '|') AS v FROM UNNEST(split({text}, '~')) AS lines (line)"
        query(f"INSERT INTO {name} SELECT {casts} FROM ({lines})")


def on_snowflake(folder):
    fakesnow = pytest.importorskip("fakesnow", reason="Snowflake's stand-in needs fakesnow")
    import snowflake.connector

    with fakesnow.patch(), snowflake.connector.connect(database="shop", schema="logs") as connection:

        def query(sql):
            return connection.cursor().execute(sql).fetchall()

        for name, table in TABLES.items():
            capitals = table.rename_columns(
                [one.upper() if one.isidentifier() else one for one in table.column_names]
            )
            types = {
                "TIMESTAMP": "TIMESTAMP_NTZ",
                "TIMESTAMP WITH TIME ZONE": "TIMESTAMP_TZ",
                '"NULL"': "DOUBLE",
            }
            query(f"CREATE TABLE {name} ({listed(columns_of(capitals, 'snowflake', types))})")
            duckdb.from_arrow(capitals).write_parquet(path := str(folder / f"{name}.parquet"))
            query(f"INSERT INTO {name} SELECT * FROM read_parquet('{path}')")
        yield Server("snowflake", connection, query, lambda: query("SHOW TABLES LIKE 'undilute%'"))


def of_few_units(table):
    """ZetaSQL takes a fifth of a millisecond for each row of each stage."""
    if "unit" in table.column_names:
        return table.filter(table["unit"].to_numpy() % 1_000 < 40)
    return table.filter(table["user"].cast("int64").to_numpy() % 7 == 0)


def on_bigquery(folder):
    pytest.importorskip("zetasql", reason="BigQuery's stand-in needs zetasql")
    pytest.importorskip("google.cloud.bigquery", reason="BigQuery needs the extra bigquery")
    from googlesql import StandIn

    stand_in = StandIn(tables := {name: of_few_units(table) for name, table in TABLES.items()})
    client = stand_in.client()
    yield Server(
        "bigquery",
        client,
        lambda sql: [tuple(row) for row in client.query(sql).result()],
        stand_in.leftovers,
        tables,
    )


def on_spark(folder):
    pyspark = pytest.importorskip("pyspark.sql", reason="Spark needs the extra spark")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.sql.warehouse.dir": str(folder),
        "spark.sql.session.timeZone": "Asia/Kolkata",
    }
    # On a few thousand rows, nearly all of Spark's time would go to compiling and replanning.
    settings |= {
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.wholeStage": "false",
    }
    settings |= {
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    if hasattr(pyspark.DataFrame, "asTable"):  # Connect's server comes with it from 4.0
        with socket.create_server(("127.0.0.1", 0)) as free:
            settings |= {
                "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
                "spark.connect.grpc.binding.address": "127.0.0.1",
                CONNECT_PORT: str(free.getsockname()[1]),
            }
    session = pyspark.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    for name, table in TABLES.items():
        duckdb.from_arrow(table).write_parquet(str(folder / f"{name}.parquet"))
        session.read.parquet(str(folder / f"{name}.parquet")).createTempView(name)

    def query(sql):
        return session.sql(sql).collect()

    yield Server(
        "spark", session, query, lambda: [view for view in query("SHOW VIEWS") if view.viewName not in TABLES]
    )
    assert not stored(session)
    assert session.conf.get("spark.sql.session.timeZone") == "Asia/Kolkata"
    session.stop()


def stored(session):
    return session.sparkContext._jsc.sc().getPersistentRDDs().size()


SERVERS = {
    "duckdb": on_duckdb,
    "postgres": on_postgres,
    "clickhouse": on_clickhouse,
    "trino": on_trino,
    "spark": on_spark,
    "snowflake": on_snowflake,
    "bigquery": on_bigquery,
}


def on(*names):
    """Run a test on these servers, or on all. Each one's tests share a process."""
    chosen = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names or SERVERS]
    return pytest.mark.parametrize("server", chosen, indirect=True)
