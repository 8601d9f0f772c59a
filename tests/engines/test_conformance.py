"""Every engine gives DuckDB's answers.

PostgreSQL needs UNDILUTE_POSTGRES, a URL of a role that may create tables.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from urllib.parse import urlsplit

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import (
    FURTHER,
    METRICS,
    QUANTILES,
    assert_same,
    interleaved,
    logs,
    row,
    spec_of,
    two_sources,
    use_kernel,
    with_history,
    with_orders,
)

import undilute
from undilute import UndiluteError
from undilute.spec.load import load, to_toml

pytestmark = pytest.mark.xdist_group("engines")
ODD = '値 "x" `y` it\'s'
PASSWORD = "hunter2-secret"
CONNECT_PORT = "spark.connect.grpc.binding.port"


def make_tables():
    tables = logs(7, users=700, variants=("control", "o'b\\c%"))
    a, e = tables["a"], tables["e"]
    a.loc[::9, "age"] = np.nan
    a.loc[::11, "country"] = None
    a[ODD] = np.where(a["user"] % 2, "x'; ${a} -- FROM _units", "Y\\")
    later = a[:4].assign(at=a["at"] + pd.Timedelta(days=1), variant="control")
    e = e.assign(
        at=e["at"].dt.tz_localize("UTC"),
        id=np.arange(len(e)) // 1.01,
        spend=np.exp(e["amount"] * 1.5 - 10),
        n=e["session"] % 3,
        day=e["at"],
    )
    e[ODD] = e["amount"]
    orders = pd.DataFrame(
        {
            "user": e["user"].astype(str),
            "day": e["at"].dt.date,
            "amount": e["amount"],
            "session": e["session"],
        }
    )[::3]
    log, outcomes, _ = interleaved(200, requests=2)
    drafted = interleaved(200, "team_draft")[0]
    return {
        "a": pd.concat([a, later]),
        "flat": a,
        "bare": a[["user", "variant", "at"]],
        "o": with_orders(tables)["o"],
        "e": e,
        "orders": orders,
        "mixed": e.assign(at=e["at"].where(e["n"] > 0, e["at"].dt.floor("D"))),
        "exposed": a[:200].assign(at=a["at"] - pd.Timedelta(milliseconds=5), amount=3.0),
        "pairs": pd.concat([log, log.assign(unit=log["unit"] + 1_000).replace({"ranker": {"new": "third"}})]),
        "log": log,
        "drafted": drafted,
        "outcomes": outcomes,
    }


TABLES = {name: pa.Table.from_pandas(table, preserve_index=False) for name, table in make_tables().items()}


def on_duckdb():
    connection = duckdb.connect()
    for name, table in TABLES.items():
        connection.from_arrow(table).create(name)
    yield connection


def on_postgres():
    psycopg = pytest.importorskip("psycopg", reason="PostgreSQL needs the extra postgres")
    url = os.environ.get("UNDILUTE_POSTGRES") or pytest.skip(
        "UNDILUTE_POSTGRES does not name a PostgreSQL server"
    )
    name, server = f"undilute_{uuid.uuid4().hex}", urlsplit(url)
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
        admin.execute(f"REVOKE TEMPORARY ON DATABASE {name} FROM PUBLIC")
        with psycopg.connect(server._replace(path=name).geturl()) as owner:
            owner.execute("CREATE EXTENSION citext")
            for table in TABLES:
                copy_table(owner, table)
            owner.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name}; ANALYZE")
        yield f"postgresql://{name}:{PASSWORD}@{server.hostname}:{server.port}/{name}"
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        admin.execute(f"DROP ROLE {name}")


def copy_table(connection, name):
    relation = duckdb.from_arrow(TABLES[name])
    kinds = (str(kind).replace("DOUBLE", "FLOAT8").replace("_NS", "") for kind in relation.types)
    columns = ", ".join(
        '"{}" {}'.format(column.replace('"', '""'), kind)
        for column, kind in zip(relation.columns, kinds, strict=True)
    )
    connection.execute(f"CREATE TABLE {name} ({columns})")
    with connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
        for record in TABLES[name].to_pylist():
            copy.write_row(list(record.values()))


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
    yield session
    assert {view.viewName for view in session.sql("SHOW VIEWS").collect()} == set(TABLES)
    assert not stored(session)
    assert session.conf.get("spark.sql.session.timeZone") == "Asia/Kolkata"
    session.stop()


def stored(session):
    return session.sparkContext._jsc.sc().getPersistentRDDs().size()


@pytest.fixture(scope="module", params=["duckdb", "postgres", "spark"])
def engine(request, tmp_path_factory):
    start = {
        "duckdb": on_duckdb,
        "postgres": on_postgres,
        "spark": lambda: on_spark(tmp_path_factory.mktemp("spark")),
    }
    yield from start[request.param]()


EVENTS = {
    "e": {"table": "e", "time": "at", "session": "session", "id": "id"},
    "orders": {"table": "orders", "time": "day", "session": "session"},
}
WINDOW = {"start": "2026-02-01", "end": "2026-02-13", "history": "8d", "timezone": "America/St_Johns"}
ORDERS = {"events": "orders", "sum": "amount"}
WHALES = {
    "events": "e",
    "sum": "spend",
    "cap": 0.95,
    "focus": "typical",
    "strata": {"quantiles": [0.5], "weights": [1, 2, 3]},
}
SPECS = {
    "extremes": with_history(
        spec_of(
            {kind: {"events": "e", kind: "amount - 50"} for kind in ("max", "min")},
            analysis={"daily": True, "primary": "max"},
        )
    ),
    "kinds": spec_of(
        METRICS
        | {
            "orders": ORDERS,
            "odd": {"events": "e", "mean": ODD, "covariates": ["age", ODD]},
            "divided": {"events": "e", "mean": "n * n / (n * 2)"},
        },
        events=EVENTS,
        window=WINDOW,
    ),
    "user scope": spec_of(
        {kind: METRICS[kind] for kind in ("any", "ratio")} | {"orders": ORDERS},
        events=EVENTS,
        trigger={"events": "e", "when": "fired"},
        analysis={"methods": "all"},
    ),
    "session scope": spec_of(
        {"sessions": METRICS["sessions"], "orders": ORDERS},
        events=EVENTS,
        trigger={"events": "e", "when": "fired", "scope": "session"},
        analysis={"methods": "all"},
    ),
    "sessions of another source": spec_of(
        {"orders": ORDERS, "baskets": ORDERS | {"per": "session", "sum": "max(amount)"}},
        events=EVENTS | {"e": {"table": "e", "time": "at"}},
        trigger={"events": "e", "when": "fired"},
    ),
    "triggers before assignment": spec_of(
        {"sum": METRICS["sum"], "shown": {"events": "x", "sum": "amount", "trigger": False}},
        events={"e": {"table": "e", "time": "at"}, "x": {"table": "exposed", "time": "at"}},
        trigger={"events": "x", "when": "amount > 0"},
    ),
    "whales": with_history(spec_of({"spend": WHALES}, analysis={"segments": [[ODD, "country"]]})),
    "days": spec_of(
        {"sum": METRICS["sum"]},
        window=WINDOW | {"follow": "5d"},
        trigger={"events": "e", "when": "fired"},
        analysis={"daily": True, "sequential": True, "planned_units": 900},
    ),
    "a ramp": with_history(
        spec_of(
            {"spend": {"events": "e", "sum": "spend", "strata": "auto"}, "ratio": METRICS["ratio"]},
            assignments={
                "table": "a",
                "unit": "user",
                "variant": "variant",
                "time": "at",
                "where": "user % 50 <> 0",
                "lead": "30s",
                "phases": [
                    {"start": f"2026-02-0{day}", "split": {"control": 1, "o'b\\c%": 1}} for day in (1, 3)
                ],
            },
            events={"e": {"table": "mixed", "time": "at", "through": "2026-02-12"}},
            analysis={"segments": ["country"], "primary": "spend"},
        )
    ),
    "further kinds": with_history(
        two_sources(
            {name: FURTHER[name] for name in ("at_least", "funnel", "orders", "ratio_of", "retained")}
            | {"days": {"events": "e", "distinct": "CAST(day AS DATE)", "where": "clicked"}},
            trigger={"events": "e", "when": "fired"},
        )
    ),
    "further kinds by day": two_sources(
        {name: FURTHER[name] for name in ("amounts", "funnel")}, analysis={"daily": True}
    ),
    "quantiles": with_history(
        spec_of(
            {name: QUANTILES[name] for name in ("rows", "tied")}, trigger={"events": "e", "when": "fired"}
        )
    ),
    "attributes": spec_of(
        {"rows": QUANTILES["rows"] | {"covariates": ["country"]}},
        assignments={"table": "bare", "unit": "user", "variant": "variant", "time": "at"},
        attributes={"users": {"table": "flat"}},
        analysis={"segments": [{"by": "age", "quantiles": [0.5]}]},
    ),
    "totals": {
        "assignments": {"table": "flat", "variant": "variant", "totals": {"control": 900, "o'b\\c%": 950}},
        "metrics": {"age": {"sum": "age"}, "listed": {"count": "*"}},
    },
    "many units": {
        "assignments": {
            "query": "SELECT CASE WHEN session % 9 = 0 THEN 1 ELSE 0 END AS v, n, spend FROM e",
            "variant": "v",
        },
        "metrics": {"spend": {"sum": "spend", "strata": {"by": "n"}}},
    },
    "one table": {
        "assignments": {"query": "SELECT * FROM flat WHERE age IS NULL OR age > 20", "variant": "variant"},
        "metrics": {
            "age": {"mean": "age + 1000000000", "strata": {"by": "country"}},
            "old": {"any": "age > 50"},
        },
    },
}


def answers(result):
    return {
        name: value
        for name, value in result.to_dict().items()
        if name not in ("sql", "spec", "inputs", "frozen")
    }


@pytest.mark.parametrize("name", SPECS)
def test_analyses_agree(engine, name):
    found = undilute.analyze(SPECS[name], engine=engine)
    assert_same(answers(found), answers(undilute.analyze(SPECS[name], TABLES)))
    assert all(effect.se for effect in found.effects if effect.headline and effect.segment is None)
    assert name != "whales" or row(found, "raw").tail_aware
    assert PASSWORD not in found.to_json()


@pytest.mark.parametrize("name", SPECS)
def test_the_kernel_agrees(name, monkeypatch):
    expected = undilute.analyze(SPECS[name], TABLES)
    folds = use_kernel(monkeypatch)
    assert_same(answers(undilute.analyze(SPECS[name], TABLES)), answers(expected))
    assert bool(folds) == (name not in ("sessions of another source", "many units", "one table", "totals"))


@pytest.mark.parametrize(("log", "prediction"), [("log", "prediction"), ("drafted", None), ("pairs", None)])
def test_comparisons_agree(engine, log, prediction):
    found, expected = (
        undilute.compare(log, "outcomes", "bought", "old", prediction, **where)
        for where in ({"engine": engine}, {"tables": TABLES})
    )
    assert_same(answers(found), answers(expected))


def test_calibration_and_plans_agree_within_their_simulation(engine):
    spec = with_history(spec_of({"sum": METRICS["sum"]}))
    for verb, section, figure in (
        (undilute.calibrate, "calibration", "spread"),
        (undilute.plan, "plan", "units"),
    ):
        found, expected = (
            getattr(verb(spec, lift=0.2, **where), section)[-1]
            for where in ({"engine": engine}, {"tables": TABLES})
        )
        assert getattr(found, figure) == pytest.approx(getattr(expected, figure), rel=0.2)
    unassigned = spec | {"assignments": spec["assignments"] | {"table": "not_yet"}}
    assert undilute.plan(unassigned, engine=engine).plan[0].detectable_lift


def test_explained_sql_runs_on_its_engine(engine):
    spec = with_history(spec_of({"sessions": METRICS["sessions"]}, trigger={"events": "e", "when": "fired"}))
    dialect = "postgres" if isinstance(engine, str) else "spark" if hasattr(engine, "catalog") else "duckdb"
    sql = undilute.explain(spec, TABLES, dialect=dialect).rstrip(";")
    if dialect == "postgres":
        with pytest.importorskip("psycopg").connect(engine) as connection:
            rows = connection.execute(sql.encode()).fetchall()
    else:
        rows = engine.sql(sql).collect() if dialect == "spark" else engine.sql(sql).fetchall()
    assert [found[2] for found in rows] == list(undilute.analyze(spec, TABLES).units.values())


def test_errors_are_ours_and_hold_no_password(engine):
    for change in (
        {"assignments": {"table": "nowhere", "variant": "v", "unit": "u"}},
        {"metrics": {"m": {"events": "e", "sum": "no_such_function(amount)"}}},
    ):
        with pytest.raises(UndiluteError, match=r"(?i)nowhere|no_such_function") as raised:
            undilute.analyze(spec_of() | change, engine=engine)
        assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
def test_spark_takes_its_own_frames_local_frames_and_files(engine, tmp_path):
    spec, cached = (
        spec_of({"sum": METRICS["sum"], "orders": ORDERS}, events=EVENTS),
        engine.table("e").selectExpr("*", "2 AS two").cache(),
    )
    duckdb.from_arrow(TABLES["a"]).write_csv(str(tmp_path / "a.csv"))
    in_file = spec | {"assignments": spec["assignments"] | {"table": str(tmp_path / "a.csv")}}
    found = undilute.analyze(in_file, {"e": cached, "orders": TABLES["orders"].to_pandas()})
    assert_same(answers(found), answers(undilute.analyze(spec, TABLES)))
    assert cached.storageLevel.useMemory
    cached.unpersist(blocking=True)


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
@pytest.mark.parametrize("url", ["local[1]", "sc://127.0.0.1:{port}"])
def test_the_command_reaches_spark_by_url(engine, url, tmp_path):
    duckdb.from_arrow(TABLES["a"]).write_csv(str(tmp_path / "a.csv"))
    duckdb.from_arrow(TABLES["e"]).write_parquet(str(tmp_path / "e.parquet"))
    spec = with_history(spec_of({"sum": METRICS["sum"]}, trigger={"events": "e", "when": "fired"}))
    spec["assignments"]["table"], spec["events"]["e"]["table"] = "a.csv", "e.parquet"
    (tmp_path / "spec.toml").write_text(to_toml(load(spec)))
    address = url.format(port=engine.sparkContext.getConf().get(CONNECT_PORT))
    command = [sys.executable, "-m", "undilute", "analyze", "spec.toml", "--json", "--engine", address]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert_same(
        json.loads(printed.stdout)["effects"], answers(undilute.analyze(tmp_path / "spec.toml"))["effects"]
    )
    assert not stored(engine)


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
def test_spark_keeps_partitions_that_look_like_one_number_apart(engine, tmp_path):
    for place, version in enumerate(["1.1", "1.10"]):
        (folder := tmp_path / f"ver={version}").mkdir()
        duckdb.from_arrow(TABLES["flat"][place * 300 :][:300]).write_parquet(str(folder / "part.parquet"))
    spec = {
        "assignments": {"table": str(tmp_path), "variant": "ver", "control": "1.1"},
        "metrics": {"m": {"mean": "age"}},
    }
    assert undilute.analyze(spec, engine=engine).units == {"1.1": 300, "1.10": 300}


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("('u' || {})::citext", "'U' || {}"), ("({} + 9007199254740993)::numeric", "{} + 9007199254740993")],
)
def test_postgres_matches_ids_as_their_types_do(engine, ours, theirs):
    spec = spec_of({"cents": {"events": "e", "sum": "floor(amount + 0.5) * 25 % 100"}})
    expected = undilute.analyze(spec, TABLES)
    for source, spelled in ((spec["assignments"], ours), (spec["events"]["e"], theirs)):
        unit = spelled.format('"user"')
        source |= {"query": f"SELECT *, {unit} AS who FROM {source.pop('table')}", "unit": "who"}
    assert_same(answers(undilute.analyze(spec, engine=engine))["effects"], answers(expected)["effects"])


@pytest.mark.parametrize("engine", ["spark"], indirect=True)
def test_spark_keeps_the_unit_table_between_queries(engine):
    calls = engine.sparkContext.accumulator(0)
    engine.udf.register("counted", lambda session: calls.add(1) or session, "long")
    undilute.analyze(with_history(spec_of({"m": {"events": "e", "sum": "counted(n)"}})), engine=engine)
    assert 0 < calls.value <= 2 * len(TABLES["e"])


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql://me:{PASSWORD}@/db?host=/no/such/folder",
        f"postgresql://me:{PASSWORD}%zz@[",
        f"postgre://me:{PASSWORD}@x",
    ],
)
def test_a_bad_url_does_not_show_its_password(url):
    with pytest.raises(UndiluteError) as raised:
        undilute.analyze(spec_of(), engine=url)
    assert PASSWORD not in str(raised.value)
