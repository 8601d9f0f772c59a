"""Work on many blocks at once. Answers come in order, so sums do not depend on the threads' timing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

lazy from threadpoolctl import ThreadpoolController

_MOST = 8  # past this, threads mostly wait for Python's lock
_limiting = RLock()


def in_order[Item, Answer](
    work: Callable[[Item], Answer], items: Iterable[Item], threads: int
) -> Iterator[Answer]:
    """Only a few items are taken ahead, which bounds the memory and the wait after Ctrl-C."""
    if threads < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(min(threads, _MOST)) as pool:
        running: deque[Future[Answer]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * min(threads, _MOST):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@cache
def _libraries() -> Any:
    return ThreadpoolController()


@contextmanager
def blas_alone() -> Iterator[None]:
    """Keep matrix products from starting threads of their own. The setting is the whole process's."""
    with _limiting, _libraries().limit(limits=1, user_api="blas"):
        yield
