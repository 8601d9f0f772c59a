"""Each rescue in the fit and the tail test, on a world that needs it: error rates with it and without."""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from repeats import populations, repeat

from undilute.stats import estimator, inference
from undilute.stats.estimator import Fit
from undilute.stats.inference import Estimate
from undilute.stats.tails.rerandomise import TailTest

EVEN, UNEVEN = [0.5, 0.5], [0.9, 0.1]


def world(columns, metric, treated=None, trigger=None, theta="pooled"):
    """The population under control and, with the `treated` columns in their place, under treatment."""
    spec = {"assignments": {"table": "t", "unit": "id"}, "metrics": {"m": metric}, "trigger": trigger}
    spec["analysis"] = {"theta": theta}
    table = columns | {"id": np.arange(len(columns["y"]))}
    return [
        populations(spec, {"t": table | own}, ["adjusted"])["m", "adjusted"] for own in ({}, treated or {})
    ]


def crawlers(rng):
    before, views = 1.0 + rng.poisson(rng.lognormal(2, 1, 4_000), (2, 4_000))
    before[:2], views[:2] = (9_000, 8_000), (20_000, 2_000)
    columns = {"y": rng.binomial(views.astype(int), 0.1), "d": views, "x": before}
    return *world(columns, {"ratio": ["y", "d"], "covariates": ["x"]}), UNEVEN, None


def whale_in_any_arm(rng):
    x = rng.lognormal(0, 1, 3_000)
    y = x + rng.normal(0, 0.5, 3_000)
    x[0], y[0] = 500, 5_000
    return *world({"y": y, "x": x}, {"sum": "y", "covariates": ["x"]}, {"y": y + 0.08}), [1 / 3] * 3, None


def uneven_clusters(rng):
    sizes = np.ceil(rng.lognormal(4, 1, 20_000))
    columns = {"y": rng.binomial(sizes.astype(int), rng.beta(8, 8, len(sizes))), "d": sizes}
    return *world(columns, {"ratio": ["y", "d"]}), EVEN, 12


def few_triggered(rng):
    y, x = rng.lognormal(0, 1, 100_000) * rng.gamma(8, 1 / 8, (2, 100_000))
    met = rng.random(len(y)) < 0.03
    treated = {"y": np.where(met, 1.5 * y, y)}
    columns, metric = {"y": y, "x": x, "met": met}, {"sum": "y", "covariates": ["x"]}
    return *world(columns, metric, treated, {"when": "met"}), EVEN, 2_000


def uneven_triggered_rate(rng):
    d, met = np.ceil(rng.lognormal(2, 1.2, 100_000)), rng.random(100_000) < 0.05
    y = d * rng.gamma(50, 1 / 50, len(d))
    columns, treated = {"y": y, "d": d, "met": met}, {"y": np.where(met, 1.5 * y, y)}
    return *world(columns, {"ratio": ["y", "d"]}, treated, {"when": "met"}), UNEVEN, 2_000


def twenty_units(rng):
    return *world({"y": (rng.random(20_000) < 0.5) * 1.0}, {"sum": "y"}), [0.7, 0.3], 20


def whale_in_history(rng):
    x = rng.lognormal(3, 1.2, 5_000)
    y = x * rng.lognormal(0, 0.25, 5_000)
    x[0] = 15_000
    metric = {"sum": "y", "covariates": ["x"]}
    return *world({"y": y, "x": x}, metric, {"y": 1.25 * y}, theta="control"), [0.8, 0.2], None


def only_treatment_buys(rng):
    y = (rng.random(200_000) < 0.03) * rng.lognormal(0, 1, 200_000)
    return *world({"y": y}, {"sum": "y"}, {"y": 100 * y}), EVEN, 2_000


def rare_conversions(rng):
    luck = rng.random(200_000)
    return *world({"y": (luck < 0.002) * 1.0}, {"sum": "y"}, {"y": (luck < 0.01) * 1.0}), EVEN, 2_000


def with_sample(**fields):
    built = TailTest.__init__
    return patch.object(TailTest, "__init__", lambda self, sample: built(self, replace(sample, **fields)))


def any_sign(self):
    scores = self.welch_score()
    for item, test in self.tail_tests.items():
        scores[item] = test.score
    return scores


RESCUES = {
    "No adjustment that empties a denominator": (
        crawlers,
        patch.object(Fit, "_overshoots", lambda self: np.zeros(len(self.units), bool)),
    ),
    "θ from the pair of arms": (
        whale_in_any_arm,
        patch.object(Fit, "_theta_for", lambda self, _: self.theta),
    ),
    "Few uneven clusters": (uneven_clusters, patch.object(estimator, "_FEW_CLUSTERS", 0)),
    "Each unit left out of its θ": (few_triggered, patch.object(inference, "FEW_TRIGGERED", 0)),
    "The triggered share's error": (uneven_triggered_rate, with_sample(touched_error=0.0)),
    "Draws of the arms' own sizes": (twenty_units, with_sample(treated_units=None)),
    "The signs must agree": (whale_in_history, patch.object(Estimate, "score", any_sign)),
    "A far end for unseen whales": (
        only_treatment_buys,
        patch.object(TailTest, "_far_margin", lambda *_: 0.0),
    ),
    "Variance that grows with conversions": (
        rare_conversions,
        patch.object(TailTest, "_converted", lambda self, effect: float(np.sign(self._centre - effect)) * 99),
    ),
}


def rates(found):
    misses = " / ".join(f"{100 * np.mean(found['miss'] == side):.1f}" for side in (-1, 1))
    significant = np.abs(found["score"]) > 1.959964
    wrong_sign = np.mean(significant & (found["score"] * found["effect"] < 0))
    error = np.sqrt(np.nanmean((found["effect"] - found["truth"]) ** 2))
    return f"{misses}, {100 * significant.mean():.1f} ({100 * wrong_sign:.1f}), {error:.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2_000)
    runs = parser.parse_args().runs
    print("Percent of intervals too low / too high, significant (with the wrong sign); RMS error.")
    for name, (make, without) in RESCUES.items():
        control, treated, shares, units = make(np.random.default_rng(0))
        cells = []
        for setting in (nullcontext(), without):
            with setting:
                cells.append(rates(repeat(control, treated, shares, runs, units)))
        print(f"| {name} | {make.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)
