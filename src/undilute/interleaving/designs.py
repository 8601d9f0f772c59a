"""How many items each design takes from each group, where a group is the items that the same rankers offer.

Within a group, items are drawn uniformly, so an item's propensity is its group's mean count over its size.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

Groups = tuple[tuple[int, int], ...]  # each group's rankers as a bit mask, and its size
# The exact recursion takes time cubic in the length served.
LONGEST_EXACT = 100


class Design(NamedTuple):
    name: str  # what the log calls it
    propensities: tuple[float, ...]  # by group
    counts: (
        Callable[[float], tuple[int, ...]] | None
    )  # from a uniform draw; None for a draw from all groups as one


@lru_cache(maxsize=4096)
def design(method: str, groups: Groups, rankers: int, length: int) -> Design:
    items = sum(size for _, size in groups)
    if method == "epi" or length in (0, items):
        return Design(method, (length / (items or 1),) * len(groups), None)
    if method == "agree":
        return _systematic("agree", groups, _agreed_first(groups, rankers, length))
    if rankers == 2 and length <= LONGEST_EXACT:
        return _taking_turns(groups, length)
    return _systematic("cbi_balanced", groups, _favouring_shared(groups, length))


def _taking_turns(groups: Groups, length: int) -> Design:
    """Sato's CBI: a coin picks who starts, then each ranker in turn adds a random item of its own."""
    sizes = [dict(groups).get(mask, 0) for mask in (0b01, 0b10, 0b11)]
    endings: dict[tuple[int, ...], float] = defaultdict(float)
    for starter in range(2):
        states = {(0, 0, 0): 0.5}
        for turn in range(starter, starter + length):
            states = _one_turn(states, sizes, turn % 2)
        for taken, chance in states.items():
            endings[tuple(taken[mask - 1] for mask, _ in groups)] += chance
    outcomes = sorted(endings)
    edges = list(accumulate(endings[counts] for counts in outcomes))[:-1]
    unshown = [
        math.fsum((size - counts[g]) * endings[counts] for counts in outcomes)
        for g, (_, size) in enumerate(groups)
    ]
    propensities = tuple(1 - left / size for left, (_, size) in zip(unshown, groups, strict=True))
    return Design(
        "cbi",
        tuple(p if p > 1e-12 else 0.0 for p in propensities),
        lambda draw: outcomes[bisect(edges, draw)],
    )


def _one_turn(
    states: dict[tuple[int, int, int], float], sizes: list[int], ranker: int
) -> dict[tuple[int, int, int], float]:
    """A state counts the items taken from the first ranker alone, the second alone, and both."""
    after: dict[tuple[int, int, int], float] = defaultdict(float)
    for taken, chance in states.items():
        shared = sizes[2] - taken[2]
        picker = ranker if sizes[ranker] - taken[ranker] + shared else 1 - ranker  # a spent list passes
        own = sizes[picker] - taken[picker]
        if own:
            after[taken[0] + 1 - picker, taken[1] + picker, taken[2]] += chance * own / (own + shared)
        if shared:
            after[taken[0], taken[1], taken[2] + 1] += chance * shared / (own + shared)
    return after


def _agreed_first(groups: Groups, rankers: int, length: int) -> list[float]:
    everyone = (1 << rankers) - 1
    agreed = dict(groups).get(everyone, 0)
    others = sum(size for _, size in groups) - agreed
    return [
        min(1.0, length / agreed) if mask == everyone else max(length - agreed, 0) / others
        for mask, _ in groups
    ]


def _favouring_shared(groups: Groups, length: int) -> list[float]:
    """Equal chances, tilted towards items that more rankers offer by half as much as would reach 0 or 1."""
    items = sum(size for _, size in groups)
    base, usual = length / items, sum(mask.bit_count() * size for mask, size in groups) / items
    gaps = [mask.bit_count() - usual for mask, _ in groups]
    tilt = min(((1 - base) / gap if gap > 0 else -base / gap for gap in gaps if gap), default=0.0) / 2
    return [base + tilt * gap for gap in gaps]


def _systematic(name: str, groups: Groups, propensities: list[float]) -> Design:
    """Round each group's expected count up or down at random, so that the total is always the same."""
    expected = accumulate(p * size for p, (_, size) in zip(propensities, groups, strict=True))
    scale = 1 << 32  # whole numbers, so that rounding error cannot add or lose an item
    edges = [0, *(round(total * scale) for total in expected)]

    def counts(draw: float) -> tuple[int, ...]:
        shift = int(draw * scale)
        return tuple((high + shift) // scale - (low + shift) // scale for low, high in pairwise(edges))

    return Design(name, tuple(propensities), counts)
