"""Files as people save them give the clean file's result, or a message that names the cause."""

import gzip
import json

import duckdb
import numpy as np
import pandas as pd
import pytest
from support import arms, assert_same_effects, row

import undilute
from undilute import UndiluteError

N = 300
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({
    "id": [f"{i:03}" for i in range(N)],
    "v": arms(N),
    "at": pd.Timestamp("2026-02-01") + pd.to_timedelta(RNG.integers(0, 20, N), "D"),
    "y": np.where(np.arange(N) % 50 == 9, np.nan, RNG.uniform(0, 3_000, N).round(2)),
    "country": RNG.choice(["NA", "Côte"], N),
})  # fmt: skip
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True, params=["whole", "guessed from its first rows"])
def first_rows(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr("undilute.engines.duck._FIRST_ROWS", 5)


def analyse(table, **keys):
    source = {
        "table": "t" if isinstance(table, pd.DataFrame) else str(table),
        "unit": "id",
        "variant": "v",
        "time": "at",
    }
    spec = {"assignments": source | keys, "window": {"end": "2026-02-15"}, "metrics": {"y": {"mean": "y"}}}
    return undilute.analyze(
        spec | {"analysis": {"segments": ["country"]}},
        {"t": table} if isinstance(table, pd.DataFrame) else None,
    )


def saved(tmp_path, content, name="t.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def csv(table=TABLE, **options):
    return table.to_csv(index=False, **options)


def with_line(line, text=CLEAN, place=101):
    lines = text.splitlines()
    return "\n".join([*lines[: place - 1], line, *lines[place - 1 :]])


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "semicolons": csv(sep=";"),
    "tabs": csv(sep="\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Our test\n\n" + CLEAN,
    "padded title": "Our test,,,,\n,,,,\n" + CLEAN,
    "empty rows": with_line("\n,,,,") + "\n\n",
    "NA": csv(na_rep="NA"),
    "header case and spaces": CLEAN.replace("id,v,at,y", "ID, V , At,Y"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "thousands": csv(TABLE.assign(y=TABLE["y"].map("{:,.2f}".format))),
    "German thousands": csv(
        TABLE.assign(y=TABLE["y"].map(lambda y: f"{y:,.2f}".translate({44: 46, 46: 44}))), sep=";"
    ),
    "all quoted": csv(quoting=1),
    "an id that starts with #": CLEAN.replace("\n100,", "\n#100,"),
    **{
        spelling: csv(date_format=spelling)
        for spelling in (
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%y",
            "%Y/%m/%d",
            "%d-%b-%Y",
            "%B %d, %Y",
            "%m/%d/%Y %I:%M %p",
            "%Y-%m-%dT09:00:00+09:00",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_it_is_saved(tmp_path, form):
    assert_same_effects(analyse(saved(tmp_path, FORMS[form])), analyse(TABLE))


def test_gzip_a_folder_and_awkward_file_names(tmp_path):
    path = saved(tmp_path, gzip.compress(CLEAN.encode()), "it's [1].csv.gz")
    assert_same_effects(analyse(path), analyse(TABLE))
    assert_same_effects(analyse(tmp_path), analyse(TABLE))


EARLY = TABLE[TABLE["at"] < "2026-02-12"]
WHOLE = TABLE.assign(y=1_000 + np.arange(N))


@pytest.mark.parametrize(
    ("content", "key", "value", "table"),
    [
        (csv(EARLY, date_format="%d/%m/%Y"), "date_format", "%d/%m/%Y", EARLY),
        (csv(date_format="%Y%m%d"), "date_format", "%Y%m%d", TABLE),
        (csv(WHOLE.assign(y=WHOLE["y"].map("{:,}".format))), "decimal", ".", WHOLE),
        (
            csv(WHOLE.assign(y=WHOLE["y"].map("{:,}".format).str.replace(",", ".")), sep=";"),
            "decimal",
            ",",
            WHOLE,
        ),
        (CLEAN.encode("latin-1"), "encoding", "latin-1", TABLE),
        (CLEAN.encode("utf-16-le"), "encoding", "utf-16-le", TABLE),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_file_that_cannot_tell_names_the_key_that_settles_it(tmp_path, content, key, value, table):
    with pytest.raises(UndiluteError, match=f"`{key}`"):
        analyse(saved(tmp_path, content))
    assert_same_effects(analyse(saved(tmp_path, content), **{key: value}), analyse(table))


@pytest.mark.parametrize(
    "line",
    [
        "x,control,2026-02-01,1,NA,extra",
        "x,control",
        "x,control,2026-02-01,12 EUR,NA",
        "x,control,soon,1,NA",
        'x,"control,2026-02-01,1,NA',
    ],
)
@pytest.mark.parametrize(("copies", "place"), [(1, 3), (1, 101), (100, 29_000)])
def test_a_row_that_does_not_parse_is_located(tmp_path, line, copies, place):
    with pytest.raises(UndiluteError, match=rf"t\.csv, line {place}\b"):
        analyse(saved(tmp_path, with_line(line, csv(pd.concat([TABLE] * copies)), place)))


@pytest.mark.parametrize(
    ("content", "name", "said"),
    [
        ("", "t.csv", "is empty"),
        ("id,v,at,y,country\n", "t.csv", "no row"),
        (CLEAN.replace("country", "y"), "t.csv", "'y' twice"),
        (CLEAN.replace("\n100,", "\n1.23457E+18,"), "t.csv", "lost its last digits"),
        ("PK", "t.xlsx", "no workbook"),
        ("PK", "t.zip", "cannot be unzipped"),
        ("\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "t.csv", "is not text"),
        ("not parquet at all", "t.parquet", r"t\.parquet"),
        ('{"id": 1}\n{"id": ', "t.jsonl", r"t\.jsonl"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_cannot_be_used(tmp_path, content, name, said):
    with pytest.raises(UndiluteError, match=said):
        analyse(saved(tmp_path, content, name))


def test_labels_and_long_ids_stay_text(tmp_path):
    table = TABLE.assign(
        v=np.where(TABLE["v"] == "control", "f", "t"),
        id=[str(9_999_999_999_999_999_000 + i) for i in range(N)],
    )
    result = analyse(saved(tmp_path, csv(table)), control="f")
    assert row(result, variant="t").effect == pytest.approx(row(analyse(TABLE)).effect)
    assert row(result, segment={"country": "NA"}).control_units > 0


def test_a_missing_file_suggests_the_nearest(tmp_path):
    saved(tmp_path, CLEAN, "assignments.csv")
    with pytest.raises(UndiluteError, match=r"Did you mean .*assignments\.csv"):
        analyse(tmp_path / "asignments.csv")


@pytest.mark.parametrize(
    ("late", "units", "mean"),
    [
        ("007,control,2026-02-01 10:00:00,1", 8, 1.0),
        (" 7 ,control,2026-02-01 10:00:00,1", 7, 1.0),
        ("8,control,2026-02-01 10:00:00,3.5", 8, 1.5),
        ("8,control,2026-02-15 01:00:00+02:00,6", 8, 2.0),
        ("8,control,2026-02-01 10:00:00,NA", 8, 1.0),
    ],
)
def test_a_late_row_changes_how_its_column_is_read(tmp_path, late, units, mean):
    rows = [f"{i},{'control' if i % 2 else 'new'},2026-02-01 10:00:00,1" for i in range(1, 8)]
    text = "\n".join(["id,v,at,y,country", *(f"{line},de" for line in [*rows, late])])
    result = analyse(saved(tmp_path, text))
    assert (sum(result.units.values()), row(result, "raw").control_value) == (units, pytest.approx(mean))


def control_value(source, metric=None, **keys):
    source = {"query" if " " in str(source) else "table": str(source), "variant": "v"} | keys
    result = undilute.analyze({"assignments": source, "metrics": {"y": metric or {"mean": "y"}}})
    return row(result, "raw").control_value


def column(*values, header="v,y", separator=","):
    return "\n".join(
        [header, *(f"{arm}{separator}{value}" for value in values for arm in ("control", "new"))]
    )


@pytest.mark.parametrize(
    "query", ["FROM '{}'", "SELECT v, t.y FROM '{}'", 'SELECT x.* FROM "{}" x WHERE y > 0']
)
def test_a_query_reads_a_csv_by_the_same_rules(tmp_path, query):
    late = saved(tmp_path, column(*[1] * 15_000, *[0.4] * 15_000))
    assert control_value(query.format(late)) == pytest.approx(0.7)
    commas = saved(tmp_path, column("1.234", header="v;y", separator=";"))
    assert control_value(query.format(commas), decimal=",") == 1_234


@pytest.mark.parametrize(
    "source", ["'t.csv'", "read_csv('t.csv')", "t.csv", "read_csv(['t.csv'])", "range(1), 't.csv'"]
)
def test_a_query_reads_the_file_beside_the_spec(tmp_path, monkeypatch, source):
    (tmp_path / "test").mkdir()
    saved(tmp_path, column(99))
    saved(tmp_path, column(1), "test/t.csv")
    spec = f'[assignments]\nquery = "FROM {source}"\nvariant = "v"\n[metrics.y]\nmean = "y"'
    monkeypatch.chdir(tmp_path)
    assert row(undilute.analyze(saved(tmp_path, spec, "test/e.toml"))).control_value == 1


def test_a_folder_leaves_out_hidden_copies_and_keeps_the_files_own_columns(tmp_path):
    for folder, value in (("y=5", 1), ("y=5/.ipynb_checkpoints", 9), ("_temporary", 9)):
        (tmp_path / folder).mkdir()
        saved(tmp_path / folder, column(value))
    assert control_value(tmp_path) == control_value(tmp_path / "**/*.csv") == 1
    assert control_value(tmp_path / "_temp*/*.csv") == 9
    pd.read_csv(tmp_path / "y=5/t.csv").to_parquet(tmp_path / "y=5/t.parquet")
    assert control_value(tmp_path / "y=5/t.parquet") == 1


@pytest.mark.parametrize(
    ("other", "said"),
    [(column(2, header="v,z"), "no column 'y'"), (column("1,5", header="v;y", separator=";"), "separators")],
)
def test_files_that_differ_are_refused(tmp_path, other, said):
    saved(tmp_path, column(1.125))
    saved(tmp_path, other, "u.csv")
    with pytest.raises(UndiluteError, match=said):
        control_value(tmp_path / "*.csv")


@pytest.mark.parametrize("gap", ["NULL", "\\N", "NA"])
def test_a_missing_id_is_not_a_unit(tmp_path, gap):
    rows = ["v,y,id", *(f"control,9,{gap}" for _ in range(3)), "control,1,1", "new,1,2"]
    assert control_value(saved(tmp_path, "\n".join(rows)), unit="id") == 1


@pytest.mark.parametrize(
    ("values", "condition"),
    [
        (["1.1", "1.10"], "coalesce(y, '') = '1.10'"),
        (["1.1", "1.10"], "y IS NOT NULL AND y = '1.10'"),
        (["13/01/2026", "14/01/2026"], "y = '2026-01-13'"),
        (["1.1", "1.10"], "CASE y WHEN '1.10' THEN true END"),
        (["1.1", "1.10"], "CAST(y AS VARCHAR) = '1.10'"),
        (["1.1", "1.10"], "split_part(y, '.', 2) = '10'"),
        (["None", "Yes"], "y = 'None'"),
        (["Yes", "No"], "lower(y) = 'yes'"),
        (["True", "False"], "y = 'true'"),
        (["5", ""], "y <> ''"),
        (["5", "NA"], "y IS NULL"),
    ],
)
def test_a_condition_decides_whether_its_column_is_text(tmp_path, values, condition):
    assert control_value(saved(tmp_path, column(*values)), {"any": condition}) == 0.5


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT * FROM '{}' WHERE version = '1.10'", 10),
        ("SELECT * FROM '{}' WHERE version LIKE '%0'", 10),
        ("SELECT v, version AS release, y FROM '{}'", 9.5),
        ("SELECT v, version AS release, max(z) AS y FROM (SELECT *, y AS z FROM '{}') GROUP BY ALL", 9.5),
        ("SELECT v, y FROM '{}' ORDER BY 2 DESC LIMIT 2", 10),
        (
            "SELECT v, max(z) AS y FROM (SELECT '' AS v, 0 AS z UNION ALL SELECT v, y FROM '{}') GROUP BY v",
            10,
        ),
        ("FROM '{0}' WHERE y = (SELECT max(y) FROM '{0}')", 10),
    ],
)
def test_a_query_keeps_labels_as_text_and_computes_with_numbers(tmp_path, query, expected):
    path = saved(tmp_path, column("1.1,9", "1.10,10", header="v,version,y"))
    kept = {"any": "release = '1.10'"}
    assert control_value(query.format(path)) == expected
    assert "release" not in query or control_value(query.format(path), kept) == 0.5


@pytest.mark.parametrize("condition", ["paid = price", "refund IS NULL"])
def test_a_query_matches_numbers_as_numbers(tmp_path, condition):
    path = saved(tmp_path, column("1,9.9,9.90,NA", "3,1.5,2.5,0.5", header="v,y,paid,price,refund"))
    assert control_value(f"FROM '{path}' WHERE {condition}") == 1


def test_a_query_keeps_the_spelling_of_ids_that_it_joins_on(tmp_path):
    path = saved(tmp_path, "id,v,y\n3.1,control,1\n3.10,control,5\n4.1,new,1")
    query = f"SELECT a.* FROM '{path}' a JOIN '{path}' b USING (id)"
    assert control_value(query, {"sum": "y"}, unit="id") == 3


def test_a_linked_folder_is_read_once(tmp_path):
    for folder, value in (("data/first", 1), ("elsewhere", 3)):
        (tmp_path / folder).mkdir(parents=True)
        saved(tmp_path / folder, column(value))
        (tmp_path / f"data/link{value}").symlink_to(tmp_path / folder)
    assert control_value(tmp_path / "data") == 2


def test_a_covariate_does_not_turn_labels_into_numbers(tmp_path):
    path = saved(tmp_path, column("1.1", "1.10"))
    assert control_value(path, {"any": "y = '1.10'", "covariates": ["y"]}) == 0.5


def test_a_column_named_with_digits_is_no_constant(tmp_path):
    path = saved(tmp_path, column("2,4", header="v,7,1"))
    assert control_value(path, {"mean": "7"}) == 2
    assert control_value(path, {"ratio": ["7", '"1"']}) == 0.5
    with pytest.raises(UndiluteError, match="the number or the column"):
        control_value(path, {"ratio": ["7", "1"]})


def test_conditions_on_decimals_and_narrow_floats_are_exact(tmp_path):
    numbers = "0.1::DECIMAL(9, 2) AS a, 0.2::DECIMAL(9, 2) AS b, 0.3::DECIMAL(9, 2) AS c, 9.99::FLOAT AS d"
    query = f"SELECT range AS v, {numbers} FROM range(2)"
    assert control_value(query, {"any": "a + b = c AND d = 9.99"}) == 1


@pytest.mark.parametrize(("stray", "said"), [("_delta_log/0.json", "(?i)Delta"), ("000000_0", "no suffix")])
def test_a_folder_that_would_be_misread_is_refused(tmp_path, stray, said):
    (tmp_path / stray).parent.mkdir(exist_ok=True)
    for name in ("t.csv", "u.csv", stray):
        saved(tmp_path, column(1), name)
    with pytest.raises(UndiluteError, match=said):
        control_value(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_a_column_that_older_files_lack_needs_a_fill(tmp_path, suffix):
    for name, table in {"old": TABLE[["v", "y"]], "new": TABLE[["v", "y"]].assign(test=True)}.items():
        path = tmp_path / f"{name}.{suffix}"
        write = {"parquet": table.to_parquet, "csv": table.to_csv, "jsonl": table.to_json}[suffix]
        write(path, **({"orient": "records", "lines": True} if suffix == "jsonl" else {}))
    metric, mean = {"sum": "y", "where": "NOT test"}, TABLE["y"][TABLE["v"] == "control"].fillna(0).mean()
    for source in (
        tmp_path,
        f"SELECT v, y, test FROM '{tmp_path}/*.{suffix}'",
        f"FROM '{tmp_path}/*.{suffix}'",
    ):
        with pytest.raises(UndiluteError, match=rf"old\.{suffix} has no column 'test'.*fill"):
            control_value(source, metric)
        assert control_value(source, metric, fill={"test": False}) == pytest.approx(mean / 2)
    assert control_value(tmp_path, {"any": "test IS NULL"}, fill={"test": ""}) == 0.5


@pytest.mark.parametrize("source", [{"table": "{}"}, {"query": "FROM '{}'"}])
def test_explained_sql_reads_a_file_as_the_analysis_does(tmp_path, source):
    path = saved(tmp_path, column("1,5", "NA", *["2,5"] * 5, header="v;y", separator=";"))
    own = {key: text.format(path) for key, text in source.items()} | {"variant": "v"}
    sql = undilute.explain({"assignments": own, "metrics": {"y": {"sum": "y"}}})
    assert 14 in duckdb.sql(sql).fetchall()[0]


def test_json_lines_with_sparse_keys_and_nested_values(tmp_path):
    lines = (
        json.dumps(
            {"v": "new" if i % 2 else "control", f"k{i}": 1, "p": {"y": str(i % 4), "day": "02-03-2026"}}
        )
        for i in range(100)
    )
    assert control_value(saved(tmp_path, "\n".join(lines), "t.jsonl"), {"any": "p.y = '2'"}) == 0.5


def test_offsets_after_a_space_are_read_and_ambiguous_zones_are_not(tmp_path):
    assert_same_effects(
        analyse(saved(tmp_path, csv(date_format="%Y-%m-%d 01:00:00.000 +0100"))), analyse(TABLE)
    )
    with pytest.raises(UndiluteError, match="offset"):
        analyse(saved(tmp_path, csv(date_format="%Y-%m-%d 14:00:00 BST")))


def test_stray_quotes_do_not_swallow_rows(tmp_path):
    text = column("1\tplain", '1\t"best tv', "9\tplain", '1\ttv 55"', header="v\ty\tquery", separator="\t")
    text = text.replace('"best tv', "tv", 1).replace('55"', "55", 1)
    with pytest.raises(UndiluteError, match="quote"):
        control_value(saved(tmp_path, text))
