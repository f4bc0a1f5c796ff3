"""Blurring, enlarging and warping stacks of float32 planes, each (C, H, W)."""

import math
from functools import cache

import numpy as np

from bitloc.jit import kernel


@cache
def gaussian(sigma: float, power: int = 0) -> np.ndarray:
    """Taps that add up to one, each then multiplied by that power of its offset."""
    offsets = np.arange(-math.ceil(2.5 * sigma), math.ceil(2.5 * sigma) + 1)
    taps = np.exp(-0.5 * (offsets / sigma) ** 2)
    return (taps / taps.sum() * offsets**power).astype(np.float32)


def blurred(planes: np.ndarray, sigma: float) -> np.ndarray:
    return filtered(planes, gaussian(sigma), gaussian(sigma))


@kernel
def filtered(planes: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Correlate with an odd number of taps along each axis. All beyond the edge is zero."""
    count, height, width = planes.shape
    above, left = len(down) // 2, len(across) // 2
    result, line = np.zeros((count, height, width), np.float32), np.zeros(width + 2 * left, np.float32)
    for c in range(count):
        for y in range(height):
            for x in range(len(line)):
                line[x] = 0
            for k in range(max(0, above - y), min(len(down), height + above - y)):
                tap, row = down[k], np.uint64(y + k - above)
                for x in range(width):
                    line[np.uint64(x + left)] += tap * planes[c, row, x]
            for k in range(len(across)):
                tap = across[k]
                for x in range(width):
                    result[c, y, x] += tap * line[np.uint64(x + k)]
    return result


@kernel
def enlarged(planes: np.ndarray, factor: int, height: int, width: int) -> np.ndarray:
    """Bilinear, with each value at the middle of the block that it becomes, and straight on beyond the outer ones."""
    count, rows, columns = planes.shape
    wide, result = np.empty((rows, width), np.float32), np.empty((count, height, width), np.float32)
    for c in range(count):
        for x in range(width):
            at = (x + 0.5) / factor - 0.5
            i = max(min(int(at), columns - 2), 0)
            for y in range(rows):
                wide[y, x] = planes[c, y, i] + (at - i) * (planes[c, y, min(i + 1, columns - 1)] - planes[c, y, i])
        for y in range(height):
            at = (y + 0.5) / factor - 0.5
            j = max(min(int(at), rows - 2), 0)
            upper, lower, share = np.uint64(j), np.uint64(min(j + 1, rows - 1)), np.float32(at - j)
            for x in range(width):
                result[c, y, x] = wide[upper, x] + share * (wide[lower, x] - wide[upper, x])
    return result


@kernel
def warped(planes: np.ndarray, flow: np.ndarray, margin: int) -> np.ndarray:
    """The planes where the (2, H, W) `flow` leads from each pixel, or zero outside them, in a margin of zeros."""
    count, rows, columns = planes.shape
    _, height, width = flow.shape
    result = np.zeros((count, height + 2 * margin, width + 2 * margin), np.float32)
    for y in range(height):
        for x in range(width):
            u, v = np.float32(x) + flow[0, y, x], np.float32(y) + flow[1, y, x]
            if -0.5 <= u <= columns - 0.5 and -0.5 <= v <= rows - 0.5:
                i, j = np.uint64(max(min(int(u), columns - 2), 0)), np.uint64(max(min(int(v), rows - 2), 0))
                right, below, s, t = i + np.uint64(1), j + np.uint64(1), u - np.float32(i), v - np.float32(j)
                for c in range(count):
                    upper = planes[c, j, i] + s * (planes[c, j, right] - planes[c, j, i])
                    lower = planes[c, below, i] + s * (planes[c, below, right] - planes[c, below, i])
                    result[c, np.uint64(y + margin), np.uint64(x + margin)] = upper + t * (lower - upper)
    return result


def block_means(planes: np.ndarray, side: int) -> np.ndarray:
    """Blocks that reach past the edge repeat it."""
    _, height, width = planes.shape
    if height % side or width % side:
        planes = np.pad(planes, ((0, 0), (0, -height % side), (0, -width % side)), "edge")
    rows = planes.reshape(len(planes), -1, side, planes.shape[2]).sum(axis=2, dtype=np.float32)
    return sum((rows[..., n::side] for n in range(1, side)), rows[..., ::side]) / np.float32(side * side)
