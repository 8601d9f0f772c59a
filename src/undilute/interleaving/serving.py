"""One request: draw what to show, and say what to log."""

import os
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from hashlib import shake_128
from typing import Any

from undilute import limits
from undilute.errors import UndiluteError, suggestion
from undilute.interleaving import team_draft
from undilute.interleaving.designs import design

LOG_FORMAT = 1
METHODS = ("cbi", "epi", "agree", "team_draft")


class Interleaving:
    """`items` is what to show, in order. `method` names the design that drew them."""

    def __init__(
        self,
        lists: dict[str, list[Any]],
        method: str,
        items: list[Any],
        propensity: dict[Any, float] | None,
        teams: dict[Any, str] | None = None,
    ) -> None:
        self.lists, self.method, self.items, self.teams = lists, method, items, teams
        self._propensity = propensity

    @property
    def propensity(self) -> dict[Any, float]:
        """Each offered item's exact probability of being shown."""
        if self._propensity is None:  # team draft's takes longer than its draw, and is not needed to serve
            self._propensity = team_draft.propensities(list(self.lists.values()), len(self.items))
        return self._propensity

    def records(
        self,
        unit: object,
        request: object = None,
        time: object = None,
        prediction: Mapping[Any, float] | None = None,
    ) -> list[dict[str, Any]]:
        """A row for each item of each list, shown or not: the items left out are the control group.

        `prediction` maps items to an outcome predicted before the draw, for `compare(prediction=...)`.
        """
        request = next(name for name in (request, time, 0) if name is not None)
        positions = {item: position for position, item in enumerate(self.items, 1)}
        head = {"format": LOG_FORMAT, "method": self.method, "unit": _plain(unit), "request": _plain(request)}
        propensity, rows = self.propensity, []
        for ranker, items in self.lists.items():
            for rank, item in enumerate(items, 1):
                row = {
                    **head,
                    "ranker": ranker,
                    "item": _plain(item),
                    "rank": rank,
                    "shown": item in positions,
                }
                row["position"], row["propensity"] = positions.get(item), propensity[item]
                if self.teams is not None:
                    row["team"] = self.teams.get(item)
                if time is not None:
                    row["time"] = time
                if prediction is not None:
                    row["prediction"] = float(prediction.get(item, 0.0))
                rows.append(row)
        return rows

    def __repr__(self) -> str:
        return f"Interleaving(method={self.method!r}, items={self.items!r})"


def _plain(identifier: Any) -> Any:
    """Rankers often return NumPy integers, which `json` cannot write."""
    return identifier.item() if hasattr(identifier, "dtype") else identifier


def interleave(
    lists: Mapping[str, Iterable[Any]], method: str = "cbi", seed: object = None, length: int | None = None
) -> Interleaving:
    """Mix the rankers' lists into one.

    Args:
        lists: Each ranker's items, best first. An item that is repeated counts once.
        method: "cbi", "epi", "agree" or "team_draft".
        seed: Text or a number that names the test and the unit, so that a unit keeps its draw.
        length: How many items to serve. By default, as many as the longest list has.
    """
    cleaned = _cleaned(lists, method, length)
    offered: dict[Hashable, int] = {}
    for place, items in enumerate(cleaned.values()):
        bit = 1 << place
        for item in items:
            offered[item] = offered.get(item, 0) | bit
    served = min(max(map(len, cleaned.values())) if length is None else length, len(offered))
    if method == "team_draft":
        return _drafted(cleaned, served, seed)
    # Sorted, so that a ranker which only reorders its list leaves the unit's draw alone.
    groups: dict[int, list[Hashable]] = {}
    for item in sorted(offered, key=str):
        groups.setdefault(offered[item], []).append(item)
    masks = sorted(groups)
    chosen = design(method, tuple([(mask, len(groups[mask])) for mask in masks]), len(cleaned), served)
    keys = _random_keys(seed, 1 + len(offered) + served)
    pools = [groups[mask] for mask in masks]
    if chosen.counts is None:
        shown = _sample([item for pool in pools for item in pool], keys[1:], served)
    else:
        shown, used = [], 1
        for pool, count in zip(pools, chosen.counts((keys[0] >> 11) / 2**53), strict=True):
            shown += _sample(pool, keys[used:], count)
            used += len(pool)
        shown = _sample(shown, keys[used:], served)  # so that position says nothing about the ranker
    propensity = {item: p for pool, p in zip(pools, chosen.propensities, strict=True) for item in pool}
    return Interleaving(cleaned, chosen.name, shown, propensity)


def _cleaned(lists: Mapping[str, Iterable[Any]], method: str, length: int | None) -> dict[str, list[Any]]:
    if method not in METHODS:
        raise UndiluteError(f"{method!r} is not a method of interleaving. {suggestion(str(method), METHODS)}")
    if length is not None and not (hasattr(length, "__index__") and length >= 0):
        raise UndiluteError("length: use a whole number that is not negative.")
    try:
        cleaned = {
            name: list(dict.fromkeys(items)) for name, items in lists.items() if not isinstance(items, str)
        }
    except AttributeError, TypeError:
        cleaned = {}
    if len(cleaned) < 2 or len(cleaned) < len(lists):
        raise UndiluteError(
            'Give two or more rankers\' lists of item ids, like {"old": [1, 2], "new": [2, 3]}.'
        )
    limits.at_most(
        team_draft.MOST_RANKERS if method == "team_draft" else limits.RANKERS, len(cleaned), "rankers"
    )
    return cleaned


def _random_keys(seed: object, count: int) -> tuple[int, ...]:
    """From a hash, since `random` does not promise the same shuffles in every Python version."""
    source = os.urandom(16) if seed is None else str(seed).encode(errors="surrogatepass")
    return struct.unpack(f"<{count}Q", shake_128(source).digest(8 * count))


def _sample(items: list[Any], keys: Sequence[int], count: int) -> list[Any]:
    """The items with the smallest keys, in that order."""
    return [items[place] for place in sorted(range(len(items)), key=keys.__getitem__)[:count]]


def _drafted(lists: dict[str, list[Any]], served: int, seed: object) -> Interleaving:
    names = list(lists)
    keys = iter(_random_keys(seed, served + 2 * len(lists)))
    teams = {
        item: names[ranker] for item, ranker in team_draft.draft(list(lists.values()), served, keys).items()
    }
    return Interleaving(lists, "team_draft", list(teams), None, teams)
