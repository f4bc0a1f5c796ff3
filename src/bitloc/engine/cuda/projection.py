"""Making the network's images on the device, by the functions that make them on the CPU.

A block of threads draws one image. A polar one fits in shared memory, where setting bits atomically is cheap.
"""

import math

import numpy as np
from numba import cuda

from bitloc.engine.cuda.runtime import Array, device_function, device_kernel
from bitloc.geometry.polar import BANDS, COLUMNS, pixel_code, pixel_of
from bitloc.geometry.range_image import CHANNELS, pixel_at, pixel_values, range_of

TABLES = "Tuple((uint32[::1], float64, uint8[::1], float64, float64))"
"""The type of `PolarGrid.tables`."""
PIXELS = COLUMNS * BANDS
POINTS_A_THREAD = 4
_RANGE_TABLES = "Tuple((int64, int64, float64, float64, float64[:, ::1]))"
_EMPTY = (1 << 63) - 1


@device_function
def clear(canvas: Array) -> None:
    for pixel in range(cuda.threadIdx.x, PIXELS, cuda.blockDim.x):
        canvas[pixel] = 0
    cuda.syncthreads()


@device_function
def mark(canvas: Array, x: np.float32, y: np.float32, z: np.float32, height: float, tables: tuple) -> None:
    ring_bits, per_range, bands, floor, per_height = tables
    column, band, bits = pixel_of(pixel_code(x, y, z, height - floor, per_range, per_height), ring_bits, bands)
    if bits:
        cuda.atomic.or_(canvas, column * BANDS + band, bits)


@device_function
def store(canvas: Array, first_column: int, image: Array) -> None:
    """Copy out the sensor's sector."""
    cuda.syncthreads()
    for pixel in range(cuda.threadIdx.x, image.size, cuda.blockDim.x):
        image[pixel // BANDS, pixel % BANDS] = canvas[(first_column * BANDS + pixel) % PIXELS]


@device_kernel(f"float32[:, :, ::1], int32[::1], float64[::1], {TABLES}, int64, uint32[:, :, ::1]")
def project(points: Array, counts: Array, heights: Array, tables: tuple, first_column: int, images: Array) -> None:
    """`PolarGrid.image` of the first `counts[n]` of each `points[n]`, which is (POINTS_A_THREAD·threads, 3)."""
    n, canvas = cuda.blockIdx.x, cuda.shared.array(PIXELS, np.uint32)
    # The inputs are in the host's memory. Asking for all of them before using any costs one trip rather than five.
    count, height, mine = counts[n], heights[n], cuda.local.array((POINTS_A_THREAD, 3), np.float32)
    for i in range(POINTS_A_THREAD):
        for axis in range(3):
            mine[i, axis] = points[n, i * cuda.blockDim.x + cuda.threadIdx.x, axis]
    clear(canvas)
    for i in range(POINTS_A_THREAD):
        if i * cuda.blockDim.x + cuda.threadIdx.x < count:
            mark(canvas, mine[i, 0], mine[i, 1], mine[i, 2], height, tables)
    store(canvas, first_column, images[n])


@device_kernel(f"float32[:, :, ::1], int32[::1], {_RANGE_TABLES}, uint64[:, ::1], float64[:, ::1]")
def project_ranges(points: Array, counts: Array, tables: tuple, nearest: Array, images: Array) -> None:
    """`RangeGrid.project` of the first `counts[n]` of each `points[n]`, to the start of `images[n]`."""
    n, thread, threads = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    for pixel in range(thread, nearest.shape[1], threads):
        nearest[n, pixel] = _EMPTY
    cuda.syncthreads()
    for p in range(thread, counts[n], threads):
        x, y, z = np.float64(points[n, p, 0]), np.float64(points[n, p, 1]), np.float64(points[n, p, 2])
        if x != 0 or y != 0:
            pixel = pixel_at(math.atan2(y, x), math.atan2(z, math.sqrt(x * x + y * y)), tables)
            # Positive floats are ordered as their bits are. The point's number settles a tie.
            bits = np.float32(range_of(x, y, z)).view(np.uint32)
            cuda.atomic.min(nearest, (n, pixel), np.uint64((np.int64(bits) << 32) + p))
    cuda.syncthreads()
    for pixel in range(thread, nearest.shape[1], threads):
        key = int(np.int64(nearest[n, pixel]))
        p = 0 if key == _EMPTY else key & 0xFFFFFFFF
        values = pixel_values(points[n, p, 0], points[n, p, 1], points[n, p, 2], 0.0, tables)
        for c in range(CHANNELS):
            images[n, pixel * CHANNELS + c] = 0.0 if key == _EMPTY else values[c]
