"""How kernels are compiled, and how several of them share the cores."""

import gc
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numba.extending import intrinsic, register_jitable

from bitloc.errors import BitlocWarning
from bitloc.progress import on_compile

F = TypeVar("F", bound=Callable[..., Any])
A = TypeVar("A")
B = TypeVar("B")

FEW_THREADS = 4
"""For work that holds the GIL about half of the time: more would only queue for it."""

# Everything in fast-math except the promise of no NaN and no infinity, which real scans break.
_FAST_MATH = {"nsz", "arcp", "contract", "reassoc"}
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": _FAST_MATH, "no_cfunc_wrapper": True}

# glibc hands large blocks back to the system as they are freed, so each scan's arrays would fault their pages in anew.
# Once it has seen a block freed, it keeps those up to that size, and 32 MB is the most that it will learn.
np.empty(30 << 20, np.uint8)


def kernel(function: F) -> F:
    """Compile on first use, cache on disk, and release the GIL."""
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Numba can write neither beside the source nor in the user's cache folder
        _say_uncached()
        compiled = numba.njit(**_OPTIONS)(function)
    _kernels.add(compiled)
    return compiled


@cache
def _say_uncached() -> None:
    message = "No folder can hold the compiled kernels, so each start is slow. Set NUMBA_CACHE_DIR to a writable one."
    warnings.warn(message, BitlocWarning, stacklevel=3)


class _Compiling(event.Listener):
    """Tells the listeners, and pauses the garbage collector, whose sweeps would otherwise add a tenth to the time."""

    _paused_for = None

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] in _kernels:
            for listener in on_compile:
                listener()
            if gc.isenabled():
                gc.disable()
                self._paused_for = started.data["dispatcher"]

    def on_end(self, ended: Any) -> None:
        if ended.data["dispatcher"] is self._paused_for:
            self._paused_for = None
            gc.enable()


_kernels: set[Any] = set()
event.register("numba:compile", _Compiling())


def inline(function: F) -> F:
    """A helper for inner loops. It makes and keeps no arrays, so is spared their atomic reference counts.

    Called from Python it stays plain Python: an entry point would take longer to compile than the helper itself.
    """
    return register_jitable(forceinline=True, _nrt=False, **_OPTIONS)(function)


@intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    """The number of set bits in a 64-bit word."""
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


def core_count() -> int:
    """The cores that this process may use, or NUMBA_NUM_THREADS."""
    return int(numba.config.NUMBA_NUM_THREADS)


def side_by_side(first: Callable[[], A], second: Callable[[], B], threads: int) -> tuple[A, B]:
    """Both results, from two threads if so many are allowed."""
    if threads < 2:
        return first(), second()
    pending = spare_threads().submit(first)
    mine = second()
    return pending.result(), mine


def spare_threads() -> ThreadPoolExecutor:
    """Starting a thread costs as much as a short job. A forked process has none of its parent's, so gets its own."""
    return _threads_of(os.getpid())


@cache
def _threads_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count())


def thread_map(function: Callable[[A], B], items: Iterable[A], threads: int | None = None) -> Iterator[B]:
    """`map` on all cores, or at most `threads`, in order. They keep working while the caller deals with each result,
    but only a little ahead, so memory stays flat and Ctrl-C is prompt."""
    threads = min(threads or core_count(), core_count())
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 8 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
