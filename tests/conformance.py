"""The tables and specs that every engine must agree on."""

import numpy as np
import pandas as pd
import pyarrow as pa
from support import (
    FURTHER,
    METRICS,
    QUANTILES,
    interleaved,
    logs,
    spec_of,
    two_sources,
    with_history,
    with_orders,
)

ODD = '値 "x" `y` it\'s'


def make_tables():
    tables = logs(7, users=700, variants=("control", "o'b\\c%"))
    a, e = tables["a"], tables["e"]
    a.loc[::9, "age"] = np.nan
    a.loc[::11, "country"] = None
    a[ODD] = np.where(a["user"] % 2, "x'; ${a} -- FROM _units", "Y\\")
    later = a[:4].assign(at=a["at"] + pd.Timedelta(days=1), variant="control")
    e = e.assign(
        at=e["at"].dt.tz_localize("UTC"),
        id=np.arange(len(e)) // 1.01,
        spend=np.exp(e["amount"] * 1.5 - 10),
        n=e["session"] % 3,
        day=e["at"],
        moment=e["at"].dt.tz_localize("UTC"),
    )
    e[ODD] = e["amount"]
    orders = pd.DataFrame(
        {
            "user": e["user"].astype(str),
            "day": e["at"].dt.date,
            "amount": e["amount"],
            "session": e["session"],
        }
    )[::3]
    log, outcomes, _ = interleaved(200, requests=2)
    drafted = interleaved(200, "team_draft")[0]
    return {
        "a": pd.concat([a, later]),
        "flat": a,
        "bare": a[["user", "variant", "at"]],
        "o": with_orders(tables)["o"],
        "e": e,
        "orders": orders,
        "mixed": e.assign(at=e["at"].where(e["n"] > 0, e["at"].dt.floor("D"))),
        "exposed": a[:200].assign(at=a["at"] - pd.Timedelta(milliseconds=5), amount=3.0),
        "pairs": pd.concat([log, log.assign(unit=log["unit"] + 1_000).replace({"ranker": {"new": "third"}})]),
        "log": log,
        "drafted": drafted,
        "outcomes": outcomes,
    }


TABLES = {name: pa.Table.from_pandas(table, preserve_index=False) for name, table in make_tables().items()}


