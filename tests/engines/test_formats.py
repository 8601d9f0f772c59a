"""Workbooks, archives, encodings, lakes and nested fields give what the clean table does."""

import gzip
import json
import re
import tempfile
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import arms, assert_same_effects, interleaved

import undilute
from undilute import UndiluteError

N = 300
TABLE = pd.DataFrame({
    "id": np.arange(N) + 10**12,
    "v": arms(N),
    "at": pd.Timestamp("2026-02-01 08:30:15") + pd.to_timedelta(np.arange(N) * 7, "min"),
    "y": np.arange(N) % 17 / 4,
    "paid": np.resize(["€", "£", "“$”"], N),
})  # fmt: skip
CLEAN = TABLE.to_csv(index=False)
HALVES = TABLE[:100], TABLE[100:]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    yield
    assert not list(Path("scratch").iterdir())


def analyse(table, value="y", **keys):
    is_file = isinstance(table, str)
    source = {"table": table if is_file else "t", "unit": "id", "variant": "v", "time": "at"} | keys
    spec = {"assignments": source, "metrics": {"y": {"mean": value, "where": "paid <> '€'"}}}
    return undilute.analyze(spec | {"window": {"end": "2026-02-02"}}, None if is_file else {"t": table})


def assert_right(table, **keys):
    assert_same_effects(analyse(table, **keys), analyse(TABLE))


def zipped(name, members):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, text in members.items():
            archive.writestr(member, text)
    return name


def test_a_workbook_with_a_title_and_other_sheets():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="Blank")
        pd.DataFrame({"About": ["February's test"]}).to_excel(book, sheet_name="Read me")
        TABLE.to_excel(book, sheet_name="Data", index=False, startrow=2)
        book.sheets["Data"]["A1"] = "February's test"
    assert_right("t.xlsx")


def test_a_workbook_of_several_sheets_needs_one_named():
    with pd.ExcelWriter("t.xlsx") as book:
        TABLE[:50].to_excel(book, sheet_name="Draft", index=False)
        TABLE.to_excel(book, sheet_name="Final", index=False)
    with pytest.raises(UndiluteError, match=r"'Draft', 'Final'\. Name one with `sheet`"):
        analyse("t.xlsx")
    with pytest.raises(UndiluteError, match="Did you mean 'Final'"):
        analyse("t.xlsx", sheet="Finale")
    assert_right("t.xlsx", sheet="final")


def test_each_of_several_sheets_has_its_name_as_a_column():
    with pd.ExcelWriter("t.xlsx") as book:
        for name, rows in TABLE.groupby("v"):
            rows.drop(columns="v").to_excel(book, sheet_name=f"{name} 50% a=b", index=False)
    found = analyse(
        "t.xlsx", sheet=["control 50% a=b", "treatment 50% a=b"], variant="sheet", control="control 50% a=b"
    )
    assert found.effects[0].effect == pytest.approx(analyse(TABLE).effects[0].effect)


def test_cells_that_are_merged_down_a_column_stand_in_each_row():
    TABLE.set_index(["v", "id"]).sort_index().to_excel("t.xlsx")
    assert_right("t.xlsx")


def test_ids_that_a_workbook_has_rounded_are_refused():
    TABLE.assign(id=TABLE["id"] + 10**17).to_excel("t.xlsx", index=False)
    with pytest.raises(UndiluteError, match=r"t\.xlsx, line 2: .* lost its last digits"):
        analyse("t.xlsx")


def test_an_archive_is_read_as_a_folder_is():
    parts = {f"export/{place}.csv": half.to_csv(index=False) for place, half in enumerate(HALVES)}
    assert_right(zipped("t.zip", parts | {"__MACOSX/export/._0.csv": "\0", "README.md": "Hello"}))
    assert_right(zipped("climbs.zip", {"../../t.csv": CLEAN}))
    assert not Path("t.csv").exists()
    with pytest.raises(UndiluteError, match=r"t\.zip/more\.avro .* would be missed"):
        analyse(zipped("t.zip", parts | {"more.avro": "Obj"}))


def test_a_file_beside_its_zip_is_refused():
    Path("parts/t.csv").write_text(CLEAN, "utf-8")
    zipped("parts/t.zip", {"t.csv": CLEAN})
    with pytest.raises(UndiluteError, match="would count twice"):
        analyse("parts")


