"""Windows, distinct counts, thresholds, funnels and ratios of metrics, against the row-level oracle."""

import numpy as np
import oracle
import pandas as pd
import pytest
from support import (
    DAY,
    FURTHER,
    START,
    assert_same,
    at,
    decision,
    logs,
    message,
    row,
    spec_of,
    two_sources,
    use_kernel,
    with_history,
    with_orders,
)

import undilute
from undilute import UndiluteError

TABLES = with_orders(logs(5, users=1_200))
UNITS, VARIANTS = TABLES["a"]["user"], TABLES["a"]["variant"]
TRIGGER = {"events": "e", "when": "fired"}


@pytest.fixture(params=["sql", "kernel"])
def either(request, monkeypatch):
    folds = use_kernel(monkeypatch) if request.param == "kernel" else [None]
    yield
    assert folds


def rows(choose):
    return [choose(TABLES | {"e": TABLES[name]}) for name in ("e", "o")]


def agrees(effect, expected):
    names = "control_value", "effect", "se"
    assert_same([getattr(effect, name) for name in names], [float(expected[name]) for name in names])


def test_each_kind_and_its_history(either):
    result = undilute.analyze(with_history(two_sources(FURTHER)), TABLES)
    live, past = rows(oracle.during), rows(lambda tables: oracle.before(tables, 8))
    for kind in FURTHER:
        kept = (TABLES["a"]["at"] <= START + (3 if kind == "retained" else 9) * DAY).to_numpy()
        y, d = (one[kept] for one in oracle.further(kind, *live, UNITS))
        agrees(row(result, "raw", kind), oracle.compare(y, d, VARIANTS[kept], "treatment"))
        assert row(result, metric=kind).control_units == (VARIANTS[kept] == "control").sum()
        if "follow" not in FURTHER[kind]:
            own = np.column_stack(oracle.further(kind, *past, UNITS))
            agrees(row(result, "cuped", kind), oracle.compare(y, d, VARIANTS, "treatment", own))
    assert [one.metric for one in result.effects if one.headline] == list(FURTHER)
    assert f"That leaves {result.settings['followed']['retained']:,}" in message(
        result, "incomplete_follow_up"
    )


@pytest.mark.parametrize("scope", ["user", "session"])
def test_what_follows_a_trigger_never_becomes_a_covariate(either, scope):
    """Rewrite every touched row. What is left of each unit outside the trigger must not change."""
    kinds = {name: FURTHER[name] for name in ("distinct", "amounts", "funnel", "orders")}
    spec = with_history(two_sources(kinds, trigger=TRIGGER | {"scope": scope}))
    live = oracle.during(TABLES)
    fired = live[live.groupby(["user", "session"])["fired"].transform("max")]
    changed = {}
    for name in ("e", "o"):
        table = TABLES[name]
        touched = table["at"] >= table["user"].map(fired.groupby("user")["at"].min())
        changed[name] = table.assign(amount=table["amount"].mask(touched, 9.0))
    changed["e"]["clicked"] = TABLES["e"]["clicked"] | (changed["e"]["amount"] == 9) & (
        TABLES["e"]["amount"] != 9
    )
    before, after = (undilute.analyze(spec, tables) for tables in (TABLES, TABLES | changed))
    for name in kinds:
        assert row(before, metric=name).effect != row(after, metric=name).effect
        assert row(before, "outside", name).effect == pytest.approx(row(after, "outside", name).effect)
        assert row(before, metric=name).variance_reduction > 0.2


def test_a_day_is_a_look_as_of_that_day(either):
    spec = with_history(two_sources(FURTHER))
    daily, look = (
        undilute.analyze(spec, TABLES, daily=True).daily,
        undilute.analyze(spec, TABLES, as_of="2026-02-10"),
    )
    days = {one.metric: one for one in daily if one.last_day == "2026-02-10"}
    assert days.keys() == FURTHER.keys()
    assert_same([one.effect for one in days.values()], [row(look, metric=name).effect for name in days])


def journey(*steps, funnel=("step = 'cart'", "step = 'buy'")):
    """Whether a unit with these (step, day) rows completes the funnel."""
    units = pd.DataFrame({"user": range(4), "variant": ["control", "treatment"] * 2, "at": START})
    events = pd.DataFrame([(0, *one) for one in steps] + [(1, "other", 1.5)], columns=["user", "step", "day"])
    events = events.assign(at=at(events["day"] + 0.001), session=1)
    result = undilute.analyze(
        spec_of({"f": {"events": "e", "funnel": list(funnel)}}), {"a": units, "e": events}
    )
    return 2 * row(result, "raw").control_value


def test_a_funnels_order(either):
    assert journey(("cart", 1), ("buy", 2))
    assert journey(("buy", 1), ("cart", 1))  # a tie
    assert journey(("buy", 1), ("cart", 2), ("buy", 3))  # a step met twice
    assert journey(("cart", 1), ("buy", 2), ("cart", 3))
    assert not journey(("buy", 1), ("cart", 2))
    assert not journey(("cart", -1), ("buy", 2))  # begun before assignment
    assert not journey(("cart", 1), (None, 2))


