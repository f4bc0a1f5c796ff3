"""Where a sensor could stand: a lattice of places on and beside the driven line."""

import numpy as np
from scipy.spatial import KDTree

from bitloc.mapping.keyframes import route_points
from bitloc.registration.rays import render
from bitloc.registration.surfels import SurfelGrid
from bitloc.site.places import Places
from bitloc.site.sensor import SensorProfile

_STOREY_M = 1.5  # places closer than this above one another are one place


def place_spacing(scale: float) -> float:
    return float(np.clip(scale / 5, 0.7, 2.0))


def find_places(T_local_level: np.ndarray, driven: np.ndarray, grid: SurfelGrid, sensor: SensorProfile) -> Places:
    """The places that can be seen from the `driven` positions, with the slope that the levelled views found."""
    spacing = place_spacing(sensor.scale)
    reach = float(np.clip(sensor.scale * 0.6, 2.0, 6.0))
    route, _ = route_points(driven, spacing / 2)
    steps = np.arange(-int(reach / spacing) - 1, int(reach / spacing) + 2)
    around = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    nodes = (np.rint(route[:, None, :2] / spacing) + around).astype(int)
    offsets = np.linalg.norm(nodes * spacing - route[:, None, :2], axis=2)

    clear = offsets <= reach
    for start, targets, distances, keep in zip(route, nodes * spacing, offsets, clear, strict=True):
        rays = np.column_stack([targets[keep] - start[:2], np.zeros(keep.sum())]) / np.maximum(
            distances[keep, None], 1e-6
        )
        blocked_at = render(grid, start, rays, np.full(len(rays), 0.2), distances[keep])
        keep[keep] = (blocked_at > distances[keep]) | (distances[keep] < 0.75 * spacing)

    source = np.nonzero(clear)[0]
    nodes, offsets = nodes[clear], offsets[clear]
    storeys: dict[tuple[int, int], list[float]] = {}
    chosen = []
    for n in np.argsort(offsets, kind="stable").tolist():
        heights, z = storeys.setdefault((nodes[n, 0], nodes[n, 1]), []), route[source[n], 2]
        if all(abs(z - other) > _STOREY_M for other in heights):
            heights.append(z)
            chosen.append(n)
    positions = np.column_stack([nodes[chosen] * spacing, route[source[chosen], 2]])

    nearest = KDTree(T_local_level[:, :3, 3]).query(positions, range(1, min(7, len(T_local_level)) + 1))[1]
    ups = np.median(T_local_level[nearest, :3, 2], axis=1)
    ups[:, 2] = ups[:, 2].clip(0.5)
    return Places.grouped(positions, ups, spacing)
