import tomllib

import numpy as np
import pandas as pd
import pytest
from scenes import with_revenue
from support import arms, assert_same, codes, flat, message, row

import undilute
from undilute import UndiluteError
from undilute.lab.worlds import Whales


@pytest.fixture(scope="module")
def world():
    return Whales(20_000, lift=0.1).draw()


def test_rows_stand_beside_raw_and_one_is_the_headline(world):
    for keys, headline in [
        ({}, "adjusted"),
        ({"cap": 0.99}, "capped"),
        ({"weights": [50, 20, 10, 10, 5, 5]}, "population"),
        ({"cap": 0.99, "focus": "typical"}, "typical"),
    ]:
        result = undilute.analyze(with_revenue(world.spec, **keys), world.tables)
        assert [effect.method for effect in result.effects if effect.headline] == [headline]
        assert (row(result, headline).variance_reduction is None) == (headline != "adjusted")
        assert row(result, "raw").se > row(result, headline).se or headline == "population"


def test_frozen_keys_give_the_same_result(world):
    spec = with_revenue(world.spec, cap=0.99, focus="typical", weights=[70, 15, 7, 4, 3, 1])
    first = undilute.analyze(spec, world.tables)
    again = undilute.analyze(
        with_revenue(world.spec, focus="typical", **tomllib.loads(first.frozen[0].toml)), world.tables
    )
    *others, typical = again.to_dict()["effects"]
    assert typical["ci"] and "typical_weights" in row(first, "typical").unavailable
    assert_same(
        first.to_dict()["effects"],
        [*others, typical | {"ci": None, "unavailable": first.effects[-1].unavailable}],
        1e-5,
    )


def test_the_strata_table_adds_up(world):
    result = undilute.analyze(world.spec, world.tables)
    assert result.strata[0].stratum == "up to 0"
    assert sum(one.control_units + one.variant_units for one in result.strata) == 20_000
    assert sum(one.share_of_total for one in result.strata) == pytest.approx(1)
    assert sum(one.share_of_variance for one in result.strata) == pytest.approx(1)
    assert sum(one.effect * one.share_of_units for one in result.strata) == pytest.approx(row(result).effect)


def test_a_population_table_gives_cuts_and_weights(world):
    platform = world.tables["assignments"]
    sample = {name: values[:8_000] for name, values in platform.items()}
    tables = world.tables | {"assignments": sample, "platform": platform}
    found = (
        undilute.analyze(
            with_revenue(world.spec, strata={"quantiles": [0.9], "population": "platform"}), tables
        )
        .frozen[0]
        .keys["strata"]
    )
    orders = pd.DataFrame(world.tables["orders"]).query("ordered_at < '2026-02-01'")["amount"]
    assert found["cuts"] == pytest.approx([0, orders.quantile(0.9)])
    assert found["weights"][0] == pytest.approx(1 - len(orders) / 20_000)
    by_label = with_revenue(world.spec, strata={"by": "platform", "population": "platform"})
    assert undilute.analyze(by_label, tables).frozen[0].keys["strata"]["weights"]["ios"] == pytest.approx(
        np.mean(platform["platform"] == "ios")
    )
    with pytest.raises(UndiluteError, match="must list every unit"):
        undilute.analyze(
            by_label,
            tables | {"platform": pd.DataFrame({"platform": ["ios", "web", "android"], "units": [5, 3, 2]})},
        )


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"weights": [0.5, 0.5]}, "do not fit the 6 strata"),
        ({"weights": [0.1] * 6}, "sum to 0.6"),
        ({"strata": {"by": "platform", "weights": {"ios": 1}}}, "the strata are"),
        ({"strata": {"by": "platform", "cuts": [1]}}, "holds labels"),
        ({"cap": 99}, "between 0 and 1"),
        ({"cap": [0.9, 0.1]}, "lowest to highest"),
    ],
)
def test_settings_that_do_not_fit(world, keys, said):
    with pytest.raises(UndiluteError, match=said):
        undilute.analyze(with_revenue(world.spec, **keys), world.tables)


def test_thin_and_empty_strata_are_merged(world):
    result = undilute.analyze(with_revenue(world.spec, strata={"cuts": [0, 50, 3_000, 1e9]}), world.tables)
    assert "'over 50'" in message(result, "strata_merged")
    assert min(min(one.control_units, one.variant_units) for one in result.strata) >= 50


def test_an_effect_on_the_tail_only_is_flagged():
    drawn = Whales(100_000, lift=1.5, on="tail").draw()
    result = undilute.analyze(with_revenue(drawn.spec, focus="typical"), drawn.tables)
    assert (
        "tail_disagrees" in codes(result, "warning") and "judged on `adjusted`" in result.verdicts[0].reason
    )
    assert row(result).ci[0] < drawn.truth["revenue"] < row(result).ci[1]


def test_a_lift_on_everyone_is_not(world):
    assert not codes(undilute.analyze(with_revenue(world.spec, focus="typical"), world.tables), "warning")


def test_drift_between_arms_and_from_weights():
    rng, v = np.random.default_rng(0), arms(4_000)
    columns = {
        "v": v,
        "y": rng.normal(size=4_000),
        "moved": rng.random(4_000) < 0.3 + 0.2 * (v == "control"),
        "still": rng.random(4_000) < 0.3,
    }
    assert "between the arms" in message(
        flat(columns, {"sum": "y", "strata": {"by": "moved"}}), "strata_drift"
    )
    assert "of the weight" in message(
        flat(columns, {"sum": "y", "strata": {"by": "still", "weights": [0.5, 0.5]}}), "strata_drift"
    )


