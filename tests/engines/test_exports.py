"""Exports that could be misread without a word. Control's true revenue is 20."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import assert_same_effects, codes, message, row

import undilute
from undilute import UndiluteError

N = 200
USERS = pd.DataFrame({"u": np.arange(N) + 1, "v": np.arange(N) % 2})
ORDERS = pd.DataFrame({"u": np.tile(USERS["u"], 2), "amount": np.repeat([5.0, 15.0], N)})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()


def analyse(orders, users=USERS, metric=None, **keys):
    source = (
        {"table": "e"} if not isinstance(orders, str) else {"query" if " " in orders else "table": orders}
    )
    spec = {
        "assignments": {"table": "a", "unit": "u", "variant": "v"},
        "events": {"e": source | keys},
        "metrics": {"y": {"events": "e", "sum": "amount"} | (metric or {})},
    }
    return undilute.analyze(spec, {"a": users} | ({} if isinstance(orders, str) else {"e": orders}))


def revenue(*arguments, **keys):
    return row(analyse(*arguments, **keys)).control_value


@pytest.mark.parametrize(
    ("source", "metric"),
    [
        ("t.jsonl", {"where": "lower(p.plan) = 'pro'"}),
        ("t.jsonl", {"where": "p.plan LIKE 'p%' AND p.deep.paid"}),
        ("t.jsonl", {"where": "p.tags[1] = 'a'"}),
        ("t.jsonl", {"sum": "p.deep.price"}),
        ("t.jsonl", {"sum": "2 * p.deep.price / 2"}),
        ("SELECT u, p.deep.price AS amount FROM 't.jsonl' WHERE p.plan IN ('pro')", {}),
    ],
)
def test_nested_json_of_mixed_type(source, metric):
    rows = [
        {
            "u": u,
            "amount": x,
            "p": {
                "plan": "pro",
                "tags": ["a", 1],
                "deep": {"price": str(x) if u % 3 else x, "paid": u % 3 > 0 or "true"},
            },
        }
        for u, x in zip(ORDERS["u"].tolist(), ORDERS["amount"], strict=True)
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"u": 1, "amount": 0, "p": {"plan": 0}}])))
    assert revenue(source, metric=metric) == 20


@pytest.mark.parametrize(
    "spell", ["{}.10".format, "1000000{:03}.1700000011".format, "9{:020}".format, "{:05}".format]
)
@pytest.mark.parametrize(
    "query",
    [
        "SELECT coalesce(nobody, device) AS u, amount FROM 't.csv'",
        "SELECT CASE WHEN amount > 0 THEN device ELSE nobody END AS u, amount FROM 't.csv' ORDER BY u",
        "SELECT max(device) AS u, sum(amount) AS amount FROM 't.csv' GROUP BY device",
        "WITH t AS (SELECT device AS d, amount FROM 't.csv') SELECT d AS u, amount FROM t ORDER BY d",
        "SELECT nobody AS u, amount FROM 't.csv' UNION SELECT device, amount FROM 't.csv'",
    ],
)
def test_a_query_does_not_respell_ids(query, spell):
    ORDERS.assign(device=ORDERS["u"].map(spell), nobody=None).drop(columns="u").to_csv("t.csv", index=False)
    assert revenue(query, USERS.assign(u=USERS["u"].map(spell))) == 20


UUID = "{:08x}-abcd-4ef0-8abc-def012345678".format


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (UUID, lambda u: UUID(u).upper() if u % 3 else UUID(u)),
        (lambda u: UUID(u).upper() if u % 3 else UUID(u), UUID),
        ("{:032x}".format, "{:032X}".format),
        (str, lambda u: f"{u}.0" if u % 3 else f" {u}"),
        (int, "{:03}".format),
        ("{:03}".format, float),
    ],
)
def test_ids_match_whatever_their_type_or_a_uuids_case(ours, theirs):
    assert revenue(ORDERS.assign(u=ORDERS["u"].map(theirs)), USERS.assign(u=USERS["u"].map(ours))) == 20


def test_other_ids_keep_their_case_and_zeros_and_fractions_are_not_ids():
    def spell(u):
        return ["a{}", "A{}", "{}", "0{}"][u % 4].format(u // 4 + 1)

    assert revenue(ORDERS.assign(u=ORDERS["u"].map(spell)), USERS.assign(u=USERS["u"].map(spell))) == 20
    with pytest.raises(UndiluteError, match="floats"):
        revenue(ORDERS.assign(u=ORDERS["u"] / 100), USERS.assign(u=(USERS["u"] / 100).map("{:.2f}".format)))


@pytest.mark.parametrize("kind", [str, int])
def test_parts_whose_ids_differ_in_type(kind):
    ORDERS[:N].astype({"u": float}).to_parquet("parts/1.parquet")
    ORDERS[N:].astype({"u": str}).to_parquet("parts/2.parquet")
    assert revenue("parts", USERS.astype({"u": kind})) == 20


@pytest.mark.parametrize(
    "placeholder", ["undefined", "(not set)", "NULL", "00000000-0000-0000-0000-000000000000", 0, -1]
)
def test_a_placeholder_is_no_unit(placeholder):
    users, orders = (
        pd.concat([table.astype({"u": type(placeholder)}), table[:30].assign(u=placeholder)])
        for table in (USERS, ORDERS)
    )
    result = analyse(orders, users)
    assert row(result).control_value == 20 and str(placeholder) in message(result, "placeholder_ids")


def test_an_id_of_zero_is_a_unit_unless_it_stands_out():
    for rows, units in ((9, N + 1), (10, N)):
        assert sum(analyse(ORDERS, pd.concat([USERS, USERS[:rows].assign(u=0, v=1)])).units.values()) == units


def test_a_placeholder_does_not_make_rows_repeats():
    assert revenue(ORDERS.assign(order="undefined"), id="order") == 20


@pytest.mark.parametrize("name", ["2.zip", "2.csv.bz2", "2.avro", "2.csv.1", "orders"])
def test_a_file_that_a_folder_would_skip_is_named(name):
    ORDERS.to_csv("parts/1.csv")
    for harmless in ("README.md", "_SUCCESS", "1.csv.crc"):
        Path("parts", harmless).write_text("x")
    assert revenue("parts") == 20
    Path("parts", name).write_text("x")
    with pytest.raises(UndiluteError, match=name):
        revenue("parts")


@pytest.mark.parametrize(
    ("name", "copy"), [("a.csv", "a.csv.gz"), ("a.csv", "a (1).csv"), ("a.parquet", "old/a.parquet")]
)
def test_a_file_that_is_held_twice_is_named(name, copy):
    Path("parts/old").mkdir()
    ORDERS.to_csv("parts/a.csv") if name == "a.csv" else ORDERS.to_parquet("parts/a.parquet")
    content = Path("parts", name).read_bytes()
    Path("parts", copy).write_bytes(gzip.compress(content) if copy.endswith("gz") else content)
    with pytest.raises(UndiluteError, match="count twice"):
        revenue("parts")


def test_parts_that_are_alike_in_other_partitions_or_empty_are_no_copies():
    for day in (1, 2):
        Path(f"parts/day={day}").mkdir()
        ORDERS.assign(amount=5.0).to_parquet(f"parts/day={day}/0.parquet")
        for empty in "ab":
            ORDERS[:0].to_parquet(f"parts/day={day}/{empty}.parquet")
    assert revenue("parts") == 20


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zst", "t.jsonl.gz", "t.jsonl.zst"])
def test_a_compressed_file_that_was_cut_short_is_named(name):
    text = ORDERS.to_csv() if "csv" in name else ORDERS.to_json(orient="records", lines=True)
    with pa.output_stream(name) as file:
        file.write(text.encode())
    assert revenue(name) == 20
    whole = Path(name).read_bytes()
    for kept in (len(whole) // 2, len(whole) - 3):
        Path(name).write_bytes(whole[:kept])
        for source in (name, f"FROM read_{'csv' if 'csv' in name else 'json'}('{name}')"):
            with pytest.raises(UndiluteError, match="cut short"):
                revenue(source)


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
    ],
)
def test_no_part_of_a_table_with_a_log_is_read(kind, log):
    for path in (Path("parts", log), Path("parts/data/0.parquet")):
        path.parent.mkdir()
        ORDERS.to_parquet(path)
    for source in (
        "parts",
        "parts/data",
        "parts/data/0.parquet",
        "parts/*/*.parquet",
        "FROM read_parquet('parts/data/*')",
        Path("parts").absolute().as_uri(),
    ):
        with pytest.raises(UndiluteError, match=f"(?i){kind}"):
            revenue(source)
    shutil.rmtree(Path("parts", log).parent)
    assert revenue(Path("parts").absolute().as_uri()) == 20


def test_each_use_of_a_column_reads_it_in_its_own_way():
    versions = np.resize(["1.1", "1.10", "1.2"], N)
    USERS.assign(version=versions, y=np.sin(USERS["u"])).to_csv("t.csv", index=False)
    metrics = {
        "number": {"mean": "version"},
        "text": {"any": "version = '1.10'"},
        "both": {"any": "version LIKE '%0' AND version < 1.15"},
        "adjusted": {"mean": "y", "covariates": ["version"]},
        "strata": {"mean": "y", "strata": {"by": "version", "cuts": [1.15]}},
    }
    for where in (None, "version > 1"):
        spec = {"assignments": {"table": "t.csv", "variant": "v", "where": where}}
        together = undilute.analyze(spec | {"metrics": metrics, "analysis": {"segments": ["version"]}})
        assert {e.segment["version"] for e in together.effects if e.segment} == set(versions)
        for name, metric in metrics.items():
            alone = row(undilute.analyze(spec | {"metrics": {name: metric}}))
            assert row(together, metric=name).control_value == pytest.approx(alone.control_value)
        assert row(together, metric="both").control_value == row(together, metric="text").control_value > 0


def test_rows_that_where_leaves_out_are_as_if_they_were_not_there():
    others = ORDERS.assign(test="other", amount="12 EUR", u="undefined")
    pd.concat([ORDERS.assign(test="ours"), others]).to_csv("t.csv", index=False)
    for source in ("t.csv", "FROM 't.csv'"):
        result = analyse(source, where="test = 'ours'")
        assert_same_effects(result, analyse(ORDERS))
        assert not codes(result)
