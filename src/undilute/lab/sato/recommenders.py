"""The paper's six recommenders.

UBN and BPR predict purchases; the other four aim at what recommending causes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from undilute.lab.sato.factors import factorise, pairwise, probabilities
from undilute.stats.moments import Array

Neighbours = tuple[int, float, float]  # k, α and β


@dataclass(frozen=True)
class Settings:
    ubn: Neighbours = (3_000, 0.5, 0.3)
    cubn_o: Neighbours = (3_000, 0.33, 10.0)
    cubn_t: Neighbours = (3_000, 3.0, 1.0)
    ulrmf: float = 0.0  # the chance that an item neither recommended nor bought counts as positive
    ulbpr: float = 0.6
    factors: int = 200


SETTINGS = {
    "Complete Journey": Settings(),
    "MovieLens": Settings((10_000, 0.33, 0.3), (10_000, 0.5, 30.0), (3_000, 0.5, 30.0), 0.2, 0.8, 100),
    "synthetic": Settings(factors=20),
}


def recommenders(
    recommended: Array, bought: Array, settings: Settings, rng: np.random.Generator
) -> dict[str, Callable[[], Array]]:
    """For each name, a function that trains it and scores every item for every user."""
    z, y = recommended.astype(np.float32), bought.astype(np.float32)

    def ranked(better: Array, worse: Array) -> Array:
        return factorise(y.shape, pairwise(better, worse, rng), settings.factors, 1.0, rng)

    unseen = _per_user((1 - z) * (1 - y))
    return {
        "UBN": lambda: _neighbours_mean(_weights(y, settings.ubn), y, np.ones_like(y), settings.ubn[2]),
        "BPR": lambda: ranked(y, 1 - y),
        "CUBN-O": lambda: _neighbours_uplift(y, z, y, settings.cubn_o),
        "CUBN-T": lambda: _neighbours_uplift(z, z, y, settings.cubn_t),
        "ULRMF": lambda: _pointwise_uplift(z, y, settings, rng),
        "ULBPR": lambda: ranked(
            (1 - settings.ulbpr / 2) * _per_user(z * y) + settings.ulbpr / 2 * unseen,
            _per_user(z * (1 - y)) + _per_user((1 - z) * y) + (1 - settings.ulbpr) * unseen,
        ),
    }


def _per_user(chosen: Array) -> Array:
    return np.asarray(chosen / np.maximum(chosen.sum(1, keepdims=True), 1))


def _weights(profiles: Array, settings: Neighbours) -> Array:
    """cosine^α to each user's k nearest other users."""
    nearest, power, _ = settings
    unit = profiles / np.maximum(np.linalg.norm(profiles, axis=1, keepdims=True), 1e-9)
    cosine = unit @ unit.T
    np.fill_diagonal(cosine, 0)
    if nearest < len(cosine):
        cosine[cosine < np.partition(cosine, -nearest, axis=1)[:, [-nearest]]] = 0
    return np.asarray(cosine**power)


def _neighbours_mean(weights: Array, y: Array, among: Array, shrinkage: float) -> Array:
    return np.asarray(weights @ (among * y) / (shrinkage + weights @ among))


def _neighbours_uplift(profiles: Array, z: Array, y: Array, settings: Neighbours) -> Array:
    weights = _weights(profiles, settings)
    return np.asarray(
        _neighbours_mean(weights, y, z, settings[2]) - _neighbours_mean(weights, y, 1 - z, settings[2])
    )


def _pointwise_uplift(z: Array, y: Array, settings: Settings, rng: np.random.Generator) -> Array:
    """The logistic loss that the paper's sampler has on average: four kinds of pair, at .1, .4, .1 and .4."""
    kinds = z * y, z * (1 - y), (1 - z) * y, (1 - z) * (1 - y)
    weights = 64 * sum(
        share * _per_user(kind) for share, kind in zip((0.1, 0.4, 0.1, 0.4), kinds, strict=True)
    )
    labels = kinds[0] + settings.ulrmf * kinds[3]
    return factorise(y.shape, lambda scores: weights * (expit(scores) - labels), settings.factors, 1.0, rng)


def predicted(bought: Array, rng: np.random.Generator) -> Array:
    """Each user's chance of buying each item, from training data: like users, and their own purchase."""
    like_users = probabilities(bought, 10, 5.0, rng)
    return np.asarray(like_users + 0.1 * (bought - like_users))
