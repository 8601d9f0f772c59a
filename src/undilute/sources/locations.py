"""Which files a name means, and their format."""

import glob
import hashlib
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

lazy import pyarrow
lazy import pyarrow.parquet

from undilute.errors import UndiluteError
from undilute.output import expanded

_PARQUET = (".parquet", ".pq", ".parq")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_FORMATS = {"parquet": _PARQUET, "json": _JSON, "workbook": _WORKBOOKS, "zip": (".zip",)}
SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".zst", ".zip", *_PARQUET, *_JSON, *_WORKBOOKS)
_DATA_SUFFIXES = re.compile(f"({'|'.join(map(re.escape, SUFFIXES))})+$", re.IGNORECASE)
_COMPRESSED = {".gz": "gzip", ".zst": "zstd"}
# What lies beside the data files of each kind of table.
TABLE_LOGS = {"Delta": "_delta_log/*", "Hudi": ".hoodie/*", "Iceberg": "metadata/*.metadata.json*"}
# What a folder of data may hold besides. Any other file might be data that we would miss.
_NOT_DATA = re.compile(
    r".*\.(md|rst|pdf|docx?|html?|png|jpe?g|svg|toml|ya?ml|ini|cfg|py|ipynb|r|sql|sh|crc|md5|sha\d*|lock|url)"
    r"|readme|licen[cs]e|makefile|manifest|thumbs\.db|~\$.*",
    re.IGNORECASE,
)


def find(name: str, folder: Path) -> list[str]:
    """The files that a name means: itself, a folder's data files, or a glob's matches."""
    return _data_files(*_matches(name, folder))


def of_source(name: str, folder: Path) -> list[str]:
    """The same, unless reading them would count rows twice or miss some."""
    paths, is_folder = _matches(name, folder)
    check_plain_files(paths)
    for path in (path for path in paths if not path.exists()):
        raise UndiluteError(f"{path} links to a file that is gone, so its rows would be missed.")
    data = _data_files(paths, is_folder)
    for path in paths if is_folder else ():
        if not (_is_data(path) or _NOT_DATA.fullmatch(path.name) or not path.stat().st_size):
            raise _unknown(path)
    _check_archives(data)
    for file in data:
        check_whole(Path(file))
    return data


def members(archive: str, names: list[str]) -> list[str]:
    """The data files in an archive, by the rules for a folder."""
    files = [name for name in names if not name.endswith("/")]
    for kind, log in TABLE_LOGS.items():
        if any(Path(name).match(log) for name in files):
            raise UndiluteError(
                f"{archive} holds a table in {kind}'s format, with its deleted rows. Unzip it."
            )
    if len(set(files)) < len(files):
        raise UndiluteError(f"{archive} holds two files of one name. Unzip it, and keep the right one.")
    shown = (name for name in files if not (_is_hidden(Path(name), "") or re.search(r"(^|/)[.][^./]", name)))
    found = [name for name in shown if not _NOT_DATA.fullmatch(Path(name).name)]
    for path in map(Path, found):
        if path.suffix.lower() not in SUFFIXES or path.suffix.lower() == ".zip":
            raise _unknown(archive / path)
    return found


def _check_archives(paths: list[str]) -> None:
    """A file and its own archive may differ in their line ends, or be of two exports."""
    by_stem: dict[str, list[str]] = {}
    for path in paths:
        by_stem.setdefault(_DATA_SUFFIXES.sub("", path), []).append(path)
    for first, *others in by_stem.values():
        if others and any(Path(path).suffix.lower() in (".zip", *_COMPRESSED) for path in (first, *others)):
            raise twice(first, others[0])


def twice(one: str, other: str) -> UndiluteError:
    return UndiluteError(f"{other} holds the same rows as {one}, so they would count twice. Remove one.")


def _unknown(path: Path) -> UndiluteError:
    cause = "is in no format that can be read" if path.suffix else "has no suffix to tell its format"
    return UndiluteError(
        f"{path} {cause}, so its rows would be missed. Save it as CSV, Parquet or JSON lines or, if it "
        "holds no data, move it out or start its name with an underscore."
    )


def check_plain_files(paths: list[Path]) -> None:
    """A table's log says which of its files and rows still count, so no part of it can be read without."""
    for parent in sorted(
        {parent for path in paths for parent in (*path.absolute().parents, *path.resolve().parents)}
    ):
        for kind, log in TABLE_LOGS.items():
            if any(parent.glob(log)):
                raise not_plain_files(str(parent), kind)


