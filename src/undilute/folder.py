"""The folder that `undilute run` writes: each experiment's result and report, and an index of them all."""

import hashlib
import re
from collections import Counter
from pathlib import Path

from undilute import output, progress
from undilute.errors import UndiluteError
from undilute.report import html
from undilute.result import Result
lazy from undilute.report.index import Entry

_OURS = b'{\n "format": ', b'<!doctype html>\n<html lang="en" data-undilute>'  # how our files begin
_RESERVED = re.compile(r"index|con|prn|aux|nul|(com|lpt)\d|")  # ours, and Windows's


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UndiluteError(f"Cannot use the folder {folder}: {error.strerror}.") from None
    _check_ours(folder / "index.html")


def write(folder: Path, specs: list[str], results: list[Result | UndiluteError]) -> list[Entry]:
    inputs = {*one.inputs for one in results if isinstance(one, Result)}
    names = [
        one.name or spec if isinstance(one, Result) else Path(spec).stem
        for spec, one in zip(specs, results, strict=True)
    ]
    entries = []
    for name, stem, result in zip(names, _stems(names, specs), results, strict=True):
        progress.step(f"Writing {name}")
        try:
            if isinstance(result, UndiluteError):
                raise result
            files = {folder / f"{stem}.json": result.to_json(), folder / f"{stem}.html": result.to_html()}
            for path in files:
                _check_ours(path)
            for path, text in files.items():
                output.write(path, text, inputs)
            entries.append(Entry(name, result, f"{stem}.html"))
        except UndiluteError as error:
            entries.append(Entry(name, error=str(error)))
    output.write(folder / "index.html", html.index(entries), inputs)
    return entries


def _stems(names: list[str], specs: list[str]) -> list[str]:
    """Safe on any disk, and the same from run to run. Names that would meet are told apart by their spec."""
    plain = [re.sub(r"[^\w-]+", "-", name, flags=re.ASCII).strip("-")[:60] for name in names]
    uses = Counter(one.lower() for one in plain)
    return [
        f"{stem or 'experiment'}-{hashlib.sha256(bytes(Path(spec).resolve())).hexdigest()[:8]}"
        if uses[stem.lower()] > 1 or _RESERVED.fullmatch(stem.lower())
        else stem
        for stem, spec in zip(plain, specs, strict=True)
    ]


def _check_ours(path: Path) -> None:
    if path.is_file() and not path.read_bytes().lstrip().startswith(_OURS):
        raise UndiluteError(
            f"{path} was not written by undilute, so it is left alone. Choose another --output."
        )
