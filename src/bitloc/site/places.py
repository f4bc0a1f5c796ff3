"""The places that the network chooses between, and turning its scores into poses."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from bitloc.engine.forms import SPAN
from bitloc.geometry.poses import transform
from bitloc.jit import inline, kernel

GROUP = SPAN
"""Places are numbered so that each run of this many lies close together, and can be scored on its own."""
_POOL_PER_HYPOTHESIS = 12
_STOREY_M = 1.5  # the least height between two


@dataclass(frozen=True, eq=False)
class Places:
    positions: np.ndarray
    """(P, 3) where a sensor would be, in the site's local frame."""
    ups: np.ndarray
    """(P, 3) the normal of the ground there, which is what a scan levels itself on."""
    spacing: float

    @classmethod
    def grouped(cls, positions: np.ndarray, ups: np.ndarray, spacing: float) -> "Places":
        """In strips eight places wide, so that a group is about square."""
        order = np.lexsort((positions[:, 0], np.floor(positions[:, 1] / (8 * spacing))))
        return cls(positions[order], ups[order] / np.linalg.norm(ups[order], axis=1, keepdims=True), spacing)

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.positions)

    def bounds(self, T_map_local: np.ndarray) -> np.ndarray:
        """(2, 3) their lowest and highest coordinates in the map's frame."""
        return np.percentile(transform(T_map_local, self.positions), (0, 100), axis=0)

    def on_other_storeys(self, pose: np.ndarray) -> np.ndarray:
        """(N, 4, 4) the pose at the height of each other storey that lies over or under it."""
        beside = np.square(self.positions[:, :2] - pose[:2, 3]).sum(axis=1) < self.spacing**2
        rises = self.positions[beside, 2] - pose[2, 3]
        rises = rises[abs(rises) > _STOREY_M]
        rises = rises[np.unique(np.round(rises / _STOREY_M), return_index=True)[1]]
        poses = np.tile(pose, (len(rises), 1, 1))
        poses[:, 2, 3] += rises
        return poses

    def decode(
        self, sums: np.ndarray, temperature: float, count: int, allowed: np.ndarray | None = None,
        numbers: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """Up to `count` separate poses T_local_level and their probabilities, from (headings, P) network sums.

        Row j of the sums stands for a heading of −j / headings of a turn. If the sums are of only some places,
        `numbers` says which, and `allowed` is of those.
        """
        best = sums.max(axis=0)
        pool = np.arange(len(best)) if allowed is None else np.flatnonzero(allowed)
        if len(pool) > (size := self.pool_size(count)):
            pool = pool[np.argpartition(best[pool], -size)[-size:]]
        pool = pool[np.argsort(-best[pool], kind="stable")]
        return self.gather(sums, pool, pool if numbers is None else numbers[pool], temperature, count)

    def pool_size(self, count: int) -> int:
        """How many of the best places go into `count` poses."""
        return min(_POOL_PER_HYPOTHESIS * max(count, 8), len(self.positions))

    def gather(
        self, sums: np.ndarray, slots: np.ndarray, pool: np.ndarray, temperature: float, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The poses for a pool of places, best first. The sums of `pool[i]` are `sums[:, slots[i]]`."""
        return _gather(sums, slots, pool, self.positions, self.ups, self.spacing, temperature, count)


def no_poses(batch: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Room for a batch's poses and scores."""
    return np.full((batch, count, 4, 4), np.nan), np.full((batch, count), np.nan)


@kernel
def _gather(
    sums: np.ndarray, slots: np.ndarray, pool: np.ndarray, positions: np.ndarray, ups: np.ndarray, spacing: float,
    temperature: float, count: int,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    poses, masses, taken = np.zeros((count, 4, 4)), np.zeros(count), np.empty(len(pool), np.bool_)
    found = cluster(sums, slots, pool, positions, ups, spacing, temperature, taken, poses, masses)
    return poses[:found], masses[:found]


@inline
def cluster(
    sums: np.ndarray, slots: np.ndarray, pool: np.ndarray, positions: np.ndarray, ups: np.ndarray, spacing: float,
    temperature: float, taken: np.ndarray, poses: np.ndarray, masses: np.ndarray,
) -> int:  # fmt: skip
    """Gather the pool's places, best first, into probability-weighted means, and return how many were written.

    It allocates nothing, so that a GPU can run it too: `taken` is scratch space, and `poses` starts as zeros.
    """
    headings, radius = len(sums), 1.6 * spacing
    for first in range(len(pool)):
        taken[first] = False
    found, total, top = 0, 0.0, 0
    for first in range(len(pool)):
        if taken[first]:
            continue
        seed, lead, facing = pool[first], slots[first], 0
        for h in range(headings):
            facing = h if sums[h, lead] > sums[facing, lead] else facing
        top = sums[facing, lead] if first == 0 else top
        mass = x = y = z = turn = 0.0
        for other in range(first, len(pool)):
            p = pool[other]
            dx, dy, dz = (
                positions[p, 0] - positions[seed, 0],
                positions[p, 1] - positions[seed, 1],
                positions[p, 2] - positions[seed, 2],
            )
            if not taken[other] and dx * dx + dy * dy + 4 * dz * dz <= radius * radius:
                taken[other] = True
                for step in (-1, 0, 1):
                    weight = math.exp(
                        temperature * (sums[(facing + step) % headings, slots[other]] - sums[facing, lead])
                    )
                    mass, turn = mass + weight, turn + weight * step
                    x, y, z = x + weight * dx, y + weight * dy, z + weight * dz
        share = mass * math.exp(temperature * (sums[facing, lead] - top))
        total += share
        if found < len(masses):
            masses[found] = share
            _place(poses[found], ups[seed], -2 * math.pi * (facing + turn / mass) / headings)
            for axis, offset in enumerate((x, y, z)):
                poses[found, axis, 3] = positions[seed, axis] + offset / mass
            found += 1
    for n in range(found):
        masses[n] /= total
    return found


@inline
def _place(pose: np.ndarray, up: np.ndarray, yaw: float) -> None:
    """Set the rotation that turns by `yaw` about z and then tips z onto `up`."""
    x, y, z, cos, sin = up[0], up[1], up[2], math.cos(yaw), math.sin(yaw)
    k = 1 / (1 + z)
    for axis, (a, b) in enumerate(((1 - k * x * x, -k * x * y), (-k * x * y, 1 - k * y * y), (-x, -y))):
        pose[axis, 0], pose[axis, 1], pose[axis, 2] = a * cos + b * sin, b * cos - a * sin, up[axis]
    pose[3, 3] = 1.0
