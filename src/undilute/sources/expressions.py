"""Users' SQL. It is checked to be one harmless expression before it goes into a query."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

lazy import sqlglot
lazy from sqlglot import TokenType, exp

from undilute import limits
from undilute.engines.dialect import Dialect
from undilute.errors import UndiluteError
from undilute.sources.tables import NUMERIC, Role, Table

# Functions that act on the server or its files, where an expression should only compute a value.
_SIDE_EFFECTS = re.compile(
    r"pg_.*|lo_.*|dblink.*|set_config|setseed|setval|nextval|write_log|getenv|sleep.*|query_to_xml.*"
    r"|(try_)?reflect|java_method|file|system[$].*"
)

# SQLGlot's names for the functions and operators that tell us a column is text.
_JOIN_TEXT = {"dpipe", "concat", "concatws"}
_TAKE_TEXT = {"lower", "upper", "trim", "like", "ilike", "similarto", "startswith", "endswith", "contains"}
_TAKE_TEXT |= {"left", "right", "substring", "length", "replace", "split", "splitpart", "strtotime"}
_TAKE_TEXT |= {"regexplike", "regexpfullmatch", "regexpextract", "regexpreplace"}
_COMPARE = {"eq", "neq", "nullsafeeq", "nullsafeneq", "in", "coalesce", "nullif"}


@dataclass(frozen=True)
class Expression:
    text: str  # as the user wrote it
    sql: str
    columns: tuple[str, ...]
    uses: tuple[tuple[str, Role], ...] = ()  # each column as the source names it, and how it must be read
    column: str | None = None  # set if the expression is just a column
    aggregate: tuple[str, str] | None = None  # its function and argument, if it is just one of a plain value


def read(
    text: str,
    table: Table,
    dialect: Dialect,
    role: Role = "number",
    *,
    per_session: bool = False,
    where: str = "",
) -> Expression:
    """An expression over a row or, `per_session`, an aggregate over the session's rows that meet `where`.

    `role` is how to read it if it is just a column.
    """
    # The common cases need no parser, and so do not pay for importing one.
    if not per_session and (column := table.lookup(text)) is not None:
        return _bare(text, column, role, table, dialect)
    if re.fullmatch(r"\d{1,15}", text):
        return Expression(text, text, ())
    root = exp.paren(_parse(text, dialect.name))
    uses = _resolve_columns(root, table)
    tree = root.this.pop()
    columns = tuple(dict.fromkeys(table.read_as(*use) for use in uses))
    _check_aggregates(tree, text, per_session)
    if isinstance(tree, exp.Column) and not tree.table:
        return _bare(text, uses[0][0], role, table, dialect)
    sql = text
    if per_session:
        _aggregate_booleans(tree, table, dialect)
    aggregate = _plain_aggregate(tree, table, dialect) if per_session else None
    changed = [_boolean_arithmetic(tree, table), _wide_products(tree, table), per_session]
    if any(changed) or dialect.name != "duckdb" or any(one not in text or "." in one for one in columns):
        sql = _portable(tree, where, dialect).sql(dialect.name, comments=False)
    return Expression(text, f"({sql}\n)" if "--" in sql else f"({sql})", columns, uses, None, aggregate)


def _bare(text: str, column: str, role: Role, table: Table, dialect: Dialect) -> Expression:
    read = table.read_as(column, role)
    return Expression(text, dialect.quote(read), (read,), ((column, role),), read)


def one_statement(text: str, dialect: Dialect) -> str:
    """A user's query, safe to put in brackets: it cannot close them or start another statement."""
    query = text.strip().rstrip(";").rstrip()
    _check_tokens(query, dialect.name)
    return query


def _check_tokens(text: str, dialect: str) -> None:
    try:
        tokens = sqlglot.tokenize(f"({text}", dialect)[1:]  # or a first word like `load` hides the rest
    except sqlglot.errors.SqlglotError:
        raise UndiluteError(f"{text[:80]!r} is not valid SQL: a quote or comment is left open.") from None
    depth = 0
    for token in tokens:
        depth += {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}.get(token.token_type, 0)
        limits.at_most(limits.BRACKETS, depth, "levels of brackets")
        if token.token_type == TokenType.SEMICOLON or depth < 0:
            raise UndiluteError(f"{text[:80]!r} must be one piece of SQL, with no ';' and no unmatched ')'.")


