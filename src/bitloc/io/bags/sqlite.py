"""ROS 2's sqlite3 storage. Unlike Python 3.10's own module, apsw reads the start of a message without the rest."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock

import apsw
import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.bags.storage import HEAD_BYTES, Bytes, Channel


class SqliteFile:
    remedy = "`sqlite3 FILE .recover`"

    def __init__(self, path: Path):
        self._lock = Lock()
        with path.open("rb") as stream:
            header = stream.read(32)
        if not header.startswith(b"SQLite format 3\0"):
            raise BitlocError("it is not an sqlite3 database. Check that it is a ROS 2 bag, and copy it again.")
        page, pages = int.from_bytes(header[16:18], "big"), int.from_bytes(header[28:], "big")
        self.cut = (65536 if page == 1 else page) * pages > path.stat().st_size
        # A recorder that was killed leaves its last messages in a log beside the file, which `immutable` would ignore.
        log = path.with_name(f"{path.name}-wal")
        access = "mode=ro" if log.is_file() and log.stat().st_size else "immutable=1"
        rows = array("q")
        try:
            flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
            self._database = apsw.Connection(f"{path.absolute().as_uri()}?{access}", flags)
            self._database.execute("PRAGMA writable_schema = ON")  # which lets a file that is cut short be read
            topics = self._database.execute("SELECT id, name, type, serialization_format FROM topics")
            self.channels = {number: Channel(*map(str, names)) for number, *names in topics}
            for row in self._database.execute("SELECT timestamp, topic_id, id FROM messages ORDER BY id"):
                rows.extend(row)
        except (apsw.Error, TypeError) as error:
            if not rows:
                raise BitlocError(
                    f"it is cut short, damaged or not a bag ({error}). Try {self.remedy} on it."
                ) from error
            self.cut = True
        self._rows = np.array(rows[: len(rows) // 3 * 3], np.int64).reshape(-1, 3)
        while self.cut and len(self._rows):  # the last one that can be read may have zeros for its end, so goes too
            (_, piece, offset), self._rows = self._rows[-1].tolist(), self._rows[:-1]
            with suppress(ValueError):
                self.read(piece, offset)
                break

    def entries(self, channel: int) -> np.ndarray:
        return self._rows[self._rows[:, 1] == channel]

    def read(self, piece: int, offset: int, most: int = -1) -> Bytes:
        try:
            with self._lock, self._database.blob_open("main", "messages", "data", offset, False) as blob:
                content = blob.read(most)
        except apsw.Error as error:
            raise ValueError(error) from error
        return content

    def heads(self, entries: np.ndarray) -> Iterator[Bytes]:
        for _, piece, offset in entries.tolist():
            try:
                yield self.read(piece, offset, HEAD_BYTES)
            except ValueError:
                yield b""
