"""JSON. Scalars are read as text, so that ids and dates follow the same rules as in a CSV."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from undilute.engines.base import Engine
from undilute.engines.dialect import Dialect
from undilute.errors import UndiluteError
from undilute.sources.arguments import path_sql, struct, unshadowed

_SQL = Dialect()


class JsonScan(NamedTuple):
    sql: str
    unclear: set[
        str
    ]  # in lower case, the keys that come in several letter cases, which SQL cannot tell apart


def scan(engine: Engine, path: str) -> JsonScan:
    """A nested scalar gets a column of its own, named like properties.plan."""
    objects = f"read_json_objects({path_sql(path)}, format = 'auto', hive_partitioning = false)"
    [(structure,)] = engine.fetch(f"SELECT json_group_structure(json) FROM {objects}")
    shape = json.loads(structure or "null")
    if not (isinstance(shape, dict) and shape):
        raise UndiluteError(f"{path} must hold JSON objects: one to a line, or in one list.")
    types = {
        name: _type(one) if isinstance(one, dict | list) else "VARCHAR" for name, one in _once(shape).items()
    }
    options = f"format = 'auto', records = true, columns = {struct(types)}{unshadowed(path, types)}"
    rows = f"read_json({path_sql(path)}, {options})"
    nested = (".".join(names) for names in _scalars([], shape) if len(names) > 1)
    both = (name.casefold() for name in nested if name in shape)
    fields = [
        f", CAST({'.'.join(map(_SQL.quote, names))} AS VARCHAR) AS {_SQL.quote('.'.join(names))}"
        for names in _scalars([], shape)
        if ".".join(names) not in shape
    ]
    return JsonScan(
        f"(SELECT *{''.join(fields)} FROM {rows})" if fields else rows, {*_unclear("", shape), *both}
    )


def _once(shape: dict[str, Any]) -> dict[str, Any]:
    return dict({name.casefold(): (name, one) for name, one in shape.items() if name}.values())


def _type(shape: Any) -> str:
    """With text for values of mixed type. As JSON, their strings would keep their quotes."""
    if isinstance(shape, list):
        return f"{_type(shape[0])}[]"
    if isinstance(shape, dict) and _once(shape):
        return (
            f"STRUCT({', '.join(f'{_SQL.quote(name)} {_type(one)}' for name, one in _once(shape).items())})"
        )
    if shape == "UBIGINT":
        return "HUGEINT"
    return shape if shape in ("BIGINT", "HUGEINT", "DOUBLE", "BOOLEAN") else "VARCHAR"


def _scalars(names: list[str], shape: Any) -> Iterator[list[str]]:
    if isinstance(shape, dict):
        for name, inner in _once(shape).items():
            yield from _scalars([*names, name], inner)
    elif not isinstance(shape, list):
        yield names


def _unclear(prefix: str, shape: Any) -> Iterator[str]:
    """Each, and all that is inside it. A key in a list makes the whole list unclear."""
    if isinstance(shape, list) and any(_unclear("", shape[0])):
        yield prefix.removesuffix(".")
    if not isinstance(shape, dict):
        return
    spellings = Counter(map(str.casefold, shape))
    for name, inner in shape.items():
        if spellings[name.casefold()] > 1:
            yield prefix + name.casefold()
            yield from (prefix + ".".join(names).casefold() for names in _scalars([name], inner))
        yield from _unclear(f"{prefix}{name.casefold()}.", inner)
