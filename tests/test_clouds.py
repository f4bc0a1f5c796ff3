"""Preparing a cloud for registration."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from bitloc.geometry.poses import make_pose, transform, yaw_rotation
from bitloc.registration.equations import DISTANCE, NORMAL, RESIDUAL, TILT
from bitloc.registration.pair import cells, repeats, sight, structure
from bitloc.registration.pair.cloud import Cloud, PlaneProblem
from bitloc.registration.steps import moved, screw_step
from bitloc.simulation import SpinningSensor

seeds = st.integers(0, 2**32 - 1)
LOW, HIGH = np.array([-9.0, -3, -1.5]), np.array([12.0, 4, 2.5])


gather = numba.njit(cells.gather)


def room_scan(noise=0.0, low=LOW, high=HIGH, beams=64):
    rays = SpinningSensor(beams, 900, 25, -25).rays(0.0)[0]
    with np.errstate(divide="ignore"):
        ranges = np.maximum(low / rays, high / rays).min(axis=1)
    return (rays * (ranges + np.random.default_rng(0).normal(0, noise, len(rays)))[:, None])[ranges < 80]


@given(seeds, st.integers(0, cells.LEVELS - 1))
def test_a_block_holds_the_moments_of_the_points_in_its_cube(seed, level):
    rng, size = np.random.default_rng(seed), 0.2 * 2**level
    points, place, total = rng.uniform(-1.2, 1.2, (4000, 3)).repeat(2, axis=0), rng.uniform(-1, 1, 3), np.empty(10)
    invalid = [(np.nan, 0, 0), (np.inf, 1, 1), (0, 0, 0), (1e300, 0, 0)]
    built = cells.make_cells(np.vstack([invalid, points]), (0.0, 0.0, 0.0), 0.2, 10**6)
    filled = gather(*built[:4], cells.block_key(tuple(place), level, 0.2), total)
    inside = points[(abs(points - np.round(place / size) * size) < size).all(axis=1)]
    assert np.allclose(total, [len(inside), *inside.sum(axis=0), *(inside.T @ inside)[np.triu_indices(3)]])
    assert filled == len(np.unique(np.floor(inside / (size / 2)), axis=0))


def test_a_cloud_of_isolated_points_gets_the_room_that_it_needs():
    points = np.random.default_rng(0).uniform(-900, 900, (20_000, 3))
    assert len(Cloud.target(points).centroids) == len(points)


def test_strays_go_and_far_returns_stay():
    tunnel = room_scan(0.01, np.array([-500, -3, -1.5]), np.array([500, 4, 2.5]))
    strays = np.random.default_rng(0).uniform((-6, -2.4, -0.9), (6, 3.4, 1.9), (150, 3))
    kept = KDTree(Cloud.target(np.vstack([tunnel, strays])).centroids)
    near_walls = (np.minimum(strays - LOW, HIGH - strays)[:, 1:].min(axis=1) < 1) & (abs(strays[:, 0]) > 3)
    assert (kept.query(strays[near_walls])[0] > 0.01).mean() > 0.6
    assert (kept.query(tunnel[abs(tunnel[:, 0]) > 20])[0] < 0.2).mean() > 0.99


@pytest.mark.parametrize("noise", [0.015, 0.03, 0.06])
def test_the_range_noise_is_estimated(noise):
    assert Cloud.target(room_scan(noise)).noise == pytest.approx(noise, rel=0.25)


@pytest.mark.parametrize("beams", [16, 64])
def test_flat_patches_have_their_walls_normals_and_give_the_distance_to_them(beams):
    cloud, shift = Cloud.target(room_scan(0.02, beams=beams)), np.array([0.03, -0.05, 0.04])
    matches = PlaneProblem(cloud.sample, cloud).match(make_pose(np.eye(3), shift), np.zeros(0), len(cloud.sample))
    flat = (matches[DISTANCE] < 1) & (matches[TILT] < 0.002)
    wall = np.minimum(abs(cloud.sample - LOW), abs(cloud.sample - HIGH)).argmin(axis=1)[flat]
    normals = matches[NORMAL : NORMAL + 3, flat].T
    assert flat.mean() > 0.55 and (abs(normals[np.arange(len(wall)), wall]) > 0.99).mean() > 0.97
    assert np.median(abs(matches[RESIDUAL, flat] - normals @ shift)) < 0.01


def test_one_ring_makes_no_plane_however_it_bends():
    ring = room_scan(0.01, beams=3)[1::3]
    assert (Cloud.target(ring).own_matches()[DISTANCE] > 1).all()


@pytest.mark.parametrize("beams", [16, 64])
def test_empty_space_is_inside_the_room_and_never_on_or_behind_its_walls(beams):
    rng, view = np.random.default_rng(0), Cloud.target(room_scan(0.02, beams=beams)).sight
    places = rng.uniform(LOW - 1, HIGH + 1, (20_000, 3))
    clearance, empty = np.minimum(places - LOW, HIGH - places).min(axis=1), sight.seen_empty(view, places)
    in_view = abs(places[:, 2]) < 0.42 * np.hypot(places[:, 0], places[:, 1])
    assert not empty[clearance < 0].any() and empty[(clearance > 0.6) & in_view].mean() > 0.98
    assert not empty[abs(places[:, 2]) > 0.5 * np.hypot(places[:, 0], places[:, 1])].any()


def test_only_the_walls_that_face_a_twist_are_exposed_by_it():
    cloud = Cloud.target(room_scan(0.02))
    exposed = sight.exposed(cloud.sight, cloud.returns, np.array([1.0, 0, 0, 0, 0, 0]))
    on_end = np.minimum(abs(cloud.returns - LOW), abs(cloud.returns - HIGH))[:, 0] < 0.1
    assert not exposed[~on_end].any() and exposed[on_end].mean() > 0.6


@given(seeds)
def test_unrolling_undoes_a_slide_along_a_curve(seed):
    rng = np.random.default_rng(seed)
    twist, along = np.array([1.0, 0, 0, 0, 0, 1 / rng.uniform(25, 300)]), rng.uniform(-18, 18, 20)
    section = rng.uniform(-3, 3, (20, 3)) * (0, 1, 1)
    points = np.array(
        [transform(moved(np.eye(4), screw_step(s * twist)), p) for s, p in zip(along, section, strict=True)]
    )
    assert np.allclose(np.column_stack(repeats.unroll(points, twist)), np.column_stack([along, section]), atol=0.01)


@given(seeds, st.floats(1.5, 8))
def test_the_period_of_posts_is_found_and_scattered_things_have_none(seed, spacing):
    rng = np.random.default_rng(seed)
    posts = np.arange(-18, 18, spacing) + rng.uniform(0, 1)
    assert repeats.period(rng.normal(posts.repeat(9), 0.05)) == pytest.approx(spacing, abs=0.03)
    assert repeats.period(rng.normal(posts[:2].repeat(9), 0.05)) is None
    assert repeats.period(np.repeat([-17.0, -9.5, -7.4, 3.0, 6.3, 18.2], 9)) is None


def test_planes_give_a_shift_that_centroids_miss_under_partial_overlap():
    shift = np.array([2.5, -0.8, 0.3])
    target, source = room_scan(0.02), room_scan(0.02, LOW - shift, HIGH - shift) @ yaw_rotation(0.05)
    source = source[source[:, 0] > -1]
    mine, theirs = (structure.find_planes(Cloud.target(points)) for points in (source, target))
    assert len(theirs.sizes) == 6 and structure.layout(theirs) == pytest.approx((np.pi / 2, 7), abs=0.03)
    assert np.allclose(structure.translation_by_planes(mine, theirs, yaw_rotation(0.05)), shift, atol=0.05)
    assert np.linalg.norm(target.mean(axis=0) - source.mean(axis=0) - shift) > 1
