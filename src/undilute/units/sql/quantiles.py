"""Exact quantiles of a stage's column `v`, within groups."""

from itertools import batched

import numpy as np

from undilute.engines.base import Engine
from undilute.engines.sql import Stage, grouped, nested, same, select
from undilute.stats.moments import Array
from undilute.units.table import ByGroup

_GROUPS_AT_ONCE = 8  # each is asked for all their levels


def exact(engine: Engine, values: Stage, keys: list[str], levels: ByGroup) -> ByGroup:
    """A group with no value is left out."""
    if not engine.dialect.has_quantiles:
        return _by_rank(engine, values, keys, levels)
    found: ByGroup = {}
    for some in batched(levels, _GROUPS_AT_ONCE, strict=False):
        every = np.unique(np.concatenate([levels[key] for key in some]))
        among = " OR ".join(_is_group(keys, key) for key in some)
        rows = f"{values} WHERE v IS NOT NULL AND ({among})"
        columns = {"found": engine.dialect.quantiles("v", every.tolist()), "size": "COUNT(*)"}
        for *key, own, size in engine.fetch(grouped(same(*keys), columns, rows), values):
            if size:
                found[tuple(key)] = np.array(own, float)[every.searchsorted(levels[tuple(key)])]
    return found


def _is_group(keys: list[str], key: tuple[int, ...]) -> str:
    return " AND ".join(f"{name} = {value}" for name, value in zip(keys, key, strict=True)) or "TRUE"


def _by_rank(engine: Engine, values: Stage, keys: list[str], levels: ByGroup) -> ByGroup:
    """Where the engine's own are approximate, fetch the two values on either side of each level."""
    present = f"{values} WHERE v IS NOT NULL"
    counts = engine.fetch(grouped(same(*keys), {"size": "COUNT(*)"}, present), values)
    sizes = {tuple(map(int, key)): size for *key, size in counts}
    places = {key: np.asarray(own) * (sizes[key] - 1) for key, own in levels.items() if sizes.get(key)}
    if not places:
        return {}
    groups = f"PARTITION BY {', '.join(map(engine.dialect.partition, keys))} " if keys else ""
    ranked = select(same(*keys, "v") | {"place": f"row_number() OVER ({groups}ORDER BY v) - 1"}, present)
    wanted = (f"{_is_group(keys, key)} AND place IN ({_around(own)})" for key, own in places.items())
    found = engine.fetch(f"SELECT * FROM {nested(ranked, 'ranked')} WHERE {' OR '.join(wanted)}", values)
    known = {(*map(int, key), place): value for *key, value, place in found}
    return {key: _between(known, key, own) for key, own in places.items()}


def _around(places: Array) -> str:
    return ", ".join(map(str, np.union1d(np.floor(places), np.ceil(places)).astype(int)))


def _between(known: dict[tuple[int, ...], float], key: tuple[int, ...], places: Array) -> Array:
    low, high = (np.array([known[*key, int(one)] for one in end(places)]) for end in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(low == high, low, low + (high - low) * (places % 1)))
