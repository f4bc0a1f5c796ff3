"""Making the network's images on the device, by the functions that make them on the CPU.

A block of threads draws one image in shared memory, where setting bits atomically is cheap.
"""

import numpy as np
from numba import cuda

from bitloc.engine.cuda.runtime import Array, device_kernel
from bitloc.geometry.polar import BANDS, COLUMNS, pixel_code, pixel_of

TABLES = "Tuple((uint32[::1], float64, uint8[::1], float64, float64))"
"""The type of `PolarGrid.tables`."""
PIXELS = COLUMNS * BANDS
POINTS_A_THREAD = 4


@cuda.jit(device=True, forceinline=True)
def clear(canvas: Array) -> None:
    for pixel in range(cuda.threadIdx.x, PIXELS, cuda.blockDim.x):
        canvas[pixel] = 0
    cuda.syncthreads()


@cuda.jit(device=True, forceinline=True)
def mark(canvas: Array, x: np.float32, y: np.float32, z: np.float32, height: float, tables: tuple) -> None:
    ring_bits, per_range, bands, floor, per_height = tables
    column, band, bits = pixel_of(pixel_code(x, y, z, height - floor, per_range, per_height), ring_bits, bands)
    if bits:
        cuda.atomic.or_(canvas, column * BANDS + band, bits)


@cuda.jit(device=True, forceinline=True)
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
