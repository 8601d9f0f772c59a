"""Seeded data for the timings, written as Parquet by DuckDB."""

from pathlib import Path

import duckdb

METRICS = 10
WINDOW = {"start": "2026-02-01", "end": "2026-02-15", "history": "14d"}


def _uniform(key, salt):
    return f"(((hash(({key}) * 31 + {salt}) >> 11)::BIGINT + 0.5e0) / 9007199254740992e0)"


def _write(path, query):
    if not path.exists():
        connection = duckdb.connect(config={"memory_limit": "4GB"})
        connection.execute(f"SET enable_progress_bar = false; COPY ({query}) TO '{path}'")
    return str(path)


def as_csv(path):
    return _write(Path(path).with_suffix(".csv"), f"FROM '{path}'")


def table(folder, users, arms=2, metrics=METRICS):
    """One row per user: skewed metrics, each with its value before the experiment."""
    columns = ", ".join(
        f"round(-10 * ln({_uniform('i', 2 * m)}), 2) AS x{m}, "
        f"round(x{m} / 2 - 10 * ln({_uniform('i', 2 * m + 1)}), 2) AS y{m}"
        for m in range(metrics)
    )
    return _write(
        folder / f"table-{users}-{arms}-{metrics}.parquet",
        f"SELECT ((hash(i) >> 20) % {arms})::INT AS variant, {columns} FROM range({users}) r(i)",
    )


def labelled(folder, users, labels):
    """One metric, and columns of twenty labels each."""
    columns = ", ".join(
        f"'v' || floor(20 * {_uniform('i', 1 + one)})::INT AS label{one}" for one in range(labels)
    )
    rows = f"SELECT (hash(i) >> 20 & 1)::INT AS variant, {_uniform('i', 0)} AS y, {columns}"
    return _write(folder / f"labelled-{users}-{labels}.parquet", f"{rows} FROM range({users}) r(i)")


def in_files(path, files):
    """The same rows, as a folder of this many files."""
    folder = Path(f"{path}-{files}")
    folder.mkdir(exist_ok=True)
    [(rows,)] = duckdb.sql(f"SELECT COUNT(*) FROM '{path}'").fetchall()
    for file in range(files):
        some = f"FROM '{path}' LIMIT {-(-rows // files)} OFFSET {file * -(-rows // files)}"
        _write(folder / f"{file:05}.parquet", some)
    return str(folder)


def _id(number, text_ids):
    return f"'u' || to_hex(hash({number}))" if text_ids else f"({number} * 7 + 100)::BIGINT"


def logs(folder, users, events, text_ids=False, days=28, skewed=False):
    """Users enter over a week. Events come in time order, three to a session, over four weeks.

    If `skewed`, a tenth of the users have over half of the events.
    """
    name = f"{users}-{events}-{days}-{'text' if text_ids else 'int'}{'-skewed' if skewed else ''}"
    who = f"floor({users} * pow({_uniform('i // 3', 3)}, {4 if skewed else 1}))::BIGINT"
    assignments = f"""
        SELECT {_id("i", text_ids)} AS user_id, (hash(i) >> 20 & 1)::INT AS variant,
          TIMESTAMP '2026-02-01' + to_seconds((604800 * {_uniform("i", 1)})::INT) AS assigned_at,
          'c' || floor(50 * {_uniform("i", 2)})::INT AS country
        FROM range({users}) r(i) ORDER BY assigned_at"""
    rows = f"""
        SELECT {_id("who", text_ids)} AS user_id, i // 3 AS session_id,
          TIMESTAMP '2026-01-18' + to_seconds((i * {days * 86_400} // {events})::INT) AS happened_at,
          round(ln({_uniform("i", 4)}) * ln({_uniform("who", 5)}) * 10, 2) AS amount,
          {_uniform("i", 6)} < {_uniform("who", 7)} AS clicked, {_uniform("i", 8)} < 0.01 AS eligible
        FROM (SELECT i, {who} AS who FROM range({events}) r(i))"""
    return _write(folder / f"assignments-{name}.parquet", assignments), _write(
        folder / f"events-{name}.parquet", rows
    )


def spec(assignments, events, **revenue):
    return {
        "assignments": {"table": assignments, "unit": "user_id", "variant": "variant", "time": "assigned_at"},
        "window": WINDOW,
        "events": {"log": {"table": events, "time": "happened_at"}},
        "metrics": {
            "revenue": {"events": "log", "sum": "amount", **revenue},
            "events": {"events": "log", "count": "*"},
        },
    }


def interleaving(folder, rows):
    """A log of lists of 10 with no overlap, where each item is shown half the time."""
    shown = "(i % 10 + hash(i // 10) % 10) % 10 < 5"
    log = f"""
        SELECT i // 20 AS unit, 0 AS request, ['old', 'new'][1 + i // 10 % 2] AS ranker,
          i % 20 + i // 20 % 1000 AS item,
          {shown} AS shown, 0.5 AS propensity, {_uniform("i", 1)} AS prediction
        FROM range({rows}) r(i)"""
    outcomes = (
        f"SELECT unit, item, 1 AS bought FROM ({log}) WHERE {_uniform('unit * 2000 + item', 2)} < "
        "prediction / 10"
    )
    return _write(folder / f"log-{rows}.parquet", log), _write(folder / f"outcomes-{rows}.parquet", outcomes)
