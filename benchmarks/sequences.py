"""Short drives through scenes that fix a pose badly or not at all, with what is true of each."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import subspace_angles
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import invert, make_pose
from bitloc.registration.steps import moved, screw_step, step_between
from bitloc.simulation import SCENES, SimulatedDrive, SpinningSensor

# Each kind's scene, and its options given a random generator.
KINDS = {
    "straight tunnel": ("tunnel", lambda rng: {"length": 30}),
    "tunnel with lamps": ("tunnel", lambda rng: {"length": 30, "lamp_spacing": rng.uniform(4, 8)}),
    "curved tunnel": ("gallery", lambda rng: {"length": 20, "bend_radius": 25 * 20 ** rng.random()}),
    "curved tunnel with posts": (
        "gallery",
        lambda rng: {"length": 20, "bend_radius": 60 * 8 ** rng.random(), "post_spacing": rng.uniform(2.5, 4)},
    ),
    "pipe": ("pipe", lambda rng: {"length": 20}),
    "mine ramp": ("gallery", lambda rng: {"length": 20, "slope": rng.uniform(0.08, 0.2)}),
    "spiral ramp": ("gallery", lambda rng: {"length": 20, "slope": 0.12, "bend_radius": rng.uniform(25, 60)}),
    "guard rail": ("apron", lambda rng: {"length": 30, "rail": True}),
    "guard rail with posts": ("apron", lambda rng: {"length": 30, "rail": True, "post_spacing": rng.uniform(2, 4)}),
    "open ground": ("apron", lambda rng: {"length": 30}),
    "car park": ("car_park", lambda rng: {"floors": 2}),
    "long room": ("hall", lambda rng: {"length": rng.uniform(20, 50)}),
}
SENSORS = ((16, 1800, 15, -15), (32, 1024, 15, -25), (64, 1024, 16.6, -16.6), (128, 1024, 22.5, -22.5))
PRIOR_ERROR = np.array([0.1] * 3 + [np.radians(1.0)] * 3)
"""The deviation of the prior about the truth, on each axis."""


@dataclass(frozen=True, eq=False)
class Pair:
    source: np.ndarray
    target: np.ndarray
    truth: np.ndarray
    guess: np.ndarray
    unseen: np.ndarray
    """(k, 6) twists at the source's sensor, in the target's axes, that nothing in the scene can show."""


class _Mounted(SimulatedDrive):
    T_body_sensor = np.eye(4)

    def poses_at(self, stamps):
        return super().poses_at(stamps) @ self.T_body_sensor


def sequence(kind, seed, count, sensor=None):
    """`count` pairs of consecutive scans, from a sensor with any heading and up to 15° of tilt."""
    rng, (name, options) = np.random.default_rng([seed, list(KINDS).index(kind)]), KINDS[kind]
    scene = replace(SCENES[name](rng, rng, **options(rng)), traffic=())
    sensor = sensor or SpinningSensor(*SENSORS[seed % len(SENSORS)], noise=rng.uniform(0.01, 0.03))
    drive = _Mounted(scene, sensor, rng.uniform(0.3, 1.5), False, False, (seed, 0))
    lean = Rotation.from_euler("ZYZ", rng.uniform(0, (360, 15, 360)), degrees=True)
    drive.T_body_sensor = make_pose(lean.as_matrix(), np.zeros(3))
    first = rng.integers(max(len(drive) - count, 1))
    poses = drive.poses_at(drive.stamps[first : first + count + 1])
    scans = [drive[first + n].points for n in range(len(poses))]
    for n in range(len(poses) - 1):
        truth, twists = invert(poses[n]) @ poses[n + 1], np.array(scene.symmetries).reshape(-1, 2, 3)
        twists[:, 0] += np.cross(twists[:, 1], poses[n + 1, :3, 3])
        shifts = twists[~twists[:, 1].any(axis=1), 0]
        twists[len(shifts) :, 0] -= twists[len(shifts) :, 0] @ shifts.T @ shifts
        guess = moved(truth, rng.normal(0, PRIOR_ERROR))
        yield Pair(scans[n + 1], scans[n], truth, guess, (twists @ poses[n, :3, :3]).reshape(-1, 6))


def turned(pair, rng):
    """The same pair with both clouds' axes turned at random, so that nothing lines up with x, y or z."""
    a, b = (make_pose(Rotation.from_quat(rng.normal(size=4)).as_matrix(), np.zeros(3)) for _ in range(2))
    unseen = (pair.unseen.reshape(-1, 3) @ b[:3, :3].T).reshape(-1, 6)
    return Pair(
        pair.source @ a[:3, :3].T, pair.target @ b[:3, :3].T, b @ pair.truth @ a.T, b @ pair.guess @ a.T, unseen
    )


def split_error(pair, pose):
    """A pose's error as a step in the seen directions, and how far it slid from the guess along the unseen ones."""
    slid, seen = _slide(pair, pose)
    return seen, (slid - _slide(pair, pair.guess)[0]) @ pair.unseen


def _slide(pair, pose):
    """The slide along the unseen twists that brings the truth nearest a pose, and the step that is left."""
    # A twist that mostly shifts the sensor is told by the shift, and one that mostly turns it by the turn.
    shifts = np.linalg.norm(pair.unseen[:, :3], axis=1) > 8 * np.linalg.norm(pair.unseen[:, 3:], axis=1)
    told_by = pair.unseen * np.repeat(np.column_stack([shifts, ~shifts]), 3, axis=1)
    slid = np.zeros(len(told_by))
    for _ in range(4):
        left = step_between(moved(pair.truth, screw_step(slid @ pair.unseen)), pose)
        slid += np.linalg.solve(told_by @ pair.unseen.T, told_by @ left)
    return slid, left


def axis_error_deg(pair, weak):
    """The widest angle between reported and unseen directions, or infinity if they differ in number."""
    if len(weak) != len(pair.unseen):
        return np.inf
    twists = [
        np.append(w.axis, np.zeros(3))
        if w.kind == "translation"
        else np.append(np.cross(w.axis, pair.truth[:3, 3] - w.point) + w.pitch * w.axis, w.axis)
        for w in weak
    ]
    lever = np.repeat([1.0, 3.0], 3)  # a radian counts as three metres
    return np.degrees(subspace_angles((twists * lever).T, (pair.unseen * lever).T).max()) if weak else 0.0
