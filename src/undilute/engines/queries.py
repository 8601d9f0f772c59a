"""The files that a user's DuckDB query names."""

import re
from collections.abc import Callable
from pathlib import Path

from undilute.engines import files
from undilute.output import expanded
from undilute.sql.dialect import Dialect

_SQL = Dialect()


def named_files(query: str, folder: Path) -> list[str]:
    """Every file that the query may read. DuckDB looks in the working folder too."""
    words = re.findall(r"""'([^']*)'|"([^"]*)"|(\w+(?:\.\w+)+)""", query)
    names = {name for word in words if re.search(r"\w|^\*", name := "".join(word))}  # '/' is not meant as one
    return [path for name in names for root in {folder, Path()} for path in files.find(name, root)]


def with_own_reading(query: str, folder: Path, read: Callable[[str], str]) -> str:
    """`FROM 'file'` becomes what `read` makes of it, and `read_csv('file')` the file beside the spec.

    DuckDB's own reading guesses from a sample: it would round a late 0.4, and take 03/04 as it pleases.
    """
    from sqlglot import TokenType, tokenize

    tokens = tokenize(query, "duckdb")
    for place, token in reversed(list(enumerate(tokens))):
        if token.token_type not in (TokenType.STRING, TokenType.IDENTIFIER) or "." not in token.text:
            continue
        before = " ".join(one.text for one in tokens[max(place - 2, 0) : place]).upper()
        is_table = re.search(r"(?<!DISTINCT )\b(FROM|JOIN)$", before)
        if not (is_table or re.fullmatch(r"READ_\w+ \(", before)) or not files.find(token.text, folder):
            continue
        if is_table:
            following = [one.token_type for one in tokens[place + 1 : place + 2]]
            aliased = following in ([TokenType.ALIAS], [TokenType.VAR], [TokenType.IDENTIFIER])
            alias = "" if aliased else f" AS {_SQL.quote(Path(token.text).name.partition('.')[0] or 'file')}"
            sql = read(token.text) + alias
        else:
            sql = _SQL.literal(str(folder / expanded(token.text)))
        query = query[: token.start] + sql + query[token.end + 1 :]
    return query
