import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from bitloc.geometry.poses import invert, make_pose, pose_difference, transform, yaw_rotation
from bitloc.registration import correlation, equations, icp
from bitloc.registration.bricks import brick_order
from bitloc.registration.fitting import VoxelMeans, fit_surfels
from bitloc.registration.nearest import surfels_under
from bitloc.registration.rays import count_rays, render
from bitloc.registration.surface_map import Layer
from bitloc.registration.surfels import traits, with_opacities

seeds = st.integers(0, 2**32 - 1)
LOW, HIGH = np.array([10.1, 20.1, 5.1]), np.array([32.3, 33.3, 9.3])
CENTRE = np.array([17.0, 25, 6.5])


def layer_of(points, voxel):
    return Layer.from_cells(*fit_surfels(points, np.ones(len(points)), voxel)[:2], voxel)


def room_points(rng, count):
    points, axis = rng.uniform(LOW, HIGH, (count, 3)), rng.integers(0, 3, count)
    points[np.arange(count), axis] = np.where(rng.random(count) < 0.5, LOW[axis], HIGH[axis])
    return points


def room_ranges(directions):
    return np.maximum((LOW - CENTRE) / directions, (HIGH - CENTRE) / directions).min(axis=1)


def unit_vectors(rng, count):
    vectors = rng.normal(size=(count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def room():
    return layer_of(room_points(np.random.default_rng(0), 300_000), 0.25)


@given(seeds)
def test_voxel_means_equal_grouped_means(seed):
    points, means = np.random.default_rng(seed).normal(0, 2, (900, 3)), VoxelMeans(1.0)
    for part in np.split(points, [10, 100, 500]):
        means.add(part)
    cells, group, counts = np.unique(np.floor(points), axis=0, return_inverse=True, return_counts=True)
    order = np.lexsort(means.cells().T[::-1])
    assert np.array_equal(means.cells()[order], cells) and np.array_equal(means.means()[1][order], counts)
    assert np.allclose(means.means()[0][order], [points[group.ravel() == g].mean(axis=0) for g in range(len(cells))])


def test_points_on_voxel_faces_give_each_voxel_one_surfel():
    points = np.repeat(np.random.default_rng(0).integers(10, 40, (4000, 3)) * 0.835, 7, axis=0)
    layer = layer_of(np.vstack([points, points - 0.1]), 0.835)
    assert len(layer.cells()) == len(layer.surfels)


def test_surfels_have_the_normal_of_a_plane_and_are_thick_in_foliage():
    rng = np.random.default_rng(0)
    axes = Rotation.from_rotvec([0.5, 0.9, 0]).as_matrix()
    plane = layer_of(rng.normal(0, (1, 1, 0.005), (50_000, 3)) @ axes.T + 20, 0.25).surfels
    assert np.median(abs(traits(plane)[0] @ axes[:, 2])) == pytest.approx(1, abs=0.02)
    assert traits(plane)[1].mean() > 0.9
    assert not traits(layer_of(rng.uniform(20, 23, (20_000, 3)), 0.25).surfels)[1].any()


@given(seeds)
def test_matching_finds_the_nearest_surfel_of_the_eight_voxels_around(seed):
    rng = np.random.default_rng(seed)
    layer, points = layer_of(rng.uniform(0, 18, (6000, 3)), 0.5), rng.uniform(-2, 40, (300, 3)) / 2
    matches = icp.match(layer.grid, points, np.zeros(300), np.eye(4), np.zeros(6))
    offsets = layer.cells() - np.floor(points[:, None] / 0.5 - 0.5)
    distances = np.linalg.norm(points[:, None] - layer.points(), axis=2)
    expected = np.where(((offsets == 0) | (offsets == 1)).all(axis=2), distances, equations.NO_MATCH).min(axis=1)
    assert np.allclose(matches[7], expected, atol=1e-5) and (expected < 1).sum() > 50


@pytest.mark.parametrize("size", [6, 12])
def test_normal_equations_equal_the_plain_product(room, size):
    rng = np.random.default_rng(0)
    points, phases = room_points(rng, 500) - CENTRE + rng.normal(0, 0.1, (500, 3)), rng.uniform(-0.5, 0.5, 500)
    matches, system = (
        icp.match(room.grid, points, phases, make_pose(np.eye(3), CENTRE), np.zeros(0)),
        np.empty((size, size + 1)),
    )
    equations.normal_equations(matches, phases, 0.2, np.zeros(size - 6), equations.room_for_rows(500), system)
    system[6:, 6:size] -= np.diag(np.repeat(equations.MOTION_PRIOR, 3))[: size - 6, : size - 6]
    rigid = np.hstack([matches[3:6].T, np.cross(points, matches[3:6].T)])
    jacobian = np.hstack([rigid, rigid * phases[:, None]])[:, :size]
    weights = ((1 + (matches[6] / 0.2) ** 2) * (1 + matches[8] / 0.01)) ** -2
    assert np.allclose(system, (jacobian.T * weights) @ np.column_stack([jacobian, matches[6]]), rtol=1e-3, atol=1e-2)

    trust, found = (1 + matches[8] / 0.01) ** -2 * (matches[7] < 1), (matches[7] < 1).sum()
    robust = 0.04 * matches[6] ** 2 / (0.04 + matches[6] ** 2)
    assert equations.cost(matches, 0.2) == (pytest.approx(trust @ robust / trust.sum(), rel=1e-4), found)
    step, before = rng.normal(0, 0.01, size), matches[6].copy()
    equations.advance(matches, phases, step)
    assert np.allclose(matches[6], before + jacobian @ step, atol=1e-4)


@given(seed=seeds, moving=st.booleans())
def test_alignment_recovers_the_pose_and_the_motion_in_the_sweep(room, seed, moving):
    rng = np.random.default_rng(seed)
    truth = make_pose(Rotation.from_quat(rng.normal(size=4)).as_matrix(), CENTRE)
    phases, motion = rng.uniform(-0.5, 0.5, 1500), rng.uniform(-1, 1, 6) * np.repeat((0.3, 0.02), 3) * moving
    levers = Rotation.from_rotvec(-phases[:, None] * motion[3:]).apply(
        room_points(rng, 1500) - CENTRE - phases[:, None] * motion[:3]
    )
    poses = make_pose(
        Rotation.from_rotvec(rng.uniform(-0.01, 0.01, 3)).as_matrix() @ truth[:3, :3],
        CENTRE + rng.uniform(-0.1, 0.1, 3),
    )[None]
    motions = np.zeros((1, 6 * moving))
    fits = icp.align(room.grid, levers @ truth[:3, :3], phases, poses, motions, np.geomspace(0.3, 0.05, 12), 1e-4)
    distance, angle = pose_difference(poses[0], truth)
    assert distance < 0.01 and angle < 0.05 and fits[0] > 0.9
    assert np.allclose(motions[0], motion[: 6 * moving], atol=0.01)


def test_rendering_gives_the_range_to_the_walls(room):
    directions = unit_vectors(np.random.default_rng(0), 2000)
    errors = abs(
        render(room.grid, CENTRE, directions, np.full(2000, 0.5), np.full(2000, 50.0)) - room_ranges(directions)
    )
    assert np.median(errors) < 0.01 and np.percentile(errors, 98) < 0.5
    assert np.isinf(render(room.grid, CENTRE, directions, np.full(2000, 0.5), np.full(2000, 1.0))).all()


def test_a_see_through_wall_stops_its_share_of_rays(room):
    ranges = render(
        Layer(room.tiles, with_opacities(room.surfels, 1 / 3), 0.25).grid,
        CENTRE,
        np.tile([1.0, 0, 0], (300, 1)),
        (np.arange(300) + 0.5) / 300,
        np.full(300, 50.0),
    )
    assert np.isfinite(ranges).sum() == 100


def test_rays_count_against_a_ghost_and_not_against_walls():
    rng = np.random.default_rng(0)
    ghost = rng.uniform((20, 24, 6), (20, 26, 7.5), (3000, 3))
    layer, directions = layer_of(np.vstack([room_points(rng, 300_000), ghost]), 0.25), unit_vectors(rng, 100_000)
    counts = np.zeros((len(layer.surfels), 2), np.int32)
    count_rays(layer.grid, CENTRE, CENTRE + directions * room_ranges(directions)[:, None], counts)
    is_ghost = np.linalg.norm(layer.points() - (20, 25, 6.75), axis=1) < 1.3
    assert counts[is_ghost, 0].sum() == 0 and counts[is_ghost, 1].min() > 5
    assert counts[~is_ghost, 0].sum() > 99_000 and counts[~is_ghost, 1].sum() < 500


def test_correlation_equals_plain_look_ups_in_a_dense_field():
    rng = np.random.default_rng(0)
    layer, step = layer_of(rng.uniform((8, 8, 0), (70, 70, 5), (3000, 3)), 1.0), 1.0
    field = correlation.make_field(layer.parts, layer.extent, step)
    tiles = field.tiles.reshape(-1, 40, 40)[field.directory][..., :32, :32]
    dense = tiles.transpose(0, 1, 3, 2, 4).reshape(len(tiles), 32 * tiles.shape[1], -1)
    points, pose = (
        rng.uniform((-15, -15, -1), (15, 15, 2), (160, 3)),
        make_pose(yaw_rotation(0.3), np.array([36.0, 33, 2])),
    )
    scores = np.empty((3, 64), np.uint16)
    correlation.correlate(field, points, pose, -1, scores)
    for h in range(3):
        placed = transform(pose, points @ yaw_rotation((h - 1) * 2 * np.pi / correlation.HEADINGS).T)
        i, j, k = np.floor(placed / (step, step, 1.5 * step) - (3.5, 3.5, 0)).astype(int).T
        assert scores[h].tolist() == [dense[k, j + row, i + column].sum() for row in range(8) for column in range(8)]
    assert scores.min() > 0


@given(seed=seeds)
def test_the_search_finds_any_heading_and_a_shift_within_its_window(seed):
    rng = np.random.default_rng(seed)
    posts = (rng.uniform((20, 20, 2), (60, 60, 2), (40, 1, 3)) + rng.normal(0, (0.1, 0.1, 1), (40, 50, 3))).reshape(
        -1, 3
    ) + np.array([0, 0, 5])
    layer = layer_of(posts, 0.8)
    truth = make_pose(yaw_rotation(rng.uniform(0, 7)), np.array([40.0, 40, 6]))
    guess = make_pose(np.eye(3), truth[:3, 3] + rng.uniform((-2.5, -2.5, 0), (2.5, 2.5, 0)))
    field = correlation.make_field(layer.parts, layer.extent, 0.8)
    poses, quality = correlation.search(field, transform(invert(truth), rng.choice(posts, 128)), guess[None], 45, 2)
    distance, angle = pose_difference(poses[0], truth)
    assert distance < 0.8 and angle < 3 and quality[0] > quality[1]


@given(seeds)
def test_tiles_give_back_their_voxels_whole_or_in_parts(seed):
    rng = np.random.default_rng(seed)
    cells = np.unique(rng.integers(0, 3000, (100, 1, 3)) + rng.integers(0, 9, (30, 3)), axis=1).reshape(-1, 3)
    cells = np.unique(cells, axis=0).astype(np.int32)
    layer = Layer.from_cells(cells[brick_order(cells)], rng.integers(1 << 32, size=len(cells), dtype=np.uint32), 0.5)
    assert np.array_equal(layer.cells(), cells[brick_order(cells)]) and layer.tiles.adds_up(len(cells))
    assert np.array_equal(np.vstack([points for points, _ in layer.parts()]), layer.points())
    assert not layer.tiles.adds_up(len(cells) - 1)


@given(seeds)
def test_a_surfel_keeps_its_centroid_to_a_thirtieth_of_a_voxel_and_its_normal_to_three_degrees(seed):
    rng = np.random.default_rng(seed)
    axes = Rotation.random(rng=rng).as_matrix()
    points = rng.uniform(-1, 1, (4000, 3)) * (2, 2, 0) @ axes.T + 9
    layer = layer_of(points, 0.5)
    assert abs((layer.points() - 9) @ axes[:, 2]).max() < 0.5 * np.sqrt(3) / 30
    assert abs(traits(layer.surfels)[0] @ axes[:, 2]).min() > np.cos(np.radians(3))


def test_the_surfel_under_a_point_is_the_nearest_if_it_is_on_it(room):
    points = room_points(np.random.default_rng(1), 500)
    nearest = np.linalg.norm(points[:, None] - room.points(), axis=2).argmin(axis=1)
    assert np.mean(surfels_under(room.grid, points, 0.1) == nearest) > 0.95
    assert (surfels_under(room.grid, CENTRE + (points - CENTRE) * 0.8, 0.1) == -1).all()
