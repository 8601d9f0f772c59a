"""`include` and `analysis.metrics`."""

import re
import tomllib

import pytest
from support import assert_same_effects, logs, spec_of

import undilute
from undilute import UndiluteError

LIBRARY = """
[assignments]
table = "a.parquet"
unit = "user"
variant = "variant"
time = "at"
split = { control = 1, b = 1, c = 1 }
[events]
e = { table = "e.parquet", time = "at" }
asked = { query = "SELECT * FROM 'e.parquet'", time = "at" }
gone = { table = "missing.parquet" }
[metrics]
spend = { events = "e", sum = "amount" }
visits = { events = "asked", count = "*" }
per_visit = { ratio_of = ["spend", "visits"] }
lost = { events = "gone", count = "*" }
"""
OWN = """include = ["../shared/library.toml"]
assignments.split = { control = 1, treatment = 1 }
window = { start = 2026-02-01, end = 2026-02-13 }
analysis.metrics = ["per_visit"]
"""
TABLES = logs()


@pytest.fixture
def analysed(tmp_path):
    for folder in ("shared", "mine"):
        (tmp_path / folder).mkdir()
    for name, table in TABLES.items():
        table.to_parquet(tmp_path / "shared" / f"{name}.parquet")
        table[:99].to_parquet(tmp_path / "mine" / f"{name}.parquet")  # which the library does not mean

    def analyse(own=OWN, library=LIBRARY):
        (tmp_path / "shared" / "library.toml").write_text(library)
        (tmp_path / "mine" / "own.toml").write_text(own)
        return undilute.analyze(tmp_path / "mine" / "own.toml")

    return analyse


def test_a_spec_takes_only_what_it_chooses_from_its_library(analysed, tmp_path):
    result = analysed()
    whole = spec_of({"per_visit": {"events": "e", "ratio": ["COALESCE(amount, 0)", "1"]}})
    expected = undilute.analyze(whole, TABLES)
    assert [one.effect for one in result.effects] == pytest.approx([one.effect for one in expected.effects])
    saved = tomllib.loads(result.spec)
    assert ("include" in saved, len(saved["metrics"])) == (False, 4)
    assert_same_effects(analysed(result.spec, ""), result)
    with pytest.raises(UndiluteError, match="is an input"):
        result.to_json(tmp_path / "shared" / "library.toml")


def test_a_key_replaces_its_alternatives(analysed):
    own = (
        OWN.replace("per_visit", "spend")
        + 'metrics.spend.count = "amount"\nevents.e.query = "FROM \'e.parquet\'"'
    )
    assert 0 < analysed(own).effects[0].control_value < 0.2


@pytest.mark.parametrize(
    ("own", "library", "said"),
    [
        (OWN, LIBRARY.replace('sum = "amount"', 'sum = "amuont"'), "library.toml: metrics.spend.sum"),
        (OWN, LIBRARY.replace("unit =", "unti ="), "library.toml: assignments.unti"),
        (OWN, LIBRARY.replace('"a.parquet"', '"b.parquet"'), "library.toml: assignments: There is no file"),
        (OWN + 'assignments.where = "age > 999"', LIBRARY, "own.toml: assignments: where"),
        (OWN + 'metrics.spend.better = "up"', LIBRARY, "own.toml: metrics.spend.better"),
        (OWN.replace("per_visit", "spned"), LIBRARY, "own.toml: analysis.metrics: 'spned' is not a metric"),
        (OWN + 'analysis.primary = "spend"', LIBRARY, "add the primary"),
        (OWN, 'include = "../mine/own.toml"', "go round in a circle"),
        (OWN, 'include = "other.toml"', "library.toml: include: "),
        (OWN, "[metrics", "library.toml: the spec is not valid TOML"),
    ],
)
def test_an_error_names_the_file_that_holds_the_key(analysed, own, library, said):
    with pytest.raises(UndiluteError, match=re.escape(said)):
        analysed(own, library)


@pytest.mark.parametrize("kind", ['quantile = ["amount", 0.9]', 'ratio_of = ["visits", "visits"]'])
def test_any_kind_replaces_another(analysed, kind):
    library = LIBRARY.replace('per_visit = { ratio_of = ["spend", "visits"] }', "")
    assert (
        analysed(OWN.replace("per_visit", "spend") + f"metrics.spend.{kind}", library)
        .effects[0]
        .control_value
        < 11
    )


def test_a_population_is_beside_its_library(analysed):
    library = LIBRARY.replace(
        'sum = "amount"', 'sum = "amount", strata.by = "country", population = "a.parquet"'
    )
    [frozen] = analysed(OWN.replace("per_visit", "spend"), library).frozen
    assert frozen.keys["strata"]["weights"] == pytest.approx(
        TABLES["a"]["country"].value_counts(normalize=True).to_dict()
    )
