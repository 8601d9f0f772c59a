"""Daily looks and the choice of a variant, against known truth: python benchmarks/looks.py [TOPIC...]

Each table holds many independent metrics, so that one analysis is many tests.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import undilute
from undilute.analysis import spending
from undilute.analysis.days import Calendar
from undilute.analysis.looks import Schedule
from undilute.analysis.plan import plan_analysis
from undilute.engines.connecting import connect
from undilute.methods.registry import ADJUSTED

START, AT_ONCE, UNITS = pd.Timestamp("2026-02-01"), 50, 2_000
spending._FEW_UNITS = 0  # so that small worlds try the buckets that large ones get
WORLDS = {
    "A rate": {"kind": "mean"},
    "Growing totals, falling traffic": {"traffic": 2.0},
    "Growing totals, rising traffic": {"traffic": 0.5},
    "A triggered total": {"triggers": True},
    "Revenue at 90/10": {"share": 0.1, "sigma": 1.0},
}


def drawn(rng, days, kind="sum", traffic=1.0, share=0.5, sigma=0.0, triggers=False):
    entry = days * rng.random(UNITS) ** traffic
    user = np.repeat(np.arange(UNITS), 1 + rng.poisson(rng.gamma(2, 2, UNITS) * (1 - entry / days)))
    when = entry[user] + (days - entry[user]) * rng.random(len(user)) * (np.diff(user, prepend=-1) == 0)
    values = 1.0 * (rng.random((len(user), AT_ONCE)) < rng.beta(2, 4, (UNITS, AT_ONCE))[user])
    values *= rng.lognormal(0, sigma, (UNITS, AT_ONCE))[user] * rng.lognormal(0, sigma, values.shape)
    events = (
        pd.DataFrame(values)
        .add_prefix("y")
        .assign(u=user, at=START + pd.to_timedelta(when, "D"), fired=rng.random(len(user)) < 0.1)
    )
    variants = np.where(rng.random(UNITS) < share, "b", "control")
    units = pd.DataFrame({"u": range(UNITS), "v": variants, "at": START + pd.to_timedelta(entry, "D")})
    end = START + pd.Timedelta(days=days)
    spec = {
        "assignments": {"table": "a", "unit": "u", "variant": "v", "time": "at"},
        "window": {"start": START.date(), "end": end.date()},
        "events": {"e": {"table": "e", "time": "at", "through": end.date()}},
        "trigger": {"events": "e", "when": "fired"} if triggers else None,
        "metrics": {f"y{one}": {"events": "e", kind: f"y{one}"} for one in range(AT_ONCE)},
        "analysis": {"sequential": True},
    }
    return undilute.Experiment(**spec), {"a": units, "e": events}


def every_look(experiment, tables):
    """For each metric: its score on each day, and its looks."""
    with connect(None, tables, Path(), "UTC") as engine:
        [plan] = plan_analysis(engine, experiment).ready
        schedule = Schedule.of(plan.units.plan.ending, None)
        bounds, recipes = (
            spending.bounds(plan.units, plan.metrics, schedule),
            list(map(ADJUSTED.recipe, plan.metrics)),
        )
        summaries = Calendar(schedule.first_day, schedule.days).summarise(plan.units.table, recipes)
        return [
            (summaries[recipe].estimate(1).score(), bound.looks)
            for recipe, bound in zip(recipes, bounds.values(), strict=True)
        ]


def errors(runs=4_000):
    """The percent of A/A tests that ever show a loss / a win, and the last day's bound."""
    for name, world in WORLDS.items():
        cells = []
        for days in (14, 28):
            rng, crossed, last = np.random.default_rng(days), [], []
            for _ in range(runs // AT_ONCE):
                for scores, looks in every_look(*drawn(rng, days, **world)):
                    bounds = looks.bounds(0.05)
                    crossed.append([(scores < -bounds).any(), (scores > bounds).any()])
                    last.append(bounds[-1])
            cells.append("{:.1f} / {:.1f}, {:.2f}".format(*100 * np.mean(crossed, 0), np.mean(last)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cost(runs=4_000):
    """Of 14 looks at a rate, in units over those of one look at 80% power: at most, and when they stop."""
    rng, size = np.random.default_rng(0), 2_800
    day = np.arange(size) * 14 // size
    table = {"u": range(size), "v": np.resize(["control", "b"], size), "y": rng.random(size) < 0.3}
    table["at"] = START + pd.to_timedelta(np.arange(size) * 14 / size, "D")
    spec = {
        "assignments": {"table": "t", "unit": "u", "variant": "v", "time": "at"},
        "window": {"start": "2026-02-01", "end": "2026-02-15"},
        "metrics": {"y": {"mean": "y"}},
        "analysis": {"sequential": True},
    }
    looks = [
        undilute.analyze(spec, {"t": pd.DataFrame(table)}, as_of=f"2026-02-{day:02}").effects[0]
        for day in range(1, 15)
    ]
    bounds, units = np.array([(one.ci[1] - one.effect) / one.se for one in looks]), np.bincount(day).cumsum()
    noise = rng.normal(size=(25 * runs, 14)).cumsum(1) / np.arange(1, 15) ** 0.5
    for most in np.arange(1, 1.5, 0.01):
        won = np.maximum.accumulate(noise + 2.8016 * np.sqrt(most * units / size) > bounds, 1).mean(0)
        if won[-1] >= 0.8:
            print(f"At most {most:.2f}×, and {most * (1 + (1 - won[:-1]).sum()) / 14:.2f}× on average")
            return


def best(runs=2_000):
    """How often any of three equal variants that all beat control is left out of `best`."""
    rng, variants = np.random.default_rng(0), np.repeat(["control", "b", "c", "d"], 300)
    spec, wrong = {"assignments": {"table": "t", "variant": "v"}, "metrics": {"y": {"mean": "y"}}}, 0
    for _ in range(runs):
        table = pd.DataFrame({"v": variants, "y": rng.normal(10 + (variants != "control"))})
        wrong += len(undilute.analyze(spec, {"t": table}).best) < 3
    print(f"Left out in {wrong / runs:.1%}")


def chances(runs=10_000):
    """With lifts drawn from the prior: each decile's mean chance to win, and its share of true wins."""
    rng, variants, found = np.random.default_rng(0), np.resize(["control", "b"], 4_000), []
    for _ in range(runs // AT_ONCE):
        lifts = rng.normal(0, 0.05, AT_ONCE)
        table = pd.DataFrame(
            rng.random((4_000, AT_ONCE)) < 0.3 * (1 + np.outer(variants == "b", lifts))
        ).add_prefix("y")
        spec = {
            "assignments": {"table": "t", "variant": "v"},
            "metrics": {one: {"mean": one} for one in table},
        }
        spec["analysis"] = {"prior": {one: {"sd": 0.05} for one in table}}
        result = undilute.analyze(spec, {"t": table.assign(v=variants)})
        found += zip((one.chance_to_win for one in result.effects if one.headline), lifts > 0, strict=True)
    for decile in np.array_split(np.array(sorted(found)), 10):
        print("{:.1%} against {:.1%}".format(*decile.mean(0)))


if __name__ == "__main__":
    for topic in sys.argv[1:] or ["cost", "best", "chances", "errors"]:
        print(f"## {topic}", flush=True)
        globals()[topic]()
