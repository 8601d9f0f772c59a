"""The populations that the evidence and the quick coverage tests are drawn from."""

import os
from pathlib import Path

import duckdb
import numpy as np
from repeats import populations

from undilute.lab.worlds import Search, Whales

# Tuned to the shares of users and sessions that trigger in Deng and Hu's three experiments.
COVERAGES = {
    "low": Search(reach=0.608, rate=0.0209),
    "middle": Search(reach=0.445, rate=0.468),
    "high": Search(reach=0.76, rate=0.794),
}
KINDS = {
    "sum": {"events": "searches", "sum": "clicked"},
    "count": {"events": "searches", "count": "*", "where": "clicked"},
    "any": {"events": "searches", "any": "clicked"},
    "mean": {"events": "searches", "mean": "clicked"},
    "ratio": {"events": "searches", "ratio": ["clicked", "1"]},
}


def both_arms(world, rows, **sections):
    """A world's populations under control and under treatment. A section set to None is left out."""
    found = []
    for treated in (False, True):
        drawn = world.draw(treated=treated)
        spec = {key: value for key, value in (drawn.spec | sections).items() if value is not None}
        found.append(populations(spec, drawn.tables, rows))
    return found


def retail():
    """Online Retail's customers: 180 days of history, then 90 days from 2011-06-06."""
    path = str(Path(os.environ["UNDILUTE_DATASETS"]) / "online_retail.parquet")
    ids = duckdb.sql(f"SELECT DISTINCT CustomerID FROM '{path}' WHERE CustomerID IS NOT NULL ORDER BY 1")
    spec = {
        "assignments": {"table": "customers", "unit": "CustomerID"},
        "window": {"start": "2011-06-06", "end": "2011-09-04", "history": "180d"},
        "events": {"orders": {"table": path, "time": "InvoiceDate"}},
        "metrics": {"revenue": {"events": "orders", "sum": "Quantity * UnitPrice"}},
    }
    return spec, {"customers": ids.fetchnumpy()}


def journey(folder):
    """Complete Journey's households: 180 days of history, then 90 days."""
    path = str(Path(folder) / "transactions.parquet")
    spec = {
        "assignments": {"table": "households", "unit": "household_id"},
        "window": {"start": "2017-07-01", "end": "2017-09-29", "history": "180d"},
        "events": {"orders": {"table": path, "time": "transaction_timestamp"}},
        "metrics": {"revenue": {"events": "orders", "sum": "sales_value"}},
    }
    return spec, {"households": duckdb.sql(f"SELECT DISTINCT household_id FROM '{path}'").fetchnumpy()}


def whales(users=10_000):
    world = Whales(users).draw()
    world.spec["metrics"]["revenue"].pop("strata")
    return world.spec, world.tables


def with_revenue(spec, **keys):
    return spec | {"metrics": {"revenue": spec["metrics"]["revenue"] | keys}}


def with_trigger(spec, tables, units):
    """The same, with a trigger that this many of the units meet."""
    name = spec["assignments"]["table"]
    count = len(next(iter(tables[name].values())))
    met = np.random.default_rng(0).permutation(count) < units
    return spec | {"trigger": {"when": "met"}}, tables | {name: tables[name] | {"met": met}}


def revenue_rows(spec, tables, change=None):
    """The rows whose error rates must hold, by name. The cap is the same with and without `change`."""
    plain = populations(spec, tables, ["raw", "adjusted"], change)
    more = populations(
        with_revenue(spec, strata="auto", cap=0.99), tables, ["adjusted", "capped", "typical"], change
    )
    rows = {name: one for (_, name), one in plain.items()}
    return rows | {"strata" if name == "adjusted" else name: one for (_, name), one in more.items()}
