"""Writing files: whole or not at all, and never over an input."""

import os
from collections.abc import Iterable
from pathlib import Path

from undilute.errors import UndiluteError


def expanded(path: str | os.PathLike[str]) -> Path:
    """With ~ for the home folder. Unlike pathlib's, this leaves a name like ~draft alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write(path: str | os.PathLike[str], content: str | bytes, inputs: Iterable[str] = ()) -> None:
    target = expanded(path).resolve()
    if target.exists() and any(Path(name).exists() and target.samefile(name) for name in inputs):
        raise UndiluteError(f"{path} is an input of this analysis. Choose another file to write to.")
    if target.exists() and not target.is_file():
        raise UndiluteError(f"Cannot write {path}: it is not an ordinary file.")
    draft = target.with_name(f".undilute-{os.urandom(6).hex()}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(target)
    except OSError as error:
        raise UndiluteError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def as_text(cell: object) -> object:
    """So that a spreadsheet does not take a label for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
