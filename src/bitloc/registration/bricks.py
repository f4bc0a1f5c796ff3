"""A sparse voxel index with no hashing and no branches.

A brick is 4×4×4 voxels: a 64-bit mask of the occupied ones, and the number of its first voxel. A page lists the
bricks of an 8×8×8 block, and a dense directory lists the pages. Page 0 and brick 0 are empty and stand for all of
the empty space.
"""

from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.jit import inline, popcount

MAX_PAGES = 1 << 29  # the directory is address space, not memory: only its occupied parts are ever touched


class BrickIndex(NamedTuple):
    directory: np.ndarray
    """(X, Y, Z) int32 page numbers."""
    pages: np.ndarray
    """(P, 512) int32 brick numbers."""
    bricks: np.ndarray
    """(B, 2) uint64: mask, first voxel."""


def brick_order(cells: np.ndarray) -> np.ndarray:
    """The order in which (N, 3) voxels must be numbered: by brick, then by bit."""
    coarse = cells.astype(np.int64) >> 2
    return np.argsort(coarse[:, 0] << 44 | coarse[:, 1] << 25 | coarse[:, 2] << 6 | (cells & 3) @ (16, 4, 1))


def pack_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Brick coordinates and masks of distinct voxels that are in `brick_order`."""
    first = np.flatnonzero(np.diff(cells >> 2, axis=0, prepend=-1).any(axis=1))
    bits = np.uint64(1) << ((cells & 3) @ (16, 4, 1)).astype(np.uint64)
    return (cells[first] >> 2).astype(np.int32), np.bitwise_or.reduceat(bits, first)


def unpack_cells(corners: np.ndarray, masks: np.ndarray) -> np.ndarray:
    brick, bit = np.nonzero(_mask_bits(masks))
    return corners[brick] * 4 + np.stack([bit >> 4, bit >> 2 & 3, bit & 3], axis=1).astype(np.int32)


def index_bricks(corners: np.ndarray, masks: np.ndarray) -> BrickIndex:
    shape = tuple(int(side) + 1 for side in corners.max(axis=0) >> 3)
    if shape[0] * shape[1] * shape[2] > MAX_PAGES or max(shape) >= 1 << 15:
        raise BitlocError(f"The map spans {[32 * side for side in shape]} voxels, which is too many. Check the poses.")
    places, page = np.unique(np.ravel_multi_index(tuple((corners >> 3).T), shape), return_inverse=True)
    directory = np.zeros(shape, np.int32)
    directory.flat[places] = np.arange(1, len(places) + 1)
    pages = np.zeros((len(places) + 1, 512), np.int32)
    pages[page + 1, (corners & 7) @ (64, 8, 1)] = np.arange(1, len(corners) + 1)
    bricks = np.zeros((len(corners) + 1, 2), np.uint64)
    bricks[1:, 0] = masks
    bricks[2:, 1] = np.cumsum(_mask_bits(masks[:-1]).sum(axis=1))
    return BrickIndex(directory, pages, bricks)


def voxel_count(masks: np.ndarray) -> int:
    return int(np.count_nonzero(_mask_bits(masks)))


def _mask_bits(masks: np.ndarray) -> np.ndarray:
    return np.unpackbits(masks.view(np.uint8).reshape(-1, 8), axis=1, bitorder="little")


@inline
def page_at(directory: np.ndarray, i: int, j: int, k: int) -> int:
    a, b, c = np.uint64(i >> 5), np.uint64(j >> 5), np.uint64(k >> 5)
    inside = (
        (a < np.uint64(directory.shape[0])) & (b < np.uint64(directory.shape[1])) & (c < np.uint64(directory.shape[2]))
    )
    return directory[a, b, c] if inside else 0


@inline
def brick_at(pages: np.ndarray, page: int, i: int, j: int, k: int) -> np.uint32:
    return np.uint32(pages[np.uint32(page), np.uint32((i & 28) << 4 | (j & 28) << 1 | (k & 28) >> 2)])


@inline
def voxel_in(bricks: np.ndarray, brick: np.uint32, i: int, j: int, k: int) -> int:
    """The number of the voxel, or -1 when it is empty."""
    bit = np.uint64(1) << np.uint64((i & 3) << 4 | (j & 3) << 2 | (k & 3))
    mask = bricks[brick, 0]
    return int(np.int64(bricks[brick, 1])) + popcount(mask & (bit - np.uint64(1))) if mask & bit else -1


@inline
def voxel_at(directory: np.ndarray, pages: np.ndarray, bricks: np.ndarray, i: int, j: int, k: int) -> int:
    return voxel_in(bricks, brick_at(pages, page_at(directory, i, j, k), i, j, k), i, j, k)
