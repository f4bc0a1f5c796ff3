"""Whether given poses make the scans overlay and, if not, what is wrong with them.

Pairs of scans are registered, and the poses must agree with the motions so measured. Each usual mistake is then undone
in turn, and the one whose undoing makes them agree is named.
"""

import warnings
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.geometry.poses import invert, make_pose, pose_difference
from bitloc.geometry.trajectory import Trajectory, twists_between
from bitloc.jit import FEW_THREADS, thread_map
from bitloc.mapping.keyframes import Keyframe, poses_of
from bitloc.registration.pair.register import register

_PAIRS, _FEWEST = 24, 4
_APART_M, _APART_DEG, _APART_KEYFRAMES = 3.0, 20.0, 8
_WRONG_M, _WRONG_DEG = 0.4, 2.0
_REFUSED, _DOUBTED = 1 / 3, 1 / 6  # shares of the pairs
_REVISIT_M, _LOOP_M = 4.0, 50.0
_OR_LEAVE_OUT = "Mend the poses, or leave them out to have them worked out."


def check_overlay(keyframes: list[Keyframe], whose: str) -> None:
    """Of one drive. `whose` follows "The poses" in a message."""
    poses = poses_of(keyframes)
    pairs, measured = _measure(keyframes, _neighbours(poses))
    if len(pairs) < _FEWEST:
        return
    misfits = _misfits(poses, pairs, measured)
    wrong = f"{(misfits > 1).sum()} of {len(pairs)} pairs of scans, by up to {_worst(poses, pairs, measured)}"
    if (misfits > 1).sum() > 1:
        stamps = keyframes[0].drive.stamps[[keyframe.index for keyframe in keyframes]]
        theories = [(_loss(_misfits(p, pairs, measured)), why) for why, p in _theories(poses, stamps, pairs, measured)]
        least = min(loss for loss, _ in theories)
        cause = next(why for loss, why in theories if loss < 1.5 * least + 0.02) if least < _loss(misfits) / 3 else ""
        if cause or np.mean(misfits > 1) >= _REFUSED:
            cause = cause or "Check that they are this drive's, in metres, and of the LiDAR."
            raise BitlocError(
                f"The poses{whose} do not make the scans overlay: they miss in {wrong}. {cause} {_OR_LEAVE_OUT}"
            )
        if np.mean(misfits > 1) >= _DOUBTED:
            warnings.warn(
                f"The poses{whose} miss in {wrong}. The map will be blurred there.", BitlocWarning, stacklevel=2
            )

    along = np.append(0, np.cumsum(pose_difference(poses[:-1], poses[1:])[0]))
    revisits = [(a, b) for a, b in _close_pairs(poses, poses, 8) if along[b] - along[a] > _LOOP_M]
    if problem := _disagreement(keyframes, revisits):
        message = f"The poses{whose} drift: where the drive comes back, {problem}. The map will be doubled there."
        warnings.warn(f"{message} {_OR_LEAVE_OUT}", BitlocWarning, stacklevel=2)


def check_between_drives(drives: list[list[Keyframe]]) -> None:
    for (a, first), (b, second) in combinations(enumerate(drives, 1), 2):
        close = _close_pairs(poses_of(first), poses_of(second), 1)
        if problem := _disagreement(first + second, [(i, j + len(first)) for i, j in close]):
            raise BitlocError(
                f"The poses of drives {a} and {b} are not in one frame: where they meet, {problem}. "
                "Build from one, and add the other with `bitloc update`."
            )


