"""What is particular to Spark: frames, files, URLs, and sessions that refuse things."""

import json
import subprocess
import sys

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conformance import EVENTS, ODD, ORDERS, SPECS, TABLES, WINDOW, answers
from servers import CONNECT_PORT, on, stored
from support import METRICS, assert_same, spec_of, with_history

import undilute
from undilute import UndiluteError
from undilute.engines.duck import DuckDB
from undilute.spec.load import load, to_toml


@on("spark")
def test_spark_takes_its_own_frames_local_frames_and_files(server, tmp_path):
    spec, cached = (
        spec_of({"sum": METRICS["sum"], "orders": ORDERS}, events=EVENTS),
        server.engine.table("e").selectExpr("*", "2 AS two").cache(),
    )
    duckdb.from_arrow(TABLES["a"]).write_csv(str(tmp_path / "a.csv"))
    in_file = spec | {"assignments": spec["assignments"] | {"table": str(tmp_path / "a.csv")}}
    found = undilute.analyze(in_file, {"e": cached, "orders": TABLES["orders"].to_pandas()})
    assert_same(answers(found), answers(undilute.analyze(spec, TABLES)))
    assert cached.storageLevel.useMemory
    cached.unpersist(blocking=True)


@on("spark")
@pytest.mark.parametrize("url", ["local[1]", "sc://127.0.0.1:{port}"])
def test_the_command_reaches_spark_by_url(server, url, tmp_path):
    duckdb.from_arrow(TABLES["a"]).write_csv(str(tmp_path / "a.csv"))
    duckdb.from_arrow(TABLES["e"]).write_parquet(str(tmp_path / "e.parquet"))
    spec = with_history(spec_of({"sum": METRICS["sum"]}, trigger={"events": "e", "when": "fired"}))
    spec["assignments"]["table"], spec["events"]["e"]["table"] = "a.csv", "e.parquet"
    (tmp_path / "spec.toml").write_text(to_toml(load(spec)))
    address = url.format(port=server.engine.sparkContext.getConf().get(CONNECT_PORT))
    command = [sys.executable, "-m", "undilute", "analyze", "spec.toml", "--json", "--engine", address]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    assert_same(
        json.loads(printed.stdout)["effects"], answers(undilute.analyze(tmp_path / "spec.toml"))["effects"]
    )
    assert not stored(server.engine)


@on("spark")
def test_spark_keeps_partitions_that_look_like_one_number_apart(server, tmp_path):
    for place, version in enumerate(["1.1", "1.10"]):
        (folder := tmp_path / f"ver={version}").mkdir()
        duckdb.from_arrow(TABLES["flat"][place * 300 :][:300]).write_parquet(str(folder / "part.parquet"))
    spec = {
        "assignments": {"table": str(tmp_path), "variant": "ver", "control": "1.1"},
        "metrics": {"m": {"mean": "age"}},
    }
    assert undilute.analyze(spec, engine=server.engine).units == {"1.1": 300, "1.10": 300}


@on("spark")
def test_spark_keeps_the_unit_table_between_queries(server):
    calls = server.engine.sparkContext.accumulator(0)
    server.engine.udf.register("counted", lambda session: calls.add(1) or session, "long")
    undilute.analyze(with_history(spec_of({"m": {"events": "e", "sum": "counted(n)"}})), engine=server.engine)
    assert 0 < calls.value <= 2 * len(TABLES["e"])


def with_unused_nanoseconds(rows, folder):
    pq.write_table(rows.append_column("seen", rows["at"].cast(pa.timestamp("ns"))), folder / "e.parquet")


def with_a_column_gained_later(rows, folder):
    pq.write_table(rows[:900], folder / "1.parquet")
    pq.write_table(rows[900:].append_column("new", rows["amount"][900:]), folder / "2.parquet")


def with_unsigned_ids(rows, folder):
    pq.write_table(rows.set_column(0, "user", rows["user"].cast("uint64")), folder / "e.parquet")


def with_partitions(rows, folder):
    pq.write_to_dataset(rows, folder, partition_cols=["kind"])


def with_nanoseconds(rows, folder):
    pq.write_table(rows.set_column(1, "at", rows["at"].cast(pa.timestamp("ns", "UTC"))), folder / "e.parquet")


def with_times_as_text(rows, folder):
    pq.write_table(rows.set_column(1, "at", rows["at"].cast("string")), folder / "e.parquet")


@on("spark")
@pytest.mark.parametrize(
    "write",
    [
        with_unused_nanoseconds,
        with_a_column_gained_later,
        with_unsigned_ids,
        with_partitions,
        with_nanoseconds,
        with_times_as_text,
    ],
)
def test_spark_reads_the_parquet_that_duckdb_does(server, write, tmp_path, monkeypatch):
    write(TABLES["e"].select(["user", "at", "amount", "kind"]), tmp_path)
    spec = spec_of({"sum": METRICS["sum"] | {"where": "kind = 'a'"}})
    expected = undilute.analyze(spec, TABLES)
    if write not in (with_nanoseconds, with_times_as_text):  # which only the driver can read
        monkeypatch.delattr(DuckDB, "to_arrow")
    spec["events"] = {"e": {"table": f"{tmp_path}/**/*.parquet", "time": "at"}}
    assert_same(
        answers(undilute.analyze(spec, engine=server.engine))["effects"], answers(expected)["effects"]
    )


@on("spark")
def test_spark_works_where_settings_and_caches_are_refused(server, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("This is not supported on serverless compute.")

    for method in ("persist", "cache", "localCheckpoint"):
        monkeypatch.setattr(type(server.engine.table("a")), method, refuse)
    monkeypatch.setattr(type(server.engine.conf), "set", refuse)
    spec = spec_of({"sum": METRICS["sum"]}, window=WINDOW, analysis={"segments": [ODD]})
    assert_same(
        answers(undilute.analyze(spec, engine=server.engine)), answers(undilute.analyze(spec, TABLES))
    )
    with pytest.raises(UndiluteError, match=r"Set spark\.sql\.session\.timeZone to America"):
        undilute.analyze(SPECS["days of a zone"], engine=server.engine)


@on("spark")
def test_sparks_plans_stay_small(server, monkeypatch):
    sizes, collect = [], type(server.engine.table("a")).collect

    def measured(frame):
        sizes.append(len(frame._jdf.queryExecution().toString()))
        return collect(frame)

    monkeypatch.setattr(type(server.engine.table("a")), "collect", measured)
    undilute.analyze(SPECS["user scope"], engine=server.engine)
    assert 0 < max(sizes) < 200_000
