from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support import DAY, assert_same, assert_same_effects, codes, interleaved, row

import undilute
from undilute import UndiluteError
from undilute.interleaving import interleave
from undilute.lab.sato.evaluations import robust


def compare(log, outcomes, **options):
    return undilute.compare(log, outcomes, outcome="bought", **{"control": "old"} | options)


@pytest.fixture(scope="module")
def served():
    return interleaved()


def test_every_method_against_rows_in_pandas(served):
    log, outcomes, truth = served
    result = compare(log, outcomes, prediction="prediction")
    rows = log.merge(outcomes[["unit", "item", "bought"]], how="left").assign(
        y=lambda t: t["bought"].notna() * 1.0
    )
    weight = np.where(rows["shown"], 1 / rows["propensity"], -1 / (1 - rows["propensity"])) / 6
    side = np.where(rows["ranker"] == "new", 1, -1)
    ips, guess = (
        (rows[name] * weight * side).groupby(rows["unit"]).sum().to_numpy() for name in ("y", "prediction")
    )
    unshared = ~rows.duplicated(["unit", "item"], keep=False)
    spread = (rows["prediction"] / 6) ** 2 / rows["propensity"] / (1 - rows["propensity"]) * unshared
    spread = spread.groupby(rows["unit"]).sum().to_numpy()
    beta = np.array(
        [
            np.delete(ips * guess, i).sum() / (np.delete(guess**2, i).sum() + spread[i])
            for i in range(len(ips))
        ]
    )
    means = rows.groupby(["unit", "ranker", "shown"])["y"].mean().unstack()
    own = (means[True] - means[False]).unstack()
    for method, scores in {
        "ips": ips,
        "doubly_robust": ips - beta * guess,
        "rct": (own["new"] - own["old"]).dropna(),
    }.items():
        test, found = stats.ttest_1samp(scores, 0), row(result, method)
        assert_same(
            [found.effect, found.se, found.p, *found.ci],
            [scores.mean(), stats.sem(scores), test.pvalue, *test.confidence_interval()],
        )
    assert robust(ips[None], guess[None], spread[None]).mean() == pytest.approx(
        row(result, "doubly_robust").effect
    )
    assert result.rankers[1].effect == pytest.approx((rows["y"] * weight)[side > 0].sum() / 1_500)
    assert row(result, "doubly_robust").headline and row(result, "doubly_robust").variance_reduction > 0.05
    assert abs(row(result, "ips").effect - truth) < 3 * row(result, "ips").se


def every_draw(lists, method):
    """Each set that can be shown, with its probability, by inverting the design's one uniform draw."""
    from undilute.interleaving.designs import design

    masks = {
        item: sum(1 << i for i, own in enumerate(lists.values()) if item in own)
        for own in lists.values()
        for item in own
    }
    groups, length = tuple(sorted(Counter(masks.values()).items())), max(map(len, lists.values()))
    chosen, sets = design(method, groups, len(lists), length), list(combinations(masks, length))
    if chosen.counts is None:
        return dict.fromkeys(sets, 1 / len(sets))
    grid = 2**4 * 3**3 * 5**2  # a multiple of every denominator in these cases
    chances = Counter(chosen.counts((draw + 0.5) / grid) for draw in range(grid))
    counts = {
        shown: tuple(sum(masks[item] == mask for item in shown) for mask, _ in groups) for shown in sets
    }
    return {
        shown: chances[taken] / grid / list(counts.values()).count(taken)
        for shown, taken in counts.items()
        if chances[taken]
    }


