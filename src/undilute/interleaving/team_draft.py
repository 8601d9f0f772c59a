"""Team draft: in each round the rankers, in random order, each add their best item that is not yet shown."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

Lists = Sequence[Sequence[Hashable]]
# The exact propensities take time exponential in the number of rankers.
MOST_RANKERS = 4


def draft(lists: Lists, length: int, keys: Iterator[int]) -> dict[Hashable, int]:
    """The items in order, each with the ranker that picked it."""
    teams: dict[Hashable, int] = {}
    queues = dict(enumerate(map(iter, lists)))
    while len(teams) < length:
        for _, ranker in sorted((next(keys), ranker) for ranker in queues):
            for item in queues[ranker]:
                if item not in teams:
                    teams[item] = ranker
                    break
            else:
                del queues[ranker]
            if len(teams) == length:
                break
    return teams


def propensities(lists: Lists, length: int) -> dict[Hashable, float]:
    """Follow every order of picks at once. A state is the set of items shown and of rankers yet to pick."""
    items = list(dict.fromkeys(item for ranked in lists for item in ranked))
    bits = {item: 1 << place for place, item in enumerate(items)}
    ranked_bits = [[bits[item] for item in ranked] for ranked in lists]
    chances: dict[int, float] = defaultdict(float)
    states = {(0, 0, (0,) * len(lists)): 1.0}
    for _ in range(length):
        after: dict[tuple[int, int, tuple[int, ...]], float] = defaultdict(float)
        for (shown, waiting, places), chance in states.items():
            places = tuple(
                _next_unshown(ranked, place, shown) for ranked, place in zip(ranked_bits, places, strict=True)
            )
            able = [ranker for ranker, ranked in enumerate(ranked_bits) if places[ranker] < len(ranked)]
            pickers = [ranker for ranker in able if waiting >> ranker & 1] or able
            for ranker in pickers:
                bit = ranked_bits[ranker][places[ranker]]
                chances[bit] += chance / len(pickers)
                left = sum(1 << other for other in pickers if other != ranker)
                after[shown | bit, left, places] += chance / len(pickers)
        states = after
    return {item: round(chances[bit], 12) for item, bit in bits.items()}


def _next_unshown(ranked: list[int], place: int, shown: int) -> int:
    while place < len(ranked) and ranked[place] & shown:
        place += 1
    return place