EVENTS = {
    "e": {"table": "e", "time": "at", "session": "session", "id": "id"},
    "orders": {"table": "orders", "time": "day", "session": "session"},
}
WINDOW = {"start": "2026-02-01", "end": "2026-02-13", "history": "8d", "timezone": "America/St_Johns"}
ORDERS = {"events": "orders", "sum": "amount"}
WHALES = {
    "events": "e",
    "sum": "spend",
    "cap": 0.95,
    "focus": "typical",
    "strata": {"quantiles": [0.5], "weights": [1, 2, 3]},
}
SPECS = {
    "extremes": with_history(
        spec_of(
            {kind: {"events": "e", kind: "amount - 50"} for kind in ("max", "min")},
            analysis={"daily": True, "primary": "max"},
        )
    ),
    "kinds": spec_of(
        METRICS
        | {
            "orders": ORDERS,
            "odd": {"events": "e", "mean": ODD, "covariates": ["age", ODD, "at"]},
            "divided": {"events": "e", "mean": "n * n / (n * 2)"},
        },
        events=EVENTS,
        window=WINDOW,
    ),
    "user scope": spec_of(
        {kind: METRICS[kind] for kind in ("any", "ratio")} | {"orders": ORDERS},
        events=EVENTS,
        trigger={"events": "e", "when": "fired"},
        analysis={"methods": "all"},
    ),
    "session scope": spec_of(
        {"sessions": METRICS["sessions"], "orders": ORDERS},
        events=EVENTS,
        trigger={"events": "e", "when": "fired", "scope": "session"},
        analysis={"methods": "all"},
    ),
    "sessions of another source": spec_of(
        {
            "orders": ORDERS,
            "baskets": ORDERS | {"per": "session", "sum": "max(amount)"},
            "filtered": {
                "events": "orders",
                "per": "session",
                "mean": "max(session) FILTER (WHERE amount > 9)",
            },
        },
        events=EVENTS | {"e": {"table": "e", "time": "at"}},
        trigger={"events": "e", "when": "fired"},
    ),
    "triggers before assignment": spec_of(
        {"sum": METRICS["sum"], "shown": {"events": "x", "sum": "amount", "trigger": False}},
        events={"e": {"table": "e", "time": "at"}, "x": {"table": "exposed", "time": "at"}},
        trigger={"events": "x", "when": "amount > 0"},
    ),
    "whales": with_history(spec_of({"spend": WHALES}, analysis={"segments": [[ODD, "country"]]})),
    "days": spec_of(
        {"sum": METRICS["sum"]},
        window=WINDOW | {"follow": "5d"},
        trigger={"events": "e", "when": "fired"},
        analysis={"daily": True, "sequential": True, "planned_units": 900},
    ),
    "a ramp": with_history(
        spec_of(
            {"spend": {"events": "e", "sum": "spend", "strata": "auto"}, "ratio": METRICS["ratio"]},
            assignments={
                "table": "a",
                "unit": "user",
                "variant": "variant",
                "time": "at",
                "where": "user % 50 <> 0",
                "lead": "30s",
                "phases": [
                    {"start": f"2026-02-0{day}", "split": {"control": 1, "o'b\\c%": 1}} for day in (1, 3)
                ],
            },
            events={"e": {"table": "mixed", "time": "at", "through": "2026-02-12"}},
            analysis={"segments": ["country"], "primary": "spend"},
        )
    ),
    "further kinds": with_history(
        two_sources(
            {name: FURTHER[name] for name in ("at_least", "funnel", "orders", "ratio_of", "retained")}
            | {"days": {"events": "e", "distinct": "CAST(day AS DATE)", "where": "clicked"}},
            trigger={"events": "e", "when": "fired"},
        )
    ),
    "further kinds by day": two_sources(
        {name: FURTHER[name] for name in ("amounts", "funnel")}, analysis={"daily": True}
    ),
    "quantiles": with_history(
        spec_of(
            {name: QUANTILES[name] for name in ("rows", "tied")}, trigger={"events": "e", "when": "fired"}
        )
    ),
    "days of a zone": spec_of(
        {"days": {"events": "e", "distinct": "CAST(moment AS DATE)"}},
        window=WINDOW,
        events={"e": {"table": "e", "time": "moment"}},
    ),
    "attributes": spec_of(
        {"rows": QUANTILES["rows"] | {"covariates": ["country"]}},
        assignments={"table": "bare", "unit": "user", "variant": "variant", "time": "at"},
        attributes={"users": {"table": "flat"}},
        analysis={"segments": [{"by": "age", "quantiles": [0.5]}]},
    ),
    "totals": {
        "assignments": {"table": "flat", "variant": "variant", "totals": {"control": 900, "o'b\\c%": 950}},
        "metrics": {"age": {"sum": "age"}, "listed": {"count": "*"}},
    },
    "many units": {
        "assignments": {
            "query": "SELECT CASE WHEN session % 9 = 0 THEN 1 ELSE 0 END AS v, n, spend FROM e",
            "variant": "v",
        },
        "metrics": {"spend": {"sum": "spend", "strata": {"by": "n"}}},
    },
    "one table": {
        "assignments": {"query": "SELECT * FROM flat WHERE age IS NULL OR age > 20", "variant": "variant"},
        "metrics": {
            "age": {"mean": "age + 1000000000", "strata": {"by": "country"}},
            "old": {"any": "age > 50"},
        },
    },
}


def answers(result):
    return {
        name: value
        for name, value in result.to_dict().items()
        if name not in ("sql", "spec", "inputs", "frozen")
    }