def _neighbours(poses: np.ndarray) -> list[tuple[int, int]]:
    """Half are spread evenly. Half are where the motion changes most, as only there does a wrong clock show."""
    if len(poses) < 2:
        return []
    steps = twists_between(poses[:-1], poses[1:]) * (5, 5, 5, 1, 1, 1)
    smooth = np.cumsum(steps, axis=0)[::2]
    change = np.linalg.norm(np.diff(smooth, 2, axis=0), axis=1)
    starts = {
        *(2 * np.argsort(-change)[: _PAIRS // 2]).tolist(),
        *np.linspace(0, len(poses) - 2, _PAIRS // 2).astype(int).tolist(),
    }
    pairs = []
    for start in sorted(starts):
        distances, angles = pose_difference(poses[start], poses[start + 1 : start + 1 + _APART_KEYFRAMES])
        still_close = np.logical_and.accumulate((distances < _APART_M) & (angles < _APART_DEG)).sum()
        pairs.append((start, start + min(int(still_close) + 1, len(distances))))
    return pairs


def _close_pairs(first: np.ndarray, second: np.ndarray, count: int) -> list[tuple[int, int]]:
    squeeze = (1, 1, 3)  # another storey is far away
    tree = KDTree(first[:, :3, 3] * squeeze)
    distances, nearest = tree.query(second[:, :3, 3] * squeeze, range(1, count + 1), distance_upper_bound=_REVISIT_M)
    return [(int(nearest[j, n]), int(j)) for j, n in zip(*np.nonzero(np.isfinite(distances)), strict=True)]


def _disagreement(keyframes: list[Keyframe], close: list[tuple[int, int]]) -> str:
    """How scans that the poses put in one place fail to show one place, or ""."""
    tried = close[:: len(close) // (_PAIRS // 2) + 1]
    pairs, measured = _measure(keyframes, tried)
    poses = poses_of(keyframes)
    if len(pairs) >= 2 and np.mean(_misfits(poses, pairs, measured) > 1) > 0.5:
        return f"the scans are up to {_worst(poses, pairs, measured)} apart"
    comparable = [(a, b) for a, b in tried if pose_difference(poses[a], poses[b])[1] < _APART_DEG]
    if len(comparable) >= 2 and not len(pairs):
        return "the scans show different places"
    return ""


def _measure(keyframes: list[Keyframe], pairs: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """The pairs whose scans settle their motion, and each T_first_second."""

    def motion(pair: tuple[int, int]) -> np.ndarray | None:
        first, second = (keyframes[n] for n in pair)
        target, source = first.raw(), second.raw()
        fit = register(second.straighten(source), first.straighten(target), invert(first.pose) @ second.pose)
        # Wrong poses give a wrong guess and wrong velocities to straighten by, so the second try owes them nothing.
        fit = fit if fit.converged else register(source.points, target.points)
        return fit.T_target_source if fit.converged and not fit.weak and not fit.ambiguous else None

    found = [(pair, T) for pair, T in zip(pairs, thread_map(motion, pairs, FEW_THREADS), strict=True) if T is not None]
    return np.array([pair for pair, _ in found], int).reshape(-1, 2), np.array([T for _, T in found]).reshape(-1, 4, 4)


def _motions(poses: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return invert(poses[pairs[:, 0]]) @ poses[pairs[:, 1]]


def _misfits(poses: np.ndarray, pairs: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Above 1 where the poses are wrong."""
    distances, angles = pose_difference(_motions(poses, pairs), measured)
    return np.maximum(distances / _WRONG_M, angles / _WRONG_DEG)


def _loss(misfits: np.ndarray) -> float:
    """A little is put down to registration. NaN stands for a pair that the poses do not cover."""
    return float(np.nan_to_num(misfits - 0.3, nan=0.5).clip(0, 2).mean())


def _worst(poses: np.ndarray, pairs: np.ndarray, measured: np.ndarray) -> str:
    distances, angles = pose_difference(_motions(poses, pairs), measured)
    return f"{distances.max():.1f} m and {angles.max():.0f} deg"


def _theories(
    poses: np.ndarray, stamps: np.ndarray, pairs: np.ndarray, measured: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Each usual mistake, and the poses with it undone. The simpler come first."""
    turns, positions, given = poses[:, :3, :3], poses[:, :3, 3], _motions(poses, pairs)
    yield "They fit when inverted: give T_map_sensor, not T_sensor_map.", invert(poses)
    yield "They fit with each rotation transposed.", make_pose(turns.swapaxes(1, 2), positions)
    for shift, order in ((-1, "w x y z"), (1, "x y z w")):
        reordered = Rotation.from_quat(np.roll(Rotation.from_matrix(turns).as_quat(), shift, 1)).as_matrix()
        yield (
            f"They fit with their quaternions read as {order}: name the columns in a header.",
            make_pose(reordered, positions),
        )
    yield "They fit in reverse order.", poses[::-1]
    ratio = np.median(np.linalg.norm(measured[:, :3, 3], axis=1) / np.linalg.norm(given[:, :3, 3], axis=1).clip(1e-9))
    yield (
        f"They fit with their positions multiplied by {ratio:.3g}: give them in metres.",
        make_pose(turns, ratio * positions),
    )

    T_body_sensor = _mounting(given, measured)
    angle, offset = pose_difference(T_body_sensor, np.eye(4))[::-1]
    yield (
        f"They fit another frame on the vehicle, about {angle:.0f} deg and {offset:.1f} m from the LiDAR's: "
        "multiply each by the LiDAR's mounting.",
        poses @ T_body_sensor,
    )
    if (np.diff(stamps) > 0).all():
        trajectory, used = Trajectory(stamps, poses), np.unique(pairs)

        def shifted(seconds: float) -> np.ndarray:
            moved, (found, known) = poses.copy(), trajectory.at(stamps[used] + seconds, np.inf)
            moved[used] = np.where(known[:, None, None], found, np.nan)
            return moved

        seconds = min(np.arange(-250, 251) * 0.02, key=lambda s: _loss(_misfits(shifted(s), pairs, measured)))
        yield f"They fit on another clock: add {-seconds:.2f} s to their stamps.", shifted(seconds)


def _mounting(given: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """The X for which given·X is nearest X·measured: its turn and its offset in turn, each with the other held."""
    spins = [10 * Rotation.from_matrix(motions[:, :3, :3]).as_rotvec() for motions in (given, measured)]
    levers, offset = given[:, :3, :3] - np.eye(3), np.zeros(3)
    for _ in range(5):
        theirs, ours = (
            np.vstack([given[:, :3, 3] + levers @ offset, spins[0]]),
            np.vstack([measured[:, :3, 3], spins[1]]),
        )
        left, _, right = np.linalg.svd(theirs.T @ ours)
        turn = left * (1, 1, np.linalg.det(left @ right)) @ right
        rows, gaps = levers.reshape(-1, 3), (measured[:, :3, 3] @ turn.T - given[:, :3, 3]).ravel()
        offset = np.linalg.solve(rows.T @ rows + 0.01 * np.eye(3), rows.T @ gaps)
    return make_pose(turn, offset)
