"""What a build learned about how well right and wrong poses fit, place by place."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.geometry.poses import invert
from bitloc.jit import kernel

TABLES = {"poses": (4, 4), "impostors": (4, 4), "impostor_fits": (), "footprints": ()}
"""The fields with a row for each mapping scan, and the shape of a row."""


@dataclass(frozen=True, eq=False)
class Calibration:
    tolerance: float
    """How far from a mapped surface a point may be and still lie on it."""
    usual_fit: float
    usual_conflict: float
    """Both of a scan that is not in the map, at its true pose."""
    poses: np.ndarray
    """(N, 4, 4) T_local_level of mapping scans."""
    impostors: np.ndarray
    """(N, 4, 4) the wrong pose at which each fitted best."""
    impostor_fits: np.ndarray
    footprints: np.ndarray
    """How many cells of the plan each scan's structure covered."""
    bare: bool = False
    """Whether the site is rolling ground with nothing on it, so that the ground itself must count in a fit."""

    @cached_property
    def _keys(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.poses[:, :3, 3].copy(), self.poses[:, :2, 0].copy(), self.impostors @ invert(self.poses)

    def nearest(self, pose: np.ndarray, all_round: bool, count: int = 4) -> np.ndarray:
        """The mapping scans most like one taken at `pose`."""
        turn_cost = 0.0 if all_round else 6.0  # the metres that facing 60° another way counts as
        return _nearest(*self._keys[:2], pose, turn_cost, min(count, len(self.poses)))

    def impostor_fit(self, pose: np.ndarray, all_round: bool = True) -> float:
        """The best that mapping scans from near a pose fitted anywhere else."""
        return float(self.impostor_fits[self.nearest(pose, all_round)].max())

    def gap(self, impostor_fit: float) -> float:
        """Between the usual fit and an impostor's, which is the scale on which fits are judged."""
        return max(self.usual_fit - impostor_fit, 0.15 * self.usual_fit)

    def twins(self, scans: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """Where `pose` would be mistaken for, if it were confused as each of those scans was."""
        return self._keys[2][scans] @ pose


@kernel
def _nearest(positions: np.ndarray, facing: np.ndarray, pose: np.ndarray, turn_cost: float, count: int) -> np.ndarray:
    found, costs = np.zeros(count, np.int64), np.full(count, np.inf)
    for n in range(len(positions)):
        cost = (positions[n, 0] - pose[0, 3]) ** 2 + (positions[n, 1] - pose[1, 3]) ** 2
        cost += (3 * (positions[n, 2] - pose[2, 3])) ** 2  # another storey is far away
        cost -= 2 * turn_cost**2 * (facing[n, 0] * pose[0, 0] + facing[n, 1] * pose[1, 0])
        for rank in range(count - 1, -1, -1):
            if cost >= costs[rank]:
                break
            if rank + 1 < count:
                found[rank + 1], costs[rank + 1] = found[rank], costs[rank]
            found[rank], costs[rank] = n, cost
    return found
