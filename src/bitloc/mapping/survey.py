"""What a sample of the drive tells: which way is up, the sensor's field of view and range, and how it is mounted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.planes import dominant_plane, find_up
from bitloc.geometry.poses import levelling_rotation, make_pose
from bitloc.geometry.scan import Scan
from bitloc.geometry.sweep import Sweep
from bitloc.geometry.voxels import thin
from bitloc.jit import thread_map
from bitloc.mapping.keyframes import Keyframe, poses_of
from bitloc.site.sensor import SensorProfile, ground_band

_SAMPLE = 48
_MIN_POINTS = 100
_FARTHEST_M = 150.0


@dataclass(frozen=True, eq=False)
class Survey:
    sensor: SensorProfile
    up: np.ndarray
    """In the map's axes."""
    directions: np.ndarray
    """(N, 3) unit rays in the sensor's axes, drawn from those that returned."""


def survey(keyframes: list[Keyframe]) -> Survey:
    sample = keyframes[:: max(1, len(keyframes) // _SAMPLE)]
    sweep = next((keyframe.sweep for keyframe in keyframes if keyframe.sweep), None)
    return _survey_scans(thread_map(Keyframe.raw, sample), poses_of(sample), poses_of(keyframes), sweep)


def survey_sample(scan: Scan) -> Survey:
    """From one scan with no pose. Its ground may be up to 60° from below, or from above if there is none below."""
    points = _coarse(scan)
    below, above = (dominant_plane(points, *z, ground_band(8.0), True) for z in ((0.5, 2.0), (-2.0, -0.5)))
    pose = make_pose(levelling_rotation(np.array((above if above[4] > 5 * below[4] else below)[:3])), np.zeros(3))[None]
    return _survey_scans([scan], pose, pose, None)


def _survey_scans(scans: Iterable[Scan], poses: np.ndarray, every_pose: np.ndarray, sweep: Sweep | None) -> Survey:
    """From some scans with their poses, and all the poses of their drive."""
    clouds, usable = _usable(scans)
    poses = poses[usable]
    pooled = np.vstack([cloud[:4000] for cloud in clouds])
    ranges = np.linalg.norm(pooled, axis=1)
    scale = float(np.clip(np.median(ranges), 2.0, 25.0))

    up = _map_up(clouds, poses, ground_band(scale))
    ups = up @ every_pose[:, :3, :3]
    usual_up = ups.mean(axis=0) / np.linalg.norm(ups.mean(axis=0))
    tilt = np.degrees(np.arccos(np.percentile(ups @ usual_up, 1).clip(-1, 1)))
    max_tilt = float(np.clip(tilt + 15, 28, 55))
    mount = levelling_rotation(usual_up)
    heights = [find_up(cloud @ mount.T, math.radians(max_tilt), ground_band(scale))[1] for cloud in clouds]

    directions = pooled / ranges[:, None]
    x, y, z = (directions @ mount.T).T
    seen = np.histogram(np.arctan2(y, x), 72, (-np.pi, np.pi))[0]
    low, high = np.degrees(np.arcsin(np.percentile(z, [0.1, 99.9]).clip(-1, 1)))
    sensor = SensorProfile(
        up=tuple(usual_up.tolist()),
        height=float(np.median([height for height in heights if height is not None] or [1.0])),
        max_tilt_deg=max_tilt,
        azimuth_deg=5.0 * int((seen > 0.01 * seen.max()).sum()),
        elevation_deg=(float(low), float(high)),
        min_range=max(0.8 * float(np.percentile(ranges, 0.1)), scale / 12),
        max_range=float(min(np.percentile(ranges, 99.8), 10 * scale)),
        scale=scale,
        sweep=sweep,
    )
    return Survey(sensor, up, _even_out(directions[ranges >= sensor.min_range]))


def check_scans(keyframes: list[Keyframe]) -> None:
    _usable(thread_map(Keyframe.raw, keyframes[:: max(1, len(keyframes) // _SAMPLE)]))


def _usable(scans: Iterable[Scan]) -> tuple[list[np.ndarray], list[int]]:
    """The coarse points of the scans that have enough, and which those are."""
    clouds = [_coarse(scan) for scan in scans]
    usable = [i for i, cloud in enumerate(clouds) if len(cloud) >= _MIN_POINTS]
    if len(usable) < len(clouds) / 2:
        raise BitlocError(
            f"Most scans have under {_MIN_POINTS} distinct points within {_FARTHEST_M:.0f} m of the sensor. "
            "Scans must be in metres and in the sensor's own frame, not already moved into the map's."
        )
    return [clouds[i] for i in usable], usable


def _coarse(scan: Scan) -> np.ndarray:
    return scan.points[thin(scan.points, 0.25, 0.3, _FARTHEST_M, 60_000)]


def _map_up(clouds: list[np.ndarray], poses: np.ndarray, band: float) -> np.ndarray:
    """The map's +z if the drive allows it; else the axis that the sensor turns about, pointing away from the ground."""
    steadiness = poses[:, :3, :3].mean(axis=0)
    spread, travel = np.linalg.eigh(np.cov(poses[:, :3, 3].T, bias=True))
    along = travel[:, 2] * (spread[2] > 4 and spread[1] < spread[2] / 100)  # up is never along a straight drive
    axes, strengths, _ = np.linalg.svd(steadiness - np.outer(along, along @ steadiness))
    # A drive that turns leaves one axis steady. One that does not leaves any, and the ground has to decide.
    guesses = [
        axis for axis in np.eye(3) if np.linalg.norm(axis @ steadiness) > 0.7 * strengths[0] and abs(axis @ along) < 0.7
    ] or [axes[:, 0]]
    if guesses[-1][2] == 1 and abs(steadiness[2, 2]) > 0.7:  # the map and the sensor agree that z is vertical
        guesses = guesses[-1:]
    grounds = [_ground_normal(clouds, poses, sign * guess, band) for guess in guesses for sign in (1, -1)]
    # A ceiling or a wall can outweigh the floor, so +z loses only to far better evidence.
    up = max(grounds, key=lambda ground: (ground[1] + 1) * (5 if ground[0][2] > 0.7 else 1))[0]
    return np.array([0.0, 0.0, np.sign(up[2])]) if abs(up[2]) > math.cos(math.radians(4)) else up


def _ground_normal(
    clouds: list[np.ndarray], poses: np.ndarray, guess: np.ndarray, band: float
) -> tuple[np.ndarray, float]:
    level = levelling_rotation(guess)
    turned = (cloud @ (level @ pose[:3, :3]).T for cloud, pose in zip(clouds, poses, strict=True))
    planes = np.array([dominant_plane(cloud, math.cos(math.radians(40)), 2.0, band, True) for cloud in turned])
    found = planes[planes[:, 4] >= 8]
    normal = np.median(found[:, :3], axis=0) @ level if len(found) >= len(planes) / 4 else guess
    return normal / np.linalg.norm(normal), float(planes[:, 4].sum())


def _even_out(directions: np.ndarray) -> np.ndarray:
    """Resample, so that rays which seldom returned on the drive (upwards, mostly) are still cast."""
    bins = np.unique(np.floor(directions * 12).astype(int) @ (1, 32, 1024), return_inverse=True, return_counts=True)
    weights = 1 / np.sqrt(bins[2][bins[1]])
    return np.random.default_rng(0).choice(directions, 100_000, p=weights / weights.sum())
