"""The one exception that users need to catch, and the wording its messages share."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any
lazy import difflib


class UndiluteError(Exception):
    """An expected failure. The message names the cause and the fix."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first few names, quoted."""
    texts = [repr(str(name)[:60]) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more if texts else "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold()[:200], by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {listing(by_folded.values(), 20)}."


def extra(module: str, name: str) -> Any:
    """A library that only this extra installs."""
    try:
        return import_module(module)
    except ImportError:
        advice = f'In undilute\'s source folder, run: pip install ".[{name}]"'
        raise UndiluteError(f"This needs the extra {name!r}. {advice}") from None
