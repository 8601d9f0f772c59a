"""Checks that withhold a win, and estimates that stay within what is possible."""

import numpy as np
import pandas as pd
import pytest
from support import (
    METRICS,
    arms,
    codes,
    decision,
    flat,
    interleaved,
    logs,
    message,
    row,
    spec_of,
    with_history,
)

import undilute
from undilute.lab.worlds import Search
from undilute.report import terminal

N = 20_000
V = arms(N)
TREATED = V == "treatment"
X, E, F = np.random.default_rng(0).normal(size=(3, N))
MET = np.arange(N) % 20 == 0


def triggered(outside, met=MET, **metric):
    """The same noise in both arms, so that what happens outside the trigger is exactly `outside`."""
    treated, noise = np.arange(2 * N) >= N, np.tile(E, 2)
    met = np.resize(met, 2 * N)
    table = {"v": treated * 1, "met": met, "y": 10 + noise + treated * np.where(met, 0.3, outside)}
    return flat(table, {"sum": "y"} | metric, trigger={"when": "met"})


def test_a_triggered_win_states_its_assumption_and_break_even():
    result = triggered(0)
    outside, reason = row(result, "outside"), result.verdicts[0].reason
    assert decision(result) == "ship" and "assumes no effect outside the trigger" in reason
    assert f"a loss of {row(result).lift:.2%}" in reason and f"up to {-outside.lift_ci[0]:.2%}" in reason


@pytest.mark.parametrize(("errors", "judged_without"), [(1.9, False), (2.1, True), (3.2, True)])
def test_visible_harm_outside_the_trigger_takes_it_out_of_the_verdict(errors, judged_without):
    result = triggered(-errors * np.sqrt(2 / (0.95 * N)))
    assert ("judged without the trigger" in result.verdicts[0].reason) == judged_without
    assert (decision(result) == "ship") != judged_without and result.coverage.scope_used["y"] == "user"


@pytest.mark.parametrize(("more", "judged_without"), [(110, False), (120, True)])
def test_a_hint_of_unequal_trigger_rates_does_too(more, judged_without):
    met = np.tile(MET, 2)
    met[N + 1 : N + 20 * more : 20] = True
    assert ("different rates" in triggered(0, met).verdicts[0].reason) == judged_without


@pytest.mark.parametrize("metric", [{"sum": "y"}, {"mean": "y"}, {"ratio": ["y", "d"]}])
def test_outside_is_on_the_overall_scale(metric):
    met = np.arange(N) % 2 == 0
    table = {"v": V, "met": met, "y": 10 + E / 100 + TREATED * ~met, "d": 1}
    found = row(flat(table, metric, trigger={"when": "met"}), "outside")
    assert (found.effect, found.lift) == pytest.approx((0.5, 0.05), rel=0.02)


def test_a_guardrail_sees_everything_unless_told_to_use_the_trigger():
    table = {"v": V, "met": MET, "y": E + TREATED * MET, "z": 10 + F}
    for keys, scope in (({}, None), ({"trigger": True}, "user")):
        metrics = {"y": {"sum": "y"}, "z": {"sum": "z", "guardrail": "-1%"} | keys}
        result = flat(table, metrics=metrics, trigger={"when": "met"}, analysis={"primary": "y"})
        assert result.coverage.scope_used["z"] == scope
        assert (row(result, metric="z").se == row(result, "raw", "z").se) == (scope is None)


@pytest.mark.parametrize(
    "keys",
    [
        {"covariates": ["x"]},
        {"covariates": ["high"]},
        {"strata": {"by": "high"}},
        {"covariates": ["x"], "cap": 0.99},
    ],
)
@pytest.mark.parametrize("trigger", [None, {"when": "f > 0"}])
def test_a_covariate_that_treatment_moved_is_invalid_where_it_decides(keys, trigger):
    x = X + 0.15 * TREATED
    table = {"v": V, "x": x, "high": np.where(x > 0, "yes", "no"), "y": 10 + X + E, "z": F, "f": F}
    metrics = {"y": {"sum": "y"} | keys, "z": {"sum": "z"}}
    for primary, severity in (("y", "invalid"), ("z", "warning")):
        result = flat(table, metrics=metrics, trigger=trigger, analysis={"primary": primary})
        assert "history_imbalance" in codes(result, severity)


