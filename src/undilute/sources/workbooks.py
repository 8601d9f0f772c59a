"""A workbook's sheets, as rows of text and numbers."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy import python_calamine

from undilute.errors import UndiluteError, listing, suggestion

_TOP_ROWS = 20  # where a header may be
_EXACT = 1e15  # a workbook keeps 15 digits
_NOT_WORKED_OUT = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')


@contextmanager
def _workbook(path: str) -> Iterator[python_calamine.CalamineWorkbook]:
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            yield book
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise UndiluteError(f"{path} is no workbook that can be read: {error}") from None


def sheets(path: str) -> list[str]:
    """Those that hold something."""
    with _workbook(path) as book:
        return [
            one for one in book.sheet_names if book.get_sheet_by_name(one, load_merged_cells=False).height
        ]


def chosen(path: str, asked: str | list[str] | None, expected: list[str]) -> list[str]:
    """Unasked, the only sheet that names any of the expected columns."""
    if not (known := sheets(path)):
        raise UndiluteError(f"{path} is empty.")
    if asked is None and len(known) > 1:
        known = _naming(path, known, expected) or known
    if asked is None and len(known) > 1:
        raise UndiluteError(f"{path} has the sheets {listing(known)}. Name one with `sheet`, or --sheet.")
    by_key = {one.strip().casefold(): one for one in known}
    names = [asked] if isinstance(asked, str) else asked or known
    for name in (one for one in names if one.strip().casefold() not in by_key):
        raise UndiluteError(f"{path} has no sheet {name!r} with rows in it. {suggestion(name, known)}")
    return list(dict.fromkeys(by_key[name.strip().casefold()] for name in names))


def _naming(path: str, names: list[str], expected: list[str]) -> list[str]:
    wanted, found = {column.strip().casefold() for column in expected}, []
    with _workbook(path) as book:
        for name in names:
            top = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=_TOP_ROWS)
            if wanted & {str(cell).strip().casefold() for row in top for cell in row}:
                found.append(name)
    return found


def rows(path: str, name: str) -> list[list[Any]]:
    """A cell that is merged down a column, as pandas writes an index, stands in each of its rows."""
    has_merges = not path.lower().endswith(".ods")
    with _workbook(path) as book:
        sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
        found = [
            list(map(_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
        ]
        _check_formulas(path)
    for (first, column), (last, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in found[first + 1 : last + 1] if column < len(found[0]) else ():
            row[column] = found[first][column]
    return found


def _cell(value: object) -> object:
    """An error like #REF! stays text. A long id has lost its last digits, which an exponent shows."""
    if isinstance(value, python_calamine.CellError):
        return value.value
    if isinstance(value, float | int) and abs(value) >= _EXACT:
        return f"{value:.14e}"
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_formulas(path: str) -> None:
    """A script may write formulas without their values, which would pass for blanks."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as book:
        parts = (book.read(name) for name in book.namelist() if name.startswith("xl/worksheets/"))
        if any(b"</f>" in part and _NOT_WORKED_OUT.search(part) for part in parts):
            raise UndiluteError(f"{path} has formulas without values. Open it in a spreadsheet, and save it.")
