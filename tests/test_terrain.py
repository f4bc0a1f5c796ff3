import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

import bitloc
from benchmarks.stress import BEFORE, Trial
from benchmarks.terrain import FLAT, KINDS, built_site, pair, scan_at
from bitloc.geometry.poses import invert, make_pose, pose_difference, transform, yaw_rotation
from bitloc.registration.equations import NO_MATCH, NORMAL, RESIDUAL
from bitloc.registration.terrain import fingerprints, landmarks, search
from bitloc.registration.terrain.matching import match_relief, screen
from bitloc.registration.terrain.relief import DEVIATION, HEIGHT, Cells, fit_quadrics
from bitloc.simulation import SCENES, SpinningSensor, simulate

seeds = st.integers(0, 2**32 - 1)


def waves(x, y):
    return np.sin(x / 5) + 0.7 * np.sin(y / 4)


@pytest.fixture(scope="module")
def relief():
    x, y = np.random.default_rng(0).uniform(-30, 30, (2, 30_000))
    return Cells.of(np.column_stack([x, y, waves(x, y)]), (-30, -30), (30, 30)).relief()


@pytest.fixture(scope="module")
def hills(tmp_path_factory):
    """A saved and loaded site with no network, and another day's drive."""
    site, drive = built_site(KINDS["hills"], 4, 60)
    site.save(folder := tmp_path_factory.mktemp("hills"))
    return bitloc.Site.load(folder), drive


@given(seeds)
def test_cells_hold_the_means_of_the_ground_and_leave_out_what_stands_or_hangs(seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform((0, 0, 0), (8, 8, 0.1), (150, 3))
    points = np.vstack(
        [points[abs(points[:, :2] - 5.5).max(axis=1) > 0.5], (2.5, 2.5, 0), (2.5, 2.5, 2), (5.5, 5.5, 6)]
    )
    cells, expected = Cells.of(points, (0, 0), (8, 8)), np.full((10, 10), np.nan)
    for i, j in {tuple(at) for at in points[:, :2].astype(int)} - {(2, 2), (5, 5)}:
        expected[i, j] = points[(points[:, :2].astype(int) == (i, j)).all(axis=1), 2].mean()
    np.testing.assert_allclose(cells.means[..., 2], expected, atol=1e-5)
    assert len(cells.firsts) == np.isfinite(expected).sum()


@given(seeds)
def test_a_node_is_the_weighted_least_squares_quadric(seed):
    rng = np.random.default_rng(seed)
    means = rng.uniform(-0.5, 0.5, (13, 13, 3)).astype(np.float32)
    means[rng.random((13, 13)) < 0.5, 2] = np.nan
    i, j = np.nonzero(np.isfinite(means[..., 2]))
    u, v, z = means[i, j].T + np.array([i - 6, j - 6, 0 * i])
    terms, weights = np.array([u * 0 + 1, u, v, u * u, u * v, v * v]), 1 / (0.02**2 + 0.004**2 * (u * u + v * v) ** 3)
    prior = np.diag([0, 6.25, 6.25, 625, 312.5, 625])
    expected = np.linalg.solve(terms * weights @ terms.T + prior, terms * weights @ z)[:3] / (1, 2, 2)
    np.testing.assert_allclose(fit_quadrics(means, 2.0)[6, 6, :3], expected, atol=1e-4)


def test_matches_and_fingerprints_read_the_surface(relief):
    x, y = np.random.default_rng(1).uniform(-25, 25, (2, 200))
    points = np.vstack([np.column_stack([x, y, waves(x, y) + 0.3]), (90, 0, 0)])
    matches = match_relief(relief, points, np.zeros(201), np.eye(4), np.zeros(0))
    normals = np.array([-np.cos(x / 5) / 5, -0.175 * np.cos(y / 4), 0 * x + 1])
    normals /= np.linalg.norm(normals, axis=0)
    np.testing.assert_allclose(matches[NORMAL : NORMAL + 3, :200], normals, atol=0.02)
    np.testing.assert_allclose(matches[RESIDUAL], [*(0.3 * normals[2]), NO_MATCH], atol=0.03)
    at = (fingerprints.OFFSETS + np.array([12 - relief.x, 3 - relief.y])).T
    heights, deviations = (map_coordinates(relief.nodes[..., n], at, order=1, cval=9) for n in (HEIGHT, DEVIATION))
    expected = np.where(deviations < 0.3, heights, np.nan)
    np.testing.assert_allclose(fingerprints.fingerprints(relief, np.array([[12, 3]]))[0], expected, atol=1e-4)


@given(seeds)
def test_a_misfit_is_what_the_best_plane_leaves(seed):
    rng, count = np.random.default_rng(seed), len(fingerprints.OFFSETS)
    mine, theirs = np.where(rng.random((2, count)) < 0.3, np.nan, rng.normal(50, 1, (2, count))).astype(np.float32)
    heading = rng.integers(fingerprints.SECTORS)
    apart = np.roll(mine.reshape(-1, fingerprints.SECTORS), heading, 1).ravel() - theirs
    known = np.isfinite(apart)
    (left,) = np.linalg.lstsq(np.column_stack([fingerprints.OFFSETS, np.ones(count)])[known], apart[known], None)[1]
    misfit, shared = fingerprints.misfits(mine, theirs[None])
    assert shared[heading, 0] == known.sum() and misfit[heading, 0] == pytest.approx(left / known.sum(), 1e-3)


def test_landmarks_are_where_the_ground_has_them_however_it_is_tilted(relief):
    nodes = relief.nodes + np.array([0, 0.2, -0.1, 0], np.float32)
    for found in (landmarks.Landmarks.of(relief), landmarks.Landmarks.of(relief._replace(nodes=nodes))):
        for kind, (x, y) in {"peak": (1, 1), "pit": (-1, -1), "saddle": (1, -1)}.items():
            spots = found.spots[found.kinds == landmarks.KINDS.index(kind)]
            assert np.linalg.norm(spots - np.pi / 2 * np.array([5 * x, 4 * y]), axis=1).min() < 1.5


def test_screening_slides_a_start_home_and_scores_it_above_a_wrong_one(relief):
    x, y = np.random.default_rng(2).uniform(-18, 18, (2, 160))
    truth = make_pose(Rotation.from_rotvec([0.1, -0.05, 0]).as_matrix() @ yaw_rotation(1.0), np.array([2, -1, 30.0]))
    poses = make_pose(yaw_rotation(np.array([1.05, 2.5])), np.array([[3.0, -2, 0], [3, -2, 0]]))
    poses, scores = screen(relief, transform(invert(truth), np.column_stack([x, y, waves(x, y)])), poses)
    assert pose_difference(poses[0], truth)[0] < 0.2 and scores[0] > 60 > 3 * scores[1]


@pytest.mark.parametrize("kind", KINDS)
def test_two_scans_are_registered_with_no_guess_in_any_axes_and_strangers_are_not(kind):
    source, target, truth = pair(KINDS[kind], 4)
    a, b = make_pose(Rotation.from_quat(np.random.default_rng(0).normal(size=(2, 4))).as_matrix(), np.zeros(3))
    fit = bitloc.register(transform(a, source), transform(b, target))
    metres, degrees = pose_difference(fit.T_target_source, b @ truth @ a.T)
    assert fit.converged and not fit.weak and metres < 0.25 and degrees < 1
    assert not bitloc.register(pair(KINDS[kind], 7)[0], target).converged


@pytest.mark.parametrize("half", ["sweep", "landmarks"])
def test_either_source_of_starts_is_enough(monkeypatch, half):
    owner, name = (landmarks.Landmarks, "starts") if half == "sweep" else (search, "sweep")
    monkeypatch.setattr(owner, name, lambda *_: np.empty((0, 4, 4)))
    source, target, truth = pair(KINDS["hills"], 2)
    assert pose_difference(bitloc.register(source, target).T_target_source, truth)[0] < 0.2


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, y: 0.1 * x,
        lambda x, y: np.sin(x / 4 + y / 7),
        lambda x, y: np.sin(x * np.pi / 12) + np.sin(y * np.pi / 12),
    ],
    ids=["plane", "straight ridges", "egg box"],
)
def test_ground_that_fixes_no_pose_claims_none(shape):
    rng = np.random.default_rng(0)
    scene = SCENES["hills"](rng, rng, length=20)
    scene.world.heights = shape(*2.0 * np.indices(scene.world.heights.shape))
    scans = (scan_at(scene, SpinningSensor(), np.array(spot), rng)[0] for spot in ((95.0, 90), (102.0, 95)))
    assert bitloc.register(*scans).weak


