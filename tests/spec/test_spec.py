import tomllib

import pytest
from support import METRICS, assert_same_effects, logs, spec_of, with_history

import undilute
from undilute import Experiment, UndiluteError, limits
from undilute.spec.load import load, to_toml

SPEC = with_history(
    spec_of(
        {"a b": METRICS["sum"] | {"strata": "auto", "guardrail": "-2%", "cap": [0.1, 0.9]}}, name='Say "hi"'
    )
)
TABLES = logs(users=100)


def test_toml_a_dict_and_an_experiment_are_the_same_thing(tmp_path):
    text = to_toml(Experiment(**SPEC))
    (tmp_path / "e.toml").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    assert Experiment(**tomllib.loads(text)) == Experiment(**SPEC)
    for spec in (tmp_path / "e.toml", Experiment(**SPEC)):
        assert_same_effects(undilute.analyze(spec, TABLES), undilute.analyze(SPEC, TABLES))


def test_paths_are_relative_to_the_spec(tmp_path):
    TABLES["a"].to_csv(tmp_path / "a.csv")
    for origin in ('table = "a.csv"', "query = \"FROM 'a.csv'\""):
        (tmp_path / "e.toml").write_text(
            f'[assignments]\n{origin}\nvariant = "variant"\n[metrics.m]\nmean = "age"'
        )
        assert sum(undilute.analyze(tmp_path / "e.toml").units.values()) == 100


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("variant =", "varient =", r"assignments\.varient: unknown key\. Did you mean 'variant'"),
        ("[window]", "[windows]", "Did you mean 'window'"),
        (".strata]", ".strata]\nquantile = [0.9]", r"strata\.quantile: .*'quantiles'"),
        ('"amount"', '"amont"', r"metrics\.a b\.sum: .*Did you mean 'amount'"),
        ('"amount"', '"amont * 2"', "Did you mean 'amount'"),
        ('"amount"', '"sum(amount)"', "is an aggregate"),
        ('"amount"', '"amount"\nper = "session"', "write an aggregate"),
        ('"amount"', '"kind"', "not a number"),
        ('"amount"', '"amount"\nmean = "amount"', "exactly one of"),
        ('unit = "user"', 'unit = "usr"', r"assignments\.unit: .*Did you mean 'user'"),
        ('variant = "variant"', 'variant = "variant"\ncontrol = "contrl"', "Did you mean 'control'"),
        ('events = "e"', 'events = "ee"', r"no \[events\.ee\]"),
        ('"8d"', '"8"', r"window\.history: .*not a duration"),
        ('"8d"', '"8d"\ntimezone = "Asia/Tokio"', "Asia/Tokyo"),
        ("2026-02-01", '"01/02/2026"', "year first"),
        ("2026-02-13", "2026-01-13", "must come after"),
        ("-0.02", "-2", "not a clear percentage"),
        ("[window]", "[window", "not valid TOML"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(tmp_path, old, new, said):
    text = to_toml(Experiment(**SPEC))
    assert old in text
    (tmp_path / "e.toml").write_text(text.replace(old, new))
    with pytest.raises(UndiluteError, match=rf"e\.toml: .*{said}"):
        undilute.analyze(tmp_path / "e.toml", TABLES)


@pytest.mark.parametrize(
    "change",
    [
        {"metrics": {f"m{i}": {"sum": "y"} for i in range(10 * limits.METRICS)}},
        {"analysis": {"segments": [f"s{i}" for i in range(10 * limits.SEGMENTS)]}},
        {"metrics": {"m": {"sum": "y" * 10 * limits.EXPRESSION_CHARACTERS}}},
        {"metrics": {"m": {"sum": "y", "covariates": ["x"] * 10 * limits.COVARIATES}}},
    ],
)
def test_a_spec_past_a_limit_is_refused(change):
    with pytest.raises(UndiluteError, match="the limit is"):
        load(SPEC | change)


def test_a_file_that_is_no_spec(tmp_path):
    for content, said in (
        ("#" * 10 * limits.SPEC_BYTES, "the limit is"),
        ("a = " + "[" * 9_999, "not valid TOML"),
    ):
        (tmp_path / "e.toml").write_text(content)
        with pytest.raises(UndiluteError, match=said):
            load(tmp_path / "e.toml")
