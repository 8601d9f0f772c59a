from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import START, arms, codes, flat, logs, row, spec_of, with_history

import undilute
from undilute.lab.worlds import Search

APPENDIX = str(Path(__file__).parents[1] / "data" / "deng_hu_appendix.csv")
WORLD = Search(users=20_000, reach=0.5, rate=0.2)


def paper_spec(table, metric, **analysis):
    return {
        "assignments": {"table": table, "unit": "user", "variant": "variant"},
        "events": {"s": {"table": table, "time": "time", "session": "session"}},
        "trigger": {"events": "s", "when": "triggered", "scope": "session"},
        "metrics": {"m": {"events": "s", "mean": metric}},
        "analysis": {"methods": "all"} | analysis,
    }


def analyse(world, scope="user", **sections):
    drawn = world.draw()
    spec = drawn.spec | {"trigger": drawn.spec["trigger"] | {"scope": scope}, "analysis": {"methods": "all"}}
    return undilute.analyze(spec | sections, drawn.tables), drawn.truth


@pytest.mark.parametrize(
    ("method", "effect", "variance"),
    [
        ("raw", -0.175, 0.0521181),
        ("diluted", -0.041667, 0.0876736),
        ("model6", -0.110467, 0.0043473),
        ("model7", -0.097053, 0.0033961),
    ],
)
def test_the_papers_appendix(method, effect, variance):
    found = row(undilute.analyze(paper_spec(APPENDIX, "success", theta="control")), method)
    assert found.effect == pytest.approx(effect, abs=6e-7)
    assert found.se**2 == pytest.approx(variance, abs=6e-8)


def test_dilution_is_per_user_not_a_product_of_averages():
    rows = [
        (
            f"{variant}{user}",
            variant,
            session,
            START + pd.Timedelta(hours=session),
            session == 0,
            500 - saved * (session == 0) * (variant == "treatment"),
        )
        for variant in ("control", "treatment")
        for user, sessions, saved in ((1, 2, 100), (2, 10, 20))
        for session in range(sessions)
    ]
    table = pd.DataFrame(rows, columns=["user", "variant", "session", "time", "triggered", "ms"])
    result = undilute.analyze(paper_spec("t", "ms"), {"t": table})
    assert row(result, "diluted").effect == pytest.approx(-26)
    assert row(result, "triggered").effect == pytest.approx(-60)


@pytest.mark.parametrize("scope", ["user", "session"])
def test_the_headline_finds_the_overall_effect_with_less_noise(scope):
    result, truth = analyse(WORLD, scope)
    assert set(result.coverage.scope_used.values()) == {scope}
    for metric, value in truth.items():
        headline = row(result, metric=metric)
        assert abs(headline.effect - value) < 3 * headline.se
        assert all(headline.se < row(result, other, metric).se for other in ("raw", "cuped", "model6"))
        assert row(result, "triggered", metric).variance_reduction is None
    assert row(result, metric="success_rate").se < row(result, "model7", "success_rate").se
    assert "per-unit means" in row(result, "model7", "successes").unavailable
    assert "ratio" in row(result, "diluted", "click_rate").unavailable


def test_diluting_a_total_multiplies_by_the_share_that_triggers():
    result, _ = analyse(WORLD)
    diluted, triggered = (row(result, method, "successes") for method in ("diluted", "triggered"))
    assert diluted.effect == pytest.approx(triggered.effect * result.coverage.units)
    assert diluted.se > triggered.se * result.coverage.units
    assert diluted.control_value == pytest.approx(row(result, "raw", "successes").control_value)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"carry_over": 0.1}, "effect_outside_trigger"),
        ({"triggers_again": 1}, "trigger_imbalance"),
        ({"comes_back": 0.5}, "denominator_moved"),
    ],
)
def test_session_scope_falls_back_when_its_assumption_fails(change, code):
    result, truth = analyse(replace(WORLD, **change), "session")
    headline = row(result, metric="success_rate")
    assert code in codes(result, "warning")
    assert result.coverage.scope_used["success_rate"] == "user"
    assert abs(headline.effect - truth["success_rate"]) < 3 * headline.se
    assert row(result, "model7", "success_rate").effect is None


def test_a_moved_denominator_does_not_block_a_user_scope_verdict():
    result, _ = analyse(replace(WORLD, comes_back=0.5), analysis={"primary": "success_rate"})
    assert "denominator_moved" in codes(result)
    assert result.verdicts[0].decision == "ship"