def test_a_cap_does_not_erase_sparse_revenue():
    y = np.zeros(1_000)
    y[:5] = [10, 20, 30, 40, 50]
    found = row(flat({"v": ["control", "treatment"] * 500, "y": y}, {"sum": "y", "cap": 0.99}), "capped")
    assert found.control_value * 500 == pytest.approx(10 + 30 + 49.6)


def test_cancelling_refunds_do_not_move_a_unit_between_strata():
    history = np.where(np.arange(1_000) < 500, 0.1 + 0.2 - 0.3, 50.0)
    result = flat(
        {"v": arms(1_000), "y": np.arange(1_000) % 7, "history": history}, {"sum": "y", "strata": "auto"}
    )
    assert result.strata[0].control_units + result.strata[0].variant_units == 500


def test_a_segment_keeps_its_own_mix_of_strata():
    rng, v = np.random.default_rng(0), arms(20_000)
    ios = rng.random(len(v)) < 0.5
    rich = rng.random(len(v)) < np.where(ios, 0.9, 0.1)
    table = {"v": v, "ios": ios, "rich": rich * 1, "y": rng.normal(5, 1, len(v)) + rich * (v == "treatment")}
    strata = {"by": "rich", "weights": {"0": int((~rich).sum()), "1": int(rich.sum())}}
    result = flat(table, {"sum": "y", "strata": strata}, analysis={"segments": ["ios"]})
    for segment in ({"ios": "false"}, {"ios": "true"}):
        assert row(result, "population", segment=segment).effect == pytest.approx(
            row(result, segment=segment).effect
        )


def test_a_heavily_weighted_small_stratum_is_no_disagreement():
    strata = {"by": "small", "weights": {"0": 0.4, "1": 0.6}}
    for seed in range(15):
        y = np.random.default_rng(seed).normal(10, 1, 4_000)
        table = {"v": arms(len(y), seed=seed), "small": (np.arange(len(y)) < 200) * 1, "y": y}
        assert "tail_disagrees" not in codes(flat(table, {"sum": "y", "strata": strata}))


def test_a_whale_in_a_third_arm_does_not_spoil_the_others():
    rng, v = np.random.default_rng(0), np.arange(9_000) % 3
    x = rng.lognormal(3, 1, 9_000)
    y = x * rng.lognormal(0, 0.25, 9_000) * np.where(v == 1, 0.96, 1)
    metric = {"sum": "y", "covariates": ["x"]}
    calm = row(flat({"v": v, "x": x, "y": y}, metric), variant="1")
    x[2], y[2] = 20_000, 100_000
    found = row(flat({"v": v, "x": x, "y": y}, metric), variant="1")
    assert found.se == pytest.approx(calm.se, rel=0.05) and found.ci[1] < 0


def test_a_crawlers_history_does_not_take_a_rate_out_of_its_range():
    rng, v = np.random.default_rng(0), arms(4_000, 0.1)
    before, views = 1 + rng.poisson(rng.lognormal(2, 1, 4_000), (2, 4_000))
    clicks = rng.binomial(views, 0.2)
    crawlers = np.flatnonzero(v == "control")[0], np.flatnonzero(v == "treatment")[0]
    before[[*crawlers]], views[[*crawlers]] = (9_000, 8_000), (20_000, 2_000)
    metric = {"ratio": ["clicks", "views"], "covariates": ["before"]}
    result = flat({"v": v, "clicks": clicks, "views": views, "before": before}, metric)
    assert 0 < row(result).variant_value < 1


def test_a_verdict_never_takes_its_sign_from_one_fit_and_its_p_from_another():
    rng, v = np.random.default_rng(0), arms(5_000, 0.2)
    x = rng.lognormal(3, 1.2, 5_000)
    y = x * rng.lognormal(0, 0.25, 5_000) * np.where(v == "treatment", 1.25, 1)
    x[np.flatnonzero(v == "treatment")[0]] = 15_000
    found = row(
        flat({"v": v, "x": x, "y": y}, {"sum": "y", "covariates": ["x"]}, analysis={"theta": "control"})
    )
    assert found.effect < 0 < found.ci[1] and found.p > 0.05


def test_a_lift_allows_for_whales_that_the_trigger_takes_out_of_the_effect():
    rng, v = np.random.default_rng(0), arms(10_000, 0.2)
    new = rng.random(10_000) < 0.2
    buys = rng.random(10_000) < np.where(new, np.where(v == "treatment", 0.4, 0.1), 0.05)
    y = buys * np.where(new, rng.lognormal(3, 0.6, 10_000), rng.lognormal(3.5, 1.6, 10_000))
    found = row(flat({"v": v, "new": new, "y": y}, {"sum": "y"}, trigger={"when": "new"}))
    base_error = np.std(y[~new]) * np.sqrt(0.8 / 10_000) / found.control_value
    least = 2 * 1.96 * np.hypot(found.se / found.control_value, found.lift * base_error)
    assert found.tail_aware and np.ptp(found.lift_ci) > 0.97 * least
