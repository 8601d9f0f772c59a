"""Simulated A/B tests of two rankers' lists, and interleaving as the product serves and scores it."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from undilute.columns import named
from undilute.comparison.reading import Request
from undilute.comparison.scores import Scores
from undilute.engines.connecting import connect
from undilute.interleaving import interleave
from undilute.metrics.windows import Span
from undilute.spec.models import Source, Window
from undilute.stats.moments import Array, divide

# Each evaluation's design and method. The paper's come first.
INTERLEAVED = {
    "EPI-RCT": ("epi", "rct"),
    "CBI-RCT": ("cbi", "rct"),
    "CBI-IPS": ("cbi", "ips"),
    "CBI-DR": ("cbi", "doubly_robust"),
    "AGREE-DR": ("agree", "doubly_robust"),
}
_RUNS_AT_ONCE = 1_000


@dataclass(frozen=True)
class Outcomes:
    """Users × items: what is bought if it is shown, if it is not, and a prediction made beforehand."""

    treated: Array
    untreated: Array
    predicted: Array

    def on_list(self, lists: Array, length: int) -> tuple[Array, Array]:
        """Per user and item served: the list's outcome when shown, and when not. A list is padded with -1."""
        shown, unshown = (
            (np.take_along_axis(y, lists, 1) * (lists >= 0)).sum(1) / length
            for y in (self.treated, self.untreated)
        )
        return shown, unshown


def estimates(
    new: Array, old: Array, outcomes: Outcomes, sizes: list[int], runs: int, seed: int
) -> tuple[dict[str, Array], dict[str, float]]:
    """Each evaluation's estimates by size and run, and the error that its finite pool of draws leaves."""
    users, length = new.shape
    draws = math.ceil(max(10 * runs / users, 5))
    pools = {design: _pool(new, old, outcomes, design, draws, seed) for design in ("epi", "cbi", "agree")}
    rest = outcomes.untreated.sum(1) / length
    (new_shown, new_unshown), (old_shown, old_unshown) = (
        outcomes.on_list(new, length),
        outcomes.on_list(old, length),
    )
    arms = {
        "AB-total": (rest + new_shown - new_unshown, rest + old_shown - old_unshown),
        "AB-list": (new_shown, old_shown),
    }
    rng, found = np.random.default_rng(seed), []
    for done in range(0, runs, _RUNS_AT_ONCE):
        chosen = rng.permuted(np.tile(np.arange(users), (min(_RUNS_AT_ONCE, runs - done), 1)), axis=1)[
            :, : max(sizes)
        ]
        served = chosen * draws + rng.integers(draws, size=chosen.shape)
        batch = {
            name: [one[chosen[:, 0:n:2]].mean(1) - other[chosen[:, 1:n:2]].mean(1) for n in sizes]
            for name, (one, other) in arms.items()
        }
        for name, (design, method) in INTERLEAVED.items():
            scores = pools[design]["rct" if method == "rct" else "ips"][:, served]
            guesses = pools[design]["guess"][:, served] * (method == "doubly_robust")
            batch[name] = [
                divide(robust(scores[0, :, :n], *guesses[..., :n]).sum(1), scores[1, :, :n].sum(1))
                for n in sizes
            ]
        found.append(batch)
    errors = {
        name: _pool_error(pools[design]["rct" if method == "rct" else "ips"][0], draws)
        for name, (design, method) in INTERLEAVED.items()
    }
    return {name: np.concatenate([batch[name] for batch in found], 1) for name in found[0]}, errors


def _pool_error(scores: Array, draws: int) -> float:
    return math.sqrt(scores.reshape(-1, draws).var(1, ddof=1).mean() / len(scores))


def robust(scores: Array, guesses: Array, spreads: Array) -> Array:
    """`doubly_robust`'s scores for many runs at once: each user's coefficient comes from the run's others."""
    if not guesses.any():
        return scores
    cross, squares = scores * guesses, guesses**2
    others = squares.sum(1, keepdims=True) - squares + spreads
    return np.asarray(scores - divide(cross.sum(1, keepdims=True) - cross, others) * guesses)


def _pool(new: Array, old: Array, outcomes: Outcomes, design: str, draws: int, seed: int) -> dict[str, Array]:
    """Serve each user several times over as separate units, and score each serving with the product's SQL."""
    log = _log(new, old, design, draws, seed)
    user = log["unit"] // draws
    log["guess"] = outcomes.predicted[user, log["item"]].astype(float)
    bought = np.where(
        log["shown"], outcomes.treated[user, log["item"]], outcomes.untreated[user, log["item"]]
    )
    purchases = np.divmod(
        np.unique(log["unit"][bought] * outcomes.treated.shape[1] + log["item"][bought]),
        outcomes.treated.shape[1],
    )
    tables = {
        "log": log,
        "outcomes": {"unit": purchases[0], "item": purchases[1], "bought": np.ones(len(purchases[0]))},
    }
    with connect(None, tables, Path(), "UTC") as engine:
        sources, names = (Source(table="log"), Source(table="outcomes")), {"unit": "unit", "item": "item"}
        scores = Scores.read(
            engine, Request(*sources, "bought", "0", "guess", names, Span.of(Window(), None))
        )
        columns = [column for method in ("ips", "rct") for column in scores.recipe(method, 1).compared]
        rows = scores.table.read([named("__unit"), *columns, named("guess1"), named("spread1")])
    rows = rows[rows[:, 0].argsort(), 1:].T
    return {"ips": rows[:2], "rct": rows[2:4], "guess": rows[4:]}


def _log(new: Array, old: Array, design: str, draws: int, seed: int) -> dict[str, Array]:
    parts = []
    for user, pair in enumerate(zip(old.tolist(), new.tolist(), strict=True)):
        lists = {str(ranker): [item for item in ranked if item >= 0] for ranker, ranked in enumerate(pair)}
        served = [interleave(lists, design, f"{seed}:{user}:{draw}") for draw in range(draws)]
        items = np.array(lists["0"] + lists["1"])
        parts.append({
            "unit": np.repeat(user * draws + np.arange(draws), len(items)),
            "ranker": np.tile(np.arange(len(items)) >= len(lists["0"]), draws).astype(int),
            "item": np.tile(items, draws),
            "shown": (np.array([one.items for one in served])[:, None, :] == items[:, None]).any(2).ravel(),
            "propensity": np.tile([served[0].propensity[item] for item in items.tolist()], draws),
        })  # fmt: skip
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
