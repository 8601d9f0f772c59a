"""What engines on servers must do besides agreeing: scan little, need few rights, stop, and keep secrets."""

import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from conformance import TABLES, answers
from servers import PASSWORD, on
from support import METRICS, arms, assert_same, assert_same_effects, spec_of, with_history

import undilute
from undilute import UndiluteError
from undilute.cli import main
from undilute.engines.connecting import dialect_named
from undilute.engines.remote import Remote
from undilute.spec.load import load, to_toml

PLAIN = with_history(spec_of({"sum": METRICS["sum"]}))
BROKEN = {
    "microseconds": lambda self, sql, kind, zone: "0",
    "without_nan": lambda self, sql: sql,
    "extreme": lambda self, function, values: values[0],
    "following": lambda self, sql, window: f"LAG({sql}) OVER ({window})",
    "_quoted": lambda self, text: "'" + text.replace("'", "").replace("\n", "") + "'",
    "scramble": lambda self, sql, seed: sql,
    "days_since": lambda self, day, local_time: "no_such_function(1)",
}


@on("duckdb", "clickhouse")
@pytest.mark.parametrize("method", BROKEN)
def test_a_broken_dialect_fails_its_known_answers(server, method, monkeypatch):
    monkeypatch.setattr(type(dialect_named(server.dialect)), method, BROKEN[method])
    with pytest.raises(UndiluteError, match="fails known answers"):
        undilute.check_engine(server.engine)


@on("snowflake", "bigquery")
def test_an_unproven_engine_is_checked_before_it_analyses(server, monkeypatch):
    monkeypatch.setattr(type(dialect_named(server.dialect)), "without_nan", BROKEN["without_nan"])
    with pytest.raises(UndiluteError, match="NaN as missing gave nan"):
        undilute.analyze(PLAIN, engine=server.engine)


@on("postgres")
def test_the_command_checks_an_engine(server):
    assert "known answers are right" in CliRunner().invoke(main, ["check-engine", server.engine]).output


@on("postgres", "clickhouse", "trino", "snowflake", "bigquery")
def test_a_role_that_may_create_nothing_gets_the_same_answers(server, monkeypatch):
    def refuse(self, name, sql):
        raise UndiluteError("Access denied")

    if not server.reader:
        for engine in Remote.__subclasses__():
            monkeypatch.setattr(engine, "_create", refuse)
    spec = PLAIN | {"trigger": {"events": "e", "when": "fired"}}
    found = undilute.analyze(spec, engine=server.reader or server.engine)
    assert_same(answers(found), answers(undilute.analyze(spec, server.tables)))


@on("postgres")
def test_old_and_late_partitions_are_not_read(server):
    """The role may not read them, short of going through their parent; the statistics show if it did."""
    server.query("CREATE TABLE parted (LIKE e) PARTITION BY RANGE (at)")
    ranges = {
        "old": ("2020-01-01", "2025-12-01"),
        "now": ("2025-12-01", "2026-03-01"),
        "late": ("2026-03-01", "2030-01-01"),
    }
    for name, (first, stop) in ranges.items():
        server.query(
            f"CREATE TABLE parted_{name} PARTITION OF parted FOR VALUES FROM ('{first}') TO ('{stop}')"
        )
    columns = '"user", amount, at'
    for shift in (-200, 0, 200):
        server.query(f"INSERT INTO parted ({columns}) SELECT {columns} + INTERVAL '{shift} days' FROM e")
    spec = PLAIN | {"events": {"e": {"table": "parted", "time": "at"}}}
    assert_same_effects(undilute.analyze(spec, engine=server.engine), undilute.analyze(PLAIN, TABLES))
    plan = str(server.query(f"EXPLAIN {undilute.explain(spec, engine=server.engine)}"))
    assert [name for name in ranges if f"parted_{name}" in plan] == ["now"]


@on("postgres")
def test_the_first_row_of_an_id_counts_however_old_it_is(server):
    both = "SELECT *, at AS t FROM e UNION ALL SELECT *, at - INTERVAL '300 days' FROM e WHERE n = 0"
    spec = PLAIN | {"events": {"e": {"query": both.replace(" at", ' "at"'), "time": "t", "id": "id"}}}
    assert_same_effects(undilute.analyze(spec, engine=server.engine), undilute.analyze(spec, TABLES))


