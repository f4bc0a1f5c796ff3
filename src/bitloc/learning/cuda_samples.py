"""Drawing training samples on the device, by the functions that draw them on the CPU."""

import numpy as np
from numba import cuda

from bitloc.engine.cuda.projection import PIXELS, TABLES, clear, mark, store
from bitloc.engine.cuda.runtime import Array, Stream, device_kernel
from bitloc.learning import samples
from bitloc.learning.samples import OCCLUDER_POINTS, OCCLUDERS, Changes, Sampler

_CHANGES = (
    "Tuple((int64[::1], int64[::1], float64[:, ::1], float64[::1], float64[:, ::1], float64[::1], float64[:, :, ::1]))"
)


class CudaSampler:
    """Holds a sampler's views on the device."""

    def __init__(self, sampler: Sampler):
        self._stream, self._first_column = Stream(), sampler.grid.sector[0]
        self._points, self._tables = self._stream.upload(sampler.bank.points), self._stream.upload(sampler.grid.tables)

    def draw(self, changes: Changes, images: Array) -> None:
        """Fill (samples, columns, BANDS) uint32 on the device, which nothing may be reading."""
        arguments = self._points, self._stream.upload(changes), self._tables, self._first_column, images
        self._stream.launch(draw, len(changes.starts), 128, *arguments)
        self._stream.wait()


@device_kernel(f"int16[:, ::1], {_CHANGES}, {TABLES}, int64, uint32[:, :, ::1]")
def draw(points: Array, changes: tuple, tables: tuple, first_column: int, images: Array) -> None:
    starts, lengths, shifts, turns, tilts, heights, occluders = changes
    b, thread, threads = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    canvas, shadows = cuda.shared.array(PIXELS, np.uint32), cuda.shared.array((OCCLUDERS, 5), np.float32)
    height, move = heights[b], samples.move_of(shifts[b], turns[b], tilts[b])
    if thread < OCCLUDERS:
        for i, value in enumerate(samples.shadow_of(occluders[b, thread], height)):
            shadows[thread, i] = value
    clear(canvas)
    for p in range(starts[b] + thread, starts[b] + lengths[b], threads):
        x, y, z = samples.moved(points[0, p], points[1, p], points[2, p], move)
        seen = True
        for s in shadows:
            seen &= not samples.hidden(x, y, z, (s[0], s[1], s[2], s[3], s[4]))
        if seen:
            mark(canvas, x, y, z, height, tables)
    for n in range(thread, OCCLUDERS * OCCLUDER_POINTS, threads):
        occluder = occluders[b, n // OCCLUDER_POINTS]
        if occluder[1] != 0:
            x, y, z = samples.occluder_point(occluder, n % OCCLUDER_POINTS, height)
            mark(canvas, x, y, z, height, tables)
    store(canvas, first_column, images[b])
