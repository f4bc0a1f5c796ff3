"""The places that the network chooses between, and turning its scores into poses."""

import math
from dataclasses import dataclass

import numpy as np

from bitloc.jit import kernel

_POOL_PER_HYPOTHESIS = 12


@dataclass(frozen=True, eq=False)
class Places:
    positions: np.ndarray
    """(P, 3) where a sensor would be, in the site's local frame."""
    ups: np.ndarray
    """(P, 3) the normal of the ground there, which is what a scan levels itself on."""
    spacing: float

    def decode(
        self, sums: np.ndarray, temperature: float, count: int, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` separate poses T_local_level and their probabilities, from (headings, P) network sums.

        Row j of the sums stands for a heading of −j / headings of a turn.
        """
        best = sums.max(axis=0)
        pool = np.arange(len(best)) if allowed is None else np.flatnonzero(allowed)
        if len(pool) > (size := _POOL_PER_HYPOTHESIS * max(count, 8)):
            pool = pool[np.argpartition(best[pool], -size)[-size:]]
        pool = pool[np.argsort(-best[pool], kind="stable")]
        return _cluster(sums, pool, self.positions, self.ups, 1.6 * self.spacing, temperature, count)


@kernel
def _cluster(
    sums: np.ndarray,
    pool: np.ndarray,
    positions: np.ndarray,
    ups: np.ndarray,
    radius: float,
    temperature: float,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Gather the pool's places, best first, into probability-weighted means."""
    headings = len(sums)
    poses, masses, taken = np.zeros((count, 4, 4)), np.zeros(count), np.zeros(len(pool), np.bool_)
    found, total, top = 0, 0.0, 0
    for first in range(len(pool)):
        if taken[first]:
            continue
        seed, facing = pool[first], 0
        for h in range(headings):
            facing = h if sums[h, seed] > sums[facing, seed] else facing
        top = sums[facing, seed] if first == 0 else top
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
                    weight = math.exp(temperature * (sums[(facing + step) % headings, p] - sums[facing, seed]))
                    mass, turn = mass + weight, turn + weight * step
                    x, y, z = x + weight * dx, y + weight * dy, z + weight * dz
        share = mass * math.exp(temperature * (sums[facing, seed] - top))
        total += share
        if found < count:
            masses[found] = share
            _place(poses[found], ups[seed], -2 * math.pi * (facing + turn / mass) / headings)
            for axis, offset in enumerate((x, y, z)):
                poses[found, axis, 3] = positions[seed, axis] + offset / mass
            found += 1
    for n in range(found):
        masses[n] /= total
    return poses[:found], masses[:found]


@kernel
def _place(pose: np.ndarray, up: np.ndarray, yaw: float) -> None:
    """Set the rotation that turns by `yaw` about z and then tips z onto `up`."""
    x, y, z, cos, sin = up[0], up[1], up[2], math.cos(yaw), math.sin(yaw)
    k = 1 / (1 + z)
    for axis, (a, b) in enumerate(((1 - k * x * x, -k * x * y), (-k * x * y, 1 - k * y * y), (-x, -y))):
        pose[axis, 0], pose[axis, 1], pose[axis, 2] = a * cos + b * sin, b * cos - a * sin, up[axis]
    pose[3, 3] = 1.0