@pytest.mark.parametrize("named", ["windows-1252", "cp1252", "latin-1"])
def test_windows_1252(named):
    Path("t.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(UndiluteError, match="`encoding`"):
        analyse("t.csv")
    assert_right("t.csv", encoding=named)


@pytest.mark.parametrize("named", ["hex", "no such", "utf\0"])
def test_an_unknown_encoding_is_named(named):
    with pytest.raises(UndiluteError, match="encoding"):
        analyse("t.csv", encoding=named)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n", 150).encode(),
        CLEAN.replace("\n", "\r", 150).encode(),
        CLEAN.replace("\n", "\n \t \n", 3).encode() + b"  ",
        CLEAN.encode("utf-16"),
    ],
    ids=["mixed", "old Mac", "spaces", "UTF-16"],
)
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_untidy_text(saved, name):
    Path(name).write_bytes(gzip.compress(saved) if name.endswith("gz") else saved)
    assert_right(name)
    assert "scratch" not in analyse(name).to_json()


def test_a_bad_row_of_an_untidy_file_is_found_in_the_users_own():
    Path("t.csv").write_text(CLEAN.replace("\n", "\r\n", 3) + "1,control\n", "utf-8", newline="")
    with pytest.raises(UndiluteError, match=r"^assignments: t\.csv, line 302 "):
        analyse("t.csv")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ""])
def test_an_empty_part(suffix):
    for place, half in enumerate(HALVES):
        path = f"parts/00000{place}_0{suffix}"
        if suffix == ".jsonl":
            half.to_json(path, orient="records", lines=True, date_format="iso")
        else:
            half.to_csv(path, index=False) if suffix == ".csv" else half.to_parquet(path)
    Path(f"parts/000002_0{suffix}").touch()
    assert_right("parts")


def test_parquet_without_a_suffix():
    TABLE.to_parquet("20260201_120000_00001_abcde")
    assert_right("20260201_120000_00001_abcde")


def records():
    return json.loads(TABLE.to_json(orient="records", date_format="iso"))


def test_json_keys_that_differ_in_case_matter_only_if_they_are_used():
    rows = [
        one | {"extra": {"Plan" if i % 2 else "plan": 1, "y": one["y"]}, "nN"[i % 2]: 1}
        for i, one in enumerate(records())
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_right("t.jsonl", value="extra.y")
    for used in ("extra.plan", "n"):
        with pytest.raises(UndiluteError, match="several letter cases"):
            analyse("t.jsonl", value=used)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "frame"])
def test_unit_time_and_variant_may_be_nested(kind):
    rows = records() if kind == "jsonl" else TABLE.to_dict("records")
    nested = [
        {"user": {"id": one.pop("id")}, "test": {"arm": {"v": one.pop("v")}, "at": one.pop("at")}} | one
        for one in rows
    ]
    table = pa.Table.from_pylist(nested)
    pq.write_table(table, "t.parquet")
    Path("t.jsonl").write_text("\n".join(json.dumps(one, default=str) for one in nested))
    assert_right(
        table if kind == "frame" else f"t.{kind}", unit="user.id", variant="test.arm.v", time="test.at"
    )


WIDE = pa.array([Decimal(1)] * N, pa.decimal256(50, 2))
ODD_FRAMES = {
    "complex": lambda: TABLE.assign(z=np.ones(N, complex)),
    "long double": lambda: TABLE.assign(y=TABLE["y"].astype(np.longdouble)),
    "wide decimal": lambda: TABLE.assign(z=pd.arrays.ArrowExtensionArray(WIDE)),
    "128 bits": lambda: pl.from_pandas(TABLE).cast({"id": pl.Int128}),
    "huge 128 bits": lambda: pl.from_pandas(TABLE).with_columns(
        z=pl.Series([2**127 - 5] * N, dtype=pl.Int128)
    ),
    "list of 128 bits": lambda: pl.from_pandas(TABLE).with_columns(z=pl.lit([1], pl.List(pl.Int128))),
    "Polars halves": lambda: pl.from_pandas(TABLE).cast({"y": getattr(pl, "Float16", pl.Float32)}),
    "Arrow halves": lambda: pa.Table.from_pandas(TABLE.astype({"y": "float16"})).append_column("z", WIDE),
    "union": lambda: pa.Table.from_pandas(TABLE).append_column(
        "z",
        pa.UnionArray.from_dense(
            pa.array([0] * N, "int8"), pa.array(range(N), "int32"), [pa.array(range(N))]
        ),
    ),
}


@pytest.mark.parametrize("name", ODD_FRAMES)
def test_a_frame_with_an_odd_type(name):
    assert_right(ODD_FRAMES[name]())


def with_rows_to_delete():
    rows = pd.concat([TABLE, TABLE.assign(id=TABLE["id"] + N, y=99.0)]).astype({"at": "datetime64[us]"})
    return pa.Table.from_pandas(rows, preserve_index=False)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_delta_table_is_read_without_its_deleted_rows(zone):
    delta = pytest.importorskip("deltalake", reason="Delta needs the extra delta")
    rows = with_rows_to_delete()
    delta.write_deltalake(
        "lake", rows.set_column(2, "at", rows["at"].cast(pa.timestamp("us", zone))), partition_by="v"
    )
    delta.DeltaTable("lake").delete("y = 99")
    assert_right("lake")
    assert_right(delta.DeltaTable("lake"))
    with pytest.raises(UndiluteError, match="Name its whole folder"):
        analyse("lake/**/*.parquet")


