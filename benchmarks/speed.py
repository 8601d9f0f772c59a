"""Time the product beside tea-tasting 2: python benchmarks/speed.py [TOPIC...] [--scale 0.1] [--data DIR]

Each contender runs in a process of its own, to have its own peak memory. The time is the best of a few.
`--release DIR` names the source folder of an earlier release, for the topics that are set against it.
"""

import argparse
import math
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import data
import works


def _timed(work, who, arguments, options, repeats):
    run, times = work(who, *arguments, **options), []
    Path("/proc/self/clear_refs").write_text("5")  # forget the memory that making the data took
    for _ in range(repeats):
        began = time.perf_counter()
        answer = run()
        times.append(time.perf_counter() - began)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return min(times), peak / 2**20, answer


def measure(work, who, *arguments, repeats=3, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, work, who, arguments, options, repeats).result()


def race(title, work, *arguments, peers=("tea-tasting",), scan=True, repeats=3):
    seconds, memory, answer = measure(work, "undilute", *arguments, repeats=repeats)
    theirs = {peer: measure(work, peer, *arguments, repeats=repeats) for peer in peers}
    if answer is not None and not all(
        math.isclose(answer, found[2], rel_tol=1e-2, abs_tol=1e-5) for found in theirs.values()
    ):
        raise SystemExit(f"{title}: the answers differ: {answer} against {theirs}")
    others = "; ".join(f"{peer} {took:.3g} s, {used:.1f} GB" for peer, (took, used, _) in theirs.items())
    floor = f"scan {measure(work, 'scan', *arguments, repeats=repeats)[0]:.2g} s" if scan else ""
    print(
        f"| {title} | {seconds:.3g} s, {memory:.1f} GB | {others} | "
        f"{min(theirs.values())[0] / seconds:.2f}× | {floor} |",
        flush=True,
    )


def against_release(title, work, who, *arguments, **options):
    seconds, memory, answer = measure(work, who, *arguments, **options)
    line = f"| {title} | {seconds:.3g} s, {memory:.1f} GB |"
    if release := os.environ.get("UNDILUTE_RELEASE"):
        sys.path.insert(0, release)  # a spawned process inherits it
        before, used, old = measure(work, who, *arguments, **options)
        sys.path.pop(0)
        line += f" {before:.3g} s, {used:.1f} GB | {before / seconds:.2f}× | {answer} against {old} |"
    print(line, flush=True)


def relative(work, names, *arguments, repeats=2, **options):
    found = {name: measure(work, name, *arguments, repeats=repeats, **options) for name in names}
    for name, (seconds, memory, _) in found.items():
        print(
            f"| {name} | {seconds:.3g} s | {seconds / found[names[0]][0]:.2f}× | {memory:.1f} GB |",
            flush=True,
        )


def tables(folder, size):
    """10 CUPED metrics on a table with one row per user."""
    for kind in ("pandas", "Polars", "Arrow", "Parquet"):
        race(f"{size(5_000_000):,} users, {kind}", works.table, folder, size(5_000_000), kind)
    race("The same in Polars, three arms", works.table, folder, size(5_000_000), "Polars", 3, scan=False)


def small(folder, _):
    """The same on 10,000 users."""
    race("from a cold start", works.cold, folder, 10_000, repeats=5)
    for kind in ("Polars", "pandas"):
        race(f"in a running process, {kind}", works.table, folder, 10_000, kind, repeats=20)
    against_release("from a cold start", works.cold, "undilute", folder, 10_000, repeats=7)
    against_release("600 users, with everything", works.small_job, "", folder, repeats=5)


