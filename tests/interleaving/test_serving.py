"""Propensities against brute force that follows each design's description word for word."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import permutations

import pytest

from undilute import UndiluteError
from undilute.interleaving import interleave

METHODS = ["cbi", "epi", "agree", "team_draft"]
CASES = [
    {"a": [1, 2, 3], "b": [3, 4, 5]},
    {"a": [1, 2, 3, 4], "b": [2, 1, 5, 6]},
    {"a": [1, 2, 3, 4], "b": [4, 9]},
    {"a": [1, 2, 3], "b": [3, 4, 5], "c": [1, 3, 6]},
    {"a": [1, 2, 3, 4], "b": [5], "c": [4, 5, 6]},
    {"a": [1, 2, 3], "b": [3, 2, 1]},
    {"a": [1, 1, 2], "b": [2, 3, 3]},
    {"a": [1, 2], "b": []},
    {"a": [], "b": []},
]


def taking_turns(lists, length, shown, turn):
    if len(shown) == length:
        return Counter(dict.fromkeys(shown, Fraction(1)))
    options = set(lists[turn]) - shown or set(lists[1 - turn]) - shown
    return average([taking_turns(lists, length, shown | {item}, 1 - turn) for item in options])


def drafting(lists, length, shown):
    if len(shown) == length:
        return Counter(dict.fromkeys(shown, Fraction(1)))
    rounds = []
    for order in permutations(lists):
        after = set(shown)
        for ranked in order:
            if len(after) < length:
                after |= set([item for item in ranked if item not in after][:1])
        rounds.append(drafting(lists, length, after))
    return average(rounds)


def average(counters):
    return Counter({item: total / len(counters) for item, total in sum(counters, Counter()).items()})


@pytest.mark.parametrize(
    ("overlap", "both", "one"),
    [(0, None, 0.5), (1, 0.75, 0.513889), (5, 0.821072, 0.589464), (9, 0.941895, 0.761474)],
)
def test_the_papers_design_on_lists_of_ten(overlap, both, one):
    propensity = interleave({"a": range(10), "b": range(10 - overlap, 20 - overlap)}).propensity
    assert propensity[0] == pytest.approx(one, abs=1e-6)
    assert both is None or propensity[9] == pytest.approx(both, abs=1e-6)


@pytest.mark.parametrize("length", [None, 1, 2, 4, 99])
@pytest.mark.parametrize("lists", CASES)
def test_propensities_match_full_enumeration(lists, length):
    ranked = list(lists.values())
    drafted = interleave(lists, "team_draft", length=length)
    served = len(drafted.items)
    expected = drafting(ranked, served, set())
    assert drafted.propensity == pytest.approx({item: float(expected[item]) for item in drafted.propensity})
    if len(lists) == 2:
        expected = average([taking_turns(ranked, served, set(), starter) for starter in range(2)])
        found = interleave(lists, length=length).propensity
        assert found == pytest.approx({item: float(expected[item]) for item in found})


@pytest.mark.parametrize("method", ["cbi", "agree"])
@pytest.mark.parametrize(
    "groups",
    [((1, 2), (2, 2), (3, 1)), ((1, 1), (2, 2), (4, 1), (5, 1), (7, 1)), ((1, 3), (4, 1), (5, 1), (6, 1))],
)
def test_counts_over_every_draw_give_the_propensities(method, groups):
    from undilute.interleaving.designs import design

    chosen = design(method, groups, max(mask for mask, _ in groups).bit_length(), 3)
    counts = [chosen.counts((draw + 0.5) / 20_000) for draw in range(20_000)]
    assert {sum(one) for one in counts} == {3}
    assert [
        sum(taken) / 20_000 / size for taken, (_, size) in zip(zip(*counts, strict=True), groups, strict=True)
    ] == pytest.approx(chosen.propensities, abs=2e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lists", CASES)
def test_draws_follow_the_propensities(method, lists):
    mixes = [interleave(lists, method, seed) for seed in range(3_000)]
    length = max(len(set(items)) for items in lists.values())
    assert all(len(set(mixed.items)) == len(mixed.items) == length for mixed in mixes)
    shown = Counter(item for mixed in mixes for item in mixed.items)
    assert {item: shown[item] / 3_000 for item in mixes[0].propensity} == pytest.approx(
        mixes[0].propensity, abs=0.035
    )


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("lists", CASES[2:5])
def test_position_does_not_depend_on_the_ranker(method, lists):
    mixes = [interleave(lists, method, seed).items for seed in range(4_000)]
    for item in {item for items in mixes for item in items}:
        positions = [items.index(item) for items in mixes if item in items]
        assert sum(positions) / len(positions) == pytest.approx((len(mixes[0]) - 1) / 2, abs=0.1)


def test_long_lists_use_the_balanced_design():
    mixed = interleave({"a": range(1_000), "b": range(500, 1_500)}, seed=1)
    assert mixed.records("u")[0]["method"] == "cbi_balanced"
    assert sum(mixed.propensity.values()) == pytest.approx(1_000)
    assert abs(sum(item < 500 for item in mixed.items) - sum(item >= 1_000 for item in mixed.items)) <= 1
    assert 0.5 < mixed.propensity[0] < mixed.propensity[700] < 1


def test_agree_always_shows_what_all_rankers_chose():
    assert interleave(CASES[1], "agree").propensity == {1: 1, 2: 1, 3: 0.5, 4: 0.5, 5: 0.5, 6: 0.5}


def test_records_list_every_item_shown_or_not():
    mixed = interleave(CASES[0], seed=1)
    rows = mixed.records(unit="u", request=7)
    assert list(rows[0]) == [
        "format",
        "method",
        "unit",
        "request",
        "ranker",
        "item",
        "rank",
        "shown",
        "position",
        "propensity",
    ]
    assert [(row["ranker"], row["item"], row["rank"]) for row in rows][2:4] == [("a", 3, 3), ("b", 3, 1)]
    assert all(
        mixed.items[row["position"] - 1] == row["item"] if row["shown"] else row["position"] is None
        for row in rows
    )


def test_a_seed_gives_the_same_list_everywhere_and_nothing_heavy_is_loaded():
    code = """
import sys
from undilute.interleaving import interleave
lists = {"a": list("abcde"), "b": list("defgh")}
print(["".join(interleave(lists, m, "t:7").items) for m in ("cbi", "epi", "agree", "team_draft")])
print(sorted({"numpy", "duckdb", "pydantic", "scipy", "rich", "click"} & set(sys.modules)))
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["['adecb', 'fedhb', 'adefb', 'dabec']", "[]"]


def test_reordering_a_list_keeps_the_draw_and_threads_do_not_interfere():
    def serve(seed):
        return interleave(CASES[1], seed=seed).items

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(serve, range(500))) == [
            interleave({"a": [4, 3, 2, 1], "b": [6, 5, 2, 1]}, seed=s).items for s in range(500)
        ]


@pytest.mark.parametrize(
    "arguments",
    [
        ({"a": [1]},),
        ([[1], [2]],),
        ({"a": "xy", "b": [1]},),
        ({"a": [[1]], "b": [1]},),
        (CASES[0], "cbl"),
        (CASES[0], "cbi", 1, -1),
        ({str(i): [i] for i in range(200)},),
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(UndiluteError):
        interleave(*arguments)
