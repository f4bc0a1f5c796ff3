"""Which points of a view to spend time on."""

from functools import cached_property

import numpy as np

from bitloc.geometry.small import put_row, row_at
from bitloc.geometry.sweep import Phases
from bitloc.geometry.voxels import find_slot, table_size, voxel_key
from bitloc.jit import kernel
from bitloc.site.sensor import SensorProfile, View, ground_band

UPRIGHT, OTHER, GROUND = 0, 1, 2
_STRUCTURE, _SCORED, _PROBES = 128, 1400, 512


class Sample:
    """A view's points in two orders, so that each stage takes the prefix that it can afford.

    `points` mixes structure with enough ground to hold height and tilt; `structure` has no ground, upright first.
    """

    def __init__(self, view: View, scale: float, bare: bool = False):
        kinds = _classify(view.points, view.height, scale / 24, 1.5 * ground_band(scale))
        phases, self._kinds, self._view_points = Phases.of(view.times, len(kinds)), kinds, view.points
        self.points, values, self.scored_at, self.scored_upright = _interleave(kinds, view.points, phases.values, bare)
        self.phases, self.moving = Phases(values, phases.stamp, phases.seconds), phases.stamp is not None
        self.scored, self.scored_phases = self.points.take(self.scored_at, axis=0), values[self.scored_at]
        self.weights = _footprint_weights(self.scored, scale / 12)
        self.footprint, self._scale = float(self.weights.sum()), scale
        """How many cells of the plan the scored points cover."""

    @cached_property
    def structure(self) -> np.ndarray:
        raised = np.concatenate([(self._kinds == kind).nonzero()[0] for kind in (UPRIGHT, OTHER)])
        return self._view_points.take(raised[:_STRUCTURE], axis=0)

    @cached_property
    def field_deg(self) -> float:
        """How much of the horizon has returns."""
        x, y, _ = self._view_points[:_PROBES].T
        return 10.0 * np.count_nonzero(np.bincount(((np.arctan2(y, x) + np.pi) * (18 / np.pi)).astype(np.intp)))

    def is_narrow(self, sensor: SensorProfile) -> bool:
        """Whether it has under half the field that the site's network and look-alikes were made for."""
        return self.field_deg < sensor.azimuth_deg / 2

    @cached_property
    def blocks(self) -> np.ndarray:
        """For each scored point, its square of the plan. A square is about the size of a thing that moves."""
        squares = np.floor(self.scored[:, :2] * (3.5 / self._scale)).astype(np.int64)
        return np.unique(squares @ (1, 1 << 20), return_inverse=True)[1]


@kernel
def _classify(points: np.ndarray, height: float, cell: float, clearance: float) -> np.ndarray:
    """Ground lies near the levelling plane. Upright points share their column with others well above or below."""
    kinds, slots = np.empty(len(points), np.uint8), np.empty(len(points), np.uint64)
    table, raised, count = np.zeros(table_size(len(points)), np.int64), np.empty(len(points), np.uint32), 0
    low, high = np.empty(len(table), np.float32), np.empty(len(table), np.float32)
    for p in range(len(points)):
        x, y, z = points[p, 0], points[p, 1], points[p, 2]
        kinds[p], raised[count] = GROUND, p
        count += abs(z + height) >= clearance + 0.012 * np.sqrt(x * x + y * y)
    for p in raised[:count]:
        key = voxel_key(points[p, 0], points[p, 1], 0.0, 1 / cell)
        slots[p] = slot = find_slot(table, key)
        table[slot], low[slot], high[slot] = key, np.inf, -np.inf
    for p in raised[:count]:
        slot, z = slots[p], np.float32(points[p, 2])
        low[slot], high[slot] = min(low[slot], z), max(high[slot], z)
    for p in raised[:count]:
        kinds[p] = UPRIGHT if high[slots[p]] - low[slots[p]] > 0.6 * cell else OTHER
    return kinds


@kernel
def _footprint_weights(points: np.ndarray, cell: float) -> np.ndarray:
    """One vote for each occupied cell of the plan, shared among its points.

    A tall wall fits any other tall wall. Counted by its footprint, it cannot outvote the posts and trees before it.
    """
    table = np.zeros(table_size(len(points)), np.int64)
    slots, counts, weights = np.empty(len(points), np.int64), np.zeros(len(table), np.int64), np.empty(len(points))
    for p in range(len(points)):
        key = voxel_key(points[p, 0], points[p, 1], 0.0, 1 / cell)
        slots[p] = find_slot(table, key)
        table[slots[p]] = key
        counts[slots[p]] += 1
    for p in range(len(points)):
        weights[p] = 1 / counts[slots[p]]
    return weights


@kernel
def _interleave(kinds: np.ndarray, points: np.ndarray, phases: np.ndarray, bare: bool) -> tuple:
    """Deal the points and their phases, two upright to one of each other kind, until all have run out.

    Then where the scored ones are, and which of those are upright. On `bare` ground all count as that.
    """
    count = len(kinds)
    piles, sizes, taken = np.empty((3, count), np.uint32), np.zeros(3, np.int64), np.zeros(3, np.int64)
    for p in range(count):
        piles[kinds[p], sizes[kinds[p]]] = p
        sizes[kinds[p]] += 1
    mixed, times, dealt = np.empty((count, 3)), np.empty(count), 0
    places, upright, scored = np.empty(count, np.int64), np.empty(count, np.bool_), 0
    while dealt < count:
        for kind in (UPRIGHT, OTHER, UPRIGHT, GROUND):
            if taken[kind] < sizes[kind]:
                p = piles[kind, taken[kind]]
                put_row(mixed, dealt, 0, row_at(points, p, 0))
                times[dealt], places[scored], upright[scored] = phases[p], dealt, bare or kind == UPRIGHT
                taken[kind], dealt, scored = taken[kind] + 1, dealt + 1, scored + (bare or kind != GROUND)
    return mixed, times, places[: min(scored, _SCORED)], upright[: min(scored, _SCORED)]
