"""A site's surfaces at the three grains that finding a scan needs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.registration.bricks import pack_cells, unpack_cells
from bitloc.registration.correlation import Field, make_field
from bitloc.registration.surfels import SurfelGrid, centroids, make_grid


@dataclass(frozen=True, eq=False)
class Layer:
    """One grain of surfels, as it is stored."""

    corners: np.ndarray
    masks: np.ndarray
    surfels: np.ndarray
    voxel: float

    @classmethod
    def from_cells(cls, cells: np.ndarray, surfels: np.ndarray, voxel: float) -> "Layer":
        return cls(*pack_cells(cells), surfels, voxel)

    @cached_property
    def grid(self) -> SurfelGrid:
        return make_grid(self.corners, self.masks, self.surfels, self.voxel)

    def points(self) -> np.ndarray:
        return centroids(unpack_cells(self.corners, self.masks), self.surfels, self.voxel)


@dataclass(frozen=True, eq=False)
class SurfaceMap:
    fine: Layer
    coarse: Layer
    search_step: float

    @cached_property
    def field(self) -> Field:
        return make_field(self.coarse.points(), self.coarse.surfels, self.search_step)
