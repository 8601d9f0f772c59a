"""Whether an engine gives right answers."""

from pathlib import Path
from typing import Any

from undilute.engines.connecting import connect
lazy from undilute.engines import known


def check_engine(engine: Any = None) -> list[str]:
    """Run known answers in an engine, from inline values, and return what was checked.

    It reads no table. A wrong answer raises `UndiluteError`, which names each one.

    Args:
        engine: A URL, connection or client, as for `analyze`.
    """
    opened = connect(engine, None, Path(), known.ZONE)
    opened.is_proven = True  # or the short form would fail first, and say less
    with opened:
        return known.check(opened)
