"""Each piece of work, for the product, for its peers, and as a bare scan.

A work returns an effect to compare.
"""

import os
import subprocess
import sys
from pathlib import Path

import data
import duckdb
import numpy as np

import undilute

duckdb.execute("SET enable_progress_bar = false")
PEER_SCRIPT = """
import polars, tea_tasting as tt
metrics = {{f"y{{m}}": tt.Mean(f"y{{m}}", f"x{{m}}") for m in range(10)}}
print(tt.Experiment(metrics).analyze(polars.read_parquet("{path}")))
"""


def frame(path, kind):
    if kind == "Parquet":
        return path
    relation = duckdb.sql(f"FROM '{path}'")
    return {"pandas": relation.df, "Polars": relation.pl, "Arrow": relation.to_arrow_table}[kind]()


def analyze(spec, tables=None, metric=0, **options):
    return [e.effect for e in undilute.analyze(spec, tables, **options).effects if e.headline][metric]


def tea(metrics, rows):
    import tea_tasting as tt

    experiment = tt.Experiment({name: tt.Mean(*columns) for name, columns in metrics.items()})
    result = experiment.analyze(rows, control=0, all_variants=True)[0, 1]
    return next(iter(result.values())).effect_size


def table(who, folder, users, kind, arms=2, metrics=data.METRICS, **options):
    path = data.table(folder, users, arms, metrics)
    rows, names = frame(path, kind), {f"y{m}": (f"y{m}", f"x{m}") for m in range(metrics)}
    if who == "undilute":
        metrics = {y: {"mean": y, "covariates": [x]} for y, x in names.values()}
        spec = {
            "assignments": {"table": path if kind == "Parquet" else "rows", "variant": "variant"},
            "metrics": metrics,
        }
        return lambda: analyze(spec, {} if kind == "Parquet" else {"rows": rows}, **options)
    if who == "scan":
        connection = duckdb.connect()
        connection.register("rows", connection.read_parquet(path) if kind == "Parquet" else rows)
        return lambda: connection.sql("SELECT SUM(COLUMNS(*)) FROM rows").fetchall() and None
    import polars

    return lambda: tea(names, polars.scan_parquet(path) if kind == "Parquet" else rows)


def cold(who, folder, users):
    path = data.table(folder, users)
    metrics = "".join(f'[metrics.y{m}]\nmean = "y{m}"\ncovariates = ["x{m}"]\n' for m in range(data.METRICS))
    (folder / "cold.toml").write_text(f'[assignments]\ntable = "{path}"\nvariant = "variant"\n{metrics}')
    arguments = {
        "undilute": ["-m", "undilute", "analyze", str(folder / "cold.toml")],
        "tea-tasting": ["-c", PEER_SCRIPT.format(path=path)],
        "scan": ["-c", f"import duckdb; duckdb.sql(\"SELECT SUM(COLUMNS(*)) FROM '{path}'\").fetchall()"],
    }
    command, source = (
        [sys.executable, *arguments[who]],
        {"PYTHONPATH": str(Path(undilute.__file__).parents[1])},
    )
    return lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | source) and None


def by_duckdb(assignments, events):
    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    return connection.sql(f"""
        SELECT variant, COALESCE(COLUMNS('revenue|events'), 0) FROM '{assignments}' LEFT JOIN (
          SELECT user_id,
            SUM(amount) FILTER (happened_at >= assigned_at) AS revenue,
            COUNT(*) FILTER (happened_at >= assigned_at) AS events,
            SUM(amount) FILTER (happened_at < assigned_at) AS revenue0,
            COUNT(*) FILTER (happened_at < assigned_at) AS events0
          FROM '{events}' JOIN '{assignments}' USING (user_id)
          WHERE happened_at >= assigned_at - INTERVAL 14 DAY AND happened_at < '2026-02-15' GROUP BY user_id
        ) USING (user_id)""").pl()  # fmt: skip


def by_polars(assignments, events):
    import polars as pl

    users, at, since = pl.scan_parquet(assignments), pl.col("happened_at"), pl.col("assigned_at")
    live, amount = at >= since, pl.col("amount")
    totals = (
        pl.scan_parquet(events)
        .join(users.select("user_id", "assigned_at"), on="user_id")
        .filter(at >= since - pl.duration(days=14), at < pl.datetime(2026, 2, 15))
        .select(
            "user_id",
            revenue=amount * live,
            events=live.cast(pl.Int32),
            revenue0=amount * ~live,
            events0=(~live).cast(pl.Int32),
        )
        .group_by("user_id")
        .sum()
    )
    return (
        users.select("user_id", "variant")
        .join(totals, on="user_id", how="left")
        .fill_null(0)
        .collect(engine="streaming")
    )


