import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from bitloc import Settings
from bitloc.geometry.poses import make_pose, yaw_rotation
from bitloc.registration.steps import moved, screw_step, solved, step_between
from bitloc.tracking.motion import Motion
from bitloc.tracking.sensing import Interval, Senses

seeds = st.integers(0, 2**32 - 1)


def test_solving_is_as_numpys_and_refuses_a_singular_matrix():
    matrix, right = np.random.default_rng(0).normal(size=(2, 6, 6))
    assert np.allclose(solved(matrix, right), np.linalg.solve(matrix, right))
    with pytest.raises(np.linalg.LinAlgError):
        solved(np.zeros((6, 6)), right)


@given(seeds)
def test_the_filter_spreads_its_covariance_as_sampled_motions_do(seed):
    rng = np.random.default_rng(seed)
    start, twist = (
        make_pose(Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.normal(size=3)),
        rng.normal(0, [5] * 3 + [0.3] * 3),
    )
    motion = Motion(start, np.diag([1e-4] * 6), Settings(acceleration=0.1, angular_acceleration=0.05), np.zeros(3))
    motion.set_twist(twist, np.full(6, 1e-6))
    motion.predict(Interval(0.4, 0.0, None, None))
    twists = rng.normal(twist, np.repeat([0.1, 0.05], 3) * np.sqrt(0.4), (1500, 6))
    ends = [moved(start, rng.normal(0, 0.01, 6)) @ moved(np.eye(4), screw_step(0.4 * sample)) for sample in twists]
    steps, whiten = (
        np.array([step_between(motion.pose, end) for end in ends]),
        np.linalg.inv(np.linalg.cholesky(motion.covariance[:6, :6])),
    )
    assert np.allclose(np.cov(whiten @ steps.T), np.eye(6), atol=0.2) and abs(whiten @ steps.mean(axis=0)).max() < 0.15


def test_the_mean_rate_gives_the_true_turn_about_a_moving_axis_and_needs_cover():
    senses, stamps = Senses(Settings(R_imu_lidar=yaw_rotation(1.0), imu_time_offset=5.0)), np.arange(0, 0.3, 0.002)
    rates, turn = 1.5 * np.column_stack([np.cos(9 * stamps), np.sin(9 * stamps), 0 * stamps]), Rotation.identity()
    for stamp, rate in zip(stamps, rates, strict=True):
        senses.add_imu(stamp - 5, yaw_rotation(1.0) @ rate, (0, 0, 9.8))
    for rate in (rates[:100] + rates[1:101]) / 2:
        turn = turn * Rotation.from_rotvec(rate * 0.002)
    senses.advance(0.0, None)
    assert np.allclose(senses.advance(0.2, None).gyro * 0.2, turn.as_rotvec(), atol=1e-3)
    assert senses.advance(0.6, None).gyro is None