def test_an_iceberg_table_is_read_without_its_deleted_rows(tmp_path):
    catalogs = pytest.importorskip("pyiceberg.catalog.sql", reason="Iceberg needs the extra dev")
    catalog = catalogs.SqlCatalog("test", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.t", (rows := with_rows_to_delete()).schema)
    table.append(rows)
    table.delete("y = 99")
    assert_right("shop/t")
    assert_right(table)
    assert_right(table.metadata_location)


def test_each_file_of_a_comparison_has_its_own_reading():
    log, outcomes, _ = interleaved(100)
    log.assign(note="café").to_csv("log.csv", index=False)
    outcomes.assign(note="€").to_csv("outcomes.csv", index=False, encoding="utf-16-le")
    found = undilute.compare("log.csv", "outcomes.csv", "bought", "old", outcomes_encoding="utf-16-le")
    assert_same_effects(found, undilute.compare(log, outcomes, "bought", "old"))


DAMAGE = {
    "cut short": lambda saved: saved[: len(saved) // 2],
    "noise": lambda saved: np.random.default_rng(0).bytes(3_000),
    "a hole": lambda saved: saved[: len(saved) // 2] + bytes(500) + saved[len(saved) // 2 + 500 :],
    "a list of numbers": lambda saved: b"[1, 2, 3]",
    "a huge line": lambda saved: b'{"id": "' + b"x" * 40_000_000,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "zip", "xlsx", "parquet", "jsonl"])
def test_a_damaged_file_gets_a_message_in_our_words(damage, suffix):
    path = Path(f"t.{suffix}")
    if suffix == "jsonl":
        TABLE.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        {"xlsx": TABLE.to_excel, "parquet": TABLE.to_parquet}.get(suffix, TABLE.to_csv)(path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(UndiluteError) as raised:
        analyse(str(path))
    foreign = r"Original Line:\s*(Exp|$)|line end|\w+_\w+ ?=|maximum_|max_line|ignore_errors|scratch|Try "
    assert not re.search(foreign, str(raised.value)), raised.value


@pytest.mark.parametrize(
    ("cell", "said"), [("#REF!", "'#REF!' in column 'y' is not a number"), ("=1+1", "formulas without")]
)
def test_a_cell_with_an_error_or_no_value_is_no_blank(cell, said):
    TABLE.assign(y=TABLE["y"].astype(object).where(TABLE.index != 7, cell)).to_excel("t.xlsx")
    with pytest.raises(UndiluteError, match=said):
        analyse("t.xlsx")


def test_an_archive_hides_and_refuses_what_a_folder_does():
    assert_right(
        zipped("t.zip", {"d/t.csv": CLEAN, "d/.ipynb_checkpoints/t.csv": CLEAN.replace(",0.5,", ",9,")})
    )
    with pytest.raises(UndiluteError, match="Delta's format"):
        analyse(zipped("t.zip", {"d/t.csv": CLEAN, "d/_delta_log/0.json": "{}"}))
    with (
        zipfile.ZipFile(zipped("t.zip", {"t.csv": CLEAN}), "a") as archive,
        pytest.warns(UserWarning, match="Duplicate"),
    ):
        archive.writestr("t.csv", "id")
    with pytest.raises(UndiluteError, match="two files of one name"):
        analyse("t.zip")


@pytest.mark.parametrize("name", ["t.csv.zip", "t.zip", "t.gz", "t.csv.gz", "other.csv.gz"])
def test_a_file_beside_its_archive_is_refused_though_it_was_saved_again(name):
    Path("parts/t.csv").write_text(CLEAN, "utf-8-sig")
    packed = CLEAN if name.startswith("other") else CLEAN.replace("\n", "\r\n")
    if name.endswith("zip"):
        zipped(f"parts/{name}", {"t.csv": packed})
    else:
        Path("parts", name).write_bytes(gzip.compress(packed.encode()))
    with pytest.raises(UndiluteError, match="would count twice"):
        analyse("parts")


def test_a_nested_field_is_checked_however_it_is_written():
    for place, key in enumerate(("y", "renamed")):
        rows = [one | {"p": {key: one["y"]}} for one in records()[place::2]]
        Path(f"parts/{place}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UndiluteError, match=r"has no column 'p\.y'"):
        analyse("parts", value="p['y']")
    Path("t.jsonl").write_text(
        "\n".join(json.dumps(one | {"p.y": 1} if one["y"] else one | {"p": {"y": 2}}) for one in records())
    )
    with pytest.raises(UndiluteError, match="both flat and nested"):
        analyse("t.jsonl", value="p.y")