def test_an_effect_on_untriggered_units_removes_the_trigger():
    rng, v = np.random.default_rng(0), arms(4_000)
    result = flat(
        {"v": v, "y": rng.normal(size=4_000) + (v == "treatment"), "met": rng.random(4_000) < 0.1},
        trigger={"when": "met"},
    )
    assert "effect_outside_trigger" in codes(result)
    assert row(result).effect == row(result, "raw").effect


@pytest.mark.parametrize(
    ("when", "code"), [("amount > 1000", "trigger_never_fires"), ("true", "trigger_always_fires")]
)
def test_a_trigger_that_tells_nothing_gives_the_plain_result(when, code):
    tables, spec = logs(), with_history(spec_of())
    result, plain = (
        undilute.analyze(spec | {"trigger": {"events": "e", "when": when}}, tables),
        undilute.analyze(spec, tables),
    )
    assert code in codes(result)
    assert row(result, metric="sum").se == pytest.approx(row(plain, metric="sum").se)


def test_a_few_triggers_in_treatment_only_do_not_erase_the_effect():
    v, met = np.repeat(["control", "treatment"], 200), np.arange(400) >= 395
    result = flat(
        {"v": v, "y": np.random.default_rng(0).normal(size=400) + 100 * met, "met": met},
        trigger={"when": "met"},
    )
    assert row(result).effect == row(result, "raw").effect
    assert "few_triggered" in codes(result)


@pytest.mark.parametrize("stamp", ["D", "h", "min"])
def test_a_coarse_time_is_never_taken_to_precede_the_trigger(stamp):
    """Treatment adds an order seconds after the trigger, which the orders' clock rounds to before it."""
    rng, users = np.random.default_rng(0), np.arange(2_000)
    v, met = arms(2_000), START + pd.to_timedelta(rng.integers(0, 9 * 86_400, 2_000), "s")
    tables = {
        "a": pd.DataFrame({"user": users, "variant": v, "at": START}),
        "e": pd.DataFrame({"user": users, "at": met, "fired": users % 4 == 0}),
        "o": pd.DataFrame(
            {
                "user": users,
                "at": met.floor(stamp),
                "amount": rng.normal(9, 1, 2_000) + (users % 4 == 0) * (v == "treatment"),
            }
        ),
    }
    events = {name: {"table": name, "time": "at"} for name in "eo"}
    result = undilute.analyze(
        spec_of(
            {"m": {"events": "o", "sum": "amount"}}, events=events, trigger={"events": "e", "when": "fired"}
        ),
        tables,
    )
    assert row(result).effect == pytest.approx(0.25, abs=0.07)
    assert row(result, "triggered").effect == pytest.approx(1, abs=0.3)


def test_another_source_is_split_by_session_id():
    tables = logs(2)
    trigger, metric = {"events": "e", "when": "fired", "scope": "session"}, {"sum": "amount"}
    events = {name: {"table": "e", "time": "at", "session": "session"} for name in ("e", "twin")}
    spec = spec_of(
        {"own": metric | {"events": "e"}, "other": metric | {"events": "twin"}},
        events=events,
        trigger=trigger,
    )
    result = undilute.analyze(spec, tables)
    assert row(result, "triggered", "other").effect == pytest.approx(row(result, "triggered", "own").effect)


def test_a_column_of_the_assignments_is_never_complement_for_a_triggered_unit():
    tables = logs(2)
    result = undilute.analyze(
        spec_of({"age": {"mean": "age"}}, trigger={"events": "e", "when": "fired"}), tables
    )
    assert row(result, "triggered").control_value == pytest.approx(40, abs=3)
    assert 0.3 < row(result).variance_reduction < 0.9


@pytest.mark.parametrize("session", [None, "session"])
def test_a_trigger_before_the_windows_start_still_counts(session):
    tables = logs()
    events = (
        tables["e"]
        .merge(tables["a"], on="user", suffixes=("", "_assigned"))
        .query("fired and at >= at_assigned and at < '2026-02-13'")
    )
    sections = {
        "window": {"start": "2026-02-08", "end": "2026-02-13"},
        "events": {"e": {"table": "e", "time": "at", "session": session}},
    }
    result = undilute.analyze(
        spec_of(
            {"m": {"events": "e", "sum": "amount"}}, trigger={"events": "e", "when": "fired"}, **sections
        ),
        tables,
    )
    assert result.coverage.units == pytest.approx(events["user"].nunique() / 900)


