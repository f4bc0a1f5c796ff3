import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from bitloc import BitlocError, Scan, Trajectory
from bitloc.geometry.deskewing import deskew
from bitloc.geometry.planes import add_moments, find_up, fit_plane
from bitloc.geometry.polar import BANDS, COLUMNS, RINGS, PolarGrid
from bitloc.geometry.poses import (
    invert,
    levelling_rotation,
    make_pose,
    pose_difference,
    transform,
    yaw_of,
    yaw_rotation,
)
from bitloc.geometry.voxels import cell_numbers, thin

seeds = st.integers(0, 2**32 - 1)


def random_pose(rng):
    return make_pose(Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.normal(0, 50, 3))


@given(seeds)
def test_inverse_and_difference(seed):
    rng = np.random.default_rng(seed)
    a, b = random_pose(rng), random_pose(rng)
    assert np.allclose(invert(a) @ a, np.eye(4))
    distance, angle = pose_difference(a, b)
    assert distance == pytest.approx(np.linalg.norm(a[:3, 3] - b[:3, 3]))
    assert angle == pytest.approx(np.degrees(Rotation.from_matrix(a[:3, :3].T @ b[:3, :3]).magnitude()))


@pytest.mark.parametrize("up", [(0, 0, 1), (0, 0, -1), (1, 0, 0), (1e-4, 0, -1), (0.3, -0.5, -0.2), (0.1, 0.2, 0.9)])
def test_levelling_is_a_rotation_onto_z_that_adds_no_heading(up):
    up = np.array(up) / np.linalg.norm(up)
    rotation = levelling_rotation(up)
    assert np.allclose(rotation @ up, (0, 0, 1)) and np.allclose(rotation @ rotation.T, np.eye(3))
    assert np.linalg.det(rotation) == pytest.approx(1)
    if up[2] > 0:
        assert yaw_of(rotation @ yaw_rotation(2.0)) == pytest.approx(2.0)


def test_a_scan_drops_invalid_points_with_their_times():
    scan = Scan([[1, 2, 3], [np.nan, 0, 1], [0, 0, 0], [np.inf, 1, 1], [0, 0, 4]], np.arange(5), np.arange(5) / 100)
    assert scan.points.tolist() == [[1, 2, 3], [0, 0, 4]]
    assert scan.intensity.tolist() == [0, 4] and scan.times.tolist() == [0, 0.04]


@pytest.mark.parametrize("arguments", [(np.ones((5, 4)),), (np.ones(3),), ("scan.pcd",), (np.ones((5, 3)), np.ones(4))])
def test_a_misshapen_scan_is_refused(arguments):
    with pytest.raises(BitlocError, match="A scan's"):
        Scan(*arguments)


@given(seeds, st.integers(0, 3000), st.floats(0.1, 3))
def test_thinning_keeps_the_first_point_of_each_voxel_in_range(seed, count, voxel):
    points = np.random.default_rng(seed).normal(0, 5, (count, 3))
    ranges = np.linalg.norm(points, axis=1)
    in_range = np.flatnonzero((ranges >= 1) & (ranges <= 12))
    expected = in_range[np.unique(np.floor(points[in_range] / voxel), axis=0, return_index=True)[1]]
    assert sorted(thin(points, voxel, 1.0, 12.0, count)) == sorted(expected)


