"""The MCAP format, with ROS 1 or ROS 2 messages."""

import io
import struct
from pathlib import Path

import numpy as np
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode

from bitloc.io.bags.chunked import Chunk, ChunkedFile, Span
from bitloc.io.bags.storage import Channel

_RECORD = struct.Struct("<BQ")
_MESSAGE = struct.Struct("<H4xq8x")  # channel and record time
_CHUNK = struct.Struct("<16xQII")  # unpacked size, checksum, and the length of the codec's name
_MAX_DESCRIPTION_BYTES = 1 << 24


class McapFile(ChunkedFile):
    magic = b"\x89MCAP0\r\n"
    remedy = "`mcap recover`"

    def __init__(self, path: Path):
        self._types = {0: "no type"}
        super().__init__(path)

    def _visit(self, span: Span, at: int, piece: int) -> int:
        kind, size = _RECORD.unpack(span.read(at, _RECORD.size))
        start = at + _RECORD.size
        if kind == Opcode.CHUNK:
            unpacked, crc, length = _CHUNK.unpack(span.read(start, _CHUNK.size))
            codec, packed = struct.unpack(f"<{length}sQ", span.read(start + _CHUNK.size, min(length, 64) + 8))
            self._add_chunk(Chunk(start + _CHUNK.size + length + 8, packed, unpacked, codec.decode(), crc))
        elif not kind or start + size > span.end:
            raise ValueError("the last record is cut short")
        elif kind == Opcode.MESSAGE_INDEX:
            channel, length = struct.unpack("<HI", span.read(start, 6))
            self._add_index(channel, span.read(start + 6, min(length, size) // 16 * 16))
        elif kind == Opcode.MESSAGE:
            channel, time = _MESSAGE.unpack(span.read(start, _MESSAGE.size))
            self._met[channel].append((time, piece, at))
        elif kind in (Opcode.SCHEMA, Opcode.CHANNEL):
            self._describe(kind, ReadDataStream(io.BytesIO(span.read(start, min(size, _MAX_DESCRIPTION_BYTES)))))
        elif kind == Opcode.FOOTER:
            self.cut = False
            return span.end
        return start + size

    def _describe(self, kind: int, stream: ReadDataStream) -> None:
        try:
            if kind == Opcode.SCHEMA:
                schema = records.Schema.read(stream)
                self._types[schema.id] = schema.name
            else:
                channel = records.Channel.read(stream)
                name = self._types.get(channel.schema_id, "")
                self.channels[channel.id] = Channel(channel.topic, name, channel.message_encoding)
        except McapError as error:
            raise ValueError(error) from error

    def _payload(self, span: Span, at: int) -> tuple[int, int]:
        kind, size = _RECORD.unpack(span.read(at, _RECORD.size))
        if kind != Opcode.MESSAGE or size < _MESSAGE.size:
            raise ValueError("an index points beside its message")
        return at + _RECORD.size + _MESSAGE.size, size - _MESSAGE.size

    def _parse_index(self, index: bytes) -> np.ndarray:
        return np.frombuffer(index, "<i8").reshape(-1, 2)
