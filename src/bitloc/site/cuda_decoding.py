"""`Places.decode` on the device, so that only a few places' sums, or only poses, cross to the host."""

import numpy as np
from numba import cuda

from bitloc.engine.cuda.runtime import Array, device_function, device_kernel
from bitloc.site.places import cluster


@device_function
def _sum_at(sums: Array, n: int, heading: int, place: int, headings: int) -> int:
    """A narrow sensor's network gives one row, in which each place has its headings side by side."""
    return sums[n, heading, place] if sums.shape[1] > 1 else sums[n, 0, place * headings + heading]


@device_kernel("int32[:, :, ::1], int64, int64, boolean[::1], int64[:, ::1]")
def rank(sums: Array, headings: int, bound: int, allowed: Array, keys: Array) -> None:
    """Distinct positive keys that order the allowed places by their best sum, which lies within ±`bound`."""
    places = keys.shape[1]
    n, place = divmod(cuda.grid(1), places)
    if n < len(keys):
        best, wanted = -bound, allowed[place]
        for heading in range(headings):
            best = max(best, _sum_at(sums, n, heading, place, headings))
        keys[n, place] = (best + bound + 1) * places - place if wanted else 0


@device_function
def _least_chosen(keys: Array, highest: int, size: int) -> int:
    """By bisection, a positive number that `size` keys reach, or that all the positive ones do if they are fewer."""
    tallies = cuda.shared.array(64, np.int32)  # one for each round, so that none has to be cleared in between
    if cuda.threadIdx.x < 64:
        tallies[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    low, high, turn = 1, highest, 0
    while low < high:
        middle, mine = (low + high + 1) >> 1, 0
        place = np.int64(cuda.threadIdx.x)
        while place < len(keys):  # `range` would divide, in 64 bits, in every round
            mine += keys[place] >= middle
            place += cuda.blockDim.x
        if mine:
            cuda.atomic.add(tallies, turn, mine)
        cuda.syncthreads()
        if tallies[turn] == size:
            return middle
        low, high = (middle, high) if tallies[turn] > size else (low, middle - 1)
        turn += 1
    return low


@device_kernel("int32[:, :, ::1], int64, int64[:, ::1], int64[:, ::1], int64[:, ::1], int32[::1], int32[:, :, ::1]")
def select(sums: Array, bound: int, keys: Array, chosen: Array, pools: Array, sizes: Array, pool_sums: Array) -> None:
    """For each image, a block finds the best places in order, how many they are, and their (headings, pool) sums."""
    n, thread, places, headings = cuda.blockIdx.x, cuda.threadIdx.x, keys.shape[1], pool_sums.shape[1]
    found = cuda.shared.array(1, np.int32)
    if thread == 0:
        found[0] = 0
    least = _least_chosen(keys[n], (2 * bound + 1) * places, pools.shape[1])
    for place in range(thread, places, cuda.blockDim.x):
        if keys[n, place] >= least:
            chosen[n, cuda.atomic.add(found, 0, 1)] = keys[n, place]
    cuda.syncthreads()
    size = found[0]
    for slot in range(thread, size, cuda.blockDim.x):
        key, better = chosen[n, slot], 0
        for other in range(size):
            better += chosen[n, other] > key
        # In order, keys are no longer needed, and unlike `pools` they are never in the host's memory.
        pools[n, better] = keys[n, better] = -key % places
    cuda.syncthreads()
    for heading in range(thread >> 5, headings, cuda.blockDim.x >> 5):  # a warp for each
        for slot in range(cuda.laneid, size, 32):
            pool_sums[n, heading, slot] = _sum_at(sums, n, heading, keys[n, slot], headings)
    if thread == 0:
        sizes[n] = size


@device_kernel(
    "int32[:, :, ::1], int64[::1], int64[:, ::1], int32[::1], float64[:, ::1], float64[:, ::1], float64, float64, "
    "boolean[:, ::1], float64[:, :, :, ::1], float64[:, ::1]"
)
def cluster_each(
    pool_sums: Array, slots: Array, pools: Array, sizes: Array, positions: Array, ups: Array, spacing: float,
    temperature: float, taken: Array, poses: Array, scores: Array,
) -> None:  # fmt: skip
    """A block of one thread for each image: the work is serial, and its branches would hold up the rest of a warp."""
    n = cuda.blockIdx.x
    pool = pools[n, : sizes[n]]
    found = cluster(pool_sums[n], slots, pool, positions, ups, spacing, temperature, taken[n], poses[n], scores[n])
    for missing in range(found, scores.shape[1]):
        scores[n, missing] = np.nan
