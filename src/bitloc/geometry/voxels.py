"""Thinning a cloud by voxels."""

import math

import numpy as np

from bitloc.jit import inline, kernel, popcount

_HALF_SPAN = 1 << 20  # keys hold 21 bits an axis
_BATCH = 256


@inline
def voxel_key(x: float, y: float, z: float, per_metre: float) -> int:
    """A positive key, unique within a million voxels of the origin."""
    i = math.floor(x * per_metre) + _HALF_SPAN
    j = math.floor(y * per_metre) + _HALF_SPAN
    k = math.floor(z * per_metre) + _HALF_SPAN
    return (i << 42) | (j << 21) | k


def key_cells(keys: np.ndarray) -> np.ndarray:
    """(N, 3) voxel coordinates of keys."""
    return ((keys[:, None] >> np.array([42, 21, 0]) & (2 * _HALF_SPAN - 1)) - _HALF_SPAN).astype(np.int32)


@inline
def table_size(count: int) -> int:
    """A power of two that leaves a hash table of `count` keys at most half full."""
    size = 64
    while size < 2 * count:
        size *= 2
    return size


@inline
def scrambled(key: int) -> int:
    return ((key ^ (key >> 29)) * 0x2545F4914F6CDD1D) >> 32


@inline
def find_slot(table: np.ndarray, key: int) -> np.uint64:
    """Where `key` is in an open-addressed table, or the free slot (holding 0) where it belongs."""
    mask = np.uint64(len(table) - 1)
    slot = np.uint64(scrambled(key)) & mask
    while popcount(np.uint64(table[slot] ^ key)) * popcount(np.uint64(table[slot])):  # one branch, and seldom taken
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def cell_numbers(points: np.ndarray, voxel: float) -> np.ndarray:
    """Each point's voxel, numbered from 0 as they are met."""
    table = np.zeros(table_size(len(points)), np.int64)
    known, numbers, count = np.empty(len(table), np.int32), np.empty(len(points), np.int64), 0
    for p in range(len(points)):
        key = voxel_key(points[p, 0], points[p, 1], points[p, 2], 1 / voxel)
        slot = find_slot(table, key)
        if table[slot] == 0:
            table[slot], known[slot], count = key, count, count + 1
        numbers[p] = known[slot]
    return numbers


@inline
def _scattering_stride(count: int) -> int:
    """Stepping by this, modulo `count`, visits every index once and spreads any run of steps evenly."""
    stride = max(1, int(count * 0.6180339887))
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


@inline
def spread_index(step: int, looked: int, count: int) -> int:
    """The `step`th of `looked` indices spread over `count`. A fixed stride would pick the same few beams of a scan."""
    if looked == count:
        return step
    turns = step * 0.6180339887
    return min(int((step + turns - np.floor(turns)) * (count / looked)), count - 1)


@kernel
def thin(points: np.ndarray, voxel: float, min_range: float, max_range: float, look_at: int) -> np.ndarray:
    """Indices of one point a voxel, among at most `look_at` points spread over the cloud.

    Their order is scattered, so that any prefix is an even sample of the voxels.
    """
    count = len(points)
    looked = min(count, look_at)
    table = np.zeros(table_size(looked), np.int64)
    found = np.empty(looked, np.int64)
    keys, indices, kept = np.empty(_BATCH, np.int64), np.empty(_BATCH, np.uint64), np.uint64(0)
    coordinates = np.empty((3, _BATCH))
    for first in range(0, looked, _BATCH):  # short loops, so that arithmetic runs in vectors and loads overlap
        size = min(_BATCH, looked - first)
        for n in range(size):
            indices[n] = spread_index(first + n, looked, count)
        for n in range(size):
            i = indices[n]
            coordinates[0, n], coordinates[1, n], coordinates[2, n] = points[i, 0], points[i, 1], points[i, 2]
        for n in range(size):
            x, y, z = coordinates[0, n], coordinates[1, n], coordinates[2, n]
            square = x * x + y * y + z * z
            keys[n] = voxel_key(x, y, z, 1.0 / voxel) if (min_range**2 <= square) & (square <= max_range**2) else 0
        for n in range(size):
            slot = find_slot(table, keys[n])
            found[kept] = indices[n]
            kept += np.uint64(table[slot] != keys[n])
            table[slot] = keys[n]
    scattered = np.empty(kept, np.int64)
    stride, at = _scattering_stride(len(scattered)), 0
    for step in range(len(scattered)):
        scattered[step] = found[np.uint64(at)]
        at += stride
        at -= len(scattered) if at >= len(scattered) else 0
    return scattered
