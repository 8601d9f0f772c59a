"""Seeded logs, and short ways to ask questions of a result."""

import numpy as np
import pandas as pd
import pytest

import undilute
from undilute.interleaving import interleave
lazy from undilute.units.kernel.run import Kernel

START = pd.Timestamp("2026-02-01")
DAY = pd.Timedelta(days=1)
METRICS = {
    "sum": {"events": "e", "sum": "amount"},
    "count": {"events": "e", "count": "*", "where": "kind = 'a'"},
    "any": {"events": "e", "any": "amount > 9", "where": "clicked"},
    "mean": {"events": "e", "mean": "amount"},
    "ratio": {"events": "e", "ratio": ["clicked", "amount"]},
    "sessions": {"events": "e", "per": "session", "mean": "max(clicked)", "where": "kind = 'a'"},
}
STEPS = ["kind = 'a'", "clicked", {"events": "o", "where": "amount > 7"}]
FURTHER = {
    "distinct": {"events": "e", "distinct": 'CAST("at" AS DATE)', "where": "clicked"},
    "amounts": {"events": "e", "distinct": "amount"},
    "at_least": {"events": "e", "sum": "amount", "at_least": 40},
    "large": {"events": "e", "mean": "amount", "at_least": 8},
    "funnel": {"events": "e", "funnel": STEPS},
    "orders": {"events": "o", "sum": "amount"},
    "ratio_of": {"ratio_of": ["orders", "at_least"]},
    "first_day": {"events": "e", "any": "clicked", "follow": "24h"},
    "retained": {"events": "e", "any": "true", "after": "7d", "follow": "9d"},
}
QUANTILES = {
    "rows": {"events": "e", "quantile": ["amount + session / 1e5", 0.9], "where": "kind = 'a'"},
    "units": {"events": "e", "sum": "amount", "quantile": 0.5},
    "means": {"events": "e", "mean": "amount", "quantile": 0.25},
    "tied": {"events": "e", "count": "*", "quantile": 0.5},
}


def with_orders(tables):
    """A second source, whose times often equal the first's. Both are out of order."""
    events = tables["e"].assign(at=tables["e"]["at"].dt.floor("min") + pd.Timedelta(seconds=1))
    orders = events[["user", "at", "amount"]].sample(frac=0.2, random_state=1)
    return tables | {"e": events.sample(frac=1, random_state=0), "o": orders}


def two_sources(metrics, **sections):
    spec = spec_of(metrics, **sections)
    return spec | {"events": spec["events"] | {"o": {"table": "o", "time": "at"}}}


def logs(seed=0, users=900, variants=("control", "treatment"), rate=8):
    """Units enter over five days. Events run from ten days before the start to fourteen after, with NULLs."""
    rng = np.random.default_rng(seed)
    assignments = pd.DataFrame({
        "user": np.arange(users),
        "variant": rng.choice(variants, users),
        "at": START + pd.to_timedelta(rng.integers(0, 5 * 86_400, users), "s"),
        "age": rng.normal(40, 10, users),
        "country": rng.choice(["de", "jp", "NA"], users),
    })  # fmt: skip
    user = np.repeat(np.arange(users + 20), rng.poisson(rng.gamma(8, rate / 8, users + 20)))
    began = rng.integers(-10 * 86_400, 14 * 86_400, len(user))
    session = np.repeat(np.arange(len(user)), rng.integers(1, 4, len(user)))
    level = rng.normal(8, 1, users + 20)[user[session]]
    events = pd.DataFrame({
        "user": user[session],
        "session": session % 1000,
        "at": START + pd.to_timedelta(began[session] + rng.integers(0, 600, len(session)), "s"),
        "amount": np.where(rng.random(len(session)) < 0.1, np.nan, np.round(rng.normal(level, 1), 2)),
        "clicked": rng.random(len(session)) < 0.4,
        "kind": rng.choice(["a", "b"], len(session)),
        "fired": rng.random(len(session)) < 0.06,
    })  # fmt: skip
    return {"a": assignments, "e": events}


def spec_of(metrics=METRICS, **sections):
    return {
        "assignments": {"table": "a", "unit": "user", "variant": "variant", "time": "at"},
        "window": {"start": "2026-02-01", "end": "2026-02-13"},
        "events": {"e": {"table": "e", "time": "at", "session": "session"}},
        "metrics": metrics,
    } | sections