@pytest.mark.parametrize("method", ["cbi", "epi", "agree"])
@pytest.mark.parametrize(
    "lists",
    [
        {"old": [0, 1, 2], "new": [2, 3, 4]},
        {"old": [0, 1, 2], "new": [2, 3]},
        {"old": [0, 1], "new": [1, 2], "z": [3, 1]},
    ],
)
def test_summed_over_all_draws_ips_and_doubly_robust_are_exactly_unbiased(lists, method):
    """Each draw is one unit, with its outcomes scaled by its probability. Both scores are linear in them."""
    shown_value, hidden_value, guess = np.random.default_rng(0).random((3, 5))
    draws, log, outcomes = every_draw(lists, method), [], []
    for unit, (shown, chance) in enumerate(draws.items()):
        log += [
            record | {"shown": record["item"] in shown} for record in interleave(lists, method).records(unit)
        ]
        values = np.where(np.isin(range(5), shown), shown_value, hidden_value)
        outcomes += [
            {"unit": unit, "item": i, "ips": values[i] * chance, "robust": (values - 0.7 * guess)[i] * chance}
            for i in range(5)
        ]
    caused = shown_value - hidden_value
    truth = (caused[lists["new"]].sum() - caused[lists["old"]].sum()) / len(lists["old"])
    for outcome in ("ips", "robust"):
        found = row(undilute.compare(log, outcomes, outcome, "old"), "ips", variant="new")
        assert found.effect * len(draws) == pytest.approx(truth, abs=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"requests": 3},
        {"requests": 2, "rotate": 20},
        {"method": "epi"},
        {"method": "agree"},
        {"rankers": ("old", "middle", "new")},
    ],
)
def test_the_estimate_matches_the_true_ab_difference(options):
    log, outcomes, truth = interleaved(**options)
    result = compare(log, outcomes)
    found = row(result, "ips", variant="new")
    assert found.headline and found.control_units == 1_500
    assert abs(found.effect - truth) < 3 * found.se
    assert not result.findings
    assert (result.rankers[0].effect is None) == (options.get("method") == "agree")


def test_rotating_lists_name_no_winner():
    result = compare(*interleaved(500, requests=3, rotate=2)[:2])
    assert "redrawn_items" in codes(result, "invalid")
    assert result.verdicts[0].decision == "invalid"


def test_team_draft_gives_preference_only():
    result = compare(*interleaved(method="team_draft", rankers=("old", "middle", "new"))[:2])
    assert (
        row(result, "preference", variant="new").headline
        and row(result, "preference", variant="new").ci[0] > 0
    )
    assert row(result, "ips", variant="new").effect is None


def test_verdicts_follow_the_direction():
    log, outcomes, _ = interleaved(rankers=("old", "middle", "new"))
    assert [compare(log, outcomes, better=better).verdicts[1].decision for better in ("higher", "lower")] == [
        "ship",
        "do_not_ship",
    ]


def test_identical_lists_score_zero_and_certain_items_are_left_out(served):
    log, outcomes, _ = served
    same = [
        r for unit in range(2_000, 3_500) for r in interleave({"old": [1, 2], "new": [2, 1]}).records(unit)
    ]
    certain = [
        r for unit in range(4_000, 4_100) for r in interleave({"old": [1, 2], "new": [2]}).records(unit)
    ]
    result = compare(
        pd.concat([log.drop(columns=["time", "prediction"]), pd.DataFrame(same + certain)]), outcomes
    )
    assert row(result, "ips").effect == pytest.approx(row(compare(log, outcomes), "ips").effect / 2)
    assert "certain_items" in codes(result)


def test_outcomes_from_before_the_request_do_not_count(served):
    log, outcomes, _ = served
    earlier = outcomes.assign(time=outcomes["time"] - 30 * DAY, item=outcomes["item"] + 1)
    result = compare(log, pd.concat([outcomes, earlier]))
    assert_same_effects(result, compare(log, outcomes))
    assert codes(result) == {"early_outcomes"}


def test_files_frames_order_repeats_and_id_types_change_nothing(served, tmp_path):
    log, outcomes, _ = served
    pd.concat([log, log]).sample(frac=1, random_state=0).to_csv(
        tmp_path / "log.csv", index=False, sep=";", decimal=","
    )
    named = pl.from_pandas(outcomes).with_columns(
        pl.col("unit").cast(pl.String), pl.col("item").cast(pl.Float64)
    )
    assert_same_effects(
        compare(tmp_path / "log.csv", named, prediction="prediction"),
        compare(log, outcomes, prediction="prediction"),
    )


