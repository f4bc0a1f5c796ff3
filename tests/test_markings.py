from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter1d

import bitloc
from bitloc.geometry.poses import invert, pose_difference, transform
from bitloc.registration.markings import strip
from bitloc.registration.pair.repeats import unroll
from bitloc.registration.steps import moved, screw_step
from bitloc.simulation import Paint, SimulatedDrive, SpinningSensor, simulate

seeds = st.integers(0, 2**32 - 1)
OFF = np.array([0.3, 0.03, -0.02, 0.002, -0.002, 0.003])


def pair(paint, steps, kind="tunnel", seed=1, **options):
    """Scans so many steps of 0.4 m apart, each with its own noise, and the truth."""
    first, second = (simulate(kind, seed, spacing=0.4, skew=False, paint=paint, length=30, **options) for _ in range(2))
    second._seed = (seed, 1)
    return second[20 + steps], first[20], invert(first.trajectory.poses[20]) @ first.trajectory.poses[20 + steps]


@given(seeds)
def test_unrolling_undoes_a_screw(seed):
    rng = np.random.default_rng(seed)
    twist, along = np.append((1.0, 0, 0), rng.uniform(-0.02, 0.02, 3) * rng.integers(2)), rng.uniform(-12, 12, 20)
    sections = rng.uniform(-4, 4, (20, 3)) * (0, 1, 1)
    points = [transform(moved(np.eye(4), screw_step(s * twist)), p) for s, p in zip(along, sections, strict=True)]
    np.testing.assert_allclose(
        np.column_stack(unroll(np.array(points), twist)), np.column_stack([along, sections]), atol=0.05
    )


def test_the_strips_kernels_match_numpy():
    rng, shape = np.random.default_rng(0), (strip.ROWS, strip.COLUMNS)
    rows, columns, values = rng.integers(0, shape[0], 9000), rng.uniform(0, shape[1] - 1, 9000), rng.normal(size=9000)
    expected = np.zeros((2, *shape))
    for side, share in enumerate((1 - columns % 1, columns % 1)):
        for plane, weighted in zip(expected, (share, share * values), strict=True):
            np.add.at(plane, (rows, columns.astype(int) + side), weighted)
    np.testing.assert_allclose(strip._splat(rows, columns, values[None]), expected, atol=1e-5)
    image, known = rng.normal(size=shape).astype(np.float32), rng.random(shape) < 0.7
    total, count = uniform_filter1d(np.array([image * known, known], float), 2 * strip._TREND + 1, mode="constant")
    np.testing.assert_allclose(strip._less_trend(image, known), (image - total / count) * known, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "steps", "left"),
    [("tunnel", {}, 0, 0), ("tunnel", {}, 2, 0), ("gallery", {"sensor": SpinningSensor(16, 1800, 15, -15)}, 1, 0),
     ("gallery", {"bend_radius": 50.0}, 2, 0), ("pipe", {}, 1, 1)],
)  # fmt: skip
def test_markings_give_the_shift_and_it_leaves_the_weak_directions(kind, options, steps, left):
    source, target, truth = pair(Paint(), steps, kind, **options)
    fit = bitloc.register(source, target, moved(truth, OFF))
    assert pose_difference(fit.T_target_source, truth)[0] < 0.04 and fit.covariance[0, 0] < 0.1**2
    assert (len(fit.weak), len(fit.recovered)) == (left, 1) and "markings" in str(fit)
    assert len(bitloc.register(source.points, target.points, truth).weak) == left + 1


def test_stains_with_no_edges_are_measured_without_leaning_to_no_motion():
    source, target, truth = pair(Paint(0, stains=0.3), 3)
    fit = bitloc.register(source, target, moved(truth, OFF))
    assert not fit.weak and pose_difference(fit.T_target_source, truth)[0] < 0.04


def test_stains_add_up_to_little_drift():
    drive = simulate("gallery", 1, spacing=0.5, length=20, paint=Paint(0, stains=0.3))
    odometry, truths = bitloc.Odometry(), drive.trajectory.poses
    poses = [odometry.update(drive[n]).T_map_sensor for n in range(24)]
    driven = pose_difference(truths[3], truths[23])[0]
    assert abs(pose_difference(poses[3], poses[23])[0] - driven) < 0.008 * driven


