"""The files that a user's DuckDB query names, and what it does with their columns."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from undilute.engines import locations
from undilute.output import expanded
from undilute.sql.dialect import Dialect
from undilute.sql.expressions import is_used_as_text
from undilute.sql.table import Needs, Table

if TYPE_CHECKING:
    from sqlglot import exp

_SQL = Dialect()


def named_files(query: str, folder: Path) -> list[str]:
    """Every file that the query may read. DuckDB looks in the working folder too."""
    words = re.findall(r"""'([^']*)'|"([^"]*)"|(\w+(?:\.\w+)+)""", query)
    names = {name for word in words if re.search(r"\w|^\*", name := "".join(word))}  # '/' is not meant as one
    return [path for name in names for root in {folder, Path()} for path in locations.find(name, root)]


def parsed(query: str) -> "exp.Expr | None":
    """None if SQLGlot cannot follow it. DuckDB may still, and words the error better if not."""
    import sqlglot

    try:
        return sqlglot.parse_one(query, "duckdb")
    except (sqlglot.errors.SqlglotError, RecursionError, ValueError, IndexError, AttributeError, TypeError):
        return None


def with_own_reading(query: str, tree: "exp.Expr", folder: Path, read: Callable[[str], str]) -> str:
    """`FROM 'file'` becomes what `read` makes of it, and `read_csv('file')` the file beside the spec.

    DuckDB's own reading guesses from a sample: it would round a late 0.4, and take 03/04 as it pleases.
    """
    from sqlglot import exp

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
                sql = _SQL.literal(str(folder / expanded(path.name)))
                changes.append((path.meta["start"], path.meta["end"], sql))
    for start, end, sql in sorted(changes, reverse=True):
        query = query[:start] + sql + query[end + 1 :]
    return query


def _paths(call: "exp.Expr | None") -> "list[exp.Expr]":
    """The text, or list of texts, that a table function takes first."""
    from sqlglot import exp

    first = next(call.iter_expressions(), None) if isinstance(call, exp.Func) else None
    given = first.expressions if isinstance(first, exp.Array) else [first] if first else []
    return [one for one in given if one.is_string]


def needs_of(tree: "exp.Expr", table: Table) -> Needs:
    """A column that the query only passes on stays text, since the spec may use it as an id or a label."""
    from sqlglot import exp

    if tree.find(exp.Columns, exp.Pivot) or any(map(_is_by_position, tree.walk())):
        return Needs(values=set(table.columns), lenient=True)
    needs = Needs(lenient=True)
    if any(not isinstance(star.parent, exp.Count) for star in tree.find_all(exp.Star)):
        needs.spare = set(table.columns)
    for name, role in _uses(tree):
        if column := table.lookup(name):
            getattr(needs, role).add(column)
    needs.labels -= needs.values | needs.kept
    return needs


def _is_by_position(node: "exp.Expr") -> bool:
    """As in ORDER BY 2 or t(a, b), where no name says which column is meant."""
    from sqlglot import exp

    if isinstance(node, exp.Ordered):
        return not node.find(exp.Column)
    return isinstance(node, exp.TableAlias) and bool(node.columns)


def _uses(tree: "exp.Expr") -> Iterator[tuple[str, str]]:
    """Each column's name with its role in `Needs`, under every name that it had before an alias too."""
    from sqlglot import exp

    renamed = [
        (one.alias, one.this.name) for one in tree.find_all(exp.Alias) if isinstance(one.this, exp.Column)
    ]
    for node in tree.find_all(exp.Column):
        names = {node.name.casefold()}
        for _ in renamed:
            names |= {old.casefold() for new, old in renamed if new.casefold() in names}
        yield from ((name, _role(node)) for name in names)
        yield from ((part.name, "spare") for part in node.parts[:-1])  # in a.b, a may be a struct
    for join in tree.find_all(exp.Join):
        yield from ((key.name, "labels") for key in join.args.get("using") or [])


def _role(node: "exp.Expr") -> str:
    from sqlglot import exp

    parent = node.parent
    if is_used_as_text(node):
        return "kept"
    if isinstance(parent, exp.Alias):
        parent = parent.parent
    if isinstance(parent, exp.Select):
        user = parent.parent and parent.parent.parent  # of a subquery, whose value it may compute with
        return (
            "labels" if isinstance(user, exp.In) else "values" if isinstance(user, exp.Condition) else "spare"
        )
    is_key = isinstance(parent, exp.EQ | exp.In) and all(
        isinstance(one, exp.Column | exp.Subquery) for one in parent.iter_expressions()
    )
    is_tested = isinstance(parent, exp.Is) and parent.expression == exp.null()
    return "labels" if is_key or is_tested or isinstance(parent, exp.Group | exp.Window) else "values"
