"""How long jobs report where they are. The library never prints; the command line draws these reports."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units done and the stage's total."""


on_compile: list[Callable[[], None]] = []
"""Called whenever a kernel has to be compiled because no cache holds it."""


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""


def tracked(items: Iterable[T], total: int, stage: str, progress: Progress) -> Iterator[T]:
    """Yield the items, reporting each one once the caller is done with it."""
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