def test_few_triggered_units_keep_the_platforms_weights_and_give_a_segment_no_false_zero():
    rng, big = np.random.default_rng(0), np.arange(4_000) % 2
    columns = {"v": arms(4_000), "y": rng.normal(10 + 90 * big), "big": big, "met": rng.random(4_000) < 0.04}
    columns["quiet"] = ~columns["met"] & (np.arange(4_000) < 500)
    metric = {"sum": "y", "strata": {"by": "big", "weights": [0.95, 0.05]}}
    result = flat(columns, metric, trigger={"when": "met"}, analysis={"segments": ["quiet"]})
    assert row(result, "population").control_value == pytest.approx(14.5, abs=0.3)
    quiet = row(result, segment={"quiet": "true"})
    assert quiet.effect is None and "triggered" in quiet.unavailable


def test_a_triggered_session_counts_whole_in_another_source():
    users = pd.DataFrame({"user": range(400), "variant": arms(400), "at": START + pd.Timedelta("1s")})
    searches = users.assign(at=START + pd.Timedelta("301s"), session=1, fired=users["user"] % 2 == 0)
    orders = pd.concat(searches.assign(at=START + pd.Timedelta(at), amount=5.0) for at in ("241s", "361s"))
    spec = spec_of(
        {"sum": {"events": "orders", "sum": "amount"}},
        events={name: {"table": name, "time": "at", "session": "session"} for name in ("e", "orders")},
        trigger={"events": "e", "when": "fired", "scope": "session"},
    )
    result = undilute.analyze(spec, {"a": users, "e": searches, "orders": orders})
    assert row(result, "triggered").control_value == 10


def browsing(users=4_000):
    """Each user views three pages in one session. Some then meet an error, and treatment keeps them going."""
    a = pd.DataFrame({"user": range(users), "variant": arms(users), "at": START})
    errors = a[a["user"] % 10 == 0].assign(at=START + pd.Timedelta("301s"), fired=True)
    later = errors[errors["variant"] == "treatment"].assign(at=START + pd.Timedelta("361s"))
    views = pd.concat([*[a.assign(at=START + pd.Timedelta("61s"))] * 3, later]).assign(session=1)
    events = {
        "e": {"table": "e", "time": "at", "session": "session"},
        "errors": {"table": "errors", "time": "at"},
    }
    metrics = {
        "views": {"events": "e", "count": "*"},
        "depth": {"events": "e", "per": "session", "sum": "count(*)"},
    }
    spec = spec_of(metrics, events=events, trigger={"events": "errors", "when": "fired"})
    return spec, {"a": a, "e": views, "errors": errors}


def test_a_session_that_treatment_prolongs_is_no_covariate_and_a_log_of_exposures_is_a_trigger():
    result = undilute.analyze(*browsing())
    assert not codes(result, "warning") and result.coverage.units == 0.1
    for metric, control in (("views", 0), ("depth", 3)):
        assert row(result, metric=metric).effect == pytest.approx(0.1, abs=0.005)
        found = row(result, "triggered", metric)
        assert (found.control_value, found.effect) == pytest.approx((control, 1))


@pytest.mark.parametrize("method", ["model6", "model7"])
def test_units_that_a_mean_leaves_out_do_not_move_the_papers_rows(method):
    world = WORLD.draw()
    spec, a = world.spec | {"analysis": {"methods": "all"}}, pd.DataFrame(world.tables["assignments"])
    idle = pd.concat([a, a[:5_000].assign(user_id=a["user_id"] + len(a))])
    one, other = (
        row(undilute.analyze(spec, world.tables | {"assignments": table}), method, "success_rate")
        for table in (a, idle)
    )
    assert (one.effect, one.se, *one.ci) == pytest.approx((other.effect, other.se, *other.ci))


def orders(seed, units, triggers, buys, metrics=1, more=0.0, dearer=0.0):
    """At 90/10, each unit has one order or none. The feature brings more orders, and dearer ones."""
    rng, v = np.random.default_rng(seed), arms(units, 0.1, seed)
    fired = rng.random(units) < triggers
    met = fired & (v == "treatment")
    columns = {
        f"y{i}": np.where(rng.random(units) < buys * (1 + more * met), 1 + dearer * met, np.nan)
        * rng.lognormal(0, 0.8, units)
        for i in range(metrics)
    }
    return columns | {"v": v, "fired": fired}


