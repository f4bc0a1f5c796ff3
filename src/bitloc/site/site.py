"""A mapped site, as users hold it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from bitloc.engine.devices import require_device
from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, transform
from bitloc.geometry.scan import Scan, as_scan
from bitloc.site import layout, storage
from bitloc.site.check import SelfCheck
from bitloc.site.estimate import Estimate, Hypothesis
from bitloc.site.finder import Finder
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.sensor import SensorProfile, View

Near = tuple[Sequence[float] | np.ndarray, float]

_BATCH = 1024  # scans whose views are held at once


@dataclass(frozen=True, eq=False)
class Site:
    """Never changes once made, so threads may share one."""

    finder: Finder
    T_map_local: np.ndarray
    """From the frame that the site works in, where z is up and coordinates are small, to that of the user's poses."""
    check: SelfCheck

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu", threads: int = 1) -> "Site":
        """Read a site and get its kernels ready, so that the first scan is as quick as the rest."""
        require_device(device)
        description, parts = storage.read(Path(path))
        with storage.damage_reported(Path(path)):
            T_map_local = np.array(description["T_map_local"], np.float64).reshape(4, 4)
            site = cls(
                layout.put_together(description, parts, threads), T_map_local, SelfCheck.from_json(description["check"])
            )
        site = site.on(device)
        site.locate(np.random.default_rng(0).normal(0, site.sensor.scale / 2, (300, 3)))
        return site

    def on(self, device: str) -> "Site":
        """The same site with its network on "cpu" or "cuda". Registration runs on the CPU either way."""
        require_device(device)
        return replace(self, finder=replace(self.finder, proposer=replace(self.finder.proposer, device=device)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to a new or empty folder, or replace a site in one step."""
        description, parts = layout.take_apart(self.finder)
        storage.write(
            Path(path), {**description, "T_map_local": self.T_map_local.tolist(), "check": asdict(self.check)}, parts
        )

    @property
    def sensor(self) -> SensorProfile:
        return self.finder.sensor

    def propose(self, scan: Scan | np.ndarray, count: int = 8) -> list[Hypothesis]:
        """The network's guesses, best first and unverified. A scan with no points in range has none."""
        count, view = self._possible(count), self.sensor.view(as_scan(scan))
        return self._hypotheses(view, *self.finder.proposer.propose(view, count))

    def propose_batch(self, scans: Iterable[Scan | np.ndarray], count: int = 8) -> list[list[Hypothesis]]:
        """`propose` for each scan of a list or a drive. The network takes many at a time."""
        count, views = self._possible(count), (self.sensor.view(as_scan(scan)) for scan in scans)
        found = []
        while batch := list(islice(views, _BATCH)):
            for view, poses, scores in zip(batch, *self.finder.proposer.propose_views(batch, count), strict=True):
                found.append(self._hypotheses(view, poses[~np.isnan(scores)], scores[~np.isnan(scores)]))
        return found

    def locate(self, scan: Scan | np.ndarray, near: Near | None = None) -> Estimate:
        """Find one scan, with no history. `near` is `((x, y), radius)` or `((x, y, z), radius)` in the map's frame."""
        return self.to_map(self.finder.locate(as_scan(scan), EVERYWHERE if near is None else self.region(near)))

    def to_map(self, estimate: Estimate) -> Estimate:
        """From the local frame."""
        weak = tuple(direction.in_frame(self.T_map_local) for direction in estimate.weak)
        if estimate.T_map_sensor is None or estimate.covariance is None:
            return replace(estimate, weak=weak)
        both = np.zeros((6, 6))
        both[:3, :3] = both[3:, 3:] = self.T_map_local[:3, :3]
        covariance, pose = both @ estimate.covariance @ both.T, self.T_map_local @ estimate.T_map_sensor
        return replace(estimate, T_map_sensor=pose, covariance=(covariance + covariance.T) / 2, weak=weak)

    def to_local(self, T_map_sensor: np.ndarray) -> np.ndarray:
        return invert(self.T_map_local) @ T_map_sensor

    def _possible(self, count: int) -> int:
        if count < 1:
            raise BitlocError(f"Ask for at least one hypothesis, not {count}.")
        return min(count, len(self.finder.proposer.places.positions))

    def _hypotheses(self, view: View, T_local_level: np.ndarray, scores: np.ndarray) -> list[Hypothesis]:
        if not len(view.points):
            return []
        poses = self.T_map_local @ T_local_level @ view.T_level_sensor
        return [Hypothesis(pose, score) for pose, score in zip(poses, scores.tolist(), strict=True)]

    def region(self, near: Near) -> Region:
        try:
            position, radius = np.array(near[0], np.float64), float(near[1])
            usable = len(near) == 2 and position.shape in ((2,), (3,)) and np.isfinite(position).all() and radius > 0
        except (TypeError, ValueError, IndexError):
            usable = False
        if not usable:
            raise BitlocError(
                f"`near` must be ((x, y), radius) or ((x, y, z), radius) with a positive radius, not {near!r}."
            )
        centre = transform(invert(self.T_map_local), np.append(position, 0.0)[:3])
        return Region(centre, self.T_map_local[: len(position), :3], radius)
