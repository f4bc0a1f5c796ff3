"""What an unfinished build has done, kept in the site's folder so that the same command goes on from there."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.drives import Drive
from bitloc.site import storage
from bitloc.site.storage import Arrays

T = TypeVar("T")
Record = tuple[dict[str, Any], Arrays]

CHECKPOINT_EVERY_S = 20.0
"""Or so many for each second that the last one took to write, if that is more."""


class Journal:
    """Each stage is stored under a digest of all that went into it, so other inputs or options never meet it."""

    def __init__(self, folder: Path | None, digest: str = ""):
        self._folder, self._digest, self._kept_at, self._write_s = folder, digest, time.monotonic(), 0.0

    def given(self, *inputs: Any) -> "Journal":
        """For the stages that also depend on these arrays, numbers or texts."""
        digest = hashlib.sha256(self._digest.encode())
        for given in inputs:
            digest.update(given.tobytes() if isinstance(given, np.ndarray) else repr(given).encode())
        return Journal(self._folder, digest.hexdigest())

    def within(self, *inputs: Any) -> "Journal":
        """The same, in a folder of its own, so that several models can each keep a checkpoint."""
        digest = self.given(*inputs)._digest
        return Journal(self._folder and self._folder / digest[:16], digest)

    def stage(self, name: str, make: Callable[[], T], store: Callable[[T], Record], restore: Callable[..., T]) -> T:
        if record := self._read(name):
            return restore(*record)
        result = make()
        self._write(name, *store(result))
        return result

    def last(self) -> Arrays | None:
        """The latest checkpoint within a stage."""
        record = self._read("checkpoint")
        return record[1] if record else None

    def due(self) -> bool:
        return self._folder is not None and time.monotonic() - self._kept_at >= CHECKPOINT_EVERY_S * max(
            1, self._write_s
        )

    def keep(self, arrays: Arrays) -> None:
        started = time.monotonic()
        self._write("checkpoint", {}, arrays)
        self._kept_at = time.monotonic()
        self._write_s = self._kept_at - started

    def _read(self, name: str) -> Record | None:
        with suppress(BitlocError):  # a stage that is missing or damaged is done again
            if self._folder:
                description, parts = storage.read(self._folder / name)
                return (description["facts"], parts["work"]) if description["digest"] == self._digest else None
        return None

    def _write(self, name: str, facts: dict[str, Any], arrays: Arrays) -> None:
        if self._folder:
            storage.write(self._folder / name, {"digest": self._digest, "facts": facts}, {"work": arrays})


@contextmanager
def open_journal(site: Path | None) -> Iterator[Journal]:
    """Reserve the site. The journal is cleared once the work is done, and kept if it is cut short."""
    if site is None:
        yield Journal(None)
        return
    with storage.reserved(site):
        yield Journal(site / storage.WORK).given(version("bitloc"))
        shutil.rmtree(site / storage.WORK, ignore_errors=True)


def file_marks(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def drive_marks(drive: Drive) -> list[Any]:
    """What changes when a drive does, short of reading all of it."""
    marks = [drive.stamps, drive.deskewed, file_marks(getattr(drive, "files", ()))]
    return marks + [drive[index].points for index in range(0, len(drive), len(drive) // 8 + 1)]