def test_the_outcomes_may_have_their_own_names(served):
    log, outcomes, _ = served
    renamed = outcomes.rename(columns={"unit": "user_id", "item": "sku"})
    assert_same_effects(compare(log, renamed, unit="user_id", item="sku"), compare(log, outcomes))
    with pytest.raises(UndiluteError, match="--unit"):
        compare(log, renamed)


def test_a_useless_prediction_does_not_hurt(served):
    log, outcomes, _ = served
    noise = np.random.default_rng(0).lognormal(0, 2, (1_500, 20))[log["unit"], log["item"]]
    assert (
        row(
            compare(log.assign(noise=noise), outcomes, prediction="noise"), "doubly_robust"
        ).variance_reduction
        > -0.02
    )


def test_shown_rates_that_contradict_the_propensities_are_invalid(served):
    log, outcomes, _ = served
    assert "propensity_mismatch" in codes(compare(log.assign(propensity=0.6), outcomes), "invalid")
    assert "propensity_mismatch" in codes(
        compare(log[log["shown"] | (log["unit"] % 4 > 0)], outcomes), "invalid"
    )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda log: log[log["shown"]], "only the items that were shown"),
        (lambda log: log.drop(columns="propensity"), "no column 'propensity'"),
        (lambda log: log.assign(propensity=50), "from 0 to 1"),
        (lambda log: log.assign(format=2), "later undilute"),
        (lambda log: log.assign(unit="u" + log["unit"].astype(str)), "look like"),
        (lambda log: log.assign(ranker=log["ranker"] + "2"), "'old'.*'new2', 'old2'"),
    ],
)
def test_a_log_that_cannot_be_used(served, change, said):
    with pytest.raises(UndiluteError, match=said):
        compare(change(served[0]), served[1])


def test_one_wild_prediction_does_not_hurt(served):
    log, outcomes, _ = served
    wild = log["prediction"].mask((log["unit"] == 6) & (log["item"] == 0), 3_000)
    result = compare(log.assign(prediction=wild), outcomes, prediction="prediction")
    assert row(result, "doubly_robust").variance_reduction > -0.02


@pytest.mark.parametrize("names", [("1.0", "1.1"), ("1.9", "2.0"), ("İyi", "new")])
def test_team_draft_credits_rankers_whatever_their_names(names):
    plain, named = (interleaved(200, "team_draft", rankers)[:2] for rankers in (("old", "new"), names))
    expected = row(compare(*plain), "preference").effect
    assert row(compare(*named, control=names[0]), "preference").effect == expected


def pages(seed, request=True):
    """A hundred units that each see thirty pages, with one seed for them all."""
    return [
        record
        for unit in range(100)
        for page in range(100, 400, 10)
        for record in interleave(
            {"old": range(page, page + 3), "new": range(page + 3, page + 6)}, "epi", f"{seed}:{unit}"
        ).records(unit, page if request else None)
    ]


def test_requests_that_share_a_seed_raise_no_alarm_and_those_that_share_an_id_do():
    outcomes = [{"unit": unit, "item": 100 + unit % 6, "bought": 1} for unit in range(100)]
    assert not any(compare(pages(seed), outcomes).findings for seed in range(6))
    assert "merged_requests" in codes(compare(pages(0, request=False), outcomes), "invalid")


def test_a_rare_staple_that_happens_to_be_shown_is_no_loss():
    """Each of its 8 buyers had a 76% chance to see it, so all of them do one time in nine."""
    lists = {"old": range(10), "new": [*range(9), 11]}
    mixed = [interleave(lists, seed=unit) for unit in range(300)]
    log = [record for unit, one in enumerate(mixed) for record in one.records(unit)]
    outcomes = [{"unit": unit, "item": 9, "bought": 1} for unit, one in enumerate(mixed) if 9 in one.items][
        :8
    ]
    found = row(compare(log, outcomes), "ips")
    assert found.effect / found.se < -2.8
    assert found.p > 0.05 and found.ci[1] > 0 and found.tail_aware


