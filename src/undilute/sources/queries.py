"""The files that a user's DuckDB query names, and what it does with their columns."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

lazy import sqlglot
lazy from sqlglot import exp

from undilute.engines.dialect import Dialect
from undilute.output import expanded
from undilute.sources import locations
from undilute.sources.expressions import is_used_as_text
from undilute.sources.tables import Needs, Role, Table

_SQL = Dialect()
# SQLGlot's names for what gives back one of the values of its first argument.
_PICK_FIRST = {
    "paren",
    "nullif",
    "min",
    "max",
    "anyvalue",
    "first",
    "last",
    "argmin",
    "argmax",
    "order",
    "filter",
}
_PICK_FIRST |= {"window", "ignorenulls", "firstvalue", "lastvalue", "lag", "lead"}
_TABLE_READERS = ("delta_", "iceberg_", "glob")  # which take a folder as it is


def named_files(query: str, folder: Path) -> list[str]:
    """Every file that the query may read. DuckDB looks in the working folder too."""
    words = re.findall(r"""'([^']*)'|"([^"]*)"|(\w+(?:\.\w+)+)""", query)
    names = {name for word in words if re.search(r"\w|^\*", name := "".join(word))}  # '/' is not meant as one
    return [path for name in names for root in {folder, Path()} for path in locations.find(name, root)]


def parsed(query: str) -> exp.Expr | None:
    """None if SQLGlot cannot follow it. DuckDB may still, and words the error better if not."""
    try:
        return sqlglot.parse_one(query, "duckdb")
    except sqlglot.errors.SqlglotError, RecursionError, ValueError, IndexError, AttributeError, TypeError:
        return None


def with_own_reading(query: str, tree: exp.Expr, folder: Path, read: Callable[[str], str]) -> str:
    """`FROM 'file'` becomes what `read` makes of it, and `read_csv('file')` the file beside the spec.

    DuckDB's own reading guesses from a sample: it would round a late 0.4, and take 03/04 as it pleases.
    """
    changes = []
    for table in tree.find_all(exp.Table):
        if isinstance(table.this, exp.Identifier):
            name = ".".join(part.name for part in table.parts)
            if "." in name and locations.find(name, folder):
                alias = _SQL.quote(Path(name).name.partition(".")[0] or "file")
                sql = read(name) + ("" if table.alias else f" AS {alias}")
                changes.append((table.parts[0].meta["start"], table.parts[-1].meta["end"], sql))
        for path in _paths(table.this):
            if locations.find(path.name, folder):
                if not table.this.name.lower().startswith(_TABLE_READERS):
                    locations.of_source(path.name, folder)
                sql = _SQL.literal(str(folder / expanded(path.name)))
                changes.append((path.meta["start"], path.meta["end"], sql))
    for start, end, sql in sorted(changes, reverse=True):
        query = query[:start] + sql + query[end + 1 :]
    return query


def _paths(call: exp.Expr | None) -> list[exp.Expr]:
    """The text, or list of texts, that a table function takes first."""
    first = next(call.iter_expressions(), None) if isinstance(call, exp.Func) else None
    given = first.expressions if isinstance(first, exp.Array) else [first] if first else []
    return [one for one in given if one.is_string]


def needs_of(tree: exp.Expr, table: Table, ids: list[str]) -> Needs:
    """A column that the query only passes on stays text, since the spec may use it as a label."""
    needs = Needs(lenient=True)
    uses = [(name, "ids") for name in ids] + [*_id_sources(tree, ids), *_uses(tree)]
    aliases = [one for one in tree.find_all(exp.Alias) if isinstance(one.this, exp.Column)]
    roles: dict[str, set[str]] = {}
    for name, role in uses:
        for column in filter(None, map(table.lookup, _earlier_names(aliases, name))):
            roles.setdefault(column, set()).add(role)
    if tree.find(exp.Columns) or any(
        not isinstance(one.parent, exp.Count) for one in tree.find_all(exp.Star)
    ):
        roles = {column: set() for column in table.columns} | roles
    hidden = any(map(_is_by_position, tree.walk()))
    for column, own in roles.items():
        if own or hidden:
            needs.add([(column, _reading(own, hidden))])
        else:
            needs.spare.add(column)
    return needs