def test_a_site_places_scans_with_no_network_or_hint_and_refuses_others(hills):
    site, drive = hills
    assert "saddles" in str(site) and site.check.grade == "good"
    for n in range(0, len(drive), 4):
        estimate = site.locate(drive[n])
        assert (
            estimate.state == "tracking" and pose_difference(estimate.T_map_sensor, drive.trajectory.poses[n])[0] < 0.35
        )
    elsewhere = (drive.trajectory.poses[0, :2, 3] - (40, 0), 5.0)
    assert site.locate(drive[0], near=elsewhere).T_map_sensor is None
    for scan in (pair(KINDS["hills"], 9)[0], pair(FLAT, 1)[0], np.empty((0, 3))):
        assert site.locate(scan).T_map_sensor is None


def test_a_track_on_bare_ground_notices_that_it_was_carried(hills):
    site, sparse = hills
    options = KINDS["hills"][1](np.random.default_rng([4, 9]))
    drive, localizer = (
        simulate("hills", 4, day=2, spacing=0.3, sensor=sparse.sensor, length=60, **options),
        bitloc.Localizer(site),
    )
    for stamp, n in enumerate([*range(20, 26), *range(130, 134)]):
        scan = drive[n]
        estimate = localizer.update(bitloc.Scan(scan.points, None, scan.times, stamp / 10))
        assert pose_difference(estimate.T_map_sensor, drive.trajectory.poses[n])[0] < 0.4


def test_a_wide_lead_does_not_hold_a_track_that_is_carried_to_other_bare_ground():
    """Past a lorry, over half of the first scan of the other hills fits at the tracked pose, and far less elsewhere."""
    mapping = simulate("hills", 38000, spacing=1.5, length=50)
    legs = Trial("hills", 38000, 86).kidnapping("lorry and rain")[: BEFORE + 2]
    localizer = bitloc.Localizer(bitloc.build(mapping, mapping.trajectory, preset="none"), legs[0][1])
    states = [localizer.update(scan).state for scan, _ in legs]
    assert set(states[:BEFORE]) == {"tracking"} and set(states[BEFORE:]) <= {"coasting", "searching"}
