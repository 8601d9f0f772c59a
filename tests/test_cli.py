import json
import tomllib
from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner
from support import interleaved, logs, row

import undilute
from undilute.cli import main

pytestmark = pytest.mark.xdist_group("cli")
FLAGS = "analyze", "a.csv", "--variant", "variant", "--metric", "age"


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, run("demo", folder).stdout


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs(users=400)["a"].to_csv("a.csv", index=False)
    return Path("a.csv")


def test_the_demo_shows_its_spec_and_an_effect_that_raw_misses(demo):
    folder, printed = demo
    assert (folder / "experiment.toml").read_text() in printed
    result = undilute.analyze(folder / "experiment.toml")
    assert row(result, metric="success_rate").p < 0.001 < 0.05 < row(result, "raw", "success_rate").p
    assert result.verdicts[0].decision == "ship"
    assert json.loads(run("demo", folder, "--json").stdout)["verdicts"] == result.to_dict()["verdicts"]


def test_the_demo_overwrites_nothing(tmp_path):
    (tmp_path / "orders.csv").write_text("mine")
    assert "overwrites nothing" in run("demo", tmp_path, code=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_explain_prints_sql_that_runs(demo):
    sql = json.loads(run("explain", demo[0] / "experiment.toml", "--json").stdout)["sql"]
    assert sum(cell[2] for cell in duckdb.sql(sql).fetchall()) == 30_000
    assert sql.count("searches.csv") == 1 + sql.count(";\n")


def test_init_writes_a_spec_that_runs(demo, tmp_path):
    run("init", *sorted(demo[0].glob("*.csv")), "-o", tmp_path / "e.toml")
    assert tomllib.loads((tmp_path / "e.toml").read_text())["events"]["searches"]["session"] == "session_id"
    assert row(undilute.analyze(tmp_path / "e.toml"), metric="amount").variance_reduction > 0
    assert (
        "overwrites nothing" in run("init", demo[0] / "orders.csv", "-o", tmp_path / "e.toml", code=2).stderr
    )


def test_init_on_a_log_without_variants_writes_a_spec_to_calibrate(demo, tmp_path):
    run("init", demo[0] / "orders.csv", "-o", tmp_path / "e.toml")
    assert undilute.calibrate(tmp_path / "e.toml", splits=10).calibration[0].spread > 0
    assert "calibrate" in run("analyze", tmp_path / "e.toml", code=2).stderr


def test_a_table_needs_no_spec_and_its_result_can_be_reported_again(table):
    printed = run(*FLAGS, "--covariate", "country", "--unit", "user", "--json", "--csv", "out.csv").stdout
    Path("saved.json").write_text(printed)
    assert json.loads(printed)["format"] == 1 and Path("out.csv").read_text().startswith("metric,")
    assert run("report", "saved.json", "--html", "r.html").stdout.startswith("INCONCLUSIVE")
    assert "<svg" in Path("r.html").read_text()


def test_strict_exits_1_on_an_invalid_finding(table):
    uneven = "--split", "control=9", "--split", "treatment=1"
    assert run(*FLAGS, *uneven).stdout.startswith("INVALID")
    assert "sample_ratio_mismatch" in run(*FLAGS, *uneven, "--strict", code=1).stdout


def test_an_output_never_replaces_an_input(table):
    before = table.read_bytes()
    Path("link.csv").symlink_to(table)
    for target in ("a.csv", "link.csv"):
        assert "is an input" in run(*FLAGS, "--csv", target, code=2).stderr
    Path("e.toml").write_text(
        "[assignments]\nquery = \"FROM 'a.csv'\"\nvariant = 'variant'\n[metrics.m]\nmean = 'age'"
    )
    assert "is an input" in run("analyze", "e.toml", "--html", "a.csv", code=2).stderr
    assert "Cannot write" in run(*FLAGS, "--html", "missing/r.html", code=2).stderr
    assert table.read_bytes() == before and len(list(Path().iterdir())) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        FLAGS[:2],
        (*FLAGS, "--split", "90"),
        (*FLAGS, "--as-of", "soon"),
        ("analyze", "no.toml"),
        ("plan", "no.toml"),
        ("study", "--data", "nowhere"),
    ],
)
def test_an_expected_failure_is_one_line_on_standard_error(table, arguments):
    result = run(*arguments, code=2)
    assert result.stdout == "" and result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1


def test_calibrate_plan_and_compare_are_twins_of_their_functions(table):
    Path("e.toml").write_text('[assignments]\ntable = "a.csv"\n[metrics.age]\nmean = "age"')
    log, outcomes, _ = interleaved(100)
    log.to_json("log.jsonl", orient="records", lines=True, date_format="iso")
    outcomes.to_parquet("outcomes.parquet")
    twins = {
        ("calibrate", "e.toml", "--splits", 50, "--lift", "5%"): undilute.calibrate(
            "e.toml", splits=50, lift=0.05
        ),
        ("plan", "e.toml", "--lift", "5%"): undilute.plan("e.toml", lift=0.05),
        (
            "compare",
            "log.jsonl",
            "outcomes.parquet",
            "--outcome",
            "bought",
            "--control",
            "old",
        ): undilute.compare(log, outcomes, "bought", "old"),
    }
    for arguments, result in twins.items():
        assert run(*arguments).stdout.split() == str(result).split()


@pytest.mark.parametrize("source", ["read_csv('*')", '"a.csv"', "a.csv", "read_csv('a.*')"])
def test_an_output_never_replaces_what_a_query_reads(table, source):
    before, spec = table.read_bytes(), {"query": f"SELECT * FROM {source}", "variant": "variant"}
    result = undilute.analyze({"assignments": spec, "metrics": {"rows": {"count": "*"}}})
    with pytest.raises(undilute.UndiluteError, match="is an input"):
        result.to_csv("a.csv")
    assert table.read_bytes() == before


@pytest.mark.parametrize(
    "names", [("orders.2026-01.csv", "orders.2026-02.csv"), ("jan/orders.csv", "feb/orders.csv")]
)
def test_init_reads_the_parts_of_a_log_as_one(tmp_path, names):
    (tmp_path / "a.csv").write_text("user_country,user_id,age_group,group\nde,1,x,control\njp,2,y,new\n")
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("user_id,amount\n1,5\n1,6\n2,7\n")
    run("init", *(tmp_path / name for name in ("a.csv", *names)), "-o", tmp_path / "e.toml")
    assert row(undilute.analyze(tmp_path / "e.toml"), metric="amount").control_value == 22


def test_init_finds_times_that_are_counts_and_prefers_the_exposure(tmp_path):
    rows = [f"{i},{i % 2},2025-01-01 10:00,{1_770_000_000_000 + i},{i}" for i in range(30)]
    (tmp_path / "a.csv").write_text("\n".join(["user_id,variant,created_at,exposure_time,score", *rows]))
    run("init", tmp_path / "a.csv", "-o", tmp_path / "e.toml")
    spec = tomllib.loads((tmp_path / "e.toml").read_text())
    assert (spec["assignments"]["time"], list(spec["metrics"])) == ("exposure_time", ["score"])