def test_a_randomiser_that_history_shows_to_be_broken_is_invalid_for_every_metric():
    tables = logs(users=4_000)
    active = tables["e"].groupby("user").size().reindex(tables["a"]["user"], fill_value=0).to_numpy()
    tables["a"]["variant"] = np.where(
        (active + 9 * X[:4_000]).argsort().argsort() < 2_000, "control", "treatment"
    )
    spec = with_history(spec_of({"sum": METRICS["sum"], "age": {"mean": "age"}}, analysis={"primary": "age"}))
    assert "history_imbalance" in codes(undilute.analyze(spec, tables), "invalid")


def test_neither_whales_nor_a_large_effect_pass_for_imbalance():
    rng, v = np.random.default_rng(0), arms(3_000, 0.1)
    columns = {f"x{i}": rng.lognormal(0, 2, 3_000) for i in range(100)}
    columns |= {f"y{i}": columns[f"x{i}"] * rng.lognormal(0, 0.3, 3_000) for i in range(100)}
    for i in range(100):
        table = {"v": v, "x": columns[f"x{i}"], "y": columns[f"y{i}"]}
        assert "history_imbalance" not in codes(flat(table, {"sum": "y", "covariates": ["x"]}))
    table = {"v": V, "shop": np.arange(N) % 80, "y": E + 100 * TREATED}
    assert decision(flat(table, {"sum": "y", "strata": {"by": "shop"}})) == "ship"


@pytest.mark.parametrize(
    "metric",
    [
        {"sum": "y", "covariates": ["Y"]},
        {"any": "y > 0", "covariates": ["x", "y"]},
        {"mean": "y", "covariates": ["copy"]},
        {"sum": "y", "strata": {"by": "y", "cuts": [0]}},
    ],
)
def test_a_metric_cannot_be_its_own_covariate(metric):
    assert "own_covariate" in codes(flat({"v": V, "x": X, "y": E, "copy": 3 * E}, metric), "invalid")


def test_a_change_may_be_adjusted_by_where_it_began():
    assert not flat({"v": V, "x": X, "y": X + E}, {"sum": "y - x", "covariates": ["x"]}).findings


@pytest.mark.parametrize(("dearer", "ships"), [(1, False), (1.4, True)])
def test_a_ratio_cannot_win_by_losing_its_denominator(dearer, ships):
    amount = np.exp(3 + 0.6 * E)
    ordered = (X > 0) & ~(TREATED & (amount < 20) & (F > 0))
    table = {"v": V, "y": np.where(ordered, amount * np.where(TREATED, dearer, 1), np.nan)}
    result = flat(table, {"ratio": ["y", "1"]})
    assert row(result).lift_ci[0] > 0 and (decision(result) == "ship") == ships
    assert "denominator's by -2" in message(result, "denominator_moved")


def test_a_tail_that_loses_takes_the_verdict_from_a_capped_win():
    y = np.exp(X + E / 10)
    table = {"v": V, "y": y * np.where(TREATED, np.where(X > 1.5, 0.4, 1.12), 1), "x": np.exp(X)}
    result = flat(table, {"sum": "y", "cap": 0.7, "covariates": ["x"]})
    assert row(result, "capped").lift_ci[0] > 0 and decision(result) == "do_not_ship"


@pytest.mark.parametrize("metric", [{"sum": "y"}, {"any": "y > 0"}, {"sum": "y", "covariates": ["x"]}])
def test_what_cannot_be_negative_loses_at_most_all(metric):
    for left in (0, 1, 3):
        buys = np.where(TREATED, np.cumsum(TREATED) <= left, X > 2.6)
        found = row(flat({"v": V, "y": buys * np.exp(E), "x": X}, metric))
        assert -1 <= found.lift_ci[0] <= found.lift <= found.lift_ci[1]
    assert row(flat({"v": V, "y": E + 1 - 3 * TREATED})).lift_ci[1] < -2