def test_a_dirty_window_is_not_taken_for_a_sudden_stop_where_the_paint_ends():
    drive, odometry = simulate("gallery", 1, spacing=0.3, length=20, paint=Paint(dirt=0.3)), bitloc.Odometry()
    assert [odometry.update(drive[n]) for n in range(6)][-1].state == "tracking"
    drive.paint = Paint(0, dirt=0.6)
    assert {str(odometry.update(drive[n]).state) for n in range(6, 10)} == {"degraded"}


def test_with_no_guess_markings_also_tell_which_way_the_tunnel_runs():
    source, target, truth = pair(Paint(), 7, "gallery")
    turn = np.diag([-1.0, -1, 1, 1])
    fit = bitloc.register(replace(source, points=transform(turn, source.points)), target)
    assert not fit.weak and not fit.ambiguous and pose_difference(fit.T_target_source, truth @ turn)[0] < 0.05


@pytest.mark.parametrize(
    "paint",
    [
        None,
        Paint(0),
        Paint(0, lines=True),
        Paint(0, dirt=0.5),
        Paint(0, speckle=0.3),
        Paint(0, ring_gain=0.4, falloff=2),
    ],
)
@pytest.mark.parametrize("kind", ["tunnel", "gallery"])
def test_blank_walls_stay_weak_whatever_the_sensor_adds(kind, paint):
    source, target, truth = pair(paint, 2, kind)
    for other in (source, replace(target)):  # the second shares even its noise
        fit = bitloc.register(other, target, moved(truth, -OFF))
        assert len(fit.weak) == 1 and not fit.recovered


def test_repeated_stripes_need_a_guess_that_chooses_and_bounds_overrule_markings():
    source, target, truth = pair(Paint(0, stripe_spacing=3.0), 5)
    assert pose_difference(bitloc.register(source, target, moved(truth, OFF)).T_target_source, truth)[0] < 0.04
    assert bitloc.register(source, target, truth, guess_covariance=np.diag([4.0] * 3 + [0.01] * 3)).weak
    source, target, truth = pair(Paint(), 5)
    assert bitloc.register(source, target, np.eye(4), bounds=bitloc.Bounds.vehicle(1.0, 30, 2.7)).weak


class Braking(SimulatedDrive):
    """From 8 m/s to a standstill in 2.5 s."""

    def poses_at(self, stamps):
        braking = np.minimum(stamps, 2.5)
        return super().poses_at(braking - braking**2 / 5)


def test_odometry_follows_a_painted_tunnel_to_a_stop_and_is_degraded_where_the_paint_ends():
    drive = Braking(simulate("tunnel", 2, length=40).scene, SpinningSensor(columns=700), 0.8, False, True, (2, 0))
    drive.paint, odometry, truths = (
        Paint(),
        bitloc.Odometry(),
        invert(drive.trajectory.poses[0]) @ drive.trajectory.poses,
    )
    estimates = [odometry.update(drive[n]) for n in range(32)]
    assert {str(each.state) for each in estimates} == {"tracking"}
    errors = np.array([each.T_map_sensor[0, 3] for each in estimates]) - truths[:32, 0, 3]
    assert abs(np.diff(errors)).max() < 0.05 and abs(errors[-1]) < 0.2
    drive.paint = Paint(0)
    assert {str(odometry.update(drive[n]).state) for n in range(32, 36)} == {"degraded"}


def test_the_localizer_tracks_through_a_painted_underpass_and_not_through_a_bare_one():
    options = {"length": 190, "sensor": SpinningSensor(24, 600, max_range=30.0)}
    mapping = simulate("underpass", 3, spacing=2.5, **options)
    mapping.stamps = mapping.stamps[15:55]
    site = bitloc.build(mapping, mapping.trajectory, preset="none")
    drive = simulate("underpass", 3, day=1, spacing=1.2, paint=Paint(), **options)
    scans, truths = [drive[n] for n in range(45, 100)], drive.trajectory.poses[45:100]
    for shown, states in (
        (scans, {"tracking"}),
        ([replace(s, intensity=None) for s in scans], {"tracking", "degraded"}),
    ):
        localizer = bitloc.Localizer(site, truths[0])
        estimates = [localizer.update(scan) for scan in shown]
        assert {str(each.state) for each in estimates} == states
        assert shown is not scans or pose_difference(estimates[-1].T_map_sensor, truths[-1])[0] < 0.2
