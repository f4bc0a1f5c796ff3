"""The ROS 1 bag format, version 2.0."""

import io
import struct

import numpy as np
from rosbags.rosbag1.reader import Header, ReaderError, RecordType

from bitloc.errors import BitlocError
from bitloc.io.bags.chunked import IN_FILE, Chunk, ChunkedFile, Span
from bitloc.io.bags.storage import Channel

_LENGTH = struct.Struct("<I")
_MAX_HEADER_BYTES = 1 << 24


class Ros1File(ChunkedFile):
    magic = b"#ROSBAG V2.0\n"
    remedy = "`rosbag reindex`"
    _summaries_due = -1

    def _visit(self, span: Span, at: int, piece: int) -> int:
        start, size = self._payload(span, at)
        try:
            self._note(span, _header(span, at, start - 4), at, start, size, piece)
        except ReaderError as error:
            raise ValueError(error) from error
        return start + size

    def _note(self, span: Span, header: Header, at: int, start: int, size: int, piece: int) -> None:
        kind = header.get_uint8("op")
        if kind == RecordType.CHUNK:
            codec = header.get_string("compression").replace("none", "")
            self._add_chunk(Chunk(start, size, header.get_uint32("size"), codec))
        elif start + size > span.end:
            raise ValueError("the last record is cut short")
        elif kind == RecordType.IDXDATA:
            self._add_index(header.get_uint32("conn"), span.read(start, size - size % 12))
        elif kind == RecordType.MSGDATA:
            self._met[header.get_uint32("conn")].append((header.get_time("time"), piece, at))
        elif kind == RecordType.CONNECTION:
            described = _header(span, start - 4, start + size)
            channel = Channel(header.get_string("topic"), described.get_string("type"), "ros1")
            self.channels[header.get_uint32("conn")] = channel
        elif kind == RecordType.BAGHEADER and header.get("encryptor"):
            raise BitlocError("it is encrypted. Run `rosbag decrypt` on it.")
        elif kind == RecordType.BAGHEADER and header.get_uint64("index_pos"):
            self._summaries_due = header.get_uint32("chunk_count")
        elif kind == RecordType.CHUNK_INFO and piece == IN_FILE:  # a closed bag ends with one for each chunk
            self._summaries_due -= 1
        if not self._summaries_due and piece == IN_FILE and start + size == span.end:
            self.cut = False

    def _payload(self, span: Span, at: int) -> tuple[int, int]:
        start = at + 8 + _LENGTH.unpack(span.read(at, 4))[0]
        return start, _LENGTH.unpack(span.read(start - 4, 4))[0]

    def _parse_index(self, index: bytes) -> np.ndarray:
        seconds, nanoseconds, offsets = np.frombuffer(index, "<u4").reshape(-1, 3).astype(np.int64).T
        return np.column_stack([seconds * 10**9 + nanoseconds, offsets])


def _header(span: Span, start: int, end: int) -> Header:
    return Header.read(io.BytesIO(span.read(start, min(end - start, _MAX_HEADER_BYTES))))
