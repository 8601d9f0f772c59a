"""Time an analysis against one hand-written CUPED query on the same engine.

python benchmarks/warehouses.py ENGINE [USERS]. There are ten events to a user. PostgreSQL and Trino are found
as the tests find them.
"""

import os
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import data
import duckdb

import undilute

BY_HAND = """
SELECT variant, COUNT(*), SUM(y), SUM(y * y), SUM(x), SUM(x * x), SUM(x * y),
  SUM(n), SUM(n * n), SUM(m), SUM(m * m), SUM(m * n)
FROM (
  SELECT variant, COALESCE(y, 0) AS y, COALESCE(x, 0) AS x, COALESCE(n, 0) AS n, COALESCE(m, 0) AS m
  FROM assignments LEFT JOIN (
    SELECT user_id,
      SUM(CASE WHEN happened_at >= assigned_at THEN amount END) AS y,
      SUM(CASE WHEN happened_at < assigned_at THEN amount END) AS x,
      COUNT(CASE WHEN happened_at >= assigned_at THEN 1 END) AS n,
      COUNT(CASE WHEN happened_at < assigned_at THEN 1 END) AS m
    FROM events JOIN assignments USING (user_id)
    WHERE happened_at >= assigned_at - INTERVAL '14' DAY AND happened_at < DATE '2026-02-15'
    GROUP BY user_id
  ) AS totals USING (user_id)
) AS units GROUP BY variant"""
COLUMNS = {
    "assignments": "user_id BIGINT, variant INTEGER, assigned_at TIMESTAMP, country VARCHAR",
    "events": "user_id BIGINT, session_id BIGINT, happened_at TIMESTAMP, amount DOUBLE PRECISION, "
    "clicked BOOLEAN, eligible BOOLEAN",
}


@contextmanager
def postgres(files, folder, may_store=True):
    import psycopg

    url, name = os.environ["UNDILUTE_POSTGRES"], f"undilute_{uuid.uuid4().hex}"
    own = urlsplit(url)._replace(path=name).geturl()
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            with psycopg.connect(own, autocommit=True) as connection:
                for table, path in files.items():
                    connection.execute(f"CREATE TABLE {table} ({COLUMNS[table]})")
                    with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy:
                        copy.write(Path(data.as_csv(path)).read_bytes())
                connection.execute("VACUUM ANALYZE")
                connection.execute("SET work_mem = '256MB'; SET jit = off")  # as ours has them
                read_only = "" if may_store else "?options=-c%20default_transaction_read_only%3Don"
                yield own + read_only, lambda: connection.execute(BY_HAND).fetchall()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def replica(files, folder):
    return postgres(files, folder, may_store=False)


@contextmanager
def clickhouse(files, folder):
    import clickhouse_connect

    with clickhouse_connect.get_client(interface="chdb", path=str(folder / "clickhouse")) as client:
        for table, path in files.items():
            columns = COLUMNS[table].replace("TIMESTAMP", "DateTime64(6, 'UTC')")
            client.command(f"CREATE TABLE {table} ({columns}) ENGINE = MergeTree ORDER BY tuple()")
            client.command(f"INSERT INTO {table} SELECT * FROM file('{path}')")
            client.command(f"OPTIMIZE TABLE {table} FINAL")
        yield client, lambda: client.query(BY_HAND).result_rows


@contextmanager
def trino(files, folder):
    """Its memory connector reads no files, so the same kind of rows are made in place."""
    from trino.dbapi import connect

    url, schema = urlsplit(os.environ["UNDILUTE_TRINO"]), f"timed_{uuid.uuid4().hex}"
    cursor = (
        connection := connect(url.hostname, url.port, "timer", catalog="memory", schema=schema)
    ).cursor()
    [(users,)] = duckdb.sql(f"SELECT COUNT(*) FROM '{files['assignments']}'").fetchall()
    rows = "FROM TABLE(sequence(start => 0, stop => {})) AS r (i)"
    for sql in (
        f"CREATE SCHEMA {schema}",
        f"""CREATE TABLE assignments AS SELECT i * 7 + 100 AS user_id, random(2) AS variant,
          date_add('second', random(604800), TIMESTAMP '2026-02-01 00:00:00') AS assigned_at,
          'c' || CAST(random(50) AS VARCHAR) AS country {rows.format(users - 1)}""",
        f"""CREATE TABLE events AS SELECT random(BIGINT '{users}') * 7 + 100 AS user_id,
          date_add('second', i * 28 * 86400 / {10 * users}, TIMESTAMP '2026-01-18 00:00:00') AS happened_at,
          round(ln(random()) * ln(random()) * 10, 2) AS amount, random() < 0.01 AS eligible
          {rows.format(10 * users - 1)}""",
    ):
        cursor.execute(sql).fetchall()
    try:
        yield connection, lambda: cursor.execute(BY_HAND).fetchall()
    finally:
        for sql in ("DROP TABLE assignments", "DROP TABLE events", f"DROP SCHEMA {schema}"):
            cursor.execute(sql).fetchall()


@contextmanager
def spark(files, folder):
    from pyspark.sql import SparkSession

    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    settings |= {"spark.driver.memory": "6g", "spark.sql.shuffle.partitions": "4"}
    with SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as session:
        for table, path in files.items():
            session.read.parquet(path).createTempView(table)
        yield session, lambda: session.sql(BY_HAND).collect()


def specs():
    full = data.spec("assignments", "events", strata="auto", cap=0.99)
    full |= {"trigger": {"events": "log", "when": "eligible"}, "analysis": {"segments": ["country"]}}
    return {"plain": data.spec("assignments", "events"), "trigger, strata, cap and segment": full}


def best(work, runs):
    seconds = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def main(name, users=100_000, runs=3):
    with tempfile.TemporaryDirectory() as folder:
        files = dict(zip(COLUMNS, data.logs(Path(folder), users, 10 * users), strict=True))
        with globals()[name](files, Path(folder)) as (engine, by_hand):
            hand = best(by_hand, 2 * runs)
            print(f"{name}, {10 * users:,} events. By hand: {hand:.2f} s", flush=True)
            for about, spec in specs().items():
                ours = best(lambda spec=spec: undilute.analyze(spec, engine=engine), runs)
                print(f"  {about}: {ours:.2f} s, {ours / hand:.1f}×", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