def with_history(spec):
    return spec | {"window": spec["window"] | {"history": "8d"}}


def flat(columns, metric=None, assignments=None, **sections):
    """Analyse one table, by default the mean of `y` by `v`."""
    spec = {
        "assignments": {"table": "t", "variant": "v"} | (assignments or {}),
        "metrics": {"y": metric or {"mean": "y"}},
    }
    return undilute.analyze(
        spec | sections, {"t": pd.DataFrame(columns) if isinstance(columns, dict) else columns}
    )


def arms(units, share=0.5, seed=0):
    return np.where(np.random.default_rng([seed, 9]).random(units) < share, "treatment", "control")


def row(result, method="adjusted", metric=None, variant=None, segment=None):
    [found] = [
        effect
        for effect in result.effects
        if (effect.method, effect.segment) == (method, segment)
        and metric in (None, effect.metric)
        and variant in (None, effect.variant)
    ]
    return found


def codes(result, severity=None):
    return {finding.code for finding in result.findings if severity in (None, finding.severity)}


def message(result, code):
    return next(finding.message for finding in result.findings if finding.code == code)


def assert_same(one, other, rel=1e-8):
    """The same plain data, with numbers equal to within `rel`."""
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        one, other = list(one.items()), [(key, other[key]) for key in one]
    if isinstance(one, list | tuple):
        assert len(one) == len(other), (one, other)
        for left, right in zip(one, other, strict=True):
            try:
                assert_same(left, right, rel)
            except AssertionError as error:
                raise AssertionError(f"{error}\nin {str(left)[:200]}") from None
    else:
        assert one == (pytest.approx(other, rel=rel, abs=1e-11) if isinstance(other, float) else other), (
            one,
            other,
        )


def assert_same_effects(one, other, rel=1e-8):
    assert one.effects
    assert_same(one.to_dict()["effects"], other.to_dict()["effects"], rel)


def interleaved(users=1_500, method="cbi", rankers=("old", "new"), requests=1, rotate=0, seed=0):
    """A log, its outcomes, and the true difference. Showing an item from 10 up raises its chance by 0.2."""
    rng, log, outcomes, gains = np.random.default_rng(seed), [], [], []
    for user in range(users):
        liking, luck, seen = rng.beta(1, 2) * rng.random(100) ** 2, rng.random(100), set()
        offered = {name: set() for name in rankers}
        for request in range(requests):
            first = user % 3 + rotate * request
            lists = {
                name: list(range(first + 4 * place, first + 4 * place + 6))
                for place, name in enumerate(rankers)
            }
            mixed = interleave(lists, method, f"{seed}:{user}")
            log += mixed.records(user, request, START + request * DAY, dict(enumerate(liking)))
            seen |= set(mixed.items)
            offered = {name: offered[name] | set(items) for name, items in lists.items()}
        bought = [
            item for item in range(100) if luck[item] < liking[item] + 0.2 * (item >= 10 and item in seen)
        ]
        outcomes += [{"unit": user, "item": item, "bought": True, "time": START + 9 * DAY} for item in bought]
        caused = [
            sum(min(0.2, 1 - liking[item]) for item in offered[name] if item >= 10) / 6 for name in rankers
        ]
        gains.append(caused[-1] - caused[0])
    return pd.DataFrame(log), pd.DataFrame(outcomes), float(np.mean(gains))


def at(days):
    return START + pd.to_timedelta(np.round(np.asarray(days) * 86_400), "s")


def decision(result):
    return result.verdicts[0].decision


def use_kernel(monkeypatch):
    """Small tables go the way of large ones, in many blocks. It returns the kernels that finish."""
    monkeypatch.setattr("undilute.engines.duck.LARGE", 0)
    monkeypatch.setattr("undilute.units.arrays.reading.SMALL", 0)
    monkeypatch.setattr("undilute.units.arrays.stores._MOST_ROWS", 2_500)
    finished, table = [], Kernel.table
    monkeypatch.setattr(Kernel, "table", lambda self, *sizes: finished.append(self) or table(self, *sizes))
    return finished
