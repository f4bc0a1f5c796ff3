"""Poses over time."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose

SAME_INSTANT_S = 2e-3


@dataclass(frozen=True, eq=False)
class Trajectory:
    stamps: np.ndarray
    """(N,) seconds, rising."""
    poses: np.ndarray
    """(N, 4, 4) T_world_sensor."""
    stamps_assumed: bool = False
    """True when the source has no clock, so that the poses can be paired only by their order."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamps", np.asarray(self.stamps, np.float64))
        object.__setattr__(self, "poses", np.asarray(self.poses, np.float64))
        if self.stamps.ndim != 1 or self.poses.shape != (len(self.stamps), 4, 4):
            raise BitlocError(
                f"A trajectory needs N stamps and (N, 4, 4) poses, not {self.stamps.shape} and {self.poses.shape}."
            )
        if not (np.isfinite(self.poses).all() and np.isfinite(self.stamps).all() and (np.diff(self.stamps) > 0).all()):
            raise BitlocError("A trajectory needs finite poses and stamps that rise.")

    def __len__(self) -> int:
        return len(self.stamps)

    def at(self, stamps: np.ndarray, max_gap_s: float) -> tuple[np.ndarray, np.ndarray]:
        """Poses at the stamps, and which of them are known: recorded then, or between two at most a gap apart."""
        after = np.searchsorted(self.stamps, stamps).clip(0, len(self) - 1)
        before = (after - 1).clip(0)
        gap = self.stamps[after] - self.stamps[before]
        share = ((stamps - self.stamps[before]) / np.where(gap > 0, gap, 1.0)).clip(0, 1)[:, None]
        recorded = np.minimum(abs(stamps - self.stamps[before]), abs(stamps - self.stamps[after])) <= SAME_INSTANT_S
        between = (stamps >= self.stamps[0]) & (stamps <= self.stamps[-1]) & (gap <= max_gap_s)
        start, end = self.poses[before], self.poses[after]
        turn = Rotation.from_rotvec(share * twists_between(start, end)[:, :3]).as_matrix()
        position = start[:, :3, 3] + share * (end[:, :3, 3] - start[:, :3, 3])
        return make_pose(start[:, :3, :3] @ turn, position), recorded | between

    def velocities(self, stamps: np.ndarray) -> np.ndarray:
        """(N, 6) angular (rad/s) and linear (m/s) velocity at the stamps, in the sensor's axes."""
        if len(self) < 2:
            return np.zeros((len(stamps), 6))
        rates = twists_between(self.poses[:-1], self.poses[1:]) / np.diff(self.stamps)[:, None]
        middles = (self.stamps[:-1] + self.stamps[1:]) / 2
        return np.stack([np.interp(stamps, middles, rate) for rate in rates.T], axis=1)


def twists_between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The screw motion from each start to its end: rotation vector, then translation along the arc."""
    step = invert(start) @ end
    turn = Rotation.from_matrix(step[:, :3, :3]).as_rotvec()
    swept = np.cross(turn, step[:, :3, 3])
    return np.hstack([turn, step[:, :3, 3] - swept / 2 + np.cross(turn, swept) / 12])