def not_plain_files(place: str, kind: str) -> UndiluteError:
    return UndiluteError(
        f"{place} is a table in {kind}'s format, whose files hold deleted rows too. "
        + ("Export it as Parquet" if kind == "Hudi" else "Name its whole folder as `table`, on DuckDB")
        + ", or name it as a table of Spark."
    )


def check_whole(path: Path) -> None:
    """DuckDB reads a compressed file that was cut short as far as it goes, and says nothing."""
    if path.suffix.lower() in _COMPRESSED:
        try:
            with opened(str(path)) as stream:
                while stream.read(1 << 22):
                    pass
        except OSError:
            raise UndiluteError(f"{path} is cut short or damaged. Export or download it again.") from None


def copies(paths: list[str]) -> Iterator[tuple[str, str]]:
    """Files of one partition with equal bytes, once uncompressed. Few begin alike, so few are read whole."""
    alike: dict[tuple[object, ...], list[str]] = {}
    for path in paths if len(paths) > 1 else ():
        with opened(path) as stream:
            start = hash(stream.read(4_096))
        partition = (
            part for part in Path(path).parent.parts if "=" in part and not part.startswith("sheet=")
        )
        alike.setdefault((start, *partition), []).append(path)
    for group in alike.values():
        first: dict[bytes, str] = {}
        for path in group if len(group) > 1 else ():
            if (same := first.setdefault(_digest(path), path)) != path:
                yield same, path


def opened(path: str) -> Any:
    """A stream of the file's bytes, uncompressed."""
    compression = _COMPRESSED.get(Path(path).suffix.lower())
    try:
        return pyarrow.input_stream(path, compression=compression) if compression else Path(path).open("rb")
    except OSError as error:
        raise UndiluteError(f"Cannot read {path}: {error.strerror}.") from None


def _digest(path: str) -> bytes:
    with opened(path) as file:
        return hashlib.file_digest(file, "sha256").digest()


def uncompressed(path: str) -> str:
    return re.sub(r"(?i)\.(gz|zst)$", "", path)


def _data_files(paths: list[Path], is_folder: bool) -> list[str]:
    return [str(path) for path in paths if not is_folder or _is_data(path)]


def _is_data(path: Path) -> bool:
    """Excel keeps a lock, ~$orders.xlsx, beside a workbook that is open."""
    return (path.suffix.lower() in SUFFIXES and not path.name.startswith("~$")) or _is_parquet(path)


def _is_parquet(path: Path) -> bool:
    """Hive and Athena give their files no suffix."""
    try:
        return not _NOT_DATA.fullmatch(path.name) and bool(pyarrow.parquet.read_metadata(path))
    except OSError, pyarrow.ArrowException:
        return False


def resolved(name: str, folder: Path) -> Path:
    return folder / expanded(_without_scheme(name))


def _without_scheme(name: str) -> str:
    return unquote(urlsplit(name).path) if name.startswith("file:") else name


def _matches(name: str, folder: Path) -> tuple[list[Path], bool]:
    """The files, and whether the name is a folder's."""
    try:
        name, path = _without_scheme(name), resolved(name, folder)
        if path.is_file():
            return [path], False
        root, pattern = (path, "**") if path.is_dir() else (folder, str(expanded(name)))
        matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        found = [root / match for match in matches if not _is_hidden(match, pattern)]
        once = {file.resolve(): file for file in sorted(found, key=str, reverse=True)}  # links repeat files
        return sorted((file for file in once.values() if not file.is_dir()), key=str), path.is_dir()
    except OSError, ValueError, RuntimeError:
        return [], False


def _is_hidden(path: Path, pattern: str) -> bool:
    """In a place like _temporary, which holds copies, unless the pattern asks for it."""
    asked = [part for part in Path(pattern).parts if part.startswith("_")]
    hidden = (part for part in path.parts if part.startswith("_") and "=" not in part)
    return any(not any(fnmatch(part, one) for one in asked) for part in hidden)


def beside(name: str, folder: Path) -> list[str]:
    """Data files in the folder where this one was looked for."""
    parent = Path(name).parent
    return [
        str(parent / Path(path).name) for path in find(str(parent / "*.*"), folder) if path.endswith(SUFFIXES)
    ]


def format_of(path: str) -> str:
    suffix = Path(uncompressed(path)).suffix.lower()
    if suffix not in SUFFIXES and _is_parquet(Path(path)):
        return "parquet"
    return next((name for name, suffixes in _FORMATS.items() if suffix in suffixes), "csv")