@on("postgres")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("('u' || {})::citext", "'U' || {}"), ("({} + 9007199254740993)::numeric", "{} + 9007199254740993")],
)
def test_postgres_matches_ids_as_their_types_do(server, ours, theirs):
    spec = spec_of({"cents": {"events": "e", "sum": "floor(amount + 0.5) * 25 % 100"}})
    expected = undilute.analyze(spec, TABLES)
    for source, spelled in ((spec["assignments"], ours), (spec["events"]["e"], theirs)):
        unit = spelled.format('"user"')
        source |= {"query": f"SELECT *, {unit} AS who FROM {source.pop('table')}", "unit": "who"}
    assert_same(
        answers(undilute.analyze(spec, engine=server.engine))["effects"], answers(expected)["effects"]
    )


@on("postgres")
def test_postgres_takes_tiny_values(server):
    table = pa.table({"v": arms(500), "y": np.resize([1e-200, 0.5, 3e-170, 2.0, 0.1], 500)})
    server.load("tiny", table)
    spec = {"assignments": {"table": "tiny", "variant": "v"}, "metrics": {"y": {"mean": "y"}}}
    assert_same_effects(undilute.analyze(spec, engine=server.engine), undilute.analyze(spec, {"tiny": table}))


@on("postgres")
def test_postgres_takes_more_metrics_than_a_table_has_columns_for(server):
    metrics = {f"m{i}": {"events": "e", "sum": f"amount + {i}"} for i in range(450)}
    spec = with_history(spec_of(metrics, events={"e": {"table": "e", "time": "at", "where": "session < 15"}}))
    assert_same_effects(undilute.analyze(spec, engine=server.engine), undilute.analyze(spec, TABLES))


@on("postgres")
def test_a_query_that_writes_leaves_no_mark(server):
    server.query("CREATE TABLE marks (n INT); GRANT ALL ON marks TO PUBLIC")
    server.query(
        "CREATE FUNCTION mark() RETURNS INT AS 'INSERT INTO marks SELECT 1 RETURNING 1' LANGUAGE SQL"
    )
    spec = {"assignments": {"query": "SELECT *, age * mark() AS y FROM flat", "variant": "variant"}}
    undilute.analyze(spec | {"metrics": {"y": {"mean": "y"}}}, engine=server.engine)
    assert server.query("SELECT COUNT(*) FROM marks") == [(0,)]


SLOW = {
    "postgres": ("SELECT flat.* FROM flat, pg_sleep(600) AS slow", "pg_stat_activity WHERE state = 'active'"),
    "trino": (
        "SELECT flat.* FROM flat, (SELECT SUM(a.n * b.n + c.n) AS s FROM e a, e b, e c) AS slow WHERE s "
        "> age",
        "system.runtime.queries WHERE state NOT IN ('FINISHED', 'FAILED')",
    ),
}


def until(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.1)
    return False


@on("postgres", "trino")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_running_query(server, sent, tmp_path):
    slow, active = SLOW[server.dialect]
    spec = {"assignments": {"query": slow, "variant": "variant"}, "metrics": {"age": {"mean": "age"}}}
    (tmp_path / "spec.toml").write_text(to_toml(load(spec)))

    def running():
        return server.query(f"SELECT 1 FROM {active} AND query LIKE 'CREATE%slow%'")

    command = [sys.executable, "-m", "undilute", "analyze", "spec.toml", "--engine", server.url]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    ) as process:
        assert until(running)
        process.send_signal(sent)
        assert process.communicate(timeout=60)[1] == "Stopped.\n"
    assert until(lambda: not running())


