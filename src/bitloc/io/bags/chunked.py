"""What ROS 1 bags and MCAP share: a run of records, with the messages in chunks, each followed by its index.

The libraries' own readers go forwards only, need the file's end, and unpack whatever a chunk claims. Stepping from
record to record instead finds every message of a whole or a cut file without unpacking it.
"""

import os
from abc import ABC, abstractmethod
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from bitloc.errors import BitlocError
from bitloc.io.bags.storage import HEAD_BYTES, Bytes, Channel, unpack
from bitloc.io.faults import DAMAGE
from bitloc.io.records import check_unpacked

IN_FILE = -1
"""The piece of a message that is not compressed. Its offset counts from the start of the file."""
_MESSAGE_HEADER_BYTES = 1024
_CHUNKS_KEPT = 3  # one for each of two threads, and one that they straddle
_EARLY_BYTES = 1 << 27


class Span(NamedTuple):
    """The file, or an unpacked chunk."""

    fetch: Callable[[int, int], Bytes]
    end: int

    def read(self, start: int, size: int) -> Bytes:
        if start < 0 or start + size > self.end:
            raise ValueError(f"a record of {size:,} bytes runs past the end")
        return self.fetch(start, size)


class Chunk(NamedTuple):
    start: int
    packed: int
    size: int
    codec: str
    """Empty if it is not compressed."""
    crc: int = 0
    """Of its unpacked bytes; 0 if it has none."""


