"""What a build learned about how well right and wrong poses fit, place by place."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.geometry.poses import invert

_NEIGHBOURS = 4


@dataclass(frozen=True, eq=False)
class Calibration:
    tolerance: float
    """How far from a mapped surface a point may be and still lie on it."""
    usual_fit: float
    """Of a scan that is not in the map, at its true pose."""
    poses: np.ndarray
    """(N, 4, 4) T_local_level of mapping scans."""
    impostors: np.ndarray
    """(N, 4, 4) the wrong pose at which each fitted best."""
    impostor_fits: np.ndarray

    @cached_property
    def _keys(self) -> tuple[np.ndarray, np.ndarray]:
        return np.ascontiguousarray(self.poses[:, :3, 3]), np.ascontiguousarray(self.poses[:, :2, 0])

    def look_alikes(self, pose: np.ndarray, turn_cost: float) -> tuple[np.ndarray, np.ndarray]:
        """Where the mapping scans nearest to `pose` say that it could be mistaken for, and how well they fitted there.

        Facing 60° another way counts as `turn_cost` metres.
        """
        positions, facing = self._keys
        offsets = positions - pose[:3, 3]
        distances = np.einsum("ij,ij->i", offsets, offsets) + 8 * offsets[:, 2] ** 2 - 2 * turn_cost**2 * (facing @ pose[:2, 0])
        nearest = np.argpartition(distances, _NEIGHBOURS)[:_NEIGHBOURS] if len(distances) > _NEIGHBOURS else slice(None)
        return self.impostors[nearest] @ invert(self.poses[nearest]) @ pose, self.impostor_fits[nearest]
