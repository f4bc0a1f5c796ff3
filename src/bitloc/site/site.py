"""A mapped site, as users hold it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from bitloc.engine.devices import require_device
from bitloc.engine.diffusion import FRAMES
from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose, invert, transform
from bitloc.geometry.scan import Scan, as_scan
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.clouds import check_cloud_destination, write_cloud
from bitloc.io.trajectories import write_trajectory
from bitloc.site import layout, storage
from bitloc.site.check import SelfCheck
from bitloc.site.diffusion_proposer import DiffusionProposer
from bitloc.site.estimate import Estimate, Hypothesis
from bitloc.site.finder import Finder
from bitloc.site.proposer import Proposer
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.sensor import SensorProfile, View
from bitloc.site.warming import warm_up

Near = tuple[Sequence[float] | np.ndarray, float]

_SAME_MOUNTING = np.cos(np.radians(10))
_BATCH = 1024  # scans whose views are held at once


@dataclass(frozen=True, eq=False)
class Site:
    """Never changes once made, so threads may share one."""

    finder: Finder
    T_map_local: np.ndarray
    """From the frame that the site works in, where z is up and coordinates are small, to that of the user's poses."""
    check: SelfCheck
    trajectory: Trajectory | None = None
    """T_map_sensor of the drive, when the build had to work its poses out."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu", threads: int = 1) -> "Site":
        """Read a site and get its kernels ready, so that the first scan is as quick as the rest."""
        require_device(device)
        description, parts = storage.read(Path(path))
        with storage.damage_reported(Path(path)):
            site = cls(
                layout.put_together(description, parts, threads),
                np.array(description["T_map_local"], np.float64).reshape(4, 4),
                SelfCheck.from_json(description["check"]),
                layout.trajectory_of(parts["trajectory"]) if "trajectory" in parts else None,
            )
        warm_up((site := site.on(device)).finder)
        return site

    def on(self, device: str) -> "Site":
        """The same site with its network on "cpu" or "cuda". Registration runs on the CPU either way."""
        require_device(device)
        proposer = self.finder.proposer and replace(self.finder.proposer, device=device)
        return replace(self, finder=replace(self.finder, proposer=proposer))

    def mounted(self, T_base_sensor: np.ndarray) -> "Site":
        """The same site for a sensor that is mounted otherwise than the one that mapped it, on a base with z up."""
        up = checked_pose(T_base_sensor, "The mounting")[2, :3]
        return self if np.array_equal(T_base_sensor, np.eye(4)) else self.upright_at(up)

    def upright_at(self, up: np.ndarray) -> "Site":
        """The same, given the up direction in the sensor's axes."""
        if up @ self.sensor.up > _SAME_MOUNTING:
            return self
        return replace(self, finder=replace(self.finder, sensor=replace(self.sensor, up=tuple(up.tolist()))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to a new or empty folder, or replace a site in one step."""
        description, parts = layout.take_apart(self.finder)
        if self.trajectory is not None:
            parts["trajectory"] = layout.trajectory_arrays(self.trajectory)
        storage.write(
            Path(path), {**description, "T_map_local": self.T_map_local.tolist(), "check": asdict(self.check)}, parts
        )

    def points(self) -> np.ndarray:
        """The map as (N, 3) points in the map's frame, one for each surfel."""
        return np.vstack([transform(self.T_map_local, points) for points, _ in self.finder.surfaces.fine.parts()])

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the map as .pcd, .ply, .las or .laz, or `trajectory` as .tum."""
        path = Path(path)
        if path.suffix.lower() != ".tum":
            check_cloud_destination(path)
            write_cloud(path, Scan(self.points()))
        elif self.trajectory is None:
            raise BitlocError("Only a site built from a drive without poses keeps a trajectory. Use `bitloc localize`.")
        else:
            write_trajectory(path, self.trajectory)

    def bounds(self) -> np.ndarray:
        """(2, 3) the lowest and highest coordinates at which the site expects a sensor."""
        return self.finder.places.bounds(self.T_map_local)

    def __str__(self) -> str:
        fine, places = self.finder.surfaces.fine, self.finder.places
        kind = "Site" if self.finder.proposer else "Map-only site, which needs an initial pose or a GNSS hint"
        if terrain := self.finder.terrain:
            kind = f"{'Site' if self.finder.proposer else 'Map-only site'} on open ground, with {terrain}"
        bounds = " to ".join(f"({x:.0f}, {y:.0f}, {z:.0f})" for x, y, z in self.bounds())
        return (
            f"{kind}: {len(fine.surfels):,} surfels of {100 * fine.voxel:.0f} cm, and {len(places.positions):,} places "
            f"from {bounds}.\n{self.sensor}\n{self.check}"
        )

    @property
    def sensor(self) -> SensorProfile:
        return self.finder.sensor

    def propose(
        self, scan: Scan | np.ndarray, count: int = 8, earlier: Sequence[Scan | np.ndarray] = ()
    ) -> list[Hypothesis]:
        """The network's guesses, best first and unverified. A scan with no points in range has none.

        The published presets take a window: `earlier` holds the scans from four and two before. Others ignore it.
        """
        count, view = self._possible(count), self.sensor.view(as_scan(scan))
        if len(earlier) not in (0, FRAMES - 1):
            raise BitlocError(f"Give {FRAMES - 1} earlier scans or none, not {len(earlier)}.")
        if len(earlier):
            view = replace(view, earlier=tuple(self.sensor.view(as_scan(each)) for each in earlier))
        return self._hypotheses(view, *self._proposer.propose(view, count))

    def propose_batch(self, scans: Iterable[Scan | np.ndarray], count: int = 8) -> list[list[Hypothesis]]:
        """`propose` for each scan of a list or a drive. The network takes many at a time."""
        count, views = self._possible(count), (self.sensor.view(as_scan(scan)) for scan in scans)
        found = []
        while batch := list(islice(views, _BATCH)):
            for view, poses, scores in zip(batch, *self._proposer.propose_views(batch, count), strict=True):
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

    @property
    def _proposer(self) -> Proposer | DiffusionProposer:
        if self.finder.proposer is None:
            raise BitlocError("A map-only site has no network to propose with. Build it with another preset.")
        return self.finder.proposer

    def _possible(self, count: int) -> int:
        if count < 1:
            raise BitlocError(f"Ask for at least one hypothesis, not {count}.")
        return min(count, len(self._proposer.places.positions))

    def _hypotheses(self, view: View, T_local_level: np.ndarray, scores: np.ndarray) -> list[Hypothesis]:
        if not len(view.points):
            return []
        poses = self.T_map_local @ view.lifted(T_local_level) @ view.T_level_sensor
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
