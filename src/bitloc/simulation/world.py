"""A world: rolling ground, and solids placed on or above it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import yaw_rotation
from bitloc.simulation import raycast
from bitloc.simulation.raycast import BOX, CELL_M, CYLINDER, SPHERE

Triple = Sequence[float] | np.ndarray


class World:
    """Ground from (0, 0) to `size`. Heights given to its methods count from the ground below the solid's centre."""

    def __init__(self, size: tuple[float, float], rng: np.random.Generator, relief: float = 0.0, hill_m: float = 40.0):
        shape = (int(size[0] / CELL_M) + 2, int(size[1] / CELL_M) + 2)
        hills = gaussian_filter(rng.normal(size=shape), hill_m / CELL_M, mode="wrap")
        self.heights = relief * (hills - hills.mean()) / hills.std()
        self._solids: list[np.ndarray] = []
        self._bounds: list[np.ndarray] = []

    def ground(self, xy: np.ndarray) -> np.ndarray:
        return map_coordinates(self.heights, np.atleast_2d(xy).T / CELL_M, order=1, mode="nearest")

    def box(self, base: Triple, size: Triple, yaw: float = 0.0, reflectivity: float = 0.4, pitch: float = 0.0) -> None:
        """A box whose underside is centred on `base`."""
        rotation = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix() if pitch else yaw_rotation(yaw)
        self.add(BOX, (base[0], base[1], base[2] + size[2] / 2), np.divide(size, 2), rotation, reflectivity)

    def post(self, base: Triple, radius: float, height: float, reflectivity: float = 0.5) -> None:
        centre = (base[0], base[1], base[2] + height / 2)
        self.add(CYLINDER, centre, (radius, radius, height / 2), np.eye(3), reflectivity)

    def blob(self, centre: Triple, radii: Triple, depth: float = 0.0) -> None:
        """An ellipsoid: a rock or, when rays get `depth` metres into it on average, foliage."""
        self.add(SPHERE, centre, radii, np.eye(3), 0.3, depth)

    def add(
        self, shape: int, centre: Triple, half: Triple, rotation: np.ndarray, reflectivity: float, depth: float = 0.0
    ) -> None:
        centre = np.add(centre, (0, 0, raycast.ground_height(self.heights, centre[0] / CELL_M, centre[1] / CELL_M)))
        reach = abs(rotation) @ half
        self._solids.append(solid(shape, centre, half, rotation, reflectivity, depth))
        self._bounds.append(np.array([centre[:2] - reach[:2], centre[:2] + reach[:2]]))

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
        """The world as `raycast.cast` takes it. Solids added after the first cast are not seen."""
        solids = np.array(self._solids).reshape(-1, raycast.ROW)
        cells: list[list[int]] = [[] for _ in range(self.heights.size)]
        for s in np.argsort(-solids[:, raycast.TOP]).tolist():
            low, high = (self._bounds[s] // CELL_M).astype(int).clip(0, np.subtract(self.heights.shape, 1))
            for i in range(low[0], high[0] + 1):
                for j in range(low[1], high[1] + 1):
                    cells[i * self.heights.shape[1] + j].append(s)
        starts = np.cumsum([0, *map(len, cells)])
        members = np.array([s for cell in cells for s in cell], np.int64)
        steepest = np.hypot(*(abs(np.diff(self.heights, axis=axis)).max() for axis in (0, 1))) / CELL_M
        return solids, starts, members, self.heights, float(steepest)


def solid(
    shape: int, centre: Triple, half: Triple, rotation: np.ndarray, reflectivity: float, depth: float = 0.0
) -> np.ndarray:
    to_shape = rotation.T / np.asarray(half)[:, None]
    top = centre[2] + abs(rotation[2]) @ half
    return np.append(np.column_stack([to_shape, -to_shape @ centre]), [shape, reflectivity, depth, top])
