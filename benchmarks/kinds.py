"""Coverage and worth of windows, funnels, quantiles and the like: python benchmarks/kinds.py [WORLD...]

Each segment of one large analysis is an experiment of its own, on fresh users.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from designs import at

import undilute

AT_ONCE = 50
VISITS = {"events": "visits"}
KINDS = {
    "24-hour conversion": {"events": "orders", "any": "true", "follow": "24h"},
    "Day-7 retention": VISITS | {"any": "true", "after": "7d", "follow": "8d"},
    "Distinct pages": VISITS | {"distinct": "page"},
    "Orders": {"events": "orders", "count": "*"},
    "At least 2 orders": {"events": "orders", "count": "*", "at_least": 2},
    "Visits": VISITS | {"count": "*"},
    "Funnel": VISITS | {"funnel": ["page < 20", "page >= 15", {"events": "orders"}]},
    "Spend": {"events": "orders", "sum": "amount"},
    "Spend per visit": {"ratio_of": ["Spend", "Visits"]},
}
QUANTILES = {
    **{f"p{level} latency": VISITS | {"quantile": ["ms", level / 100]} for level in (50, 95, 99)},
    "p95 latency, in steps of 20 ms": VISITS | {"quantile": ["round(ms / 20) * 20", 0.95]},
    **{
        f"p{level} of a unit's time": VISITS | {"sum": "ms", "quantile": level / 100}
        for level in (50, 95, 99)
    },
    "Median visits": VISITS | {"count": "*", "quantile": 0.5},
}


@dataclass(frozen=True)
class Site:
    """Users differ in how often they visit, how slow their pages are and how readily they buy.

    From the trigger on, treatment multiplies their visits, their latency and their amounts.
    """

    metrics: dict
    users: int = 3_000
    triggers: float | None = None  # the share of users
    lift: float = 0.0
    share: float = 0.5

    def draw(self, seed, experiments, treated=None):
        rng, users = np.random.default_rng(seed), self.users * experiments
        arm, meets = rng.random(users) < self.share, rng.random(users) < (self.triggers or 1)
        first = np.where(meets, rng.uniform(0, 0.5, users) if self.triggers else 0, np.inf)
        user = np.repeat(np.arange(users), rng.poisson(rng.gamma(1.5, 20 / 1.5, users) * (1 + self.lift)))
        day = rng.uniform(-14, 14, len(user))
        factor = 1 + self.lift * (day >= first[user]) * (arm[user] if treated is None else treated)
        happens = rng.random(len(user)) * (1 + self.lift) < factor
        bought = happens & (rng.random(len(user)) < rng.beta(1, 12, users)[user])
        ms = rng.lognormal(5, 0.6, users)[user] * rng.lognormal(0, 0.3, len(user)) * factor
        rows = pa.table({"id": user, "at": at(day), "page": rng.integers(0, 100, len(user)), "ms": ms})
        amounts = rng.lognormal(3, 0.7, len(user)) * factor
        units = {"id": np.arange(users), "arm": arm * 1, "run": np.arange(users) // self.users}
        return {
            "units": pa.table(units),
            "visits": rows.filter(happens),
            "orders": pa.table({"id": user[bought], "at": at(day[bought]), "amount": amounts[bought]}),
            "met": pa.table({"id": np.flatnonzero(meets), "at": at(first[meets])}),
        }

    def analyze(self, tables, variant="arm", **analysis):
        sources = {
            name: {"table": name, "time": "at", "through": "2026-02-15"}
            for name in ("visits", "orders", "met")
        }
        spec = {
            "assignments": {"table": "units", "unit": "id", "variant": variant, "lead": None},
            "window": {"start": "2026-02-02", "end": "2026-02-16", "history": "14d"},
            "events": sources,
            "trigger": self.triggers and {"events": "met", "when": "true"},
            "metrics": self.metrics,
            "analysis": analysis,
        }
        return undilute.analyze(spec, tables, threads=1).effects

    def truth(self):
        """Each metric under control and under treatment, on the same 600,000 users."""
        if not self.lift:
            return dict.fromkeys(self.metrics, (1, 1))
        plain, values = replace(self, triggers=None), []
        for treated in (0, 1):
            rows = plain.analyze(replace(self, share=0.99).draw(10**6, 600_000 // self.users, treated))
            values.append([one.variant_value for one in rows if one.method == "raw"])
        return dict(zip(self.metrics, zip(*values, strict=True), strict=True))

    def runs(self, count):
        found = {}
        for seed in range(count // AT_ONCE):
            for row in self.analyze(self.draw(seed, AT_ONCE), segments=["run"], methods=["cuped"]):
                if row.segment and row.effect is not None:
                    found.setdefault((row.metric, row.method), []).append(row)
        return found


def covered(rows, truth):
    return 100 * np.mean([row.ci[0] <= truth <= row.ci[1] for row in rows if row.ci])


def report(site, runs):
    cells = {name: [] for name in site.metrics}
    for lift in (0, 0.05, 0.5):
        world = replace(site, lift=lift)
        truth, found = world.truth(), world.runs(runs)
        for name, (control, treated) in truth.items():
            rates = " / ".join(
                f"{covered(found[name, one], treated - control):.1f}" for one in ("raw", "adjusted")
            )
            cells[name].append(f"{rates} ({treated / control - 1:+.1%})" if lift else rates)
            if not lift:
                raw, *others = (
                    np.var([row.effect for row in found[name, one]]) for one in ("raw", "cuped", "adjusted")
                )
                cells[name][:0] = [f"{raw / one:.2f}×" if one else "–" for one in others]
    for name, own in cells.items():
        print(f"| {name} | {' | '.join(own)} |", flush=True)


TRIGGERED = {
    name: (KINDS | QUANTILES)[name]
    for name in ("p50 latency", "p95 latency", "p99 latency", "Funnel", "Day-7 retention")
}
WORLDS = {
    "kinds": Site(KINDS),
    "quantiles": Site(QUANTILES),
    "trigger": Site(TRIGGERED, users=6_000, triggers=0.05),
    "uneven": Site(QUANTILES, users=6_000, share=0.1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=list(WORLDS))
    parser.add_argument("--runs", type=int, default=2_000)
    arguments = parser.parse_args()
    print(
        "Worth of `cuped` and `adjusted`; percent covered by `raw` / `adjusted` at each lift (the true lift)."
    )
    for name in arguments.worlds:
        print(f"## {name}")
        report(WORLDS[name], arguments.runs)