def test_detects_is_the_lift_that_is_found_eighty_percent_of_the_time():
    table = {"met": MET, "y": (X > 1.3) * np.exp(1.5 * E)}
    spec = {"assignments": {"table": "t"}, "trigger": {"when": "met"}, "metrics": {"y": {"sum": "y"}}}
    planned = undilute.plan(spec, {"t": table}).plan[1].detectable_lift
    [_, found, *_] = undilute.calibrate(spec, {"t": table}, 500, lift=planned, seed=5).calibration
    assert (found.power, found.detectable_lift) == (
        pytest.approx(0.8, abs=0.06),
        pytest.approx(planned, rel=0.2),
    )


def test_sound_experiments_seldom_lose_their_verdicts():
    worlds = (Search(2_000, reach=0.5, effect=0.2).draw(seed) for seed in range(30))
    found = [
        undilute.analyze(one.spec | {"analysis": {"primary": "successes"}}, one.tables) for one in worlds
    ]
    assert sum(decision(result) in ("invalid", "keep_running") for result in found) <= 1


def test_a_where_that_matches_nothing_is_pointed_out():
    table = {"v": V, "y": E, "kind": "buy"}
    assert "where_matches_nothing" in codes(flat(table, {"sum": "y", "where": "kind = 'Buy'"}))
    with pytest.raises(undilute.UndiluteError, match="no row of t meets"):
        flat(table, None, {"where": "kind = 'Buy'"})


@pytest.mark.parametrize("name", ["user_id", "u"])
def test_repeated_ids_without_a_unit_are_pointed_out(name):
    once = pd.DataFrame({name: range(2_000), "v": V[:2_000], "y": E[:2_000]})
    assert not flat(once).findings
    assert repr(name) in message(flat(pd.concat([once, once])), "repeated_ids")
    assert decision(flat(pd.concat([once, once]))) == "invalid"
    assert codes(flat(pd.concat([once, once.assign(v=V[-2_000:])])), "invalid") == set()


def test_compare_gives_what_is_caused_per_unit_and_prints_only_rows_that_its_design_supports():
    for method, printed in (("cbi", set()), ("epi", {"rct"}), ("team_draft", {"preference"})):
        result = undilute.compare(*interleaved(500, method)[:2], "bought", "old")
        assert {
            name for name in ("rct", "preference") if f" {name} " in terminal.text(result, details=True)
        } == printed
        assert len(result.effects) == 4
        if method != "team_draft":
            assert f"{6 * result.effects[0].effect:+.3g} caused per unit" in result.verdicts[0].reason


@pytest.mark.parametrize("dearer,ships", [(1, False), (1.5, True)])
def test_a_mean_cannot_win_by_losing_its_rows(dearer, ships):
    rng, units = np.random.default_rng(0), 4_000
    users = pd.DataFrame({"user": range(units), "variant": arms(units)})
    orders = pd.DataFrame({"user": np.repeat(range(units), 20), "amount": rng.gamma(2, 5, 20 * units)})
    treated = users["variant"].to_numpy()[orders["user"]] == "treatment"
    kept = ~treated | (orders["amount"] > 6)
    orders["amount"] *= np.where(treated, dearer, 1)
    spec = {
        "assignments": {"table": "a", "unit": "user", "variant": "variant"},
        "events": {"orders": {"table": "orders"}},
        "metrics": {"basket": {"events": "orders", "mean": "amount"}},
        "analysis": {"primary": "basket"},
    }
    result = undilute.analyze(spec, {"a": users, "orders": orders[kept]})
    assert (decision(result) == "ship") == ships
    assert "denominator_moved" in codes(result, "info" if ships else "warning")
