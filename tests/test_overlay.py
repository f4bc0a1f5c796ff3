import warnings

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import bitloc
from bitloc import BitlocError, BitlocWarning, Trajectory
from bitloc.geometry.poses import invert, make_pose
from bitloc.mapping.from_drives import checked_keyframes
from bitloc.simulation import SpinningSensor, simulate
from tests.sites import Listed, turned

SENSOR = SpinningSensor(32, 600)


@pytest.fixture(scope="module")
def corner():
    """Round one, with its poses."""
    drive = simulate("town", 34, length=115, spacing=1.5, sensor=SENSOR)
    return Listed(list(drive)), drive.trajectory.poses, drive


def w_first(poses):
    return make_pose(
        Rotation.from_quat(np.roll(Rotation.from_matrix(poses[:, :3, :3]).as_quat(), 1, 1)).as_matrix(), poses[:, :3, 3]
    )


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda poses, drive: invert(poses), "inverted"),
        (lambda poses, drive: w_first(poses), "w x y z"),
        (lambda poses, drive: poses[::-1], "reverse order"),
        (lambda poses, drive: make_pose(poses[:, :3, :3], poses[:, :3, 3] / 0.3048), "multiplied by 0.30"),
        (lambda poses, drive: poses @ turned((-90, 0, -90)), "about 1[12]. deg"),
        (lambda poses, drive: poses @ turned((0, 0, 0), (-1.8, 0, -1)), "another frame"),
        (lambda poses, drive: drive.poses_at(drive.stamps + 0.5), r"add 0\.[45]. s"),
        (lambda poses, drive: np.random.default_rng(0).permutation(poses), "this drive's"),
    ],
    ids=["inverse", "w first", "reversed", "feet", "camera", "base", "clock", "shuffled"],
)
def test_poses_that_do_not_make_the_scans_overlay_are_refused_before_training_with_the_cause(corner, mistake, cause):
    (scans, poses, drive), stages = corner, set()
    with pytest.raises(BitlocError, match=f"do not make the scans overlay.*{cause}"):
        bitloc.build(
            scans, Trajectory(scans.stamps, mistake(poses, drive)), progress=lambda stage, *_: stages.add(stage)
        )
    assert not stages & {"Fusing scans", "Training"}


def test_poses_that_are_only_a_little_noisy_pass_in_silence(corner):
    scans, poses, _ = corner
    rng = np.random.default_rng(0)
    noise = np.array([turned(rng.normal(0, 0.15, 3), rng.normal(0, 0.04, 3)) for _ in poses])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(checked_keyframes([scans], [Trajectory(scans.stamps, poses @ noise)])) == len(poses)


def test_several_drives_make_one_site_if_they_share_a_frame(corner):
    scans, poses, _ = corner
    parts = Listed(scans.scans[:45]), Listed(scans.scans[30:])
    first, second = Trajectory(parts[0].stamps, poses[:45]), Trajectory(parts[1].stamps, poses[30:])
    site = bitloc.build(list(parts), [first, second], preset="none")
    assert all(site.locate(scans[n], (poses[n, :2, 3], 10)).state == "tracking" for n in (5, 60))
    for wrong in (turned((0, 0, 0), (1.5, 0.5, 0)) @ second.poses, poses[0] @ invert(poses[30]) @ second.poses):
        with pytest.raises(BitlocError, match="drives 1 and 2 are not in one frame"):
            checked_keyframes(parts, [first, Trajectory(second.stamps, wrong)])


def test_poses_that_drift_round_a_loop_are_named():
    drive = simulate("town", 33, length=290, loop=True, spacing=2.5, sensor=SENSOR)
    poses = drive.trajectory.poses.copy()
    poses[:, 1, 3] += np.linspace(0, 1.5, len(poses))
    with pytest.warns(BitlocWarning, match="drift: where the drive comes back"):
        checked_keyframes([drive], [Trajectory(drive.stamps, poses)])
