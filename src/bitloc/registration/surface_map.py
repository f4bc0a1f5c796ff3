"""A site's surfaces at the three grains that finding a scan needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.registration.bricks import Tiles
from bitloc.registration.correlation import Field, make_field
from bitloc.registration.surfels import SurfelGrid, centroids

_PAGES_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Layer:
    """One grain of surfels, as it is stored."""

    tiles: Tiles
    surfels: np.ndarray
    voxel: float

    @classmethod
    def from_cells(cls, cells: np.ndarray, surfels: np.ndarray, voxel: float) -> "Layer":
        """For distinct voxels that are in `brick_order`."""
        return cls(Tiles.of(cells), surfels, float(voxel))

    @cached_property
    def grid(self) -> SurfelGrid:
        return SurfelGrid(self.tiles.directory(), self.tiles.pages, self.tiles.bricks, self.surfels, self.voxel)

    def cells(self) -> np.ndarray:
        return self.tiles.cells(0, len(self.tiles.corners))[0]

    def points(self) -> np.ndarray:
        return centroids(self.cells(), self.surfels, self.voxel)

    def parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Centroids and their surfels, a few pages at a time."""
        for first in range(0, len(self.tiles.corners), _PAGES_AT_ONCE):
            cells, numbers = self.tiles.cells(first, first + _PAGES_AT_ONCE)
            yield centroids(cells, self.surfels[numbers], self.voxel), self.surfels[numbers]

    @property
    def extent(self) -> np.ndarray:
        """No surfel lies beyond this corner."""
        return (self.tiles.corners.max(axis=0) + 1) * (32 * self.voxel)


@dataclass(frozen=True, eq=False)
class SurfaceMap:
    fine: Layer
    coarse: Layer
    search_step: float

    @cached_property
    def field(self) -> Field:
        return make_field(self.coarse.parts, self.coarse.extent, self.search_step)