def order_values(columns):
    metrics = {name: {"ratio": [name, "1"]} for name in columns if name.startswith("y")}
    split = {"split": {"control": 9, "treatment": 1}}
    return flat(columns, None, split, metrics=metrics, trigger={"when": "fired"})


def test_a_ratio_whose_denominator_grows_under_the_trigger_is_covered():
    result = order_values(orders(0, 60_000, 0.2, 0.2, metrics=20, more=0.5, dearer=0.4))
    headlines = [effect for effect in result.effects if effect.headline]
    assert sum(one.lift_ci[0] < 0.12 / 1.1 < one.lift_ci[1] for one in headlines) >= 17
    assert all(one.tail_aware and one.ci[1] > one.effect + 1.8 * one.se for one in headlines)


@pytest.mark.parametrize("quiet", [np.nan, 0.0])
def test_a_metric_that_triggered_units_say_nothing_of_does_without_the_trigger(quiet):
    columns = orders(0, 20_000, 0.02, 0.04)
    columns["y0"][columns["fired"] & ((columns["v"] == "treatment") | (quiet == 0))] = quiet
    result = order_values(columns)
    assert "few_triggered" in codes(result) and row(result).se == row(result, "raw").se


@pytest.mark.parametrize(
    ("slower", "keys", "ships"),
    [(0, {"trigger": True}, True), (0.03, {"trigger": True}, False), (0, {}, False)],
)
def test_a_guardrail_does_not_lean_on_the_trigger_against_the_evidence(slower, keys, ships):
    rng, treated = np.random.default_rng(0), np.arange(10_000) % 2
    fired, ms = np.repeat(rng.random(5_000) < 0.05, 2), np.repeat(rng.lognormal(5, 0.5, 5_000), 2)
    columns = {
        "v": treated,
        "fired": fired,
        "y": rng.poisson(2 + fired * treated),
        "ms": ms * (1 + slower * treated),
    }
    metrics = {"y": {"sum": "y"}, "ms": {"mean": "ms", "better": "lower", "guardrail": "1%"} | keys}
    result = flat(columns, metrics=metrics, trigger={"when": "fired"}, analysis={"primary": "y"})
    assert all(check.passed for check in result.checks)
    assert (result.verdicts[0].decision == "ship") == ships
    assert (result.coverage.scope_used["ms"] is None) == (not keys)


def test_a_table_of_sessions_is_not_taken_to_precede_their_triggers():
    tables = logs()
    tables["s"] = (
        tables["e"].groupby(["user", "session"], as_index=False).agg(at=("at", "min"), n=("at", "size"))
    )
    spec = spec_of({"n": {"events": "s", "sum": "n"}}, trigger={"events": "e", "when": "fired"})
    spec["events"]["s"] = {"table": "s", "time": "at", "session": "session"}
    tables["a"]["at"] = START
    earlier = tables["s"].assign(at=tables["s"]["at"] - pd.Timedelta(seconds=30))
    values = [
        row(undilute.analyze(spec, tables | {"s": own}), "triggered").control_value
        for own in (tables["s"], earlier)
    ]
    assert values[1] == pytest.approx(values[0], rel=0.01)


def test_a_request_that_logs_its_trigger_before_the_assignment_counts():
    tables, trigger = logs(), {"events": "e", "when": "fired"}
    first = tables["a"][["user", "at"]][:200].assign(
        session=-1, amount=50.0, clicked=True, kind="a", fired=True
    )
    cause = first.assign(at=first["at"] - pd.Timedelta(seconds=2), session=-2, fired=False)  # still history
    tables["e"] = pd.concat(
        [tables["e"].assign(at=tables["e"]["at"] + pd.Timedelta(microseconds=1)), first, cause]
    )
    late = tables["a"].assign(at=tables["a"]["at"] + pd.Timedelta(milliseconds=5))
    spec = with_history(spec_of({"sum": {"events": "e", "sum": "amount"}}, trigger=trigger))
    exact, found = (undilute.analyze(spec, tables | {"a": own}) for own in (tables["a"], late))
    assert codes(found) - codes(exact) == {"trigger_before_assignment"}
    assert found.coverage.units == exact.coverage.units
    assert row(found, "raw").control_value == pytest.approx(row(exact, "raw").control_value)