@lru_cache(maxsize=1024)
def _parse(text: str, dialect: str) -> exp.Expr:
    _check_tokens(text, dialect)
    try:  # in brackets, a column named `release` or `load` does not start a command
        bracketed = sqlglot.parse_one(f"({text}\n)", dialect, into=exp.Condition)
        if not isinstance(bracketed, exp.Paren | exp.Subquery) or isinstance(bracketed.this, exp.Alias):
            raise ValueError
        tree: exp.Expr = bracketed.this.pop()
    except RecursionError:
        raise UndiluteError(f"{text[:40]!r}… is nested too deeply.") from None
    except sqlglot.errors.SqlglotError, ValueError, IndexError, AttributeError, TypeError:
        raise UndiluteError(
            f"{text[:80]!r} is neither a column nor one SQL expression. Quote names that hold spaces."
        ) from None
    level, depth = [tree], 0
    while level:
        depth += 1
        limits.at_most(limits.EXPRESSION_DEPTH, depth, "levels in one expression")
        for node in level:
            if isinstance(
                node, exp.Query | exp.Table | exp.Command | exp.Window | exp.Placeholder | exp.Columns
            ):
                raise UndiluteError(
                    f"{text[:80]!r} must read one row. Put subqueries and windows in `query`."
                )
            if isinstance(node, exp.Func) and _SIDE_EFFECTS.fullmatch(_function_name(node)):
                raise UndiluteError(
                    f"{text[:80]!r} calls {_function_name(node)}, which is not allowed in a spec."
                )
        level = [child for node in level for child in node.iter_expressions()]
    return tree


def _function_name(node: exp.Func) -> str:
    return (node.name if node.key.startswith("anonymous") else node.sql_name()).lower()


def _resolve_columns(tree: exp.Expr, table: Table) -> tuple[tuple[str, Role], ...]:
    """The tree's uses of the table's columns. It is made to name the column that each of them reads."""
    uses: list[tuple[str, Role]] = []
    for bracket in reversed(list(tree.find_all(exp.Bracket))):  # a['b'] is a.b, where that has a column
        path = _names_to(bracket)
        if all(path) and table.lookup(name := ".".join(path)):
            bracket.replace(exp.column(name, quoted=True))
    for node in list(tree.find_all(exp.Column)):
        # In a.b the column is the struct a, unless the reader has given that field a column of its own.
        if field := table.lookup(".".join(part.name for part in node.parts)):
            for key in ("table", "db", "catalog"):
                node.set(key, None)
        uses.append((field or table.find(node.parts[0].name), "text" if is_used_as_text(node) else "value"))
        node.parts[0].replace(exp.to_identifier(table.read_as(*uses[-1]), quoted=True))
    return tuple(dict.fromkeys(uses))


def _names_to(node: exp.Expr) -> list[str]:
    """With "" for a step that is no name."""
    if isinstance(node, exp.Bracket) and len(node.expressions) == 1 and node.expressions[0].is_string:
        return [*_names_to(node.this), node.expressions[0].name]
    return [part.name for part in node.parts] if isinstance(node, exp.Column) else [""]


def _check_aggregates(tree: exp.Expr, text: str, per_session: bool) -> None:
    if not per_session and tree.find(exp.AggFunc):
        raise UndiluteError(f'{text!r} is an aggregate. Write a value for one row, or set per = "session".')
    # A function that takes nothing, like count_star(), may be an aggregate that `where` would miss.
    leaves = (node for node in tree.find_all(exp.Column, exp.Anonymous) if not node.expressions)
    loose = [node for node in leaves if not node.find_ancestor(exp.AggFunc, exp.Filter)]
    if per_session and loose:
        example = (
            f"max({loose[0].name}) or avg({loose[0].name})"
            if isinstance(loose[0], exp.Column)
            else "count(*)"
        )
        raise UndiluteError(f'With per = "session", write an aggregate such as {example}, not {text!r}.')


def is_used_as_text(node: exp.Expr) -> bool:
    """Whether it goes into a function of text, or meets a string that is not a date, true or false."""
    parent = node.parent
    if parent is None:
        return False
    if parent.key in _JOIN_TEXT or (parent.key in _TAKE_TEXT and node.arg_key == "this"):
        return True
    if isinstance(parent, exp.Cast):
        return parent.to.is_type(*exp.DataType.TEXT_TYPES)
    if isinstance(parent, exp.Case) and node.arg_key == "this":
        met = [branch.this for branch in parent.args["ifs"]]
    else:
        met = list(parent.iter_expressions()) if parent.key in _COMPARE else []
    texts = [one.name for one in met if one.is_string]
    return any(not re.fullmatch(r"(?i)true|false|\d{4}-\d\d-\d\d.*", text) for text in texts)


