"""The kernel gives SQL's answers, on ids and sizes that the conformance suite does not have."""

import gc
import os
import subprocess
import sys
import tempfile
import uuid
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import (
    METRICS,
    QUANTILES,
    arms,
    assert_same,
    assert_same_effects,
    flat,
    logs,
    spec_of,
    use_kernel,
    with_history,
)

import undilute
from undilute import loops
from undilute.engines.duck import DuckDB
from undilute.units.kernel.memory import Index, Room, keys_of

TABLES = logs(3, users=600)
SPEC = with_history(spec_of(trigger={"events": "e", "when": "fired"}, analysis={"daily": True}))
IDS = {
    "far apart": lambda n: (n - 300) * 2**53 + 1,
    "unsigned": lambda n: np.uint64(2**64 - 1 - n),
    "floats": lambda n: n + 0.5,
    "uuids": lambda n: str(uuid.uuid5(uuid.NAMESPACE_DNS, str(n))),
    "alike but for their ends": lambda n: "値" * 20 + "x" * (n % 9) + str(n // 9),
    "longer than any assigned": lambda n: f"u{n}" if n < 600 else f"u{n - 600}" + "0" * 30,
}


def answers(spec, tables, **options):
    found = undilute.analyze(spec, tables, **options).to_dict()
    return {name: found[name] for name in ("effects", "findings", "checks", "coverage", "daily", "halves")}


def agrees(monkeypatch, spec, tables, **options):
    expected, folds = answers(spec, tables), use_kernel(monkeypatch)
    assert_same(answers(spec, tables, **options), expected)
    return folds


@pytest.mark.parametrize("name", IDS)
def test_ids_of_any_kind_are_matched_exactly(name, monkeypatch):
    tables = {key: one.assign(user=[IDS[name](int(n)) for n in one["user"]]) for key, one in TABLES.items()}
    tables["e"]["session"] = [IDS[name](n % 600) for n in tables["e"]["session"].tolist()]
    assert agrees(monkeypatch, SPEC, tables)


def test_rows_without_an_id_a_session_or_a_time_in_any_order(monkeypatch):
    events = TABLES["e"].sample(frac=1, random_state=0).astype({"user": "Int64", "session": "Int64"})
    for every, column in ((7, "user"), (5, "session"), (211, "at")):
        events.loc[events.index[::every], column] = None
    events.loc[events.index[3], "at"] = pd.Timestamp("2199-01-01")
    assert agrees(monkeypatch, SPEC, TABLES | {"e": events}, threads=4)


@pytest.mark.parametrize("value", ["sum(amount)", "avg(amount)", "min(amount)", "count(amount)", "count(*)"])
def test_plain_aggregates_of_a_session(value, monkeypatch):
    spec = with_history(spec_of({"m": METRICS["sessions"] | {"mean": value}}))
    assert agrees(monkeypatch, spec, TABLES)


def test_sql_takes_the_other_aggregates(monkeypatch):
    spec = spec_of({"m": METRICS["sessions"] | {"mean": "median(amount)"}})
    assert not agrees(monkeypatch, spec, TABLES)


@pytest.mark.parametrize(("room", "spills"), [(300_000, [True]), (20_000, [])])
def test_past_its_memory_it_spills_or_leaves_the_work_to_sql(room, spills, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(DuckDB, "free_memory", lambda _: room)
    metrics = {f"m{n}": {"events": "e", "sum": f"amount + {n}"} for n in range(12)}
    spec = SPEC | {"metrics": metrics, "events": {"e": {"table": "e", "time": "at"}}}
    assert [one.spills for one in agrees(monkeypatch, spec, TABLES)] == spills
    assert not list(tmp_path.iterdir())


def test_keys_that_share_a_slot_stay_apart_as_the_index_grows():
    index, texts = Index(1, Room(10**9)), [f"{n:x}" * (1 + n // 400) for n in range(1, 2_000)]
    texts = list(dict.fromkeys(texts))
    for start in range(0, len(texts), 100):
        index.add(keys_of(pa.array(texts[start : start + 100])))
    found = index.find(keys_of(pa.array([*texts, "", "z" * 99]), index.words))
    assert found.tolist() == [*range(len(texts)), len(texts), len(texts)]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frames_numbers_are_read_in_place(library, monkeypatch):
    rng, units = np.random.default_rng(0), 9_000
    columns = {"v": arms(units), "y": rng.lognormal(0, 2, units), "n": rng.poisson(3, units)}
    columns |= {
        "b": rng.random(units) < 0.3,
        "x": np.where(rng.random(units) < 0.1, np.nan, 1e7 + columns["n"]),
    }
    frame = library(columns)
    if library is pa.table:
        frame = pa.concat_tables([frame[:1_234], frame[1_234:]])
    metric = {"mean": "y", "covariates": ["n", "b", "x"], "strata": "auto", "cap": 0.99}
    monkeypatch.setattr("undilute.units.arrays.reading.SqlBuilt.table", lambda *_: None)
    by_sql = flat(frame, metric).to_dict()["effects"]
    monkeypatch.undo()
    assert_same(flat(frame, metric).to_dict()["effects"], by_sql)
    use_kernel(monkeypatch)
    assert_same(flat(frame, metric).to_dict()["effects"], by_sql)


def test_ctrl_c_stops_it_between_blocks_and_the_next_run_is_right(monkeypatch):
    expected, merge = answers(SPEC, TABLES), loops.merge
    use_kernel(monkeypatch)

    def interrupted(*_):
        monkeypatch.setattr(loops, "merge", merge)
        raise KeyboardInterrupt

    monkeypatch.setattr(loops, "merge", interrupted)
    with pytest.raises(KeyboardInterrupt):
        answers(SPEC, TABLES, threads=4)
    assert_same(answers(SPEC, TABLES, threads=4), expected)


def test_it_compiles_where_no_cache_can_be_written():
    # This locator finds a folder only for code that IPython runs.
    script = (
        "import numpy as np; from undilute import loops; print(loops.gather(np.arange(3.0), np.array([2])))"
    )
    no_cache = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    assert subprocess.check_output([sys.executable, "-c", script], env=no_cache, text=True) == "[2.]\n"


def test_a_small_job_does_not_import_numba(tmp_path):
    script = "import sys; from undilute.cli import main; main(standalone_mode=False); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "demo", str(tmp_path)], text=True)
    assert "duckdb" in printed.split()
    assert "numba" not in printed.split()


def test_its_arrays_are_freed_at_once(monkeypatch):
    folds = use_kernel(monkeypatch)
    gc.disable()
    try:
        undilute.analyze(SPEC | {"metrics": {"sum": METRICS["sum"], "p90": QUANTILES["rows"]}}, TABLES)
        held = weakref.ref(folds.pop())  # outside the assertion, whose terms pytest keeps
        assert held() is None
    finally:
        gc.enable()


def test_minus_zero_is_no_other_value(monkeypatch):
    tables, spec = logs(), spec_of({"y": {"events": "e", "distinct": "round((amount - 8) / 3)"}})
    by_sql = undilute.analyze(spec, tables)
    finished = use_kernel(monkeypatch)
    assert_same_effects(undilute.analyze(spec, tables), by_sql)
    assert finished


@pytest.mark.parametrize("units", [2, 150])
def test_rows_of_no_unit_are_still_counted(monkeypatch, units):
    tables = logs()
    tables["a"] = tables["a"].groupby("variant").head(units)
    spec = with_history(spec_of(trigger={"events": "e", "when": "fired"}))
    by_sql = undilute.analyze(spec, tables)
    use_kernel(monkeypatch)
    found = undilute.analyze(spec, tables)
    assert_same_effects(found, by_sql)
    assert found.findings == by_sql.findings
