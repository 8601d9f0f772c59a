"""Many experiments: python benchmarks/programme.py [together|memory|asos|totals]..."""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import undilute
from undilute.stats.shrinkage import Shrinkage


def written(folder, experiments, users=1_000_000, events=10_000_000, kind="parquet"):
    """One log, and one exposure table in which each experiment has a quarter of the users."""
    with duckdb.connect(config={"memory_limit": "300MB"}) as database:
        database.execute("SET enable_progress_bar = false")
        database.sql(f"""COPY (SELECT (hash(range) % {users})::BIGINT AS u, random() * 9 AS y,
            TIMESTAMP '2026-01-18' + to_seconds(range * 28 * 86400 // {events}) AS at FROM range({events}))
            TO '{folder}/e.{kind}'""")
        database.sql(f"""COPY (SELECT 'e' || e AS experiment, u, (hash(u || 'v' || e) % 2)::INT AS v,
            TIMESTAMP '2026-02-01' + to_seconds((random() * 86400 * 7)::INT) AS at
            FROM (SELECT range // {users} AS e, range % {users} AS u FROM range({experiments * users}))
            WHERE hash(u || 'in' || e) % 4 = 0) TO '{folder}/a.{kind}'""")
    shared = {
        "window": {"start": "2026-02-01", "end": "2026-02-15", "history": "14d"},
        "events": {"e": {"table": f"{folder}/e.{kind}", "time": "at"}},
        "metrics": {"spend": {"events": "e", "sum": "y"}, "visits": {"events": "e", "count": "*"}},
        "analysis": {"primary": "spend"},
    }
    source = {"table": f"{folder}/a.{kind}", "unit": "u", "variant": "v", "time": "at"}
    return [
        shared | {"assignments": source | {"where": f"experiment = 'e{one}'"}} for one in range(experiments)
    ]


def together(kinds=("parquet", "csv")):
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            specs = written(folder, 20, kind=kind)
            undilute.analyze(specs[0])
            began = time.perf_counter()
            found = undilute.analyze_all(specs)
            middle = time.perf_counter()
            alone = list(map(undilute.analyze, specs))
            seconds = middle - began, time.perf_counter() - middle
        np.testing.assert_allclose(
            *([one.effect for result in some for one in result.effects] for some in (found, alone)), 1e-8
        )
        print(
            f"{kind}: {seconds[0]:.1f} s together, {seconds[1]:.1f} s one by one, "
            f"{seconds[1] / seconds[0]:.1f}×"
        )


def memory():
    with tempfile.TemporaryDirectory() as folder:
        found = undilute.analyze_all(written(folder, 200, 400_000, 4_000_000), memory="1GB")
    failed = sum(isinstance(one, undilute.UndiluteError) for one in found)
    print(
        f"200 experiments under 1GB: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB, "
        f"{failed} failed"
    )


def asos(copies=40):
    """A real lift plus and minus one draw of its error gives independent copies, to fit and to score on."""
    table = pd.read_csv(Path(os.environ["UNDILUTE_DATASETS"]) / "asos_experiments.csv.gz").dropna()
    last = table.sort_values("time_since_start").groupby(["metric_id", "experiment_id", "variant_id"]).last()
    rng = np.random.default_rng(0)
    for metric, rows in last.groupby("metric_id"):
        ratio = rows["mean_t"] / rows["mean_c"]
        variance = rows["variance_t"] / rows["count_t"] + ratio**2 * rows["variance_c"] / rows["count_c"]
        lifts, errors, sums = (ratio - 1).to_numpy(), (variance**0.5 / rows["mean_c"]).to_numpy(), np.zeros(5)
        for _ in range(copies):
            noise = rng.normal(0, errors)
            seen, other = lifts + noise, lifts - noise
            shrunk, won = Shrinkage(seen, 2**0.5 * errors).expected, seen > 1.96 * 2**0.5 * errors
            squares = (((one - other) ** 2 - 2 * errors**2).sum() for one in (shrunk, seen))
            sums += [*squares, shrunk[won].sum(), seen[won].sum(), other[won].sum()]
        print(
            f"| {metric} | {len(rows)} | {sums[0] / sums[1]:.2f} | {sums[2] / sums[4] - 1:+.0%} | "
            f"{sums[3] / sums[4] - 1:+.0%} |",
            flush=True,
        )


def totals(runs=300):
    """How often the interval holds the winners' true total."""
    worlds = {
        "t": lambda rng, size: 0.005 * rng.standard_t(2, size),
        "normal": lambda rng, size: rng.normal(0.002, 0.01, size),
        "mostly 0": lambda rng, size: rng.normal(0, 0.03, size) * (rng.random(size) < 0.25),
    }
    for name, draw in worlds.items():
        for size in (30, 100):
            rng, held = np.random.default_rng(0), []
            for _ in range(runs):
                truth, errors = draw(rng, size), rng.uniform(0.004, 0.015, size)
                seen = rng.normal(truth, errors)
                if (won := seen > 1.96 * errors).any():
                    low, high = Shrinkage(seen, errors).total(won, 0.05)
                    held.append(low <= truth[won].sum() <= high)
            print(f"| {name} | {size} | {np.mean(held):.1%} |", flush=True)


if __name__ == "__main__":
    for topic in sys.argv[1:] or ["memory", "together", "asos", "totals"]:
        globals()[topic]()
