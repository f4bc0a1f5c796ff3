"""LZF, a piece at a time. The library unpacks only a whole stream."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from bitloc.jit import kernel

_WINDOW, _LONGEST_RUN = 8192, 264  # how far back a reference reaches, and the most that it gives
_STRIDE = 1 << 22


@dataclass
class LzfCursor:
    """A place among the unpacked bytes. A copy goes on from there by itself."""

    stream: BinaryIO
    at: int
    end: int
    """Both in the file."""
    window: bytes = b""
    ahead: int = 0
    """How many bytes at the window's end are yet to be read."""

    def read(self, size: int) -> np.ndarray:
        self.stream.seek(self.at)
        packed = np.frombuffer(self.stream.read(min(2 * size + _LONGEST_RUN, self.end - self.at)), np.uint8)
        start = len(self.window) - self.ahead
        plain = np.empty(len(self.window) + size + _LONGEST_RUN, np.uint8)
        plain[: len(self.window)] = np.frombuffer(self.window, np.uint8)
        used, filled = _unpack(packed, plain, len(self.window), start + size)
        if filled < start + size:
            raise ValueError("its compressed points end early")
        self.at, self.ahead = self.at + used, filled - start - size
        self.window = plain[max(filled - _WINDOW, 0) : filled].tobytes()
        return plain[start : start + size].copy()  # which is aligned

    def skip(self, size: int) -> None:
        for done in range(0, size, _STRIDE):
            self.read(min(_STRIDE, size - done))


@kernel
def _unpack(packed: np.ndarray, plain: np.ndarray, filled: int, wanted: int) -> tuple[int, int]:
    """Whole runs, until `wanted` bytes are filled or one is damaged. Returns the bytes used, and those filled."""
    at = 0
    while filled < wanted and at + 1 < len(packed):
        control = np.int64(packed[at])
        literal, length = control < 32, control >> 5
        after = at + 2 + (control if literal else np.int64(length == 7))
        if after > len(packed):
            break
        if literal:
            length = control + 1
            for n in range(length):
                plain[filled + n] = packed[at + 1 + n]
        else:
            length += 2 + (np.int64(packed[at + 1]) if length == 7 else 0)
            source = filled - ((control & 31) << 8) - np.int64(packed[after - 1]) - 1
            if source < 0:
                break
            for n in range(length):  # it may overlap what it writes
                plain[filled + n] = plain[source + n]
        at, filled = int(after), int(filled + length)
    return at, filled
