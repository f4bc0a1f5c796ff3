"""A sparse voxel index with no hashing, in flat arrays that can be mapped from a file.

A node covers 4×4×4 cells in three words: a 64-bit mask of the occupied ones, and the number of the first. A brick is a
node of voxels. A page is a tile of 32×32×32 voxels: eight nodes of bricks. A dense directory lists the pages. Page 0
and brick 0 are empty and stand for all of the empty space.
"""

from typing import NamedTuple

import numpy as np

from bitloc.errors import BitlocError
from bitloc.jit import inline, kernel, popcount

MAX_PAGES = 1 << 29  # the directory is address space, not memory: only its occupied parts are ever touched


class Tiles(NamedTuple):
    """The index as it is stored."""

    corners: np.ndarray
    """(P, 3) int32, in pages."""
    pages: np.ndarray
    """(8·(P + 1), 3) uint32 nodes."""
    bricks: np.ndarray
    """(B + 1, 3) uint32 nodes."""

    @classmethod
    def of(cls, cells: np.ndarray) -> "Tiles":
        """For distinct voxels that are in `brick_order`."""
        brick_starts = _run_starts(cells >> 2)
        bricks = cells[brick_starts] >> 2
        node_starts, page_starts = _run_starts(bricks >> 2), _run_starts(bricks >> 3)
        pages = np.zeros((8 * (len(page_starts) + 1), 3), np.uint32)
        rows = 8 * np.searchsorted(page_starts, node_starts, "right") + (bricks[node_starts] >> 2 & 1) @ (4, 2, 1)
        pages[rows] = _nodes(bricks, node_starts, 1)
        nodes = np.vstack([np.zeros((1, 3), np.uint32), _nodes(cells, brick_starts, 0)])
        return cls((bricks[page_starts] >> 3).astype(np.int32), pages, nodes)

    def directory(self) -> np.ndarray:
        """(X, Y, Z) int32 page numbers."""
        shape = tuple(int(side) + 1 for side in self.corners.max(axis=0))
        if shape[0] * shape[1] * shape[2] > MAX_PAGES or max(shape) >= 1 << 15:
            raise BitlocError(
                f"The map spans {[32 * side for side in shape]} voxels, which is too many. Check that it is in metres."
            )
        directory = np.zeros(shape, np.int32)
        directory[tuple(self.corners.T)] = np.arange(1, len(self.corners) + 1)
        return directory

    def cells(self, first: int, last: int) -> tuple[np.ndarray, slice]:
        """The (N, 3) voxels of a run of pages, counted from 0, and their numbers."""
        nodes = self.pages[8 * (first + 1) : 8 * (last + 1)]
        node_corners = (2 * self.corners[first:last, None] + np.indices((2, 2, 2), np.int32).reshape(3, 8).T).reshape(
            -1, 3
        )
        bricks = _members(nodes, node_corners)
        start = int(nodes[nodes[:, :2].any(axis=1), 2][0])
        cells = _members(self.bricks[start : start + len(bricks)], bricks)
        return cells, slice(int(self.bricks[start, 2]), int(self.bricks[start, 2]) + len(cells))

    def adds_up(self, voxels: int) -> bool:
        """Whether every look-up stays within the arrays, and within so many voxels."""
        return (
            (self.corners.dtype, self.pages.dtype, self.bricks.dtype) == (np.int32, np.uint32, np.uint32)
            and self.corners.shape[1:] == self.bricks.shape[1:] == (3,)
            and self.pages.shape == (8 * len(self.corners) + 8, 3)
            and self.corners.min() >= 0
            and _follow_on(self.pages, 1) == len(self.bricks)
            and _follow_on(self.bricks, 0) == voxels
        )


def brick_order(cells: np.ndarray) -> np.ndarray:
    """The order in which (N, 3) voxels must be numbered. Pages go in squares of 16, so a place is together on disk."""
    return np.argsort(_order_keys(cells))


@kernel
def _order_keys(cells: np.ndarray) -> np.ndarray:
    keys = np.empty(len(cells), np.int64)
    for n in range(len(cells)):
        i, j, k = cells[n, 0], cells[n, 1], cells[n, 2]  # Numba does their arithmetic in 64 bits
        page = (i >> 9) << 34 | (j >> 9) << 23 | (i >> 5 & 15) << 19 | (j >> 5 & 15) << 15 | k >> 5
        keys[n] = page << 15 | _octant(i, j, k) << 12 | _bit(i >> 2, j >> 2, k >> 2) << 6 | _bit(i, j, k)
    return keys


def _run_starts(cells: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(cells, axis=0, prepend=-1).any(axis=1))


def _nodes(cells: np.ndarray, starts: np.ndarray, first: int) -> np.ndarray:
    masks = np.bitwise_or.reduceat(np.uint64(1) << ((cells & 3) @ (16, 4, 1)).astype(np.uint64), starts)
    return np.column_stack([masks.view(np.uint32).reshape(-1, 2), (starts + first).astype(np.uint32)])


def _members(nodes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    node, bit = np.nonzero(np.unpackbits(nodes[:, :2].copy().view(np.uint8), axis=1, bitorder="little"))
    return corners[node] * 4 + np.stack([bit >> 4, bit >> 2 & 3, bit & 3], axis=1).astype(np.int32)


@kernel
def _follow_on(nodes: np.ndarray, count: int) -> int:
    """Where the numbers end if each node's begin where the last one's ended, else -1."""
    for n in range(len(nodes)):
        if mask_of(nodes, n) and nodes[n, 2] != count:
            return -1
        count += popcount(mask_of(nodes, n))
    return count


@inline
def _octant(i: int, j: int, k: int) -> int:
    return (i & 16) >> 2 | (j & 16) >> 3 | (k & 16) >> 4


@inline
def _bit(i: int, j: int, k: int) -> int:
    return (i & 3) << 4 | (j & 3) << 2 | (k & 3)


@inline
def mask_of(nodes: np.ndarray, node: int | np.uint32) -> np.uint64:
    return np.uint64(nodes[node, 0]) | np.uint64(nodes[node, 1]) << np.uint64(32)


@inline
def _member(nodes: np.ndarray, node: np.uint32, bit: int, missing: int) -> int:
    mask, own = mask_of(nodes, node), np.uint64(1) << np.uint64(bit)
    number, there = int(np.int64(nodes[node, 2])) + popcount(mask & (own - np.uint64(1))), popcount(mask & own)
    return missing + there * (number - missing)  # with no branch, since empty and full come at random


@inline
def page_at(directory: np.ndarray, i: int, j: int, k: int) -> int:
    a, b, c = np.uint64(i >> 5), np.uint64(j >> 5), np.uint64(k >> 5)
    inside = (
        (a < np.uint64(directory.shape[0])) & (b < np.uint64(directory.shape[1])) & (c < np.uint64(directory.shape[2]))
    )
    return directory[a, b, c] if inside else 0


@inline
def brick_at(pages: np.ndarray, page: int, i: int, j: int, k: int) -> np.uint32:
    return np.uint32(_member(pages, np.uint32(8 * page + _octant(i, j, k)), _bit(i >> 2, j >> 2, k >> 2), 0))


@inline
def voxel_in(bricks: np.ndarray, brick: np.uint32, i: int, j: int, k: int) -> int:
    """The number of the voxel, or -1 when it is empty."""
    return _member(bricks, brick, _bit(i, j, k), -1)


@inline
def voxel_at(directory: np.ndarray, pages: np.ndarray, bricks: np.ndarray, i: int, j: int, k: int) -> int:
    return voxel_in(bricks, brick_at(pages, page_at(directory, i, j, k), i, j, k), i, j, k)
