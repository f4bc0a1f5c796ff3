"""Finding the nearest surfel to each of many points."""

import numpy as np

from bitloc.geometry.small import dot, plus
from bitloc.jit import inline, kernel, popcount
from bitloc.registration.bricks import brick_at, mask_of, page_at
from bitloc.registration.surfels import SurfelGrid, offset_of, traits

_BATCH, _FAR, _NONE = 256, 1e9, (1 << 31) - 1
# For each axis, the voxels of a brick that lie at `first` or `first + 1` along it, for `first` from −1 to 3.
_BLOCKS = np.array(
    [
        [sum(1 << bit for bit in range(64) if (bit >> shift & 3) - first in (0, 1)) for first in range(-1, 4)]
        for shift in (4, 2, 0)
    ],
    np.uint64,
)
_SLOTS = np.array([bit >> 2 & 4 | bit >> 1 & 2 | bit & 1 for bit in range(64)], np.uint8)


def surfels_under(grid: SurfelGrid, points: np.ndarray, tolerance: float) -> np.ndarray:
    """For each point, the nearest surfel if that is within a voxel and its plane within the tolerance, or -1."""
    found, away = nearest_surfels(grid, np.ascontiguousarray(points.T, np.float64) / grid.voxel)
    above = np.einsum("ij,ji->i", traits(grid.surfels[found])[0], away) * grid.voxel
    return np.where((np.einsum("ij,ij->j", away, away) < 1) & (abs(above) < tolerance), found, -1)


@kernel
def nearest_surfels(grid: SurfelGrid, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (3, N) places: the nearest surfel in the eight voxels around each (or -1), and the (3, N) offsets from them.

    Units: voxels. The eight differ in which of their coordinates are odd, and that gives each its slot.
    """
    u, f32, count = np.uint64, np.float32, places.shape[1]
    found, away = np.empty(count, np.int64), np.empty((3, count), f32)
    lows, gaps = np.empty((3, _BATCH), np.int32), np.empty((6, _BATCH), f32)
    slots, best = np.empty((2, 8, _BATCH), np.int32), np.empty(_BATCH, np.int32)
    visits, queue = np.empty(8 * _BATCH + 1, np.uint32), np.empty(16 * _BATCH + 2, u)
    for first in range(0, count, _BATCH):
        size = min(_BATCH, count - first)
        for axis in range(3):
            for p in range(size):
                place = min(max(places[axis, u(first + p)], -_FAR), _FAR)
                low = np.floor(place - 0.5)
                lows[axis, p], gaps[axis, p] = np.int32(low), place - low
            for p in range(size):  # from the corner of the even voxel, and of the odd one
                gap, odd = gaps[axis, p], f32(lows[axis, p] & 1)
                gaps[axis, p], gaps[3 + axis, p] = gap - odd, gap + odd - f32(1)
        for slot in range(8):
            for p in range(size):
                slots[0, slot, p] = -1
        _fill_slots(grid, lows, visits[: _list_visits(lows, size, visits)], queue, slots)
        for p in range(size):
            best[p] = _NONE
        for slot in range(8):
            xs, ys, zs = gaps[3 * (slot >> 2)], gaps[1 + 3 * (slot >> 1 & 1)], gaps[2 + 3 * (slot & 1)]
            for p in range(size):
                offset = plus((xs[p], ys[p], zs[p]), offset_of(slots[1, slot, p]), f32(-1))
                rank = np.int32(np.int32(dot(offset, offset) * f32(1 << 27)) & ~7 | slot)
                best[p] = min(best[p], rank if slots[0, slot, p] >= 0 else np.int32(_NONE))
        for p in range(size):
            at, slot = u(first + p), best[p] & 7
            gap = gaps[u(3 * (slot >> 2)), p], gaps[u(1 + 3 * (slot >> 1 & 1)), p], gaps[u(2 + 3 * (slot & 1)), p]
            away[0, at], away[1, at], away[2, at] = plus(gap, offset_of(slots[1, u(slot), p]), f32(-1))
            found[at] = slots[0, u(slot), p]
    return found, away


@inline
def _list_visits(lows: np.ndarray, count: int, room: np.ndarray) -> int:
    """One for each brick that a block touches: the block's number, and a bit for each axis along which it crosses."""
    for p in range(count):
        room[p] = p << 3
    end = np.uint64(count)
    for axis in range(3):
        for n in range(end):
            room[end] = room[n] | 4 >> axis
            end += np.uint64(lows[axis, np.uint64(room[n] >> 3)] & 3 == 3)
    return int(np.int64(end))


@inline
def _fill_slots(grid: SurfelGrid, lows: np.ndarray, visits: np.ndarray, queue: np.ndarray, slots: np.ndarray) -> None:
    """With each voxel's number and surfel.

    How many a visit finds cannot be foreseen, and a loop over them would spend most of its time on wrong guesses. So a
    visit takes one, and goes to the back of a queue if it has more, with no branch.
    """
    u, (directory, pages, bricks, surfels, _) = np.uint64, grid
    head = tail = u(0)
    for visit in visits:
        p = u(visit >> 3)
        low_i, low_j, low_k = lows[0, p], lows[1, p], lows[2, p]
        i, j, k = low_i + (visit >> 2 & 1), low_j + (visit >> 1 & 1), low_k + (visit & 1)
        brick = brick_at(pages, page_at(directory, i, j, k), i, j, k)
        block = _BLOCKS[0, u(low_i - (i & ~3) + 1)] & _BLOCKS[1, u(low_j - (j & ~3) + 1)]
        rest = mask_of(bricks, brick) & block & _BLOCKS[2, u(low_k - (k & ~3) + 1)]
        queue[tail], queue[tail + u(1)] = rest, u(brick) << u(32) | p
        tail += u(2 * (rest != 0))
    while head < tail:
        rest, whose = queue[head], queue[head + u(1)]
        queue[tail], queue[tail + u(1)] = rest & (rest - u(1)), whose
        head, tail = head + u(2), tail + u(2 * (rest & (rest - u(1)) != 0))
        brick, p, below = np.uint32(whose >> u(32)), u(np.uint32(whose)), (rest - u(1)) & ~rest
        slot, s = _SLOTS[u(popcount(below))], u(bricks[brick, 2]) + u(popcount(mask_of(bricks, brick) & below))
        slots[0, slot, p], slots[1, slot, p] = s, surfels[s]
