"""A spinner on standard error that says what long work is doing. Silent off a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from rich.console import Console
lazy from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_part = ContextVar("part", default="")


@contextmanager
def shown() -> Iterator[None]:
    if _display.get() is not None or sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        display.add_task("Starting", total=None)
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def within(part: str) -> Iterator[None]:
    """Of a longer job. Its name goes before each step."""
    token = _part.set(f"{part}: ")
    try:
        yield
    finally:
        _part.reset(token)


def step(doing: str) -> None:
    if display := _display.get():
        display.update(display.task_ids[0], description=_part.get() + doing)