def events(who, folder, users, rows, text_ids, skewed=False):
    """Two metrics with history. The peers compute CUPED; the product computes that and its headline."""
    paths = data.logs(folder, users, rows, text_ids, skewed=skewed)
    if who == "undilute":
        return lambda: undilute.analyze(data.spec(*paths)).effects[1].effect
    if who == "scan":
        return lambda: (
            duckdb.sql(f"SELECT BIT_XOR(HASH(COLUMNS('user_id|_at|amount'))) FROM '{paths[1]}'").fetchall()
            and None
        )
    by_hand = by_duckdb if who.startswith("DuckDB") else by_polars
    return lambda: tea({name: (name, f"{name}0") for name in ("revenue", "events")}, by_hand(*paths))


def triggered_by_duckdb(assignments, events):
    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    return connection.sql(f"""
        WITH sessions AS MATERIALIZED (
          SELECT user_id, MIN(happened_at) AS began, MAX(happened_at) AS ended, BOOL_OR(eligible) AS fired,
            SUM(amount) AS amount, COUNT(*) AS n
          FROM '{events}' JOIN '{assignments}' USING (user_id)
          WHERE happened_at >= assigned_at AND happened_at < '2026-02-15' GROUP BY user_id, session_id
        ), firsts AS (SELECT user_id, MIN(began) AS first FROM sessions WHERE fired GROUP BY user_id)
        SELECT variant, COALESCE(COLUMNS('revenue|events'), 0) FROM '{assignments}' LEFT JOIN (
          SELECT user_id, SUM(amount) AS revenue, SUM(n)::DOUBLE AS events,
            SUM(amount) FILTER (first IS NULL OR ended < first) AS revenue0,
            (SUM(n) FILTER (first IS NULL OR ended < first))::DOUBLE AS events0
          FROM sessions LEFT JOIN firsts USING (user_id) GROUP BY user_id
        ) USING (user_id)""").pl()  # fmt: skip


def triggered_by_polars(assignments, events):
    import polars as pl

    users, at = pl.scan_parquet(assignments), pl.col("happened_at")
    sessions = (
        pl.scan_parquet(events)
        .join(users.select("user_id", "assigned_at"), on="user_id")
        .filter(at >= pl.col("assigned_at"), at < pl.datetime(2026, 2, 15))
        .group_by("user_id", "session_id")
        .agg(pl.sum("amount"), n=pl.len(), began=at.min(), ended=at.max(), fired=pl.any("eligible"))
        .collect(engine="streaming")
        .lazy()
    )
    firsts = sessions.filter("fired").group_by("user_id").agg(first=pl.min("began"))
    before, amount, n = (pl.col("ended") < pl.col("first")).fill_null(True), pl.col("amount"), pl.col("n")
    parts = {"revenue": amount, "events": n, "revenue0": amount * before, "events0": n * before}
    totals = sessions.join(firsts, on="user_id", how="left").select("user_id", **parts).group_by("user_id")
    joined = users.select("user_id", "variant").join(totals.sum(), on="user_id", how="left")
    return joined.fill_null(0).cast(dict.fromkeys(parts, pl.Float64)).collect(engine="streaming")


def triggered(who, folder, users, rows):
    """Totals split at each user's first triggered session. The peers adjust by the part before it.

    The product's headline has more covariates, so the answer to compare is the plain difference.
    """
    paths = data.logs(folder, users, rows)
    if who == "undilute":
        spec = data.spec(*paths) | {"trigger": {"events": "log", "when": "eligible"}}
        spec["events"]["log"]["session"], spec["window"] = "session_id", spec["window"] | {"history": None}
        return lambda: undilute.analyze(spec).effects[0].effect
    by_hand = triggered_by_duckdb if who == "DuckDB" else triggered_by_polars
    metrics = {"plain": ("revenue",)} | {name: (name, f"{name}0") for name in ("revenue", "events")}
    return lambda: tea(metrics, by_hand(*paths))


KINDS = {
    "sum": {"sum": "amount"},
    "24 hours": {"any": "clicked", "follow": "24h"},
    "retention": {"any": "true", "after": "7d", "follow": "8d"},
    "distinct": {"distinct": "CAST(happened_at AS DATE)"},
    "at_least": {"count": "*", "at_least": 2},
    "funnel": {"funnel": ["clicked", "amount > 10", "eligible"]},
    "quantile of rows": {"quantile": ["amount", 0.95]},
    "quantile of units": {"sum": "amount", "quantile": 0.5},
}


def kind(name, folder, users, rows):
    """One metric with history. `ratio_of` comes with the two that it is made of."""
    metrics = {key: {"events": "log"} | own for key, own in KINDS.items() if key == name}
    spec = data.spec(*data.logs(folder, users, rows))
    metrics = metrics or spec["metrics"] | {name: {"ratio_of": list(spec["metrics"])}}
    return lambda: analyze(spec | {"metrics": metrics})


def quantile(who, folder, users, rows):
    """The p95 of a log's rows for us, and of only one value per user for the bootstrap."""
    if who == "undilute":
        run = kind("quantile of rows", folder, users, rows)
        return lambda: run() and None
    import tea_tasting as tt

    values = frame(data.table(folder, users), "Polars").select("variant", "y0")
    return lambda: tt.Experiment(y0=tt.Quantile("y0", 0.95, batch=20)).analyze(values) and None