def test_a_log_with_points_and_outcomes_with_commas(served, tmp_path):
    log, outcomes, _ = served
    log.to_csv(tmp_path / "log.csv")
    outcomes.assign(bought=1.125).to_csv(tmp_path / "outcomes.csv", sep=";", decimal=",")
    found = compare(tmp_path / "log.csv", tmp_path / "outcomes.csv", decimal=",")
    assert_same_effects(found, compare(log, outcomes.assign(bought=1.125)))


def test_an_effect_that_few_purchases_carry_may_be_larger():
    """Showing causes all 12, so their count is Poisson. The t interval stops at 18.8, and the exact at 21."""
    mixed = [interleave({"old": [1], "new": [2]}, seed=unit) for unit in range(2_000)]
    log = [record for unit, one in enumerate(mixed) for record in one.records(unit)]
    buyers = [unit for unit, one in enumerate(mixed) if 2 in one.items][:12]
    result = compare(log, [{"unit": unit, "item": 2, "bought": 1} for unit in buyers])
    found, plain = row(result, "ips"), stats.ttest_1samp(2.0 * (np.arange(2_000) < 12), 0)
    assert found.ci[1] * 1_000 == pytest.approx(stats.chi2.ppf(0.975, 26) / 2, rel=0.02)
    assert_same([found.p, found.ci[0]], [plain.pvalue, plain.confidence_interval().low])
    assert_same(result.rankers[1].ci, found.ci)


@pytest.mark.parametrize("method", ["cbi", "team_draft"])
@pytest.mark.parametrize("same_units", [False, True])
def test_challengers_served_in_pairs_get_what_each_pair_gives_alone(method, same_units):
    pairs = []
    for place, name in enumerate("ab"):
        log, outcomes, _ = interleaved(150, method, ("old", name), seed=place)
        moved = {"unit": 0 if same_units else 1_000 * place, "item": 1_000 * place}
        log, outcomes = (
            table.assign(**{key: table[key] + step for key, step in moved.items()})
            for table in (log, outcomes)
        )
        pairs.append((log.assign(request=place), outcomes))
    together = compare(*map(pd.concat, zip(*pairs, strict=True)), prediction="prediction")
    alone = [compare(*pair, prediction="prediction").to_dict()["effects"] for pair in pairs]
    ignored = {"p_adjusted": None}
    assert_same(
        [e | ignored for e in together.to_dict()["effects"]], [e | ignored for e in alone[0] + alone[1]]
    )
    assert together.units == {"old": 150 if same_units else 300, "a": 150, "b": 150}
    assert "absent_rankers" in codes(together)


@pytest.mark.parametrize("method", ["cbi", "team_draft"])
def test_units_that_change_their_pair_name_no_winner(method):
    """Control's items are on show in both requests, and each challenger's in one."""
    log = [
        record
        for unit in range(200)
        for request, own in enumerate([{"a": [3, 4]}, {"b": [5, 6]}])
        for record in interleave({"old": [1, 2]} | own, method, unit).records(unit, request)
    ]
    outcomes = [{"unit": one["unit"], "item": one["item"], "bought": one["shown"]} for one in log]
    assert "absent_rankers" in codes(compare(log, outcomes), "invalid")


def test_the_time_of_outcomes_is_found_under_another_name(served, tmp_path):
    log, outcomes, _ = served
    earlier = outcomes.assign(time=outcomes["time"] - 30 * DAY, item=outcomes["item"] + 1)
    both, expected = pd.concat([outcomes, earlier]), compare(log, outcomes)
    both.rename(columns={"time": "ordered_at"}).to_csv(tmp_path / "orders.csv")
    assert_same_effects(compare(log, tmp_path / "orders.csv"), expected)
    two = both.rename(columns={"time": "ordered_at"}).assign(created_at=both["time"] + 40 * DAY)
    with pytest.raises(UndiluteError, match=r"'ordered_at', 'created_at'.*--time"):
        compare(log, two)
    assert_same_effects(compare(log, two, time="ordered_at"), expected)
    assert "untimed_events" in codes(compare(log, both.rename(columns={"time": "refunded_at"})))
