"""Markets: each user's chance of buying each item, with and without a recommendation."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from undilute import limits
from undilute.engines import connect, locations
from undilute.engines.base import Engine
from undilute.errors import UndiluteError
from undilute.lab.sato.factors import factorise, probabilities
from undilute.output import expanded
from undilute.spec.models import Source
from undilute.sql.table import Stage, select
from undilute.stats.moments import Array

# Each table's file names and columns: in the R and Python packages, and in Dunnhumby's own download.
_JOURNEY = {
    "sales": (
        ("transactions", "transaction_data"),
        {
            "who": ("household_id", "household_key"),
            "store": ("store_id",),
            "product": ("product_id",),
            "week": ("week", "week_no"),
        },
    ),
    "products": (
        ("products", "product"),
        {"product": ("product_id",), "item": ("product_type", "sub_commodity_desc")},
    ),
    "mailers": (
        ("promotions", "causal_data"),
        {
            "product": ("product_id",),
            "store": ("store_id",),
            "week": ("week", "week_no"),
            "mailer": ("mailer_location", "mailer"),
        },
    ),
}
_JOURNEY_COUNTS = """
WITH bought AS (SELECT DISTINCT who, item, week FROM _sales JOIN _products USING (product)
  WHERE item IS NOT NULL),
users AS (SELECT who FROM bought GROUP BY who HAVING COUNT(DISTINCT week) >= 10),
items AS (SELECT item FROM bought GROUP BY item HAVING COUNT(DISTINCT week) >= 10),
visits AS (SELECT DISTINCT who, store, week FROM _sales JOIN users USING (who)),
mailed AS (SELECT DISTINCT item, store, week FROM _mailers JOIN _products USING (product)
  WHERE mailer::VARCHAR <> '0'),
treated AS (SELECT DISTINCT who, item, week, 1 AS z FROM visits JOIN mailed USING (store, week)),
counts AS (
  SELECT who, item, COUNT(z) AS treated, COUNT(z + y) AS treated_buys, COUNT(y) AS buys
  FROM treated FULL JOIN (SELECT *, 1 AS y FROM bought) USING (who, item, week) GROUP BY who, item
)
SELECT who::VARCHAR, item::VARCHAR, weeks, treated, treated_buys, buys
FROM counts JOIN items USING (item)
JOIN (SELECT who, COUNT(DISTINCT week) AS weeks FROM visits GROUP BY who) USING (who)
"""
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
    available = {
        Path(path).name.partition(".")[0].lower(): path for path in locations.find(str(folder), Path())
    }
    for stage, (names, columns) in _JOURNEY.items():
        path = next((available[name] for name in names if name in available), None)
        if path is None:
            raise UndiluteError(
                f"{folder} has no file named {' or '.join(names)}, so it is not Complete Journey."
            )
        table = engine.open(Source(table=path), list(columns["product"]))
        found = {ours: next(filter(table.lookup, theirs), theirs[0]) for ours, theirs in columns.items()}
        engine.define(
            Stage(
                f"_{stage}",
                select(
                    {ours: engine.dialect.quote(table.find(name)) for ours, name in found.items()}, table.sql
                ),
            )
        )
    users, items, (weeks, treated, treated_buys, buys) = _matrices(
        engine.fetch(f"SELECT * FROM ({_JOURNEY_COUNTS})")
    )
    visits = np.broadcast_to(weeks.max(1, keepdims=True), weeks.shape)
    rates = _rate(treated_buys, treated), _rate(buys - treated_buys, visits - treated), _rate(treated, visits)
    return Market("Complete Journey", users, items, *rates)


def _rate(count: Array, chances: Array) -> Array:
    """Shrunk towards the item's own rate."""
    return np.asarray((count + _PRIOR * count.mean(0)) / np.maximum(chances + _PRIOR * chances.mean(0), 1e-9))


def _movielens(engine: Engine, path: Path, rng: np.random.Generator) -> Market:
    delimiter = ", delim = '::'" if path.suffix == ".dat" else ""
    scan = f"read_csv({engine.dialect.literal(str(path))}{delimiter})"
    users, items, (ratings,) = _matrices(engine.fetch(f"SELECT #1, #2, CAST(#3 AS DOUBLE) FROM {scan}"))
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