class ChunkedFile(ABC):
    magic: bytes
    remedy: str

    def __init__(self, path: Path):
        self.path, self.cut = path, True
        self.channels: dict[int, Channel] = {}
        self.chunks: list[Chunk] = []
        self._indexes: dict[int, dict[int, bytes]] = defaultdict(dict)  # by channel, then by chunk
        self._met: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        self._early: dict[Chunk, Span] = {}
        """Chunks that had to be unpacked on opening, each kept until it is first read, up to `_EARLY_BYTES` in all."""
        self._early_bytes = 0
        self._unpacked = lru_cache(_CHUNKS_KEPT)(partial(_early_or_unpacked, path, self._early))
        self._verified: set[Chunk] = set()
        with _opened(path) as file:
            if file.end < len(self.magic) or file.read(0, len(self.magic)) != self.magic:
                raise BitlocError("it does not begin as such a bag does. Check that it is one, and copy it again.")
            self._walk(file, len(self.magic), file.end, IN_FILE)
            self._complete(file)

    @abstractmethod
    def _visit(self, span: Span, at: int, piece: int) -> int:
        """Take note of the record there, and return where the next begins. Meeting the file's end clears `cut`."""

    @abstractmethod
    def _payload(self, span: Span, at: int) -> tuple[int, int]:
        """The start and size of the message in the record there."""

    @abstractmethod
    def _parse_index(self, index: bytes) -> np.ndarray:
        """(N, 2) record times in ns, and offsets in the chunk."""

    def _add_chunk(self, chunk: Chunk) -> None:
        if chunk.codec:
            check_unpacked(chunk.size)
        self.chunks.append(chunk)

    def _add_index(self, channel: int, index: Bytes) -> None:
        if len(index) and self.chunks:
            self._indexes[channel][len(self.chunks) - 1] = bytes(index)

    def _walk(self, span: Span, at: int, end: int, piece: int) -> bool:
        """Whether all of the records were whole."""
        try:
            while at < end:
                at = self._visit(span, at, piece)
        except BitlocError:
            raise
        except DAMAGE:
            return False
        return True

    def _complete(self, file: Span) -> None:
        """Look inside the chunks that have no index, and inside others until every channel has its description."""
        if self.cut:
            for indexes in self._indexes.values():
                indexes.pop(len(self.chunks) - 1, None)  # they may be only some of its indexes
        indexed = {number for indexes in self._indexes.values() for number in indexes}
        for number in range(len(self.chunks)):
            if number not in indexed:
                self.cut |= not self._walk_chunk(file, number)
        met, self._met = self._met, defaultdict(list)
        likely = {0, *(min(indexes) for indexes in self._indexes.values() if indexes)}
        for number in sorted(indexed, key=lambda number: (number not in likely, number)):
            if all(channel in self.channels and self.channels[channel].type for channel in (*self._indexes, *met)):
                break
            self._walk_chunk(file, number)
        self._met = met

    def _walk_chunk(self, file: Span, number: int) -> bool:
        chunk = self.chunks[number]
        if not chunk.codec:
            return self._walk(file, chunk.start, chunk.start + chunk.packed, IN_FILE)
        with suppress(ValueError):
            return self._walk(self._unpack_early(chunk), 0, chunk.size, number)
        return False

    def _unpack_early(self, chunk: Chunk) -> Span:
        span = self._early.get(chunk) or _unpacked(self.path, chunk)
        if chunk not in self._early and self._early_bytes + span.end <= _EARLY_BYTES:
            self._early[chunk] = span
            self._early_bytes += span.end
        return span

    def entries(self, channel: int) -> np.ndarray:
        starts = np.array([(chunk.start, bool(chunk.codec)) for chunk in self.chunks] + [(0, 0)], np.int64)
        indexes = self._indexes.get(channel, {})
        times, offsets = self._parse_index(b"".join(indexes.values())).T
        each = sum(map(len, indexes.values())) // max(len(times), 1)
        numbers = np.repeat(np.array(list(indexes), np.int64), [len(index) // each for index in indexes.values()])
        start, packed = starts[numbers].T
        listed = np.column_stack([times, np.where(packed, numbers, IN_FILE), np.where(packed, 0, start) + offsets])
        rows = np.vstack([listed, np.array(self._met.get(channel, []), np.int64).reshape(-1, 3)])
        return rows[np.lexsort((rows[:, 2], np.where(rows[:, 1] == IN_FILE, rows[:, 2], starts[rows[:, 1], 0])))]

    def read(self, piece: int, offset: int) -> Bytes:
        if piece != IN_FILE:
            span = self._unpacked(self.chunks[piece])
            return span.read(*self._payload(span, offset))
        with _opened(self.path) as file:
            if number := bisect(self.chunks, offset, key=lambda chunk: chunk.start):
                self._verify_plain(file, self.chunks[number - 1], offset)
            return file.read(*self._payload(file, offset))

    def _verify_plain(self, file: Span, chunk: Chunk, offset: int) -> None:
        if chunk.crc and offset < chunk.start + chunk.packed <= file.end and chunk not in self._verified:
            _check_sum(file.read(chunk.start, chunk.packed), chunk)
            self._verified.add(chunk)

    def _start_of(self, chunk: Chunk, needed: int) -> Span:
        """A large scan ends its chunk, so little more than its start is unpacked. Small ones take nearly all of it."""
        if chunk in self._early or (4 * needed > 3 * chunk.size and self._early_bytes + chunk.size <= _EARLY_BYTES):
            with suppress(ValueError):  # the scans of a damaged chunk keep their stamps, and fail when they are read
                return self._unpack_early(chunk)
        with suppress(ValueError), _opened(self.path) as file:
            return _memory(unpack(_packed(file, chunk), chunk.codec, min(chunk.size, needed)))
        return _memory(b"")

    def heads(self, entries: np.ndarray) -> Iterator[Bytes]:
        with _opened(self.path) as file:
            for piece, rows in groupby(entries.tolist(), lambda row: row[1]):
                offsets, span = [row[2] for row in rows], file
                if piece != IN_FILE:
                    span = self._start_of(self.chunks[piece], max(offsets) + _MESSAGE_HEADER_BYTES)
                for offset in offsets:
                    try:
                        start, size = self._payload(span, offset)
                        yield span.read(start, min(size, HEAD_BYTES))
                    except DAMAGE:
                        yield b""


@contextmanager
def _opened(path: Path) -> Iterator[Span]:
    """Each use opens the file anew, so threads share no position and a drive holds nothing open."""
    with open(path, "rb") as stream:

        def fetch(start: int, size: int) -> bytes:
            stream.seek(start)
            return stream.read(size)

        yield Span(fetch, os.fstat(stream.fileno()).st_size)


def _early_or_unpacked(path: Path, early: dict[Chunk, Span], chunk: Chunk) -> Span:
    return early.pop(chunk, None) or _unpacked(path, chunk)


def _unpacked(path: Path, chunk: Chunk) -> Span:
    with _opened(path) as file:
        packed = _packed(file, chunk)
    content = unpack(packed, chunk.codec, chunk.size + 1)  # so that the codec reaches its own checksum, if it has one
    if len(packed) == chunk.packed:  # what is left of one that is cut short cannot be checked
        _check_sum(content, chunk)
    return _memory(content)


def _packed(file: Span, chunk: Chunk) -> Bytes:
    return file.read(chunk.start, min(chunk.packed, file.end - chunk.start))


def _check_sum(content: Bytes, chunk: Chunk) -> None:
    if chunk.crc and crc32(content) != chunk.crc:
        raise ValueError("its chunk does not match its checksum")


def _memory(content: bytes) -> Span:
    view = memoryview(content)
    return Span(lambda start, size: view[start : start + size], len(view))