def events(folder, size):
    """Raw events, against hand-written DuckDB or Polars followed by tea-tasting."""
    for rows, text_ids, skewed in (
        *((30_000_000, text_ids, skewed) for text_ids in (False, True) for skewed in (False, True)),
        (10_000_000, False, False),
        (100_000_000, False, False),
    ):
        title = (
            f"{size(rows):,} events, {'text' if text_ids else 'integer'} ids{', skewed' if skewed else ''}"
        )
        shape = size(rows // 15), size(rows), text_ids, skewed
        race(title, works.events, folder, *shape, peers=("DuckDB", "Polars"))


def sessions(folder, size):
    """A trigger and sessions, against the same by hand."""
    shape = size(2_000_000), size(30_000_000)
    race(f"{shape[1]:,} events", works.triggered, folder, *shape, peers=("DuckDB", "Polars"), scan=False)


def kinds(folder, size):
    """Each kind against a sum, on 10 million events of a million users; a quantile against a bootstrap."""
    relative(works.kind, [*works.KINDS, "ratio_of"], folder, size(1_000_000), size(10_000_000), repeats=3)
    race(
        "p95 of 10M rows of 100,000 users",
        works.quantile,
        folder,
        size(100_000),
        size(10_000_000),
        scan=False,
        repeats=1,
    )


def month(folder, size):
    """30 days and 50 segments, on 10 million events of a million users."""
    name = "30 days and 50 segments"
    against_release(name, works.month, name, folder, size(1_000_000), size(10_000_000))


def growth(folder, _):
    """Ten times the metrics, label covariates, days and files. Metrics get 2 GB."""
    for name, sizes, options in (
        ("metrics of a table", (50, 500), {"memory": "2GB"}),
        ("metrics of events", (50, 500), {"memory": "2GB"}),
        ("label covariates", (1, 10), {}),
        ("label covariates", (5, 50), {}),
        ("days", (14, 140), {}),
        ("files", (30, 300), {}),
    ):
        few, many = (measure(works.growing, name, folder, size, repeats=2, **options) for size in sizes)
        cells = (
            f"{size}: {took:.3g} s, {used:.1f} GB"
            for size, (took, used, _) in zip(sizes, (few, many), strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} | {many[0] / few[0]:.1f}× |", flush=True)


def splits(folder, size):
    """1,000 A/A splits. The product also runs 1,000 with a lift, and for two methods."""
    race(f"{size(200_000):,} users", works.splits, folder, size(200_000), 1_000, scan=False, repeats=1)


def tail_check(folder, size):
    """What ordinary metrics pay to have their tails watched, from Parquet."""
    relative(works.tail_check, ["without", "with the tail check"], folder, size(5_000_000), repeats=7)


def features(folder, size):
    """Each feature against the plain analysis, on 10 million events of a million users."""
    names = [
        "plain",
        "trigger",
        "trigger with sessions",
        "session scope",
        "strata",
        "cap",
        "tail-aware intervals",
    ]
    shape = folder, size(1_000_000), size(10_000_000)
    relative(works.feature, [*names, "50 segments", "14 days", "calibrate", "plan"], *shape)


def interfaces(folder, size):
    """A trigger and strata through each kind of input, on a shape that nothing was tuned to."""
    for users, rows, text_ids in (
        (3_000, 400_000, True),
        (size(700_000), size(3_000_000), False),
        (size(700_000), size(3_000_000), True),
    ):
        kinds = {
            kind: measure(
                works.feature, "trigger and strata", folder, users, rows, kind, text_ids, repeats=2
            )[0]
            for kind in ("Parquet", "CSV", "pandas", "Polars", "Arrow")
        }
        print(
            f"| {users:,} users, {rows:,} events, {'text' if text_ids else 'integer'} ids |",
            *(f"{kind} {took:.2f} s |" for kind, took in kinds.items()),
        )


def interleaving(folder, size):
    """10,000 calls on lists of 10; one first call on lists of 1,000; `compare` on 20 million rows."""
    relative(
        works.serving, ["random.sample", "cbi", "epi", "agree", "team_draft"], folder, 10, 10_000, repeats=5
    )
    relative(works.serving, ["cbi"], folder, 1_000, 1, repeats=1)
    relative(works.compare, ["compare"], folder, size(20_000_000), repeats=1)


def scale(folder, size):
    """A trigger, history and strata, at five events a user, with DuckDB's memory limit at 6 GB."""
    for users in (size(4_000_000), size(40_000_000)):
        paths = data.logs(folder, users, 5 * users)
        shape = "trigger and strata", folder, users, 5 * users
        against_release(f"{users:,} users", works.feature, *shape, repeats=1, memory="6GB")
        for path in paths:
            Path(path).unlink()


TOPICS = [
    tables,
    small,
    events,
    sessions,
    kinds,
    month,
    growth,
    splits,
    tail_check,
    features,
    interfaces,
    interleaving,
    scale,
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "topics", nargs="*", metavar="TOPIC", help=", ".join(topic.__name__ for topic in TOPICS)
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--release", help="the folder src of an earlier release")
    parser.add_argument("--data", type=Path, help="a folder to keep the data in; by default it is deleted")
    arguments = parser.parse_args()
    os.environ["UNDILUTE_RELEASE"] = arguments.release or ""
    if arguments.data:
        arguments.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        for topic in TOPICS:
            if topic.__name__ in (arguments.topics or [topic.__name__]):
                print(f"\n## {topic.__name__}: {topic.__doc__}", flush=True)
                topic(
                    (arguments.data or Path(temporary)).resolve(), lambda count: int(count * arguments.scale)
                )
