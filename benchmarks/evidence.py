"""Error rates and sensitivity against known truth: python benchmarks/evidence.py [TOPIC...] [--runs N]"""

import argparse
import os
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import scenes
from repeats import draws, estimate, populations, repeat

import undilute
from undilute.columns import ONE, TRIGGERED
from undilute.interleaving import interleave
from undilute.lab.sato import evaluations, recommenders
from undilute.lab.sato.markets import load_market
from undilute.lab.worlds import Search, Whales
from undilute.stats.multiple import holm
from undilute.stats.sequential import Anytime, Bound

Z = 1.959964
SPLITS = {"50/50": [0.5, 0.5], "90/10": [0.9, 0.1], "three arms": [0.8, 0.1, 0.1]}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def sides(values, bound=0):
    return f"{100 * np.mean(values < -bound):.1f} / {100 * np.mean(values > bound):.1f}"


def covered(misses):
    return f"{100 * np.mean(misses == 0):.1f}"


def kinds(runs):
    """Coverage of the effect's and the lift's intervals, for each kind of metric. Units enter over a week."""
    world = Search(200_000, reach=1, rate=0.5, effect=0.05)
    control, treated = scenes.both_arms(world, ["raw", "adjusted"], metrics=scenes.KINDS, trigger=None)
    designs = {
        "50/50, no effect": ("50/50", control),
        "50/50": ("50/50", treated),
        "90/10": ("90/10", treated),
    }
    designs |= {"three arms, no effect": ("three arms", control), "three arms": ("three arms", treated)}
    row("", *designs)
    for seed, key in enumerate(control):
        found = [
            repeat(control[key], arm[key], SPLITS[split], runs, 3_000, seed, lifts=True)
            for split, arm in designs.values()
        ]
        row(" ".join(key), *(f"{covered(one['miss'])}, {covered(one['lift_miss'])}" for one in found))


def paper(_):
    """Variance reduction and t statistics at the paper's three coverages."""
    for name, world in scenes.COVERAGES.items():
        drawn = replace(world, users=400_000, effect=0.02).draw()
        spec = drawn.spec | {
            "metrics": {"m": drawn.spec["metrics"]["success_rate"]},
            "analysis": {"methods": "all"},
        }
        for scope in ("user", "session"):
            result = undilute.analyze(spec | {"trigger": spec["trigger"] | {"scope": scope}}, drawn.tables)
            cells = [
                f"{e.method} {e.variance_reduction or 0:.2%} (t {e.effect / e.se:.1f})"
                for e in result.effects
                if e.se and e.method != "typical"
            ]
            row(name, f"{result.coverage.units:.2%}", f"{result.coverage.sessions:.2%}", scope, *cells)


def triggers(runs):
    """The user-scope headline in every world: coverage, and bias in standard errors."""
    low = scenes.COVERAGES["low"]
    worlds = scenes.COVERAGES | {
        "by frequency": replace(low, by_frequency=3),
        "carry-over": replace(low, carry_over=0.05),
        "comes back": replace(low, comes_back=0.5),
        "triggers again": replace(low, triggers_again=2),
    }
    for seed, (name, world) in enumerate(worlds.items()):
        control, treated = scenes.both_arms(replace(world, users=300_000), ["adjusted"])
        found = [repeat(control[key], treated[key], [0.5, 0.5], runs, 8_000, seed) for key in control]
        row(
            name,
            *(
                f"{covered(one['miss'])}, {np.mean(one['effect'] - one['truth']) / one['effect'].std():+.3f}"
                for one in found
            ),
        )