def hear_ctrl_c():
    """A job in the background inherits deafness."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@on("clickhouse")
def test_clickhouse_kills_a_query_that_is_interrupted(server, monkeypatch):
    sent, command = [], server.engine.command

    def interrupted(sql, settings):
        sent.append((sql, settings))
        if sql.startswith("CREATE"):
            raise KeyboardInterrupt
        return command(sql, settings=settings)

    monkeypatch.setattr(server.engine, "command", interrupted)
    with pytest.raises(KeyboardInterrupt):
        undilute.analyze(PLAIN, engine=server.engine)
    assert sent[1][0] == f"KILL QUERY WHERE query_id = '{sent[0][1]['query_id']}' SYNC"


@on("bigquery")
def test_bigquery_cancels_a_job_that_is_interrupted(server, monkeypatch):
    from google.cloud.bigquery import QueryJob

    def interrupted(job):
        raise KeyboardInterrupt

    cancelled = []
    monkeypatch.setattr(QueryJob, "result", interrupted)
    monkeypatch.setattr(QueryJob, "cancel", lambda job: cancelled.append(job))
    with pytest.raises(KeyboardInterrupt):
        undilute.analyze(PLAIN, engine=server.engine)
    assert cancelled


@on("clickhouse")
def test_a_clickhouse_query_keeps_the_meaning_that_it_has_there(server):
    """Its outer join fills in 0, and its WHERE reads the alias."""
    query = "SELECT variant, n, user % 7 AS user FROM flat LEFT JOIN (SELECT 8 AS who, 50 AS n) AS x"
    query += " ON flat.user = who WHERE user < 3"
    spec = {"assignments": {"query": query, "variant": "variant"}, "metrics": {"n": {"mean": "n"}}}
    found = undilute.analyze(spec, engine=server.engine)
    assert sum(found.units.values()) == len(server.query(query)) == 300
    assert "missing_values" not in {one.code for one in found.findings}


@on("clickhouse")
def test_a_clickhouse_limit_cannot_cut_an_answer_short(server):
    limits = {"max_rows_to_group_by": 50, "group_by_overflow_mode": "any"}
    for name, value in limits.items():
        server.engine.set_client_setting(name, value)
    try:
        with pytest.raises(UndiluteError, match=r"(?i)limit"):
            undilute.analyze(PLAIN, engine=server.engine)
    finally:
        server.engine.set_client_setting("max_rows_to_group_by", 0)
        server.engine.set_client_setting("group_by_overflow_mode", "throw")


@on("clickhouse")
def test_a_clickhouse_url_reaches_its_client(server, monkeypatch):
    import clickhouse_connect

    given = {}
    monkeypatch.setattr(server.engine, "close", lambda: None)
    monkeypatch.setattr(
        clickhouse_connect, "get_client", lambda **login: given.update(login) or server.engine
    )
    assert undilute.check_engine("clickhouse://me:pass@127.0.0.1:8123/logs")
    assert given["dsn"] == "clickhouse://me:pass@127.0.0.1:8123/logs"


@on("snowflake")
def test_a_snowflake_url_names_its_database_and_schema(server):
    found = undilute.analyze(PLAIN, engine=f"snowflake://me:{PASSWORD}@account/shop/logs?warehouse=small")
    assert_same_effects(found, undilute.analyze(PLAIN, TABLES))


@on("bigquery")
def test_a_bigquery_url_names_its_project_and_dataset(server, monkeypatch):
    given = {}
    monkeypatch.setattr("google.cloud.bigquery.Client", lambda **login: given.update(login) or server.engine)
    assert undilute.check_engine("bigquery://shop/logs?location=EU&maximum_bytes_billed=1000000000")
    assert given == {"project": "shop", "location": "EU"}
    settings = server.engine.default_query_job_config
    assert (settings.default_dataset.dataset_id, settings.maximum_bytes_billed) == ("logs", 10**9)


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://me:{PASSWORD}@/db?host=/no/such/folder",
        f"postgresql://me:{PASSWORD}%zz@[",
        f"postgre://me:{PASSWORD}@x",
        *(f"{scheme}://me:{PASSWORD}@[" for scheme in ("clickhouse", "trino", "snowflake", "bigquery")),
        *(f"{scheme}://me:{PASSWORD}/x@127.0.0.1" for scheme in ("clickhouse", "trino")),
    ],
)
def test_a_bad_url_does_not_show_its_password(url):
    with pytest.raises(UndiluteError) as raised:
        undilute.analyze(spec_of(), engine=url)
    assert PASSWORD not in str(raised.value)


@on("postgres")
def test_a_sparse_source_is_complete_if_it_goes_on_long_after_the_end(server):
    days = pd.date_range("2025-12-01", "2026-04-01", freq="21D") + pd.Timedelta(hours=3)
    bills = pd.DataFrame({"user": np.tile(np.arange(700), len(days)), "at": days.repeat(700)})
    server.load("bills", table := pa.Table.from_pandas(bills.assign(amount=np.arange(len(bills)) % 13.0)))
    spec = spec_of({"sum": METRICS["sum"]}, events={"e": {"table": "bills", "time": "at"}})
    found, expected = (
        undilute.analyze(spec, engine=server.engine),
        undilute.analyze(spec, TABLES | {"bills": table}),
    )
    assert found.verdicts == expected.verdicts and found.verdicts[0].decision != "keep_running"


@on("postgres")
def test_where_can_leave_out_times_that_are_no_counts(server):
    counted = "CASE WHEN n = 0 THEN 0 ELSE EXTRACT(EPOCH FROM at)::BIGINT END"
    source = {"query": f"SELECT *, {counted} AS ts FROM e", "time": "ts", "where": "ts > 0"}
    expected = undilute.analyze(
        PLAIN | {"events": {"e": {"table": "e", "time": "at", "where": "n > 0"}}}, TABLES
    )
    assert_same_effects(undilute.analyze(PLAIN | {"events": {"e": source}}, engine=server.engine), expected)


@on("trino")
def test_trino_takes_uuids(server):
    query = """SELECT *, CAST(format('%08d-0000-0000-0000-00000000000a', "user") AS UUID) AS id FROM flat"""
    spec = {
        "assignments": {"query": query, "unit": "id", "variant": "variant"},
        "metrics": {"m": {"mean": "age"}},
    }
    assert sum(undilute.analyze(spec, engine=server.engine).units.values()) == 700


@on("clickhouse")
def test_clickhouses_own_types(server):
    server.engine.command("""
        CREATE TABLE typed (
          arm Enum8('treatment' = 0, 'control' = 1), shop FixedString(2), hash UInt64, paid Decimal(18, 2),
          at DateTime('UTC'), twice Float64 MATERIALIZED paid * 2
        ) ENGINE = Memory""")
    server.engine.command("""
        INSERT INTO typed SELECT number % 2, if(number % 3, 'de', 'f'), 18446744073709551615 - number,
          number / 4, toDateTime('2026-02-01', 'UTC') + 1800 * number FROM numbers(200)""")
    rows = pd.DataFrame({"number": np.arange(200)}).eval("paid = number / 4").query("number % 2 == 1")
    values = {
        "twice": rows["paid"] * 2,
        "hash % 3": (2**64 - 1 - rows["number"].astype(object)) % 3,
        "greatest(paid % 3, 0.5)": np.maximum(rows["paid"] % 3, 0.5),
        "at >= TIMESTAMP '2026-02-02 00:00:00'": rows["number"] >= 2 * 29,
    }
    spec = {
        "assignments": {"table": "typed", "variant": "arm"},
        "window": {"timezone": "America/New_York"},
        "metrics": {f"m{place}": {"mean": sql} for place, sql in enumerate(values)},
        "analysis": {"segments": ["shop"]},
    }
    found = undilute.analyze(spec, engine=server.engine)
    assert list(found.units) == ["control", "treatment"]
    assert {one.segment["shop"] for one in found.effects if one.segment} == {"de", "f"}
    means = [one.control_value for one in found.effects if one.headline and not one.segment]
    assert means == pytest.approx([one.mean() for one in values.values()])


@on("clickhouse")
def test_clickhouse_prunes_old_partitions(server):
    rows = "SELECT user, amount, at - toIntervalDay(arrayJoin([0, 200, 400])) AS at FROM e"
    server.engine.command(
        f"CREATE TABLE parted ENGINE = MergeTree PARTITION BY toYYYYMM(at) ORDER BY () AS {rows}"
    )
    sql = undilute.explain(PLAIN | {"events": {"e": {"table": "parted", "time": "at"}}}, engine=server.engine)
    read = {table: int(rows) for _, table, _, rows, _ in server.query(f"EXPLAIN ESTIMATE {sql.rstrip(';')}")}
    assert read["parted"] == len(TABLES["e"])