def small_job(_, folder):
    """600 users with a trigger, segments, days and all methods."""
    spec = data.spec(*data.logs(folder, 600, 18_000), strata="auto")
    spec["events"]["log"]["session"], spec["trigger"] = "session_id", {"events": "log", "when": "eligible"}
    spec["assignments"] = spec["assignments"] | {"table": None}
    spec["assignments"]["query"] = (
        f"SELECT *, country[-1] < '4' AS region FROM '{data.logs(folder, 600, 18_000)[0]}'"
    )
    spec["analysis"] = {"daily": True, "segments": ["region"], "methods": "all", "primary": "revenue"}
    return lambda: analyze(spec)


def growing(name, folder, size, **options):
    """A job with this many metrics, label covariates, days or files."""
    if name == "metrics of a table":
        return table("undilute", folder, 1_000_000, "Parquet", metrics=size, **options)
    if name == "label covariates":
        metric = {"mean": "y", "covariates": [f"label{one}" for one in range(size)]}
        assignments = {"table": data.labelled(folder, 100_000, size), "variant": "variant"}
        return lambda: analyze({"assignments": assignments, "metrics": {"y": metric}})
    paths = data.logs(folder, 1_000_000, 5_000_000, days=size if name == "days" else 28)
    spec = data.spec(paths[0], data.in_files(paths[1], size) if name == "files" else paths[1])
    if name == "days":
        spec |= {"window": {"start": "2026-01-18"}, "analysis": {"daily": True}}
        spec["assignments"].pop("time")
    if name == "metrics of events":
        spec["metrics"] = {f"m{m}": {"events": "log", "sum": f"amount + {m}"} for m in range(size)}
    return lambda: analyze(spec, **options)


def splits(who, folder, users, count):
    rows = frame(data.table(folder, users), "Polars").select("x0", "y0")
    if who == "undilute":
        spec = {"assignments": {"table": "rows"}, "metrics": {"y0": {"mean": "y0", "covariates": ["x0"]}}}
        return lambda: undilute.calibrate(spec, {"rows": rows}, count) and None
    import tea_tasting as tt

    return lambda: tt.Experiment(y0=tt.Mean("y0", "x0")).simulate(rows, count, rng=0) and None


def feature(name, folder, users, rows, kind="Parquet", text_ids=False, **options):
    paths = data.logs(folder, users, rows, text_ids)
    paths = [data.as_csv(path) for path in paths] if kind == "CSV" else paths
    tables = {} if kind in ("Parquet", "CSV") else {path: frame(path, kind) for path in paths}
    plain, trigger = data.spec(*paths), {"trigger": {"events": "log", "when": "eligible"}}
    sessions = {"events": {"log": plain["events"]["log"] | {"session": "session_id"}}}
    specs = {
        "plain": plain,
        "trigger": plain | trigger,
        "trigger with sessions": plain | trigger | sessions,
        "session scope": plain | sessions | {"trigger": trigger["trigger"] | {"scope": "session"}},
        "strata": data.spec(*paths, strata="auto"),
        "cap": data.spec(*paths, cap=0.999),
        "tail-aware intervals": data.spec(*paths, sum="pow(amount, 4)"),
        "trigger and strata": data.spec(*paths, strata="auto") | trigger,
        "50 segments": plain | {"analysis": {"segments": ["country"]}},
        "14 days": plain | {"analysis": {"daily": True}},
    }
    if name == "calibrate":
        return lambda: undilute.calibrate(plain, tables) and None
    if name == "plan":
        return lambda: undilute.plan(plain | {"window": {"history": "14d"}}, tables, "2%") and None
    return lambda: analyze(specs[name], tables, **options)


def month(name, folder, users, rows):
    """An experiment of 30 days, without history, since the log holds no more."""
    plain = data.spec(*data.logs(folder, users, rows, days=30)) | {"window": {"start": "2026-01-18"}}
    plain["assignments"].pop("time")
    analysis = {"plain": {}, "30 days and 50 segments": {"daily": True, "segments": ["country"]}}[name]
    return lambda: analyze(plain | {"analysis": analysis})


def compare(_, folder, rows):
    paths = data.interleaving(folder, rows)
    return lambda: undilute.compare(*paths, "bought", "old", "prediction").effects[0].effect


def tail_check(name, folder, users):
    """The product with and without the sums and tests that watch the tail."""
    if name == "without":
        from undilute.estimation import summary
        from undilute.units import layout

        layout.Layout.largest_square = lambda *_: layout.NOTHING
        summary.Tails = lambda *_: None
    return table("undilute", folder, users, "Parquet")


def serving(name, _, length, calls):
    import random

    from undilute.interleaving import interleave

    rng = np.random.default_rng(0)
    old, new = (rng.choice(2 * length, length, replace=False).tolist() for _ in range(2))
    if name == "random.sample":
        return lambda: [random.sample(old + new, length) for _ in range(calls)] and None
    return lambda: (
        [interleave({"old": old, "new": new}, name, f"test-7:{user}") for user in range(calls)] and None
    )
