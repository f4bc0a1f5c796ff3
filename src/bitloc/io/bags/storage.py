"""What one file of a bag offers, whatever its format."""

import bz2
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import lz4.frame
import numpy as np
import zstandard

from bitloc.errors import BitlocError
from bitloc.io.records import check_unpacked

Bytes = bytes | memoryview
HEAD_BYTES = 64
"""Enough of a message for its stamp."""
_FIRST_ROOM_BYTES = 1 << 26  # the libraries allocate all that they are allowed, and `most` may be a damaged number


class Channel(NamedTuple):
    topic: str
    type: str
    encoding: str
    """`ros1` or `cdr`, if it is a ROS message."""


class Storage(Protocol):
    channels: dict[int, Channel]
    cut: bool
    """Whether the file ends early, or is damaged from some point on."""
    remedy: str
    """The command that repairs such a file."""

    def entries(self, channel: int) -> np.ndarray:
        """(N, 3) int64 in the order written: each message's record time in ns, then two numbers that locate it."""

    def read(self, piece: int, offset: int) -> Bytes:
        """Any number of threads may call it."""

    def heads(self, entries: np.ndarray) -> Iterator[Bytes]:
        """At least the start of each message, at less cost than the whole."""


def unpack(packed: Bytes, codec: str, most: int) -> bytes:
    """No more than `most` bytes, whatever the stream claims; fewer if it is cut short."""
    room = min(check_unpacked(most), _FIRST_ROOM_BYTES + 20 * len(packed))
    while len(content := _unpack(packed, codec, room)) == room < most:
        room = min(most, 4 * room)
    return content


def _unpack(packed: Bytes, codec: str, most: int) -> bytes:
    try:
        if codec == "zstd":
            return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).read(most)
        if codec == "lz4":
            return lz4.frame.decompress_chunk(lz4.frame.create_decompression_context(), packed, most)[0]
        if codec == "bz2":
            return bz2.BZ2Decompressor().decompress(packed, most)
    except (zstandard.ZstdError, RuntimeError, OSError) as error:
        raise ValueError(f"{codec}: {error}") from error
    raise BitlocError(f"it is compressed with {codec!r}, not lz4, bz2 or zstd. Convert it.")
