import numpy as np
import pandas as pd
import pytest
import scenes
from support import arms, codes, row

import undilute


def analyse(path, metric, **assignments):
    trigger = assignments.pop("trigger", None)
    return undilute.analyze(
        {"assignments": {"table": str(path), **assignments}, "metrics": {"m": metric}, "trigger": trigger}
    )


def has(effect, value, se):
    return (effect.effect, effect.se) == pytest.approx((value, se), abs=6e-7)


def test_hillstrom(datasets):
    result = analyse(
        datasets / "hillstrom.csv",
        {"mean": "spend", "covariates": ["history"]},
        variant="segment",
        control="No E-Mail",
    )
    assert has(row(result, "raw", variant="Mens E-Mail"), 0.769827, 0.145247)
    assert has(row(result, "raw", variant="Womens E-Mail"), 0.424412, 0.130333)
    assert abs(row(result, variant="Mens E-Mail").variance_reduction) < 0.01
    assert "duplicate_rows" not in codes(result)


def test_schools_are_the_units(datasets):
    result = analyse(
        datasets / "achievement_awards.csv", {"ratio": ["passed", "1"]}, unit="school", variant="treated"
    )
    assert has(row(result), 0.047260, 0.048509)


def test_a_trigger_logged_in_treatment_only(datasets):
    keys = {"unit": "household", "variant": "canvass", "trigger": {"when": "contacted"}}
    result = analyse(datasets / "new_haven.csv", {"ratio": ["voted_1998", "1"]}, **keys)
    assert has(row(result), 0.027417, 0.008141)
    assert row(result, "triggered").effect == pytest.approx(0.0877, abs=5e-5)
    assert "trigger_imbalance" in codes(result, "warning")


def test_history_saves_most_of_online_retails_variance(datasets):
    spec, tables = scenes.retail()
    spec["assignments"]["variant"] = "variant"
    tables["customers"]["variant"] = arms(4_372)
    result = undilute.analyze(spec, tables)
    assert 0.6 < row(result).variance_reduction < 0.8
    assert {"unmatched_events", "heavy_tail"} <= codes(result)


def test_calibration_on_online_retail(datasets):
    spec, tables = scenes.retail()
    found = undilute.calibrate(
        scenes.with_revenue(spec, focus="typical"), tables, splits=500, share=0.1, lift=0.2
    )
    rows = {one.method: one for one in found.calibration}
    assert rows["raw"].welch_false_losses > 0.1
    assert all(
        one.false_losses < 0.05 and one.false_wins < 0.05 and one.coverage > 0.92 for one in rows.values()
    )
    assert rows["typical"].traffic_multiple > 1.7 * rows["cuped"].traffic_multiple > 4


def test_repeat_purchase_products_and_spend_quantiles_on_online_retail(datasets):
    path = datasets / "online_retail.parquet"
    orders = pd.read_parquet(path).dropna(subset="CustomerID")
    customers = pd.DataFrame({"CustomerID": orders["CustomerID"].unique()})
    customers["variant"] = np.random.default_rng(0).choice(["control", "treatment"], len(customers))
    spend = {"events": "orders", "sum": "Quantity * UnitPrice"}
    spec = {
        "assignments": {"table": "customers", "unit": "CustomerID", "variant": "variant"},
        "window": {"start": "2011-06-06", "end": "2011-12-03", "history": "180d"},
        "events": {"orders": {"table": str(path), "time": "InvoiceDate"}},
        "metrics": {
            "repeat": {"events": "orders", "distinct": "InvoiceNo", "at_least": 2, "follow": "30d"},
            "products": {"events": "orders", "distinct": "StockCode"},
            "median": spend | {"quantile": 0.5},
            "p90": spend | {"quantile": 0.9},
        },
    }
    result, control = (
        undilute.analyze(spec, {"customers": customers}),
        customers.query("variant == 'control'"),
    )
    during = orders[orders["InvoiceDate"].between("2011-06-06", "2011-12-03", "left")]

    def each(values, rows, how):
        return (
            values[rows.index]
            .groupby(rows["CustomerID"])
            .agg(how)
            .reindex(control["CustomerID"], fill_value=0)
        )

    spent = each(orders["Quantity"] * orders["UnitPrice"], during, "sum")
    expected = {
        "repeat": (
            each(orders["InvoiceNo"], during[during["InvoiceDate"] < "2011-07-06"], "nunique") >= 2
        ).mean(),
        "products": each(orders["StockCode"], during, "nunique").mean(),
        "median": spent.median(),
        "p90": spent.quantile(0.9),
    }
    for name, value in expected.items():
        assert row(result, "raw", name).control_value == pytest.approx(value)
        assert row(result, metric=name).ci[0] < 0 < row(result, metric=name).ci[1]
        assert row(result, metric=name).variance_reduction > 0