def test_any_prefix_of_a_thinned_organized_cloud_covers_its_beams_and_columns():
    column, beam = np.divmod(np.arange(64 * 1500), 64)
    kept = thin(np.column_stack([column, beam, beam + 1.0]), 0.5, 0.0, 1e4, 24_000)[:640]
    assert len(set(beam[kept])) >= 60
    assert np.bincount(column[kept] // 150).min() >= 55


@given(seeds)
def test_plane_fit_equals_the_eigenvectors(seed):
    rng = np.random.default_rng(seed)
    points = transform(random_pose(rng), rng.normal(0, (3, 1, 0.1), (50, 3)))
    sums = np.zeros(10)
    for point in points:
        add_moments(sums, *point, 1.0)
    *normal, thickness, width = fit_plane(sums)
    values, vectors = np.linalg.eigh(np.cov(points.T, bias=True))
    assert abs(normal @ vectors[:, 0]) == pytest.approx(1)
    assert (thickness, width) == pytest.approx(np.sqrt(values[:2]), rel=1e-4)


@given(seeds, st.booleans())
def test_up_is_found_from_the_ground_or_from_two_walls(seed, has_ground):
    rng = np.random.default_rng(seed)
    surfaces = [rng.uniform((6, -8, -1.5), (6, 8, 4), (500, 3)), rng.uniform((-8, 7, -1.5), (6, 7, 4), (500, 3))]
    surfaces += [rng.uniform((-8, -8, -1.5), (6, 7, -1.5), (600, 3))] * has_ground
    tilt = Rotation.from_rotvec([*rng.uniform(-0.25, 0.25, 2), 0]).as_matrix()
    points = rng.permutation(np.vstack(surfaces)) @ tilt.T
    up, height = find_up(points + rng.normal(0, 0.01, points.shape), 0.5, 0.1)
    assert np.degrees(np.arccos(min(1, up @ tilt[:, 2]))) < 1
    assert height == (pytest.approx(1.5, abs=0.05) if has_ground else None)


@given(seeds)
def test_the_polar_image_equals_a_plain_projection(seed):
    rng = np.random.default_rng(seed)
    grid = PolarGrid(tuple(np.linspace(2, 34, RINGS + 1)), tuple(np.arange(BANDS - 1.0)), (60, 20))
    column, band, ring = rng.integers((0, 0, -2), (COLUMNS, BANDS, RINGS + 3), (400, 3)).T
    azimuth, height, reach = (np.array([column, band - 1, ring + 2]).T + rng.uniform(0.05, 0.95, (400, 3))).T
    azimuth *= 2 * np.pi / COLUMNS
    expected = np.zeros((COLUMNS, BANDS), np.uint32)
    for c, b, r in zip(column, band, ring, strict=True):
        expected[c, b] |= np.uint32((3 << int(r)) & 0xFFFFFFFF if 0 <= r < RINGS else 0)
    image = grid.image(np.column_stack([reach * np.cos(azimuth), reach * np.sin(azimuth), height - 1.7]), 1.7)
    assert np.array_equal(image, np.roll(expected, -60, axis=0)[:20])


def test_velocities_and_deskewing_follow_a_screw_motion():
    twist = np.array([[0, -0.8, 0, 9], [0.8, 0, 0, 0.5], [0, 0, 0, 0.1], [0, 0, 0, 0]])
    stamps = np.arange(10) / 10
    trajectory = Trajectory(stamps, np.array([expm(twist * stamp) for stamp in stamps]))
    velocity = trajectory.velocities(np.array([0.42]))[0]
    assert np.allclose(velocity, (0, 0, 0.8, 9, 0.5, 0.1), atol=1e-3)
    times, point = np.linspace(0, 0.1, 5), np.array([20.0, 5, 1, 1])
    measured = np.array([(expm(-twist * time) @ point)[:3] for time in times])
    assert np.allclose(deskew(measured, times, velocity, np.zeros(6)), point[:3], atol=0.005)


def test_interpolation_stops_at_gaps_and_ends():
    trajectory = Trajectory(
        [0, 0.1, 5], make_pose(yaw_rotation(np.array([0, 0.2, 1])), [[0, 0, 0], [1, 0, 0], [9, 0, 0]])
    )
    poses, known = trajectory.at(np.array([-1, 0.05, 2, 5.001, 6]), 0.5)
    assert known.tolist() == [False, True, False, True, False]
    assert np.allclose(poses[1], make_pose(yaw_rotation(0.1), (0.5, 0, 0)))


def test_deskewing_takes_out_an_acceleration():
    times, rates = np.linspace(0, 0.1, 5), np.array([0, 0, 0, 3.0, -1, 0.5])
    measured = (20, 5, 1) - np.outer(times + 5 * times**2, rates[3:])
    assert np.allclose(deskew(measured, times, rates, 10 * rates), (20, 5, 1))


def test_cell_numbers_group_points_as_their_voxels_do():
    points = np.random.default_rng(0).normal(0, 2, (900, 3))
    _, first, group = np.unique(np.floor(points), axis=0, return_index=True, return_inverse=True)
    assert np.array_equal(cell_numbers(points, 1.0), np.argsort(np.argsort(first))[group.ravel()])
