"""Whole analyses of sound experiments, from raw logs to verdicts: python benchmarks/designs.py [--runs N]"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

import undilute

START = np.datetime64("2026-02-02", "us")  # a Monday
UP = {0: (90, 10), 7: (50, 50)}
DOWN = {0: (50, 50), 4: (80, 20), 9: (95, 5)}
THREE = {0: (80, 10, 10), 7: (34, 33, 33)}


def at(days):
    return START + (np.asarray(days) * 86_400).astype("timedelta64[s]")


@dataclass(frozen=True)
class Shop:
    """Units enter over two weeks and visit at their own pace. Later entrants spend more, and so does everyone
    as time goes on. Treatment multiplies what a unit spends from its first trigger.
    """

    phases: dict  # each split, by its first day
    units: int = 4_000
    visits: float = 0.4  # a day
    spread: float = 0.5  # of the log of a unit's usual amount
    lift: float = 0.1
    fires: float | None = None  # the share of visits that trigger
    history: bool = False
    week: tuple = (1,) * 7  # how busy each weekday is
    season: tuple = (1,) * 28  # and each day, from two weeks before the start

    def draw(self, seed, treated=None):
        """The tables, and each unit's spending. `treated` puts everyone under one arm's outcomes."""
        rng, busy = np.random.default_rng(seed), np.tile(self.week, 4) * np.array(self.season, float)
        entry = rng.choice(14, self.units, p=busy[14:] / busy[14:].sum()) + rng.random(self.units)
        splits = np.array(list(self.phases.values()))[np.searchsorted(list(self.phases), entry, "right") - 1]
        arm = (rng.random((self.units, 1)) * 100 > splits.cumsum(1)).sum(1)
        unit = np.repeat(np.arange(self.units), rng.poisson(rng.gamma(2, self.visits * 14, self.units)))
        day = rng.choice(28, len(unit), p=busy / busy.sum()) - 14 + rng.random(len(unit))
        usual = rng.lognormal(0, self.spread, self.units) * (1 + entry / 14)
        amount = usual[unit] * rng.lognormal(0, 0.5, len(unit)) * (1 + day / 56)
        fired, live = rng.random(len(unit)) < (self.fires or 1), at(day) >= at(entry)[unit]
        first = np.full(self.units, np.inf)
        np.minimum.at(first, unit[fired & live], day[fired & live])
        amount *= 1 + self.lift * (day >= first[unit]) * (arm[unit] > 0 if treated is None else treated)
        tables = {
            "units": pa.table({"id": np.arange(self.units), "arm": arm, "at": at(entry)}),
            "visits": pa.table({"id": unit, "at": at(day), "amount": amount, "fired": fired}),
        }
        return tables, np.bincount(unit, amount * live, self.units)

    @property
    def spec(self):
        phases = [
            {"start": str(at(day)), "split": dict(enumerate(split))} for day, split in self.phases.items()
        ]
        return {
            "assignments": {"table": "units", "unit": "id", "variant": "arm", "time": "at", "phases": phases},
            "window": {
                "start": "2026-02-02",
                "end": "2026-02-16",
                "history": "14d" if self.history else None,
            },
            "events": {"visits": {"table": "visits", "time": "at"}},
            "trigger": self.fires and {"events": "visits", "when": "fired"},
            "metrics": {"spend": {"events": "visits", "sum": "amount"}},
        }

    def truth(self):
        many = replace(self, units=500_000)
        return np.mean([(many.draw(seed, 1)[1] - many.draw(seed, 0)[1]).mean() for seed in range(2)])


EVEN = {0: (50, 50)}
SHOPS = {
    "Ramp up": Shop(UP),
    "Ramp up, no effect, history": Shop(UP, lift=0, history=True),
    "Ramp down, history, trigger": Shop(DOWN, history=True, fires=0.08, lift=0.3),
    "Three arms, history": Shop(THREE, history=True),
    "Ramp up, heavy tails": Shop(UP, spread=1.5),
    "Ramp down, heavy tails, history, no effect": Shop(DOWN, spread=1.5, history=True, lift=0),
    "Trigger": Shop(EVEN, history=True, fires=0.03, lift=0.8),
    "Weekdays only": Shop(EVEN, history=True, week=(1, 1, 1, 1, 1, 0, 0)),
    "Sparse: 8 rows a day": Shop(EVEN, visits=0.002, lift=0),
    "Seasonal": Shop(UP, history=True, week=(3, 3, 3, 3, 4, 1, 1), season=(1,) * 16 + (6, 12, 4) + (1,) * 9),
}


def run(shop, truth, seed):
    result = undilute.analyze(shop.spec, shop.draw(seed)[0], threads=1)
    rows, verdict = {one.method: one for one in result.effects if one.variant == "1"}, result.verdicts[0]
    covers = [
        rows[name].ci[0] <= truth <= rows[name].ci[1] if rows[name].ci else np.nan
        for name in ("raw", "adjusted")
    ]
    won = (
        rows["adjusted"].p_adjusted is not None
        and rows["adjusted"].p_adjusted < 0.05
        and rows["adjusted"].effect > 0
    )
    return *covers, verdict.decision in ("invalid", "keep_running"), won, verdict.decision == "ship"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHOPS))
    parser.add_argument("--runs", type=int, default=2_000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    print("| World | `raw` covers | `adjusted` covers | Withheld | Significant win | Ships |")
    with ProcessPoolExecutor(arguments.workers) as pool:
        for name in arguments.names:
            work = partial(run, SHOPS[name], SHOPS[name].truth())
            rates = 100 * np.nanmean(list(pool.map(work, range(arguments.runs), chunksize=50)), 0)
            print(f"| {name} |", *(f"{rate:.1f} |" for rate in rates), flush=True)
