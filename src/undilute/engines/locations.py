"""Which files a name means, and their format."""

import glob
import re
from fnmatch import fnmatch
from pathlib import Path

from undilute.errors import UndiluteError
from undilute.output import expanded

_PARQUET = (".parquet", ".pq", ".parq")
_JSON = (".json", ".jsonl", ".ndjson")
_UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".feather", ".arrow", ".pkl")
SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".zst", *_PARQUET, *_JSON)
_TABLE_LOGS = ("_delta_log", ".hoodie")
_PART = re.compile(r"(part\D?)?\d[^.]*")  # as Hive and Athena name their files


def find(name: str, folder: Path) -> list[str]:
    """The files that a name means: itself, a folder's data files, or a glob's matches."""
    return _data_files(*_matches(name, folder))


def of_source(name: str, folder: Path) -> list[str]:
    """The same, unless reading them would count rows twice or miss some."""
    paths, is_folder = _matches(name, folder)
    for parent in {parent for path in paths for parent in path.absolute().parents}:
        if len(paths) > 1 and any((parent / log).is_dir() for log in _TABLE_LOGS):
            raise UndiluteError(
                f"{parent} is a Delta or Hudi table, whose files hold deleted rows too. Export it as plain "
                "Parquet, or name it as a table of Spark."
            )
    if bare := [path for path in paths if is_folder and _PART.fullmatch(path.name)]:
        raise UndiluteError(
            f"{bare[0]} has no suffix to tell its format. Give it one, or read the files in a `query`, like "
            "FROM read_parquet('folder/*')."
        )
    return _data_files(paths, is_folder)


def _data_files(paths: list[Path], is_folder: bool) -> list[str]:
    return [str(path) for path in paths if not is_folder or path.suffix.lower() in SUFFIXES]


def _matches(name: str, folder: Path) -> tuple[list[Path], bool]:
    """The files, and whether the name is a folder's."""
    try:
        path = folder / expanded(name)
        if path.is_file():
            return [path], False
        root, pattern = (path, "**") if path.is_dir() else (folder, str(expanded(name)))
        matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        found = [root / match for match in matches if not _is_hidden(match, pattern)]
        once = {file.resolve(): file for file in sorted(found, key=str, reverse=True)}  # links repeat files
        return sorted((file for file in once.values() if file.is_file()), key=str), path.is_dir()
    except (OSError, ValueError, RuntimeError):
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
    suffix = Path(re.sub(r"\.(gz|zst)$", "", path.lower())).suffix
    if suffix in _UNREADABLE:
        raise UndiluteError(f"{path} is not CSV, Parquet or JSON lines. Save it as one of those.")
    return "parquet" if suffix in _PARQUET else "json" if suffix in _JSON else "csv"
