"""Train the recommenders, or take the user's lists, and run every evaluation on each pair."""

import math
import os
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from undilute import limits, progress
from undilute.engines.connecting import connect
from undilute.errors import UndiluteError, listing, suggestion
from undilute.lab.sato import evaluations, recommenders
from undilute.lab.sato.evaluations import Outcomes
from undilute.lab.sato.markets import Market, load_market
from undilute.lab.sato.summary import Evaluation, Recommender, Study
from undilute.sources import studies
from undilute.spec.models import Source
from undilute.stats.moments import Array

SIZES = (10, 14, 20, 30, 50, 70, 100, 140, 200, 300, 500, 700, 1_000, 1_400, 2_000)
PAIRS = (("CUBN-O", "UBN"), ("CUBN-T", "BPR"), ("ULRMF", "UBN"), ("ULBPR", "BPR"))
LENGTH = 10
BIASED = ("AB-list", "CBI-RCT")  # a bias that happens to have the right sign saves no users


def study(
    data: Market | str | os.PathLike[str] | None = None,
    lists: Any = None,
    pairs: Sequence[tuple[str, str]] = (),
    runs: int = 10_000,
    users: Sequence[int] = (),
    seed: int = 0,
) -> Study:
    """Simulate A/B tests and interleaving on pairs of rankers.

    Args:
        data: Complete Journey's folder, MovieLens's ratings file or a `Market`. By default, synthetic.
        lists: Your own rankers, as a file or frame of `unit`, `ranker` and `item`, in the market's ids.
        pairs: The (new, old) rankers to compare.
        runs: Simulated experiments at each size.
        users: The sizes, as far as the market has users.
    """
    limits.at_most(limits.SPLITS, runs, "runs")
    if runs < 10 or seed < 0 or any(size < 2 for size in users):
        raise UndiluteError("Use at least 10 runs, at least 2 users, and a seed that is not negative.")
    with progress.shown():
        progress.step("Building the market")
        market = data if isinstance(data, Market) else load_market(data, seed)
        rng = np.random.default_rng([seed, 2])
        recommended, bought = market.training(seed)
        ranked, who = (
            _trained(market, recommended, bought, pairs, rng) if lists is None else _own(market, lists)
        )
        outcomes = Outcomes(
            *(matrix[who] for matrix in (*market.draw(rng)[1:], recommenders.predicted(bought, rng)))
        )
        sizes = sorted({size for size in users or SIZES if size <= len(who)}) or [len(who)]
        found = Study(
            market.name,
            len(who),
            len(market.items),
            runs,
            sizes,
            [_recommender(*one, outcomes) for one in ranked.items()],
            [],
        )
        found.inputs = [str(path) for path in (data, lists) if isinstance(path, str | os.PathLike)]
        for new, old in _known(
            pairs or (PAIRS if lists is None else list(combinations(ranked, 2))), list(ranked)
        ):
            progress.step(f"Simulating {new} against {old}")
            found.evaluations += _evaluate(
                found, new, old, *evaluations.estimates(ranked[new], ranked[old], outcomes, sizes, runs, seed)
            )
    return found


def _known(pairs: Sequence[tuple[str, str]], names: list[str]) -> Sequence[tuple[str, str]]:
    for name in (name for pair in pairs for name in pair if name not in names):
        raise UndiluteError(f"{name!r} is not a ranker. {suggestion(name, names)}")
    return pairs


def _trained(
    market: Market,
    recommended: Array,
    bought: Array,
    pairs: Sequence[tuple[str, str]],
    rng: np.random.Generator,
) -> tuple[dict[str, Array], Array]:
    settings = recommenders.SETTINGS.get(market.name, recommenders.Settings())
    trainers, ranked = recommenders.recommenders(recommended, bought, settings, rng), {}
    _known(pairs, list(trainers))
    for name, train in trainers.items():
        progress.step(f"Training {name}")
        ranked[name] = np.argsort(-train(), axis=1, kind="stable")[:, :LENGTH]
    return ranked, np.arange(len(market.users))


def _own(market: Market, lists: Any) -> tuple[dict[str, Array], Array]:
    """Each ranker's lists, padded with -1, for the users that every ranker has one for."""
    is_file = isinstance(lists, str | os.PathLike)
    with connect(None, None if is_file else {"lists": lists}, Path(), "UTC") as engine:
        rows = studies.ranked_lists(engine, Source(table=str(lists) if is_file else "lists"))
    users, items = (
        {name: place for place, name in enumerate(known)} for known in (market.users, market.items)
    )
    by_ranker: dict[str, dict[int, list[int]]] = {}
    for ranker, user, item in rows:
        if user not in users or item not in items:
            raise UndiluteError(
                f"The market has no unit {user!r} with item {item!r}. Its units look like "
                f"{listing(market.users, 3)}, and its items like {listing(market.items, 3)}."
            )
        by_ranker.setdefault(str(ranker), {}).setdefault(users[user], []).append(items[item])
    who = sorted(set(users.values()).intersection(*by_ranker.values()))
    if len(by_ranker) < 2 or len(who) < 2:
        raise UndiluteError("The lists need at least two rankers, with lists for the same users.")
    limits.at_most(limits.RANKERS, len(by_ranker), "rankers")
    longest = max(len(own[user]) for own in by_ranker.values() for user in who)
    return {
        name: np.array([own[user] + [-1] * (longest - len(own[user])) for user in who])
        for name, own in by_ranker.items()
    }, np.array(who)


def _recommender(name: str, lists: Array, outcomes: Outcomes) -> Recommender:
    shown, unshown = outcomes.on_list(lists, lists.shape[1])
    return Recommender(name, float((shown - unshown).mean()), float(shown.mean()))


def _evaluate(
    found: Study, new: str, old: str, estimates: dict[str, Array], pool_errors: dict[str, float]
) -> list[Evaluation]:
    effects = {one.name: one.causal_effect for one in found.recommenders}
    truth = effects[new] - effects[old]
    # An estimate of exactly 0 picks no winner, which is as good as tossing a coin.
    wrong = {
        name: (0.5 - 0.5 * np.sign(np.round(runs, 12)) * np.sign(truth)).mean(1)
        for name, runs in estimates.items()
    }
    return [
        Evaluation(
            new,
            old,
            name,
            truth,
            bias=float(runs[-1].mean() - truth),
            bias_error=math.hypot(runs[-1].std() / math.sqrt(found.runs), pool_errors.get(name, 0.0)),
            spread=float(runs[-1].std()),
            wrong_signs=wrong[name].tolist(),
            users_multiple=None
            if name in BIASED
            else _users_multiple(found.sizes, wrong["AB-total"], wrong[name]),
        )
        for name, runs in estimates.items()
    ]


def _users_multiple(sizes: list[int], plain: Array, other: Array) -> float | None:
    """How many times the users AB-total needs for a rate of wrong signs that both curves reach."""
    falling = [np.minimum.accumulate(curve)[::-1] for curve in (plain, other)]
    low, high = max(falling[0][0], falling[1][0], 0.005), min(falling[0][-1], falling[1][-1])
    if high - low < 0.05:  # too little in common to tell from the simulation's noise
        return None
    needed = [np.interp(np.linspace(low, high, 9), curve, np.log(sizes[::-1])) for curve in falling]
    return float(np.exp(np.mean(needed[0] - needed[1])))
