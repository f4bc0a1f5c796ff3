"""The device's memory, which checks every access."""

import numpy as np

_SIZE, _GUARD = 1 << 30, 256
_THREAD_BITS = 26


class Fault(AssertionError):
    pass


class Memory:
    def __init__(self):
        self._bytes, self._valid, self._end = np.zeros(_SIZE, np.uint8), np.zeros(_SIZE, bool), _GUARD
        # Who last read and wrote each value of a size, and when. Pages that are never touched cost nothing.
        self._stamps = {size: np.zeros((2, _SIZE // size), np.int64) for size in (4, 8)}
        self.clock = 1

    def allocate(self, shape, dtype):
        """Filled with NaN, or with −1, so that reading what was never written shows."""
        start, size = self._end, int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._end += size + -size % _GUARD + _GUARD
        self._bytes[start : start + size], self._valid[start : start + size] = 255, True
        return self._bytes[start : start + size].view(dtype).reshape(shape)

    def address(self, array):
        if array.size and not np.shares_memory(array, self._bytes):
            raise Fault("a kernel was given memory that is not the device's")
        return (array.ctypes.data - self._bytes.ctypes.data) % _SIZE

    def cells(self, addresses, dtype):
        """An array, and where these addresses are in it."""
        if addresses.max() >= _SIZE or (addresses % dtype.itemsize).any() or not self._valid[addresses].all():
            raise Fault("an access outside every array")
        return self._bytes.view(dtype), (addresses // dtype.itemsize).astype(np.int64)

    def note(self, cells, size, writing, threads, block_size, since, launched):
        """`since` is when each thread's block last met at a barrier, and `launched` when the kernel started."""
        if size not in self._stamps:
            return
        (read, written), mine = self._stamps[size], since << _THREAD_BITS | threads
        earlier = [written[cells]]
        if writing:
            written[cells] = mine
            earlier += [read[cells], written[cells]]
        else:
            read[cells] = mine
        for stamps in earlier:
            if stamps.max() >> _THREAD_BITS >= launched:
                when, who = stamps >> _THREAD_BITS, stamps & (1 << _THREAD_BITS) - 1
                unordered = (when == since) | (who // block_size != threads // block_size)
                if ((when >= launched) & (who != threads) & unordered).any():
                    raise Fault("two threads race for one value")
