"""One spec from several files. Tables merge key by key, and the including file wins."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from undilute import limits
from undilute.errors import UndiluteError
from undilute.output import expanded
from undilute.spec.models import KINDS

_OF_NAMED_TABLES = ("events", "attributes", "metrics")
# A key replaces its alternatives too.
_ALTERNATIVES = {"table", "query", "folder"}, {"split", "phases"}, {"cap", "cap_at"}


@dataclass
class Merged:
    folder: Path  # of the outermost spec
    keys: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Path | None] = field(default_factory=dict)  # the file of each table and key
    files: list[Path] = field(default_factory=list)

    def add(self, keys: dict[str, Any], file: Path | None, within: tuple[Path, ...] = ()) -> None:
        """What it includes, and then its own keys. A file that two others include counts once."""
        folder, names = file.parent if file else Path(), keys.get("include", [])
        if file:
            self.files.append(file)
            within = (*within, file)
        limits.at_most(limits.INCLUDES, len(self.files), "included files")
        place, names = f"{file}: " if file else "", names if isinstance(names, list) else [names]
        if not all(isinstance(name, str | os.PathLike) for name in names):
            raise UndiluteError(f'{place}include: give paths, like ["../library.toml"].')
        for path in (folder / expanded(name) for name in names):
            if path.resolve() in map(Path.resolve, within):
                raise UndiluteError(
                    f"{place}include: these go round in a circle: {' → '.join(map(str, (*within, path)))}."
                )
            if path.resolve() not in map(Path.resolve, self.files):
                self.add(read(path, f"{place}include: "), path, within)
        own = {key: value for key, value in keys.items() if key != "include"}
        self._merge(self.keys, own, (), file)

    def _merge(
        self, into: dict[str, Any], keys: dict[str, Any], path: tuple[str, ...], file: Path | None
    ) -> None:
        holds_tables = not path or (len(path) == 1 and path[0] in _OF_NAMED_TABLES)
        if not holds_tables:
            keys = self._rebased(keys, path, os.path.relpath(file.parent, self.folder) if file else ".")
            for key in _replaced(into, keys):
                into.pop(key, None)
        for key, value in keys.items():
            if holds_tables and isinstance(value, dict):
                into[key] = into[key] if isinstance(into.get(key), dict) else {}
                self._merge(into[key], value, (*path, key), file)
            else:
                into[key] = value
            self.origins.setdefault(".".join(map(str, (*path, key))), file)
            if not holds_tables or not isinstance(value, dict):
                self.origins[".".join(map(str, (*path, key)))] = file
        if not holds_tables and keys.keys() & {"table", "query", *KINDS}:  # the table is this file's now
            self.origins[".".join(map(str, path))] = file

    @staticmethod
    def _rebased(keys: dict[str, Any], path: tuple[str, ...], folder: str) -> dict[str, Any]:
        """With its paths still relative to the file that holds them."""
        if folder == ".":
            return keys
        if keys.keys() & {"table", "query"}:
            return keys | {"folder": str(Path(folder, str(keys.get("folder", ""))))}
        if path == ("analysis",) and isinstance(keys.get("prior"), str):
            return keys | {"prior": str(Path(folder, expanded(keys["prior"])))}
        if isinstance(strata := keys.get("strata"), dict) and "population" in strata | keys:
            return keys | {"strata": strata | {"folder": folder}}
        return keys | {"strata": {"folder": folder}} if "population" in keys and strata == "auto" else keys


def _replaced(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    found = {*group for group in _ALTERNATIVES if group & new.keys() - {"folder"}}
    if new.keys() & KINDS or isinstance(new.get("quantile"), list):
        found |= {*KINDS, *(["quantile"] if isinstance(old.get("quantile"), list) else [])}
    return found | ({"events", "where", "per"} if "ratio_of" in new else set())


def read(path: Path, asked_by: str = "") -> dict[str, Any]:
    try:
        limits.at_most(limits.SPEC_BYTES, path.stat().st_size, f"bytes in {path}")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UndiluteError(f"{asked_by}{path}: cannot read the spec: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UndiluteError(f"{path}: the spec is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UndiluteError(f"{path}: the spec is not valid TOML: {error}.") from None