def carry_over(runs):
    """Under session scope: how often a carry-over is caught, and how often `raw` sees any effect."""
    for users, size in ((100_000, 0.0), (100_000, 0.03), (100_000, 0.05), (100_000, 0.08)):
        caught, seen = [], []
        for seed in range(runs // 80):
            drawn = replace(scenes.COVERAGES["low"], users=users, effect=0.03, carry_over=size).draw(seed)
            spec = drawn.spec | {"trigger": drawn.spec["trigger"] | {"scope": "session"}}
            result = undilute.analyze(
                spec | {"metrics": {"m": spec["metrics"]["success_rate"]}}, drawn.tables
            )
            caught.append(result.coverage.scope_used["m"] != "session")
            seen.append(result.effects[0].p < 0.05)
        row(f"{size:.2f}", f"{np.mean(caught):.0%} fall back", f"raw significant in {np.mean(seen):.0%}")


def _tails(name, spec, tables, splits, runs, rows=None):
    changes = {"+20%": lambda y: y * 1.2, "-20%": lambda y: y * 0.8}
    control = scenes.revenue_rows(spec, tables)
    amount = 0.2 * control["raw"].columns[:, 0].mean()
    changes["added"] = lambda y: y + (TRIGGERED if "trigger" in spec else ONE) * amount
    treated = [scenes.revenue_rows(spec, tables, change) for change in changes.values()]
    for split in splits:
        for seed, key in enumerate(rows or control):
            null = repeat(control[key], control[key], SPLITS[split], runs, seed=seed)
            moved = [repeat(control[key], arm[key], SPLITS[split], runs, seed=seed) for arm in treated]
            row(
                name,
                split,
                key,
                sides(null["welch"], Z),
                sides(null["score"], Z),
                *(sides(one["miss"]) for one in moved),
            )


def retail_tails(runs):
    """Errors low / high in percent: Welch's, ours, then our interval under ±20% and an added amount."""
    _tails("Online Retail", *scenes.retail(), ["50/50", "90/10"], runs)


def whale_tails(runs):
    """The same on the whale world, with three arms, and with a trigger that 300 units meet."""
    _tails("whales", *scenes.whales(), ["50/50", "90/10"], runs)
    _tails("Online Retail", *scenes.retail(), ["three arms"], runs, ["raw", "strata", "typical"])
    _tails(
        "300 triggered",
        *scenes.with_trigger(*scenes.retail(), 300),
        ["50/50", "90/10"],
        runs,
        ["adjusted", "capped"],
    )


def traded_tail(runs):
    """At 90/10, treatment halves the top 1% of spenders and makes it up on the rest: the percent that win."""
    for name, data in (("Online Retail", scenes.retail()), ("whales", scenes.whales())):
        for (_, method), control in populations(*data, ["raw", "adjusted"]).items():
            spent = control.columns[:, 0]
            top = spent > np.quantile(spent[spent > 0], 0.99)
            changes = np.where(top, 0.5, 1 + spent[top].sum() / 2 / spent[~top].sum()), 1.3
            traded, lifted = (repeat(control, control.scaled(by), [0.9, 0.1], runs // 2) for by in changes)
            row(
                name,
                method,
                f"traded {np.mean(traded['score'] > Z):.1%}",
                f"+30% {np.mean(lifted['score'] > Z):.0%}",
            )


def few_triggered(runs):
    """+50% for the few of 2,000 log-normal units that trigger: the mean share of it found, and coverage."""
    for triggered in (12, 30, 100, 240, 270, 500):
        rng, units = np.random.default_rng(0), 400_000
        base = rng.lognormal(0, 1, units)
        y, x = base * rng.gamma(8, 1 / 8, (2, units))
        table = {"id": np.arange(units), "y": y, "x": x, "met": rng.random(units) < triggered / 2_000}
        spec = {"assignments": {"table": "t", "unit": "id"}, "trigger": {"when": "met"}}
        spec["metrics"] = {"y": {"sum": "y", "covariates": ["x"]}}
        [control], [treated] = (
            populations(spec, {"t": table}, ["adjusted"], change).values()
            for change in (None, lambda y: y * 1.5)
        )
        found = repeat(control, treated, [0.5, 0.5], runs // 2, 2_000)
        row(triggered, f"{np.nanmean(found['effect'] / found['truth']):.3f}", covered(found["miss"]))


def one_sided(runs):
    """Misses low / high where treatment, or showing an item, causes every log-normal purchase."""
    rng, arm = np.random.default_rng(0), np.arange(4_000) % 2
    mixed = [interleave({"old": [1], "new": [2]}, seed=unit) for unit in range(len(arm))]
    log = pa.Table.from_pylist([record for unit, one in enumerate(mixed) for record in one.records(unit)])
    shown = np.flatnonzero([2 in one.items for one in mixed])
    spec = {"assignments": {"table": "t", "variant": "arm"}, "metrics": {"y": {"sum": "y"}}}
    for buyers, sigma in ((30, 0), (30, 1), (150, 1.5), (30, 1.5)):
        truth, found = buyers / 2_000 * np.exp(sigma**2 / 2), []
        for _ in range(runs // 4):
            y = (rng.random(len(arm)) < buyers / 2_000) * rng.lognormal(0, sigma, len(arm))
            split = undilute.analyze(spec, {"t": pa.table({"arm": arm, "y": y * arm})}).effects[0]
            outcomes = pa.table({"unit": shown, "item": np.full(len(shown), 2), "y": y[shown]})
            mixing = undilute.compare(log, outcomes, "y", "old").effects[0]
            found.append([split.effect + Z * split.se * np.array([-1, 1]), split.ci, mixing.ci])
        low, high = np.array(found).T
        misses = dict(zip(("Welch", "analyze", "compare"), (low > truth) * 1 - (high < truth), strict=True))
        row(buyers, sigma, *(f"{name} {sides(one)}" for name, one in misses.items()))


def multiples(runs):
    """Traffic multiples from `calibrate`, at 50/50 and a lift of 10%."""
    data = {"Online Retail": scenes.retail()}
    if folder := os.environ.get("COMPLETE_JOURNEY"):
        data["Complete Journey"] = scenes.journey(folder)
    for name, (spec, tables) in data.items():
        for keys in ({}, {"strata": "auto", "cap": 0.99, "focus": "typical"}):
            found = undilute.calibrate(scenes.with_revenue(spec, **keys), tables, runs, lift=0.1).calibration
            row(
                name,
                keys,
                *(
                    f"{one.method} {one.traffic_multiple:.1f}±{one.traffic_multiple_error:.1f}"
                    for one in found
                ),
            )


def recipe(runs):
    """The ShareChat recipe on ten million users: three strata, a cap at 0.99999 and platform weights."""
    rng = np.random.default_rng(0)
    before, during, _ = Whales(10_000_000, payers=0.1, spread=2.0).spending(rng)
    row("traffic", "cut-off", "merged", "variance saved", "worth", "detects (raw)", "false positives")
    for traffic in (0.01, 0.1, 0.2):
        chosen = rng.random(len(before)) < traffic
        tables = {"units": {"history": before[chosen], "revenue": during[chosen]}}
        for cut_off in (0.999, 0.9995, 0.9999, 0.99995):
            cuts = [0.0, float(np.quantile(before, cut_off))]
            strata = {
                "by": "history",
                "cuts": cuts,
                "weights": np.bincount(np.searchsorted(cuts, before)).tolist(),
            }
            metric = {"sum": "revenue", "covariates": ["history"], "cap": 0.99999, "strata": strata}
            spec = {"assignments": {"table": "units"}, "metrics": {"revenue": metric}}
            raw, *_, found = undilute.calibrate(spec, tables, runs // 4, lift=0.1).calibration
            merged = (
                "yes"
                if (before[chosen] > cuts[1]).sum() < 100
                else "at times"
                if (before[chosen] > cuts[1]).sum() < 130
                else "no"
            )
            saved, errors = 1 - (found.spread / raw.spread) ** 2, found.false_wins + found.false_losses
            row(
                f"{traffic:.0%}",
                cut_off,
                merged,
                f"{saved:.0%}",
                f"{found.traffic_multiple:.1f}×",
                f"{found.detectable_lift:.1%} ({raw.detectable_lift:.1%})",
                f"{errors:.1%}",
            )


def tail_only(runs):
    """An effect on the tail alone: `adjusted`'s bias, and how often `tail_disagrees` is raised."""
    control, treated = scenes.both_arms(Whales(1_000_000, lift=0.5, on="tail"), ["adjusted"])
    [found] = [repeat(control[key], treated[key], [0.5, 0.5], runs // 4, 100_000) for key in control]
    row(
        f"truth {found['truth'][0]:.3f}",
        f"mean {found['effect'].mean():.3f} ± {found['effect'].std() / np.sqrt(runs // 4):.3f}",
    )
    for on, lift in (("tail", 0.0), ("everyone", 0.5), ("tail", 0.25), ("tail", 0.5), ("tail", 1.0)):
        raised = []
        for seed in range(runs // 80):
            drawn = Whales(100_000, lift=lift, on=on).draw(seed)
            result = undilute.analyze(scenes.with_revenue(drawn.spec, focus="typical"), drawn.tables)
            raised.append(any(finding.code == "tail_disagrees" for finding in result.findings))
        row(on, f"{lift:+.0%}", f"raised in {np.mean(raised):.0%}")


def peeking(runs):
    """14 daily looks at A/A tests, as units arrive: the percent that ever err low / high."""
    world = Search(200_000).draw()
    ordinary = populations(world.spec | {"trigger": None}, world.tables, ["adjusted"])[
        "success_rate", "adjusted"
    ]
    revenue = populations(*scenes.whales(200_000), ["adjusted"])["revenue", "adjusted"]
    for name, units, shares in (
        ("success rate", ordinary, [0.5, 0.5]),
        ("revenue 90/10", revenue, [0.9, 0.1]),
    ):
        ours, naive, welch = [], [], []
        for arms in draws(np.random.default_rng(0), len(units.columns), shares, runs // 2, 7_000):
            looks = estimate(
                units, units, [[arm[: len(arm) * day // 14] for arm in arms] for day in range(1, 15)], shares
            )
            bound = Anytime(0.05, 7_000).score(looks.fit.units)
            for found, passed in (
                (ours, looks.score() / bound),
                (naive, looks.welch_score() / Z),
                (welch, looks.welch_score() / bound),
            ):
                found.append([(passed < -1).any(), (passed > 1).any(), (np.abs(passed) > 1).any()])
        rates = {"sequential": ours, "naive": naive, "sequential without the tail": welch}
        row(
            name,
            *(
                "{} {:.1f} / {:.1f}, ever {:.1f}".format(key, *100 * np.mean(found, 0))
                for key, found in rates.items()
            ),
        )


def verdicts(runs):
    """False ships among four variants, and how often a guardrail exactly at its margin passes."""
    for name, (spec, tables), shares in (
        ("ordinary", _spending(0.5), [0.5, 0.5]),
        ("whales 90/10", scenes.whales(200_000), [0.9, 0.1]),
    ):
        [control], [treated] = (
            populations(spec, tables, ["adjusted"], change).values() for change in (None, lambda y: y * 0.98)
        )
        rng, ships, passes = np.random.default_rng(0), [], []
        for _ in range(runs // 200):
            samples = list(draws(rng, len(control.columns), [0.2] * 5, 200, 10_000))
            scores = np.array(
                [estimate(control, control, samples, [0.2] * 5, arm).score() for arm in range(1, 5)]
            ).T
            ships += [
                any(
                    z > 0 and p < 0.05
                    for z, p in zip(run, holm([Bound(0.05).p(z, 0) for z in run]), strict=True)
                )
                for run in scores
            ]
            lifted = estimate(
                control, treated, list(draws(rng, len(control.columns), shares, 200, 10_000)), shares
            )
            passes += list(lifted.intervals(Bound(0.1).score(np.ones(200)))[1][:, 0] > -0.02)
        row(name, f"false ship {np.mean(ships):.1%}", f"guardrail passes {np.mean(passes):.1%}")


def _spending(spread):
    world = Whales(200_000, payers=1, spread=spread).draw()
    return world.spec, world.tables


def planning(runs):
    """Simulated power at the size that `plan` gives for 80%, from a past table of 100,000 other units."""
    cases = {
        "plain": ({"spread": 0.5, "payers": 1}, 1, {}, [0.5, 0.5], 0.05),
        "triggered": ({"spread": 0.5, "payers": 1}, 0.05, {}, [0.5, 0.5], 0.01),
        "heavy-tailed": ({"spread": 1.2}, 1, {"strata": "auto"}, [0.5, 0.5], 0.15),
        "heavy-tailed, 90/10": ({"spread": 1.2}, 1, {"strata": "auto"}, [0.9, 0.1], 0.25),
        "heavy-tailed, capped": ({"spread": 1.5}, 1, {"cap_at": 500}, [0.5, 0.5], 0.15),
    }
    for name, (world, reach, keys, shares, lift) in cases.items():
        rng = np.random.default_rng(1)
        before, during, _ = Whales(600_000, **world).spending(rng)
        table = {
            "id": np.arange(len(before)),
            "history": before,
            "y": during,
            "met": rng.random(len(before)) < reach,
        }
        spec = {
            "assignments": {"table": "t", "unit": "id", "split": dict(zip("AB", shares, strict=True))},
            "metrics": {"y": {"sum": "y", "covariates": ["history"], **keys}},
            "trigger": {"when": "met"} if reach < 1 else None,
        }
        planned = undilute.plan(
            spec, {"t": {key: values[:100_000] for key, values in table.items()}}, lift
        ).plan[1]
        future = {"t": {key: values[100_000:] for key, values in table.items()}}
        changes = None, lambda y, by=1 + lift / reach: y * by
        [control], [treated] = (
            populations(spec, future, [planned.method], change).values() for change in changes
        )
        row(
            name,
            f"{planned.units:,} units",
            f"power {np.mean(repeat(control, treated, shares, runs // 2, planned.units)['score'] > Z):.1%}",
        )


def replay(runs):
    """On Online Retail: power among the customers who had bought by the day that `plan` names."""
    spec, _ = scenes.retail()
    first = f"SELECT CustomerID, MIN(InvoiceDate) AS entered FROM '{spec['events']['orders']['table']}'"
    entries = {
        "query": f"{first} WHERE InvoiceDate >= '2011-06-06' GROUP BY 1",
        "unit": "CustomerID",
        "time": "entered",
    }
    for lift in (0.25, 0.3, 0.4):
        planned = undilute.plan(
            spec | {"window": {"start": "2011-09-04", "history": "180d"}}, lift=lift
        ).plan[1]
        window = spec["window"] | {"end": date(2011, 6, 6) + timedelta(days=planned.days)}
        replayed, changes = (
            spec | {"assignments": entries, "window": window},
            (None, lambda y, by=1 + lift: y * by),
        )
        [control], [treated] = (
            populations(replayed, {}, ["adjusted"], change).values() for change in changes
        )
        power = np.mean(repeat(control, treated, [0.5, 0.5], runs // 4)["score"] > Z)
        row(
            f"{lift:.0%}",
            f"{planned.days} days",
            f"{planned.units_by_then} against {len(control.columns)} units",
            f"power {power:.0%}",
        )


def interleaving(runs):
    """Coverage of `compare`'s intervals on 500 users of the synthetic market, from a pool of servings."""
    market, rng = load_market(), np.random.default_rng(0)
    outcomes = evaluations.Outcomes(*market.draw(rng)[1:], recommenders.predicted(market.training()[1], rng))
    new, old = (np.argsort(-scores)[:, :10] for scores in (market.treated, market.untreated))
    truth = np.subtract(*(np.subtract(*outcomes.on_list(lists, 10)) for lists in (new, old))).mean()
    for design in ("cbi", "epi", "agree"):
        pool = evaluations._pool(new, old, outcomes, design, 20, 0)
        drawn = rng.integers(len(pool["guess"][0]), size=(runs, 500))
        found = (
            evaluations.robust(pool["ips"][0][drawn], *pool["guess"][:, drawn] * used) for used in (0, 1)
        )
        margins = ((np.abs(one.mean(1) - truth), 1.9647 * one.std(1, ddof=1) / 500**0.5) for one in found)
        row(
            design,
            *(
                f"{name} {np.mean(miss < margin):.1%}"
                for name, (miss, margin) in zip(("ips", "doubly_robust"), margins, strict=True)
            ),
        )


TOPICS = [
    kinds,
    paper,
    triggers,
    carry_over,
    retail_tails,
    whale_tails,
    traded_tail,
    few_triggered,
    one_sided,
    multiples,
    recipe,
    tail_only,
    peeking,
    verdicts,
    planning,
    replay,
    interleaving,
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "topics", nargs="*", metavar="TOPIC", help=", ".join(topic.__name__ for topic in TOPICS)
    )
    parser.add_argument("--runs", type=int, default=4_000)
    arguments = parser.parse_args()
    for topic in TOPICS:
        if topic.__name__ in (arguments.topics or [topic.__name__]):
            print(f"\n## {topic.__name__}: {topic.__doc__}", flush=True)
            topic(arguments.runs)