def _is_boolean(node: exp.Expr, table: Table) -> bool:
    inner = node.unnest()
    is_column = isinstance(inner, exp.Column) and table.columns.get(inner.name) == "boolean"
    return is_column or isinstance(inner, exp.Predicate | exp.Connector | exp.Not)


def _boolean_arithmetic(tree: exp.Expr, table: Table) -> bool:
    """Make true count as 1 in sums and products, and say whether any did."""
    operations = tree.find_all(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Neg)
    operands = [node for one in operations for node in one.iter_expressions() if _is_boolean(node, table)]
    for node in reversed(operands):
        node.replace(exp.cast(node, "int"))
    return bool(operands)


def _wide_products(tree: exp.Expr, table: Table) -> bool:
    """Multiply in doubles, where decimals would overflow, and say whether any product does."""
    factors = [
        node
        for node in tree.find_all(exp.Column)
        if table.columns.get(node.name) == "float"
        and isinstance(node.find_ancestor(exp.Mul, exp.Div, exp.Predicate), exp.Mul | exp.Div)
    ]
    for node in factors:
        node.replace(exp.cast(node, "double"))
    return bool(factors)


def _aggregate_booleans(tree: exp.Expr, table: Table, dialect: Dialect) -> None:
    """max(clicked) and avg(clicked) are the natural things to write, and not every engine takes them."""
    for aggregate in list(tree.find_all(exp.Sum, exp.Avg, exp.Max, exp.Min)):
        inner = aggregate.this
        if not _is_boolean(inner, table):
            continue
        if isinstance(aggregate, exp.Sum | exp.Avg) or aggregate is tree:
            aggregate.set("this", exp.cast(inner, "int"))
        elif dialect.name == "postgres":
            aggregate.replace(
                (exp.LogicalOr if isinstance(aggregate, exp.Max) else exp.LogicalAnd)(this=inner)
            )


def _plain_aggregate(tree: exp.Expr, table: Table, dialect: Dialect) -> tuple[str, str] | None:
    """The kernel can take these itself. Arithmetic might give NaN, which SQL would treat in its own way."""
    if not isinstance(tree, exp.Sum | exp.Avg | exp.Max | exp.Min | exp.Count) or tree.expressions:
        return None
    inner = tree.this
    if isinstance(inner, exp.Star):
        return tree.key, "1"
    is_number = isinstance(inner, exp.Column) and table.columns.get(inner.name) in NUMERIC
    is_flag = isinstance(inner, exp.Cast) and _is_boolean(inner.this, table)
    return (
        (tree.key, dialect.as_double(inner.sql(dialect.name, comments=False)))
        if is_number or is_flag
        else None
    )


def _portable(tree: exp.Expr, where: str, dialect: Dialect) -> exp.Expr:
    """Filter aggregates by `where`. Off DuckDB, make division exact and 0 / 0 missing, as it is there."""
    root: Any = exp.paren(tree, copy=False)
    if dialect.name != "duckdb":
        for division in list(root.find_all(exp.Div)):
            division.set("this", exp.cast(division.this, "double", copy=False))
            division.set("expression", exp.func("nullif", division.expression, "0", copy=False))
    for remainder in (
        list(root.find_all(exp.Mod)) if dialect.name == "postgres" else ()
    ):  # it has none of doubles
        for side in ("this", "expression"):
            remainder.set(side, exp.cast(remainder.args[side], "decimal", copy=False))
    for node in list(root.find_all(exp.AggFunc, exp.Filter)) if where else []:
        if isinstance(node, exp.Filter):
            node.expression.set("this", exp.and_(node.expression.this, exp.var(where)))
        elif not isinstance(node.parent, exp.Filter):
            node.replace(exp.Filter(this=node.copy(), expression=exp.Where(this=exp.var(where))))
    for column in root.find_all(exp.Column):
        column.parts[0].set("this", dialect.stored(column.parts[0].name))
    portable: exp.Expr = root.this
    return portable