def test_a_funnels_steps_are_tabled_drawn_and_saved(tmp_path):
    result = undilute.analyze(two_sources({"funnel": FURTHER["funnel"]}), TABLES)
    events, _ = rows(oracle.during)
    second = UNITS.isin(oracle.in_order([events[events["kind"] == "a"], events[events["clicked"]]]))
    assert [(one.step, one.variant) for one in result.steps][:3] == [
        (1, "control"),
        (1, "treatment"),
        (2, "control"),
    ]
    assert result.steps[2].share == pytest.approx(second[VARIANTS == "control"].mean())
    assert result.steps[-1].effect == row(result).effect
    assert "3. o: amount > 7" in str(result)
    assert "units that reach each step" in result.to_html()
    result.to_json(tmp_path / "r.json")
    assert undilute.load(tmp_path / "r.json").steps == result.steps


def test_a_metric_that_nobody_has_matured_for_holds_up_only_its_own_verdict():
    metrics = {name: FURTHER[name] for name in ("first_day", "retained")}
    for primary, said in (("first_day", "first_day"), ("retained", "follow-up of 9d")):
        result = undilute.analyze(spec_of(metrics, analysis={"primary": primary}), TABLES, as_of="2026-02-05")
        assert row(result, metric="first_day").se
        assert row(result, metric="retained").effect is None
        assert decision(result) == "keep_running"
        assert primary == "first_day" or said in result.verdicts[0].reason


def test_another_sources_history_predicts_a_first_purchase():
    rng, users = np.random.default_rng(0), 4_000
    keen = rng.gamma(0.5, 8, users)
    units = pd.DataFrame({"user": range(users), "variant": rng.choice(["control", "b"], users), "at": START})
    who = np.repeat(np.arange(users), rng.poisson(2 * keen))
    visits = pd.DataFrame({"user": who, "at": at(rng.uniform(-8, 8, len(who))), "session": 0})
    orders = units[rng.random(users) < keen / (keen + 5)].assign(at=at(3.3))
    metrics = {
        "bought": {"events": "o", "any": "true"},
        "visits": {"events": "e", "count": "*", "follow": "2d"},
    }
    result = undilute.analyze(with_history(two_sources(metrics)), {"a": units, "e": visits, "o": orders})
    assert row(result, "cuped", "bought").variance_reduction == pytest.approx(0, abs=0.01)
    assert row(result, metric="bought").variance_reduction > 0.2


def test_calibrate_and_plan_take_every_kind():
    spec = with_history(two_sources(FURTHER, trigger=TRIGGER))
    for found in undilute.calibrate(spec, TABLES, 200, lift=0.02).calibration:
        assert found.unavailable is None
        assert not found.headline or found.coverage > 0.88
    ahead = spec | {"window": {"history": "4d"}}
    planned = [one for one in undilute.plan(ahead, TABLES, 0.02).plan if one.headline]
    assert sorted(one.metric for one in planned if one.units) == sorted(FURTHER)


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        ({"events": "e", "ratio": ["amount", "1"], "at_least": 2}, "`at_least` has no meaning"),
        ({"events": "e", "any": "clicked", "quantile": 0.5}, "`quantile` has no meaning"),
        ({"events": "e", "quantile": 0.5}, "exactly one of"),
        ({"events": "e", "quantile": ["amount", 95]}, "between 0 and 1"),
        ({"events": "e", "quantile": ["amount", 0.9], "cap": 0.99}, "`cap` has no meaning"),
        ({"events": "e", "distinct": "kind", "per": "session"}, "`per` has no meaning"),
        ({"events": "e", "distinct": "*"}, "[Nn]ame a column"),
        ({"funnel": ["clicked", "fired"]}, "give the metric or the step `events`"),
        ({"events": "e", "funnel": ["clicked"]}, "at least 2"),
        ({"events": "e", "funnel": ["clicked", {"events": "x"}]}, r"no \[events.x\]"),
        ({"events": "e", "funnel": ["clicked", "clickd"]}, "funnel: .*Did you mean 'clicked'"),
        ({"ratio_of": ["orders", "ordrs"]}, "Did you mean 'orders'"),
        ({"ratio_of": ["orders", "m"]}, "'m' is no total"),
        ({"ratio_of": ["orders", "first_day"]}, "different windows"),
        ({"ratio_of": ["orders", "orders"], "events": "e"}, "`events` has no meaning"),
        ({"events": "e", "any": "true", "after": "7d", "follow": "1d"}, "shorter than `follow`"),
        ({"sum": "age", "after": "1d"}, "this needs times"),
    ],
)
def test_a_combination_with_no_meaning_is_refused(metric, said):
    with pytest.raises(UndiluteError, match=said):
        undilute.analyze(
            two_sources({"m": metric} | {one: FURTHER[one] for one in ("orders", "first_day")}), TABLES
        )


def test_a_step_that_no_row_meets_is_named():
    funnel = {"events": "e", "funnel": ["clicked", "kind = 'typo'"]}
    assert "step 2 of" in message(undilute.analyze(spec_of({"f": funnel}), logs()), "where_matches_nothing")
