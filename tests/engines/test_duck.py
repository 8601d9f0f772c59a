import errno
import os
import signal
import subprocess
import sys
import tempfile
import time

import duckdb
import pytest
from support import METRICS, assert_same_effects, logs, spec_of

import undilute
from undilute import UndiluteError
from undilute.engines import duck_errors

TABLES = logs(users=200)
SPEC = spec_of({"sum": METRICS["sum"]})


def state(connection):
    listed = (
        "SELECT table_name FROM information_schema.tables UNION ALL SELECT name || value FROM "
        "duckdb_settings()"
    )
    return sorted(name or "" for (name,) in connection.sql(listed).fetchall())


def test_a_users_connection_is_left_as_it_was_found():
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'Asia/Tokyo'; BEGIN")
    connection.register("a", TABLES["a"])
    connection.from_df(TABLES["e"]).create("events")
    found = state(connection)
    spec = SPEC | {"events": {"e": {"query": "SELECT * FROM events;", "time": "at"}}}
    assert_same_effects(undilute.analyze(spec, engine=connection), undilute.analyze(SPEC, TABLES))
    with pytest.raises(UndiluteError, match="Did you mean 'events'"):
        undilute.analyze(SPEC | {"events": {"e": {"table": "evnts"}}}, engine=connection)
    assert state(connection) == found
    connection.execute("COMMIT")


def test_relations_and_queries_over_frames():
    relations = {name: duckdb.connect().from_df(table) for name, table in TABLES.items()}
    spec = SPEC | {
        "events": {"e": {"query": "WITH x AS (SELECT * FROM e) SELECT * FROM x -- all", "time": "at"}}
    }
    assert_same_effects(undilute.analyze(spec, relations), undilute.analyze(SPEC, TABLES))


def test_work_past_memory_spills_and_is_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    query = "SELECT i // 2 AS unit, i // 2 % 2 AS v, sin(i) AS y FROM range(3000000) AS r(i)"
    spec = {"assignments": {"query": query, "unit": "unit", "variant": "v"}, "metrics": {"y": {"mean": "y"}}}
    assert undilute.analyze(spec, memory="120MB", threads=1).units == {"0": 750_000, "1": 750_000}
    assert not list(tmp_path.iterdir())


def test_a_full_disk_and_too_little_memory_are_named():
    assert "TMPDIR" in duck_errors.message(
        duckdb.IOException(f"IO Error: Could not write file: {os.strerror(errno.ENOSPC)}")
    )
    with pytest.raises(UndiluteError, match="memory"):
        undilute.analyze(SPEC, TABLES, memory="100KB")
    with pytest.raises(UndiluteError, match=r"(?i)memory"):
        undilute.analyze(SPEC, TABLES, memory="lots")


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_stops_a_long_query_and_cleans_up(tmp_path, sent):
    (tmp_path / "spill").mkdir()
    query = "SELECT 0 AS v, SUM(sin(i)) AS y FROM range(100000000000) AS r(i)"
    (tmp_path / "s.toml").write_text(
        f'[assignments]\nquery = "{query}"\nvariant = "v"\n[metrics.y]\nmean = "y"'
    )
    command = [sys.executable, "-m", "undilute", "analyze", str(tmp_path / "s.toml"), "--threads", "1"]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(tmp_path / "spill")},
        stderr=subprocess.PIPE,
        text=True,
        **restore,
    ) as process:
        while process.poll() is None and not list((tmp_path / "spill").iterdir()):
            time.sleep(0.05)
        time.sleep(2)
        process.send_signal(sent)
        assert (process.communicate()[1], process.returncode) == ("Stopped.\n", 130)
    assert not list((tmp_path / "spill").iterdir())


@pytest.mark.parametrize(
    "expression",
    [
        "1); COPY (SELECT 1) TO '{file}'; --",
        "amount) AS x, (1",
        "amount; LOAD httpfs",
        "COPY e TO '{file}'",
        "(SELECT count(*) FROM read_text('{file}'))",
        "amount /* open",
        "amount, amount",
        "amount FROM e",
        "sum(amount) OVER ()",
        "setseed(0.5)",
        "(" * 5_000 + "1" + ")" * 5_000,
        "+".join(["1"] * 5_000),
        "-" + " -" * 5_000 + "1",
    ],
    ids=lambda text: text[:30],
)
def test_an_expression_is_one_harmless_expression(tmp_path, expression):
    with pytest.raises(UndiluteError, match=r"metrics\.m\.sum"):
        undilute.analyze(
            spec_of({"m": {"events": "e", "sum": expression.replace("{file}", str(tmp_path / "out"))}}),
            TABLES,
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "query",
    ["COPY e TO '{}'", "SELECT 1) AS q; COPY e TO '{}'; SELECT (1", "WITH w AS (COPY e TO '{}') SELECT 1"],
)
def test_a_query_only_reads(tmp_path, query):
    with pytest.raises(UndiluteError):
        undilute.analyze(SPEC | {"events": {"e": {"query": query.format(tmp_path / "out")}}}, TABLES)
    assert not list(tmp_path.iterdir())


def test_an_expression_keeps_its_brackets_comments_and_lambdas():
    metric = {
        "events": "e",
        "sum": "list_sum(list_transform([AMOUNT], lambda x: x)) -- as paid",
        "where": "kind = 'a' OR kind <> ';'",
    }
    assert_same_effects(undilute.analyze(spec_of({"sum": metric}), TABLES), undilute.analyze(SPEC, TABLES))
