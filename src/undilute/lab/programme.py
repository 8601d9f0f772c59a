"""An example programme: one exposure table, one log, a library of metrics, and a quarter's experiments."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np

from undilute.lab.demo import as_csv, write_files
from undilute.lab.worlds import Columns

START, DAYS, WEEK = date(2026, 1, 5), 84, 7
LIBRARY = """\
[assignments]
table = "exposures.csv"
unit = "user_id"
variant = "variant"
time = "exposed_at"

[window]
history = "14d"

[events.orders]
table = "orders.csv"
time = "ordered_at"

[metrics.orders]
events = "orders"
count = "*"

[metrics.revenue]
events = "orders"
sum = "amount"

[analysis]
primary = "orders"
"""
_SPEC = """\
include = ["../library.toml"]
name = "{name}"
assignments.where = "experiment = '{name}'"
window.start = {start}
window.end = {end}
"""


def draw(
    users: int = 12_000, experiments: int = 24, seed: int = 2
) -> tuple[dict[str, Columns], dict[str, date]]:
    """The tables, and the day on which each two-week experiment starts. The last is still running."""
    rng, origin = np.random.default_rng(seed), np.datetime64(START, "s")
    rates = np.outer(rng.gamma(4, 0.05, users), np.ones(DAYS + 2 * WEEK))  # history comes first
    firsts, exposed = np.linspace(0, DAYS - 1.5 * WEEK, experiments).astype(int), []
    for place, (first, lift) in enumerate(zip(firsts, rng.normal(0.01, 0.035, experiments), strict=True)):
        who = np.flatnonzero(rng.random(users) < 0.5)
        treated, day = rng.random(len(who)) < 0.5, first + rng.integers(0, 3, len(who))
        days = np.arange(rates.shape[1]) - 2 * WEEK
        rates[who] *= 1 + lift * (treated[:, None] & (days >= day[:, None]) & (days < first + 2 * WEEK))
        variants = np.where(treated, "treatment", "control")
        exposed.append((np.full(len(who), f"test-{place + 1:02}"), who, variants, origin + day * 86_400))
    counts = rng.poisson(rates)
    who, day = (one.repeat(counts[counts > 0]) for one in counts.nonzero())
    ordered_at = origin + (day - 2 * WEEK) * 86_400 + rng.integers(0, 86_400, len(who))
    names = "experiment", "user_id", "variant", "exposed_at"
    tables = {
        "exposures": dict(zip(names, map(np.concatenate, zip(*exposed, strict=True)), strict=True)),
        "orders": {
            "user_id": who,
            "ordered_at": ordered_at,
            "amount": rng.lognormal(3, 0.5, len(who)).round(2),
        },
    }
    return tables, {
        f"test-{place + 1:02}": START + timedelta(int(first)) for place, first in enumerate(firsts)
    }


def write(folder: Path) -> None:
    tables, starts = draw()
    files = {f"{name}.csv": as_csv(columns) for name, columns in tables.items()} | {"library.toml": LIBRARY}
    for name, start in starts.items():
        files[f"experiments/{name}.toml"] = _SPEC.format(
            name=name, start=start, end=start + timedelta(2 * WEEK)
        )
    write_files(folder, files)
