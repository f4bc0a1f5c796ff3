"""A map from above, as a picture that knows where it lies."""

import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from bitloc.errors import BitlocError
from bitloc.geometry.poses import transform
from bitloc.io.drafts import drafted, is_marked

if TYPE_CHECKING:
    from bitloc.site.site import Site

FILE = "map.png"
_MOST_PIXELS = 2400  # along a side
MARK = "bitloc-plan"
_PAPER, _GROUND, _WALL = 255, 240, 70


@dataclass(frozen=True, eq=False)
class Plan:
    png: bytes
    axes: tuple[int, int]
    """The map's axes that run to the right and to the top."""
    corners: np.ndarray
    """(2, 2) the lower left and the upper right, along those."""

    @classmethod
    def of_site(cls, site: "Site") -> "Plan":
        from bitloc.registration.surfels import traits

        surfaces = site.finder.surfaces
        layer = (
            surfaces.fine if surfaces.fine.extent[:2].max() < _MOST_PIXELS * surfaces.coarse.voxel else surfaces.coarse
        )
        parts = [
            (transform(site.T_map_local, points), abs(traits(surfels)[0][:, 2]) < 0.7)
            for points, surfels in layer.parts()
        ]
        return cls.of_points(parts, site.T_map_local[:3, 2], 1.25 * layer.voxel)

    @classmethod
    def of_points(cls, parts: Iterable[tuple[np.ndarray, np.ndarray]], up: np.ndarray, finest: float) -> "Plan":
        """From points, each with whether it is of something that stands. Those darken their pixel."""
        height = int(abs(up).argmax())
        right, top = ((height + 1) % 3, (height + 2) % 3)[:: 1 if up[height] > 0 else -1]
        flat = [(points[:, [right, top]], standing) for points, standing in parts if len(points)]
        low = np.min([points.min(axis=0) for points, _ in flat], axis=0)
        size = np.max([points.max(axis=0) for points, _ in flat], axis=0) - low
        pixel = max(finest, size.max() / _MOST_PIXELS)
        columns, rows = (size / pixel).astype(int) + 1
        cells = [((points - low) / pixel).astype(int) @ (1, columns) for points, _ in flat]
        shade = np.full(rows * columns, _PAPER, np.uint8)
        shade[np.concatenate(cells)] = _GROUND
        walls, counts = np.unique(
            np.concatenate([each[standing] for each, (_, standing) in zip(cells, flat, strict=True)]),
            return_counts=True,
        )
        if len(walls):
            depth = np.minimum(counts / max(np.percentile(counts, 90), 2), 1.0)
            shade[walls] = _GROUND + (_WALL - _GROUND) * np.ceil(8 * depth) / 8  # few tones make a small file
        corners, png, notes = np.array([low, low + pixel * np.array([columns, rows])]), io.BytesIO(), PngInfo()
        notes.add_text(MARK, json.dumps({"axes": [right, top], "corners": corners.tolist()}))
        Image.fromarray(shade.reshape(rows, columns)[::-1]).save(png, "PNG", pnginfo=notes, compress_level=3)
        return cls(png.getvalue(), (right, top), corners)

    def save(self, folder: Path) -> None:
        with drafted(folder / FILE) as draft:
            draft.write_bytes(self.png)

    @classmethod
    def load(cls, folder: Path) -> "Plan | None":
        if not is_marked(folder / FILE, MARK):
            return None
        png = (folder / FILE).read_bytes()
        try:
            said = json.loads(Image.open(io.BytesIO(png), formats=["PNG"]).info[MARK])
            right, top = (range(3)[axis] for axis in said["axes"])
            return cls(png, (right, top), np.asarray_chkfinite(said["corners"], np.float64).reshape(2, 2))
        except (OSError, ValueError, LookupError, TypeError, Image.DecompressionBombError) as error:
            raise BitlocError(f"{folder / FILE} is not as bitloc wrote it. Delete it, or localize again.") from error


def has_room(folder: Path) -> bool:
    """A file of the plan's name that is not ours is kept, and the run then has no plan."""
    return is_marked(folder / FILE, MARK) or not (folder / FILE).exists()


class Sketch:
    """A little of some scans, from which a run with no site gets a plan."""

    _SCANS, _POINTS, _RANGE_M = 400, 2500, 60.0

    def __init__(self, scans: int):
        self._every = scans // self._SCANS + 1
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, index: int, points: np.ndarray, T_map_sensor: np.ndarray) -> None:
        if index % self._every == 0 and len(points):
            points = points[np.random.default_rng(index).integers(len(points), size=self._POINTS)]
            points = transform(T_map_sensor, points[abs(points).max(axis=1) < self._RANGE_M])
            if len(points):  # most of what lies near the sensor's own height stands
                self._parts.append((points, abs(points[:, 2] - T_map_sensor[2, 3]) < 1.0))

    def plan(self) -> Plan | None:
        return Plan.of_points(self._parts, np.eye(3)[2], 0.2) if self._parts else None
