"""[attributes], segments in bins, and `totals`."""

import numpy as np
import pandas as pd
import pytest
from support import FURTHER, METRICS, arms, assert_same_effects, codes, flat, logs, row, spec_of

import undilute
from undilute import UndiluteError

TABLES = logs(2)
BARE = TABLES | {
    "a": TABLES["a"][["user", "variant", "at"]],
    "users": TABLES["a"][["user", "age", "country"]],
}
SPEC = spec_of(
    {"sum": METRICS["sum"] | {"covariates": ["age"], "strata": {"by": "country"}}},
    analysis={"segments": ["country", {"by": "age", "cuts": [9, 35, 100]}]},
)
JOINED = SPEC | {"attributes": {"users": {"table": "users"}}}


def test_attributes_serve_as_the_assignments_own_columns_and_a_unit_they_lack_is_missing(tmp_path):
    listed = BARE["users"][BARE["users"]["user"] % 5 > 0]
    listed.rename(columns={"user": "id"}).to_csv(tmp_path / "users.csv", index=False)
    expected = undilute.analyze(SPEC, TABLES | {"a": BARE["a"].merge(listed, how="left")})
    assert_same_effects(undilute.analyze(JOINED, BARE | {"users": listed.astype({"user": str})}), expected)
    from_file = SPEC | {"attributes": {"users": {"table": str(tmp_path / "users.csv"), "unit": "id"}}}
    assert_same_effects(result := undilute.analyze(from_file, BARE), expected)
    with pytest.raises(UndiluteError, match="is an input"):
        result.to_csv(tmp_path / "users.csv")


@pytest.mark.parametrize(
    ("tables", "said"),
    [
        ({"users": pd.concat([BARE["users"], BARE["users"][7:8]])}, "several rows for user '7'"),
        ({"users": BARE["users"].assign(user=lambda rows: rows["user"] + 10**6)}, "Check `unit`"),
        ({"a": TABLES["a"]}, "in the assignments or another table too"),
        ({"users": BARE["users"].drop(columns="age")}, "no column 'age'"),
    ],
)
def test_attributes_that_cannot_be_joined_are_refused(tables, said):
    with pytest.raises(UndiluteError, match=said):
        undilute.analyze(JOINED, BARE | tables)


def test_a_number_is_segmented_in_bins_in_their_order():
    units = TABLES["a"].assign(age=TABLES["a"]["age"].mask(TABLES["a"]["user"] % 4 == 0))
    segments = [{"by": "age", "quantiles": [0.5]}, ["country", {"by": "age", "cuts": [35, 100]}]]
    result = undilute.analyze(
        spec_of({"sum": METRICS["sum"]}, analysis={"segments": segments}), TABLES | {"a": units}
    )
    found = [one for one in result.effects if one.headline and one.segment]
    median = f"{units['age'].median():.6g}"
    assert [one.segment["age"] for one in found[:6]] == [
        *(f"up to {median}", f"over {median}", "(missing)"),
        *("up to 35", "35 to 100", "(missing)"),
    ]
    young = units[(units["age"] <= 35) & (units["country"] == "NA")]
    alone = undilute.analyze(spec_of({"sum": METRICS["sum"]}), TABLES | {"a": young})
    assert found[3].effect == pytest.approx(row(alone).effect)


@pytest.mark.parametrize("unit", [None, "id"])
@pytest.mark.parametrize(
    "metric", [{"sum": "y"}, {"count": "*"}, {"any": "true"}, {"mean": "y"}, {"sum": "y", "quantile": 0.9}]
)
def test_totals_stand_for_the_units_that_did_nothing(unit, metric):
    rng = np.random.default_rng(0)
    everyone = pd.DataFrame({"v": arms(3_000), "id": range(3_000), "y": rng.lognormal(0, 1, 3_000)})
    everyone["y"] = everyone["y"].where(rng.random(3_000) < 0.3)
    everyone = pd.concat([everyone, everyone[:500]]) if unit else everyone
    totals = everyone.drop_duplicates("id")["v"].value_counts().to_dict()
    found = flat(everyone.dropna(), metric, {"totals": totals, "unit": unit})
    assert_same_effects(found, flat(everyone, metric | {"where": "y > 0"}, {"unit": unit}))
    assert found.units == totals
    assert not codes(found, "invalid")


@pytest.mark.parametrize(
    ("totals", "metric", "said"),
    [
        ({"control": 900, "treatment": 5}, {}, "more than its total"),
        ({"control": 900}, {}, "Give each its number"),
        ({"control": 900, "treatment": 900}, {"covariates": ["y"]}, "cannot go with `covariates`"),
    ],
)
def test_totals_that_do_not_fit_are_refused(totals, metric, said):
    with pytest.raises(UndiluteError, match=said):
        flat({"v": arms(100), "y": range(100)}, {"sum": "y"} | metric, {"totals": totals})


@pytest.mark.parametrize(
    ("values", "first"),
    [(1e9 + np.arange(900), "up to 1.0000002"), (pd.date_range("2020-01-01", periods=900), "up to 2020-08")],
)
def test_bins_have_labels_of_their_own_which_every_window_shares(values, first):
    tables = logs()
    tables["a"]["age"] = values
    metrics = {"orders": {"events": "e", "count": "*"}, "retained": FURTHER["retained"]}
    segments = [{"by": "age", "quantiles": [0.25, 0.5, 0.75]}]
    result = undilute.analyze(spec_of(metrics, analysis={"segments": segments}), tables)
    labels = list(dict.fromkeys(one.segment["age"] for one in result.effects if one.segment))
    assert len(labels) == 4
    assert labels[0].startswith(first)
