"""Workbooks, archives and other encodings, as the plain files that DuckDB reads. Inputs are never changed."""

import codecs
import csv
import io
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from undilute import limits
from undilute.errors import UndiluteError, listing
from undilute.sources import locations, workbooks
from undilute.sources.locations import format_of
from undilute.spec.models import Source

_CHUNK = 1 << 20


@dataclass
class Unpacker:
    scratch: Callable[[], Path]  # a new folder
    names: dict[str, str] = field(default_factory=dict)  # what the user calls each file that we wrote

    def plain(self, paths: list[str], source: Source, expected: list[str]) -> list[str]:
        """An export may leave a part with nothing in it."""
        files = [*(self._members(path) if format_of(path) == "zip" else [path]) for path in paths]
        files = [path for path in files if not _is_empty(path)]
        if not files:
            raise UndiluteError(f"{paths[0]} is empty.")
        formats = set(map(format_of, files))
        if len(formats) > 1:
            raise UndiluteError(
                f"{source.table} matches files of several formats: {listing(sorted(formats))}."
            )
        if formats == {"workbook"}:
            return [
                self._sheet(path, one, source.sheet)
                for path in files
                for one in workbooks.chosen(path, source.sheet, expected)
            ]
        return files if formats == {"parquet"} else [self._tidy(path, source.encoding) for path in files]

    def named(self, text: str) -> str:
        for ours, theirs in reversed(self.names.items()):
            text = text.replace(ours, theirs)
        return text

    def _new(self, origin: str, name: str, shown: str | None = None) -> Path:
        """In the same partitions as its origin."""
        partitions = (part for part in Path(origin).parent.parts if "=" in part)
        path = self.scratch().joinpath(*partitions, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.names[str(path)] = shown or origin
        return path

    def _members(self, path: str) -> Iterator[str]:
        try:
            with zipfile.ZipFile(path) as archive:
                for member in locations.members(path, archive.namelist()):
                    shown = f"{path}/{member}"
                    target = self._new(shown, Path(member).name, shown)
                    with archive.open(member) as packed, target.open("wb") as file:
                        shutil.copyfileobj(packed, file)
                    locations.check_whole(target)
                    yield str(target)
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
        ) as error:  # the last is for a password
            raise UndiluteError(f"{path} cannot be unzipped. Export or download it again. {error}") from None

    def _sheet(self, path: str, name: str, asked: str | list[str] | None) -> str:
        # Among several, each is a partition, and so has its name as a column.
        folder = f"sheet={quote(name, safe='')}/" if isinstance(asked, list) else ""
        target = self._new(path, f"{folder}sheet.csv", f"{path}, sheet {name!r}" if folder else path)
        with target.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(workbooks.rows(path, name))
        return self._tidy(str(target), None)

    def _tidy(self, path: str, encoding: str | None) -> str:
        """In UTF-8, with one kind of line end, and nothing on a blank line."""
        with locations.opened(path) as stream:
            start = stream.read(4_096)
        if start.startswith(
            (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF8)
        ):  # it has the last word
            encoding = None if start.startswith(codecs.BOM_UTF8) else "utf-16"
        if b"\0" in start and not (encoding or "").startswith("utf-"):
            raise UndiluteError(
                f"{path} is not text. Save it as CSV, Parquet or .xlsx, under that suffix. If it is UTF-16, "
                'set `encoding` to "utf-16-le".'
            )
        if encoding in (None, "utf-8") and not start.startswith(codecs.BOM_UTF8) and _is_tidy(path):
            return path
        target = self._new(path, Path(locations.uncompressed(path)).name)
        _rewrite(path, encoding, target)
        return str(target)


def _is_empty(path: str) -> bool:
    with locations.opened(path) as stream:
        start = stream.read(4_096)
    return len(start) < 4_096 and not start.removeprefix(codecs.BOM_UTF8).strip()


def _is_tidy(path: str) -> bool:
    ends = set()
    with io.BufferedReader(locations.opened(path)) as stream:
        while lines := stream.read(_CHUNK):
            lines += (rest := stream.readline(limits.LINE_BYTES))
            if len(rest) == limits.LINE_BYTES and b"\r" not in rest:
                if format_of(path) == "json":  # a list of objects may be all on one line
                    return True
                raise UndiluteError(
                    f"{path} has a line of over {limits.LINE_BYTES:,} bytes, so it is no CSV."
                )
            returns = lines.count(b"\r") if b"\r" in lines else 0
            ends.add(bool(returns))
            if returns and not returns == lines.count(b"\n") == lines.count(b"\r\n"):
                return False
            if any(blank in lines and _has_blank_line(lines, blank) for blank in (b" ", b"\t")):
                return False
    return len(ends) < 2


def _has_blank_line(lines: bytes, blank: bytes) -> bool:
    if not (lines.startswith(blank) or b"\n" + blank in lines):
        return False
    return any(line.isspace() for line in lines.splitlines())


def _rewrite(path: str, encoding: str | None, target: Path) -> None:
    """Bytes that are not UTF-8 are passed on, so that DuckDB names their line if they matter."""
    codec, errors = ("utf-8-sig", "surrogateescape") if encoding in (None, "utf-8") else (encoding, "strict")
    try:
        with (
            io.TextIOWrapper(locations.opened(path), codec, errors) as text,
            target.open("w", encoding="utf-8", errors=errors, newline="") as file,
        ):
            file.writelines("\n" if line.isspace() else line for line in text)
    except UnicodeError:
        raise UndiluteError(
            f"{path} is not in {encoding}. Correct `encoding`, or save it as UTF-8."
        ) from None
