"""Driving a sensor through a scene."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose, yaw_rotation
from bitloc.geometry.scan import Scan
from bitloc.geometry.trajectory import Trajectory, twists_between
from bitloc.io.pcd import write_pcd
from bitloc.io.trajectories import write_trajectory
from bitloc.jit import thread_map
from bitloc.progress import Progress, silent, tracked
from bitloc.simulation import raycast
from bitloc.simulation.paint import Paint
from bitloc.simulation.scene import Scene
from bitloc.simulation.scenes import SCENES
from bitloc.simulation.sensors import Echoes, Sensor
from bitloc.simulation.world import solid

_SWEEP_KNOTS = 9
_DROPOUT = 0.02


class SimulatedDrive:
    """Scans that are cast when asked for, the same every time. `trajectory` holds the true poses."""

    stamps_assumed = deskewed = False
    paint: Paint | None = None

    def __init__(self, scene: Scene, sensor: Sensor, spacing: float, reverse: bool, skew: bool, seed: tuple[int, int]):
        self.scene, self.sensor, self._reverse, self._skew, self._seed = scene, sensor, reverse, skew, seed
        rng, route = np.random.default_rng([*seed, 2]), scene.route
        self._sway_phases = rng.uniform(0, 2 * np.pi, (2, 3))
        self._movers = [
            (size, right, speed, start)
            for size, right, speed, gap in scene.traffic
            for start in rng.uniform(0, route.length, rng.poisson(route.length / gap))
        ]
        self.stamps = np.arange(rng.uniform(0.5, 1), route.length - 2, spacing) / route.speed
        self.trajectory = Trajectory(self.stamps, self.poses_at(self.stamps))

    def __len__(self) -> int:
        return len(self.stamps)

    def __iter__(self) -> Iterator[Scan]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Scan:
        return self.echoes(index).scan()

    def echoes(self, index: int) -> Echoes:
        stamp, sensor = float(self.stamps[index]), self.sensor
        rng = np.random.default_rng([*self._seed, 3, index % len(self)])
        directions, times = sensor.rays(stamp)
        phase = times * ((_SWEEP_KNOTS - 1) / sensor.period * self._skew)
        knots = self.poses_at(stamp + np.linspace(0, sensor.period, _SWEEP_KNOTS))[:, :3]
        before = phase.astype(int)
        poses = knots[before] + (phase - before)[:, None, None] * np.diff(knots, axis=0)[before]
        ranges, brightness = raycast.cast(
            np.ascontiguousarray(poses[:, :, 3]), np.einsum("nij,nj->ni", poses[:, :, :3], directions),
            times * self._skew, rng.exponential(size=len(times)), float(sensor.max_range),
            *self.scene.world.packed, *self._movers_at(stamp, knots[0, :, 3]),
        )  # fmt: skip
        if self.paint:
            rays = directions * np.minimum(ranges, sensor.max_range)[:, None]
            places = np.einsum("nij,nj->ni", poses[:, :, :3], rays) + poses[:, :, 3]
            brightness *= self.paint.gains(places, rays, self._seed[0], rng)
        ranges += rng.normal(0, sensor.noise, len(ranges))
        ranges[rng.random(len(ranges)) <= _DROPOUT] = np.inf
        intensity = (255 * brightness + rng.normal(0, 2, len(ranges))).clip(0, 255)
        return Echoes(directions, ranges, intensity, times if self._skew else None, stamp)

    def poses_at(self, stamps: np.ndarray) -> np.ndarray:
        """T_world_sensor at any instants."""
        route, travelled = self.scene.route, stamps * self.scene.route.speed
        way = -1 if self._reverse else 1
        position, heading = route.at(route.length - travelled if self._reverse else travelled, way * route.lane)
        position[:, 2] += self.scene.world.ground(position[:, :2]) + route.sensor_height
        waves = np.sin(stamps[:, None, None] * [[1.9, 1.3, 0.37], [0.7, 0.53, 0.83]] + self._sway_phases).mean(1)
        angles = waves * np.radians(route.sway_deg)
        angles[:, 2] += heading + np.pi * self._reverse
        return make_pose(Rotation.from_euler("xyz", angles).as_matrix(), position)

    def odometry(self, scale_error: float = 0.02) -> Trajectory:
        """What wheels would report at the scans' stamps: too long by `scale_error`, and a little off in each step."""
        rng, truth, poses = np.random.default_rng([*self._seed, 4]), self.trajectory.poses, [np.eye(4)]
        for step in invert(truth[:-1]) @ truth[1:]:
            slip = rng.normal(0, (0.01, 0.01, 0.002)) * np.sqrt(np.linalg.norm(step[:3, 3]))
            shift = step[:3, 3] * (1 + scale_error) + (*slip[:2], 0)
            poses.append(poses[-1] @ make_pose(yaw_rotation(slip[2]) @ step[:3, :3], shift))
        return Trajectory(self.stamps, np.array(poses))

    def imu(
        self, gyro_bias: tuple[float, float, float] = (0.0, 0.0, 0.0), rate: float = 200.0, step: float = 0.02
    ) -> np.ndarray:
        """(N, 7) stamps, rates and accelerations, in the sensor's axes, each the mean over `step` s either side."""
        rng, stamps = (
            np.random.default_rng([*self._seed, 5]),
            np.arange(self.stamps[0] - 0.1, self.stamps[-1] + 0.2, 1 / rate),
        )
        before, now, after = (self.poses_at(stamps + way * step) for way in (-1, 0, 1))
        force = (before + after - 2 * now)[:, :3, 3] / step**2 + (0, 0, 9.81)
        clean = np.hstack(
            [
                twists_between(before, after)[:, :3] / (2 * step) + gyro_bias,
                np.einsum("nij,ni->nj", now[:, :3, :3], force),
            ]
        )
        return np.column_stack([stamps, rng.normal(clean, np.repeat([0.003, 0.03], 3))])

    def save(self, folder: str | os.PathLike[str], progress: Progress = silent) -> None:
        """Write `scans/*.pcd`, `times.txt` and `poses.tum` into a folder that has no `scans` yet."""
        scans = Path(folder) / "scans"
        scans.mkdir(parents=True)
        written = thread_map(lambda index: write_pcd(scans / f"{index:06d}.pcd", self[index]), range(len(self)))
        for _ in tracked(written, len(self), f"Simulating {scans.parent.name}", progress):
            pass
        np.savetxt(scans.parent / "times.txt", self.stamps, "%.6f")
        write_trajectory(scans.parent / "poses.tum", self.trajectory)

    def _movers_at(self, stamp: float, sensor_position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        solids, velocities, route = [], [], self.scene.route
        rights, speeds, starts = np.array([mover[1:] for mover in self._movers]).reshape(-1, 3).T
        centres, headings = route.at((starts + speeds * stamp) % route.length, rights)
        centres[:, 2] += self.scene.world.ground(centres[:, :2])
        for (size, *_), centre, heading, speed in zip(self._movers, centres, headings, speeds, strict=True):
            if size[0] / 2 + 1 < np.linalg.norm((centre - sensor_position)[:2]) < 50:  # never on top of the sensor
                half, axes = np.divide(size, 2), yaw_rotation(heading)
                solids.append(solid(raycast.BOX, np.add(centre, (0, 0, half[2])), half, axes, 0.5))
                velocities.append(speed * axes[:, 0])
        return np.array(solids).reshape(-1, raycast.ROW), np.array(velocities).reshape(-1, 3)


def simulate(
    kind: str = "town", seed: int = 0, *, day: int = 0, reverse: bool = False, spacing: float = 1.0,
    sensor: Sensor | None = None, skew: bool = True, paint: Paint | None = None, **scene_options: float | None,
) -> SimulatedDrive:  # fmt: skip
    """A drive through a scene of `SCENES`, a scan every `spacing` metres.

    `reverse` travels the other way, in the other lane. With `skew`, the sensor moves during each sweep and the scans
    carry point times. `paint` changes their intensity. Other options, such as `length`, go to the scene.
    """
    if kind not in SCENES:
        raise BitlocError(f"There is no scene {kind!r}. Choose from {', '.join(SCENES)}.")
    scene = SCENES[kind](np.random.default_rng([seed, 0]), np.random.default_rng([seed, day, 1]), **scene_options)
    drive = SimulatedDrive(scene, sensor or scene.sensor, spacing, reverse, skew, (seed, day))
    drive.paint = paint
    return drive
