"""A bag's TF tree."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert, make_pose
from bitloc.geometry.trajectory import Trajectory
from bitloc.io.bags.bag import Bag
from bitloc.io.bags.messages import TF_TYPES, frame_name, stamp_of

BASE = "base_link"
_SLOWEST_LINK_S = 2.0  # a correction such as map to odom comes seldom, and changes little


class Link(NamedTuple):
    parent: str
    motion: Trajectory
    """T_parent_child; a single pose if the link is fixed."""


Tree = dict[str, Link]


class Frames:
    def __init__(self, *bags: Bag):
        self._bags = bags

    @cached_property
    def _static(self) -> Tree:
        return self._read(static=True)

    @cached_property
    def tree(self) -> Tree:
        """By child."""
        return self._read(static=False) | self._static

    def mounting(self, base: str, sensor: str) -> np.ndarray | None:
        """T_base_sensor, if fixed links join the two. The far larger `/tf` is read only if `/tf_static` does not."""
        found = fixed_mounting(self._static, base, sensor)
        return fixed_mounting(self.tree, base, sensor) if found is None else found

    def trajectory(self, world: str, sensor: str) -> Trajectory:
        """T_world_sensor at the stamps of the busiest link between them."""
        path = _path(self.tree, world, sensor)
        moving = [motion for motion, _ in path or [] if len(motion) > 1]
        if moving:
            stamps = max(moving, key=len).stamps
            poses, known = _compose(path or [], stamps)
            if known.any():
                return Trajectory(stamps[known], poses[known])
        cause = "does not join" if path is None else "has no common time for" if moving else "shows no motion between"
        choices = ", ".join(self.worlds(sensor))
        raise BitlocError(
            f"TF in {self._bags[-1].path} {cause} {world} and the scans' frame {sensor}. "
            + (f"Give one of the frames {choices}." if choices else "Give a pose topic or a pose file.")
        )

    def worlds(self, sensor: str) -> list[str]:
        """The frames above the sensor's that it moves in, outermost first."""
        links = [self.tree[frame] for frame in ancestors(self.tree, sensor)[:-1]]
        first = next((at for at, link in enumerate(links) if len(link.motion) > 1), len(links))
        return [link.parent for link in reversed(links[first:])]

    def names(self) -> set[str]:
        return {*self.tree, *(link.parent for link in self.tree.values())}

    def _read(self, static: bool) -> Tree:
        rows: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
        for topic in (topic for bag in self._bags for topic in bag.of_types(TF_TYPES)):
            if topic.name.endswith("tf_static") == static:
                for _, message in topic:
                    for link in message.transforms:
                        key = frame_name(link.child_frame_id), frame_name(link.header.frame_id)
                        rows[key].append((stamp_of(link), *pose_values(link.transform)))
        tree = {}
        for child, parent in sorted(rows, key=lambda key: len(rows[key])):  # of two parents, the busier one stays
            values = np.array(rows[child, parent])
            # ROS 1's first TF library repeats fixed links on /tf.
            fixed = static or (values[:, 1:] == values[0, 1:]).all()
            if motion := trajectory_of(values[-1:] if fixed else values):
                tree[child] = Link(parent, motion)
        return tree


def pose_values(pose: Any) -> tuple[float, ...]:
    """x, y, z, qx, qy, qz, qw of a `Pose` or a `Transform`."""
    place, turn = (pose.position, pose.orientation) if hasattr(pose, "position") else (pose.translation, pose.rotation)
    return place.x, place.y, place.z, turn.x, turn.y, turn.z, turn.w


def trajectory_of(rows: np.ndarray) -> Trajectory | None:
    """From a stamp and `pose_values` in each row, less those that repeat a stamp or hold no pose."""
    with np.errstate(over="ignore", invalid="ignore"):
        rows = rows[np.isfinite(rows).all(axis=1) & (abs(np.linalg.norm(rows[:, 4:], axis=1) - 1) < 0.1)]
    if not len(rows):
        return None
    stamps, first = np.unique(rows[:, 0], return_index=True)
    return Trajectory(stamps, make_pose(Rotation.from_quat(rows[first, 4:]).as_matrix(), rows[first, 1:4]))


def fixed_mounting(tree: Tree, base: str, sensor: str) -> np.ndarray | None:
    path = _path(tree, base, sensor)
    if path is None or any(len(motion) > 1 for motion, _ in path):
        return None
    return _compose(path, np.zeros(1))[0][0]


def ancestors(tree: Tree, frame: str) -> list[str]:
    line = [frame]
    while line[-1] in tree and tree[line[-1]].parent not in line:
        line.append(tree[line[-1]].parent)
    return line


def _path(tree: Tree, start: str, end: str) -> list[tuple[Trajectory, bool]] | None:
    """The links from one frame to another, each with whether it is crossed from child to parent."""
    up, down = ancestors(tree, start), ancestors(tree, end)
    if (fork := next((frame for frame in up if frame in down), None)) is None:
        return None
    climbed, descended = up[: up.index(fork)], down[: down.index(fork)][::-1]
    return [(tree[frame].motion, frame in climbed) for frame in climbed + descended]


def _compose(path: list[tuple[Trajectory, bool]], stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    poses, known = np.tile(np.eye(4), (len(stamps), 1, 1)), np.ones(len(stamps), bool)
    for motion, upwards in path:
        step = motion.poses
        if len(motion) > 1:
            step, covered = motion.at(stamps, max(_SLOWEST_LINK_S, 2.5 * float(np.median(np.diff(motion.stamps)))))
            known &= covered
        poses = poses @ (invert(step) if upwards else step)
    return poses, known
