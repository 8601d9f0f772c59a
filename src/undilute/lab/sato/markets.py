"""Markets: each user's chance of buying each item, with and without a recommendation."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from undilute import limits
from undilute.engines.base import Engine
from undilute.engines.connecting import connect
from undilute.errors import UndiluteError
from undilute.lab.sato.factors import factorise, probabilities
from undilute.output import expanded
from undilute.sources import studies
from undilute.stats.moments import Array

_PRIOR = 0.4
_MOST_PAIRS = 60_000_000  # users × items, held as dense matrices


@dataclass(frozen=True)
class Market:
    """Matrices are users × items."""

    name: str
    users: list[str]
    items: list[str]
    treated: Array  # μT
    untreated: Array  # μC
    recommended: Array  # P, under the recommender that made the training data

    def draw(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Z, Yᵀ and Yᶜ, independently."""
        z, treated, untreated = (
            rng.random(p.shape) < p for p in (self.recommended, self.treated, self.untreated)
        )
        return z, treated, untreated

    def training(self, seed: int = 0) -> tuple[Array, Array]:
        """What was recommended and what was bought, for a recommender to learn from."""
        z, treated, untreated = self.draw(np.random.default_rng([seed, 0]))
        return z, np.where(z, treated, untreated)


def load_market(data: str | os.PathLike[str] | None = None, seed: int = 0) -> Market:
    """Complete Journey from its folder, MovieLens from its ratings file, or by default a synthetic market."""
    rng = np.random.default_rng([seed, 1])
    if data is None:
        return _synthetic(rng)
    path = expanded(data)
    if not path.exists():
        raise UndiluteError(
            f"There is no {path}. Give Complete Journey's folder, or MovieLens's ratings file."
        )
    ratings = (
        [file for name in ("u.data", "ratings.*", "*.inter") for file in path.glob(name)]
        if path.is_dir()
        else [path]
    )
    with connect(None, None, Path(), "UTC") as engine:
        return _movielens(engine, ratings[0], rng) if ratings else _journey(engine, path)


def _synthetic(rng: np.random.Generator, users: int = 2_000, items: int = 200) -> Market:
    """Staples sell anyway, and other items sell when they are shown to the right people."""
    taste = rng.normal(size=(users, 4)) @ rng.normal(size=(4, items)) / 2
    habit = rng.normal(-3.5, 1.4, items) + rng.normal(0, 0.7, (users, 1)) + taste
    untreated = expit(habit)
    persuaded = rng.beta(0.6, 4, items) * expit(2 * taste) * (1 - untreated) ** 3
    recommended = np.clip(0.25 * expit(habit + 3), 0.05, 0.5)
    return Market(
        "synthetic",
        list(map(str, range(users))),
        list(map(str, range(items))),
        untreated + persuaded,
        untreated,
        recommended,
    )


def _matrices(rows: list[tuple[object, ...]]) -> tuple[list[str], list[str], list[Array]]:
    """Rows of user, item and numbers as users × items matrices."""
    if not rows:
        raise UndiluteError("The data has no users with enough activity for the study.")
    (users, who), (items, what) = (
        np.unique([str(row[side]) for row in rows], return_inverse=True) for side in range(2)
    )
    limits.at_most(
        _MOST_PAIRS, len(users) * len(items), "pairs of users and items", "Use a smaller data set."
    )
    matrices = np.zeros((len(rows[0]) - 2, len(users), len(items)), np.float32)
    matrices[:, who, what] = np.array([row[2:] for row in rows], np.float32).T
    return users.tolist(), items.tolist(), list(matrices)


def _journey(engine: Engine, folder: Path) -> Market:
    users, items, (weeks, treated, treated_buys, buys) = _matrices(studies.journey(engine, folder))
    visits = np.broadcast_to(weeks.max(1, keepdims=True), weeks.shape)
    rates = _rate(treated_buys, treated), _rate(buys - treated_buys, visits - treated), _rate(treated, visits)
    return Market("Complete Journey", users, items, *rates)


def _rate(count: Array, chances: Array) -> Array:
    """Shrunk towards the item's own rate."""
    return np.asarray((count + _PRIOR * count.mean(0)) / np.maximum(chances + _PRIOR * chances.mean(0), 1e-9))


def _movielens(engine: Engine, path: Path, rng: np.random.Generator) -> Market:
    users, items, (ratings,) = _matrices(studies.ratings(engine, path))
    rated = ratings > 0
    level = ratings[rated].mean()
    predicted = level + factorise(
        rated.shape, lambda scores: (level + scores - ratings) * rated, 20, 8.0, rng
    )
    treated, untreated = expit(predicted - 5), probabilities(rated, 20, 3.0, rng)
    rank = (-(treated + untreated)).argsort(1).argsort(1) + 1
    scales = np.geomspace(1, len(items), 2_000)
    expected = np.minimum(1, scales[:, None] / np.arange(1, len(items) + 1)).sum(1)
    return Market(
        "MovieLens", users, items, treated, untreated, np.minimum(1, np.interp(100, expected, scales) / rank)
    )
