"""Sharing work that holds the GIL about half of the time, on the many cores that come with a large GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from bitloc.jit import A, B, core_count

_THREADS = 4  # more would only queue for the GIL, and slow down the one that has it
_AHEAD = 32


def pipelined(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map` on a few threads, in order. They keep working while the caller deals with each result."""
    pending: deque[Future[B]] = deque()
    with ThreadPoolExecutor(min(_THREADS, core_count())) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
