import csv
import io
import json
from pathlib import Path

import pytest
from rich.cells import cell_len

import undilute
from undilute import UndiluteError

pytestmark = pytest.mark.xdist_group("report")
KINDS = ["analysis", "calibration", "plan", "comparison"]
FIELDS = (
    "metric variant segment method headline estimand control_units variant_units control_value "
    "variant_value effect se ci p lift lift_ci variance_reduction unavailable"
)


@pytest.mark.parametrize("kind", KINDS)
def test_saved_json_loads_whole(results, kind, tmp_path):
    results[kind].to_json(tmp_path / "r.json")
    loaded = undilute.load(tmp_path / "r.json")
    assert loaded.to_dict() | {"inputs": []} == results[kind].to_dict()
    assert str(loaded) == str(results[kind])


def holds(loaded, saved):
    """Later releases add fields."""
    if isinstance(saved, list):
        return len(loaded) == len(saved) and all(map(holds, loaded, saved, strict=True))
    return (
        all(holds(loaded[key], saved[key]) for key in saved) if isinstance(saved, dict) else loaded == saved
    )


def test_a_result_saved_in_format_1_still_opens():
    path = Path(__file__).parents[1] / "data" / "result_format_1.json"
    loaded, saved = undilute.load(path).to_dict(), json.loads(path.read_text())
    assert all(holds(loaded[section], saved[section]) for section in saved if section != "inputs")


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": 1}', '{"format": 2}', '{"format": 1, "effects": [{"p": NaN}]}']
)
def test_a_file_that_is_no_result(tmp_path, content):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(UndiluteError, match=r"r\.json"):
        undilute.load(tmp_path / "r.json")


def test_records_and_frames(results):
    result = results["analysis"]
    effects = result.to_dict()["effects"]
    assert set(FIELDS.split()) <= set(effects[0])
    headlines = [(e["metric"], e["variant"], str(e["segment"])) for e in effects if e["headline"]]
    assert sorted(headlines) == sorted({(e["metric"], e["variant"], str(e["segment"])) for e in effects})
    assert (
        list(result.to_pandas()["ci_low"])
        == result.to_polars()["ci_low"].to_list()
        == [e["ci"][0] for e in effects]
    )
    assert len(result.to_pandas("daily")) == len(result.daily)


@pytest.mark.parametrize("kind", KINDS)
def test_the_terminal_fits_80_columns_and_keeps_labels_as_text(results, kind, hostile):
    printed = str(results[kind])
    assert max(map(cell_len, printed.splitlines())) <= 80
    assert "\x1b" not in printed
    assert hostile[0] in printed and (kind == "plan" or hostile[1] in printed)
    assert "<script>" not in results[kind]._repr_html_()


def test_the_verdict_comes_first(results):
    assert str(results["analysis"]).startswith(
        results["analysis"].verdicts[0].decision.replace("_", " ").upper()
    )


def test_csv_holds_no_formula_and_keeps_negative_numbers(results):
    rows = list(csv.DictReader(io.StringIO(results["analysis"].to_csv())))
    assert "'=1+1" in {row["variant"] for row in rows}
    assert min(float(row["effect"]) for row in rows) < 0


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_plot_draws_dollar_signs_as_they_are(results, hostile):
    figure = results["analysis"].plot()
    figure.savefig(io.BytesIO(), format="png")
    assert any(hostile[2] in label.get_text() for label in figure.axes[0].get_yticklabels())