def _reading(uses: set[str], hidden: bool) -> Role:
    """An id is never read as a number that could respell it, whatever else the query does with it."""
    if "mixed ids" in uses or ("text" in uses and "values" not in uses):
        return "text"
    if "ids" in uses:
        return "label"
    return "value" if hidden or uses & {"values", "keys"} else "text"


def _id_sources(tree: exp.Expr, ids: list[str]) -> Iterator[tuple[str, str]]:
    """The columns whose values end up as ids. Alternatives must all be text, to fit together."""
    names, seen = {name.casefold() for name in ids}, set[str]()
    while fresh := names - seen:
        seen |= fresh
        for outputs in _outputs(tree):
            if outputs[0].alias_or_name.casefold() in fresh:
                values = [value for output in outputs for value in _alternatives(output.unalias())]
                columns = [value.name for value in values if isinstance(value, exp.Column)]
                as_text = len(set(columns)) > 1 and not any(value.is_number for value in values)
                yield from ((name, "mixed ids" if as_text else "ids") for name in columns)
                names |= {name.casefold() for name in columns}


def _outputs(tree: exp.Expr) -> Iterator[tuple[exp.Expr, ...]]:
    """Each column that a SELECT gives, with those that a union stacks under it."""

    def branches(query: Any) -> list[Any]:
        inner = query.unnest()
        return (
            branches(inner.left) + branches(inner.right) if isinstance(inner, exp.SetOperation) else [inner]
        )

    for query in tree.find_all(exp.Select, exp.SetOperation):
        yield from zip(*(one.expressions for one in branches(query)), strict=False)


def _alternatives(node: exp.Expr) -> list[exp.Expr]:
    """What the value may be, through functions that pick one of their arguments."""
    if isinstance(node, exp.Case):
        picked = [*node.args["ifs"], node.args.get("default")]
    elif isinstance(node, exp.If):
        picked = [node.args.get("true"), node.args.get("false")]
    elif node.key in ("coalesce", "greatest", "least"):
        picked = list(node.iter_expressions())
    else:
        picked = [node.this] if node.key in _PICK_FIRST else []
    return [value for one in picked if one for value in _alternatives(one)] if picked else [node]


def _is_by_position(node: exp.Expr) -> bool:
    """As in ORDER BY 2, t(a, b) or a union, where no name says which column is meant."""
    if isinstance(node, exp.Ordered):
        return not node.find(exp.Column)
    if isinstance(node, exp.SetOperation):  # but rows that are only stacked, last of all, meet nothing
        is_last = node.parent is None or isinstance(node.parent, exp.Union)
        return not (isinstance(node, exp.Union) and is_last) or bool(node.args.get("distinct"))
    if isinstance(node, exp.Join):
        return node.method == "NATURAL"
    return isinstance(node, exp.Columns | exp.Pivot) or (
        isinstance(node, exp.TableAlias) and bool(node.columns)
    )


def _earlier_names(aliases: list[exp.Alias], name: str) -> set[str]:
    """A name, and those that aliases made it from."""
    names = {name.casefold()}
    while more := {one.this.name.casefold() for one in aliases if one.alias.casefold() in names} - names:
        names |= more
    return names


def _uses(tree: exp.Expr) -> Iterator[tuple[str, str]]:
    for node in tree.find_all(exp.Column):
        yield node.name, _role(node)
        yield from ((part.name, "passed") for part in node.parts[:-1])  # in a.b, a may be a struct
    for join in tree.find_all(exp.Join):
        yield from ((key.name, "keys") for key in join.args.get("using") or [])


def _role(node: exp.Expr) -> str:
    """Used as text, passed on, matched with another column or NULL, or computed with."""
    parent = node.parent.parent if isinstance(node.parent, exp.Alias) else node.parent
    if is_used_as_text(node):
        return "text"
    if isinstance(parent, exp.Select) and isinstance(parent.parent, exp.Subquery):
        return "passed" if isinstance(parent.parent.parent, exp.From | exp.Join) else "keys"
    if isinstance(parent, exp.Select | exp.Group | exp.Window):
        return "passed"
    is_key = isinstance(parent, exp.EQ | exp.In | exp.Is | exp.Count | exp.Distinct) and all(
        isinstance(one, exp.Column | exp.Subquery | exp.Null) for one in parent.iter_expressions()
    )
    return "keys" if is_key else "values"
