from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numba.core.event
import numpy as np
import pytest

import bitloc
from bitloc import BitlocError, Scan
from bitloc.engine.graph import BinaryConv
from bitloc.geometry.poses import invert, make_pose, pose_difference, transform, yaw_rotation
from bitloc.report.evaluation import right_and_wrong
from bitloc.simulation import SpinningSensor, simulate


def outcome(site, pairs, **options):
    """The share of scans that are right, and the number that are wrong."""
    poses = [(site.locate(scan, **options).T_map_sensor, truth) for scan, truth in pairs]
    flags = np.array([(False, False) if pose is None else right_and_wrong(pose, truth) for pose, truth in poses])
    return flags[:, 0].mean(), flags[:, 1].sum()


def pairs_of(drive):
    return list(zip(drive, drive.trajectory.poses, strict=True))


def test_scans_of_another_day_in_the_opposite_lane_are_found_with_an_honest_covariance(site, queries):
    estimates = [site.locate(scan) for scan, _ in queries]
    found = [(e, truth) for e, (_, truth) in zip(estimates, queries, strict=True) if e.state == "tracking"]
    errors = np.array([e.T_map_sensor[:3, 3] - truth[:3, 3] for e, truth in found])
    covariances = np.array([e.covariance for e, _ in found])
    assert len(found) >= 0.98 * len(queries)
    assert np.linalg.norm(errors, axis=1).max() < 0.5 and np.median(np.linalg.norm(errors, axis=1)) < 0.03
    assert (np.einsum("ni,nij,nj->n", errors, np.linalg.inv(covariances[:, :3, :3]), errors) < 7.8).mean() > 0.9
    assert np.linalg.eigvalsh(covariances).min() > 0 and np.median(covariances[:, 0, 0]) < 0.1**2


def test_the_network_alone_gives_position_and_heading_best_first(site, queries):
    proposals = [site.propose(scan) for scan, _ in queries]
    distance, angle = pose_difference(
        np.array([p[0].T_map_sensor for p in proposals]), np.array([t for _, t in queries])
    )
    assert np.median(distance) < 1 and np.median(angle) < 5
    for hypotheses in proposals:
        scores = [hypothesis.score for hypothesis in hypotheses]
        assert len(scores) >= 5 and scores == sorted(scores, reverse=True) and 0 < sum(scores) <= 1 + 1e-9


def test_with_shuffled_weights_less_is_found_and_nothing_wrong(site, queries):
    proposer, rng = site.finder.proposer, np.random.default_rng(0)
    operations = [
        replace(op, weights=rng.permuted(op.weights)) if isinstance(op, BinaryConv) else op
        for op in proposer.graph.operations
    ]
    proposer = replace(proposer, graph=replace(proposer.graph, operations=tuple(operations)))
    scrambled = replace(site, finder=replace(site.finder, proposer=proposer))
    assert (
        np.median([pose_difference(scrambled.propose(scan)[0].T_map_sensor, truth)[0] for scan, truth in queries]) > 30
    )
    right, wrong = outcome(scrambled, queries)
    assert right < 0.8 and wrong == 0  # by chance, a thorough search covers over half of so small a site


@pytest.mark.parametrize("kind", ["town", "courtyard", "car_park", "tunnel", "terrain"])
def test_scans_from_elsewhere_get_no_pose(site, kind):
    for scan in simulate(kind, 22, spacing=12):
        estimate = site.locate(scan)
        assert estimate.state == "searching" and estimate.T_map_sensor is None and estimate.reason


def test_another_sensor_and_a_tilted_one_are_found(site, queries):
    sparse = simulate("town", 21, day=2, length=300, spacing=10, sensor=SpinningSensor(16, 600, 15, -15))
    tilt = make_pose(yaw_rotation(0.3)[[2, 0, 1]][:, [2, 0, 1]], np.zeros(3))
    tilted = [(Scan(transform(tilt, scan.points), times=scan.times), truth @ invert(tilt)) for scan, truth in queries]
    for pairs in (pairs_of(sparse), tilted):
        right, wrong = outcome(site, pairs)
        assert right >= 0.9 and wrong == 0


def test_bare_points_from_a_moving_sensor_are_straightened_too(site, queries):
    right, wrong = outcome(site, [(scan.points, truth) for scan, truth in queries])
    assert right >= 0.98 and wrong == 0


def test_a_mostly_blocked_scan_is_never_wrong(site, queries):
    sectors = [(scan, truth, abs(scan.times - start) < 0.008) for scan, truth in queries for start in (0.02, 0.07)]
    assert outcome(site, [(Scan(scan.points[k], times=scan.times[k]), truth) for scan, truth, k in sectors])[1] == 0


@pytest.mark.parametrize(
    "points",
    [np.empty((0, 3)), np.ones((1, 3)), np.full((500, 3), np.nan), np.full((500, 3), 1e30), np.full((500, 3), 5.0),
     np.random.default_rng(0).normal(0, 10, (5000, 3)),
     np.random.default_rng(0).uniform((-30, -30, -1.8), (30, 30, -1.8), (5000, 3)),
     np.linspace((3, 0, 1), (60, 0, 1), 900)],
)  # fmt: skip
def test_nonsense_gets_no_pose(site, points):
    assert site.locate(points).state == "searching"


def test_any_array_works_without_compiling_again(site, queries):
    scan, truth = queries[5]
    frozen = scan.points.copy()
    frozen.flags.writeable = False
    wide = np.column_stack([scan.points, scan.intensity]).astype(">f4")[:, :3]
    with numba.core.event.install_recorder("numba:compile") as compiles:
        for points in (
            frozen,
            wide,
            np.asfortranarray(scan.points, np.float32),
            scan.points.tolist(),
            Scan(scan.points, times=scan.times + 1.7e9),
        ):
            assert pose_difference(site.propose(points)[0].T_map_sensor, truth)[0] < 3
            site.locate(points)
    assert not compiles.buffer


def test_near_narrows_the_search_and_is_not_believed(site, queries):
    scan, truth = queries[10]
    for near in ((truth[:2, 3] + 5, 10), (truth[:3, 3], 0.5)):
        assert pose_difference(site.locate(scan, near=near).T_map_sensor, truth)[0] < 0.1
    for near in ((queries[30][1][:3, 3], 10), ((1e6, 0), 5)):
        assert site.locate(scan, near=near).state == "searching"
    for near in (5, (1, 2, 3), ((1, 2), -1), ((1, np.nan), 4)):
        with pytest.raises(BitlocError, match="near"):
            site.locate(scan, near=near)


def test_threads_sharing_a_site_get_the_same_answers(site, queries):
    scans = [scan for scan, _ in queries[:16]]
    with ThreadPoolExecutor(4) as pool:
        for scan, estimate in zip(scans, pool.map(site.locate, scans), strict=True):
            assert np.array_equal(estimate.T_map_sensor, site.locate(scan).T_map_sensor)


@pytest.mark.parametrize("lamp_spacing", [None, 6.0])
def test_a_tunnel_gives_no_pose_and_a_bare_one_names_its_axis(lamp_spacing):
    mapping = simulate("tunnel", length=60, lamp_spacing=lamp_spacing)
    site = bitloc.build(mapping, mapping.trajectory, steps=100)
    estimates = [
        site.locate(scan)
        for scan in simulate("tunnel", day=1, reverse=True, length=60, spacing=3, lamp_spacing=lamp_spacing)
    ]
    assert all(estimate.state == "searching" for estimate in estimates)
    assert site.check.grade == "poor" and site.check.weak_spots
    if lamp_spacing is None:
        assert all(e.weak[0].kind == "translation" and abs(e.weak[0].axis[0]) > 0.99 for e in estimates)


def test_identical_decks_are_never_confused_and_a_hint_names_the_deck():
    mapping = simulate("car_park", 5, floors=2, spacing=1.0)
    site = bitloc.build(mapping, mapping.trajectory, steps=400)
    pairs = pairs_of(simulate("car_park", 5, floors=2, day=1, reverse=True, spacing=5))
    later = [pair for day in (2, 3, 4) for pair in pairs_of(simulate("car_park", 5, floors=2, day=day, spacing=3))]
    right, wrong = outcome(site, pairs + later)
    assert wrong == 0 and right < 0.5
    assert np.mean([outcome(site, [pair], near=(pair[1][:3, 3], 1.0))[0] for pair in pairs]) > 0.8


def test_two_copies_of_one_place_give_no_pose():
    first, second = (simulate("corridor", 2, day=0, length=20, spacing=spacing) for spacing in (0.4, 0.45))
    elsewhere = make_pose(yaw_rotation(1.0), np.array([150.0, 40, 0]))
    site = bitloc.build(
        [first, second],
        [first.trajectory, bitloc.Trajectory(second.stamps, elsewhere @ second.trajectory.poses)],
        steps=300,
    )
    assert all(
        site.locate(scan).state == "searching"
        for scan in simulate("corridor", 2, day=1, reverse=True, length=20, spacing=0.5)
    )


@pytest.mark.parametrize(
    ("kind", "options", "share"), [("courtyard", {}, 0.95), ("orchard", {"rows": 3, "row_length": 30}, 0.9)]
)
def test_hard_ground(kind, options, share):
    mapping = simulate(kind, 23, spacing=0.7, **options)
    right, wrong = outcome(
        bitloc.build(mapping, mapping.trajectory),
        pairs_of(simulate(kind, 23, day=1, reverse=True, spacing=2, **options)),
    )
    assert right >= share and wrong == 0


@pytest.mark.parametrize(("name", "other"), [("nclt", "kitti"), ("kitti", "nclt")])
def test_real_drives(data, name, other):
    site = bitloc.build(data / name / "map/scans", data / name / "map/poses.tum")
    truths = bitloc.read_trajectory(data / name / "query/poses.tum").poses
    right, wrong = outcome(site, zip(bitloc.open_drive(data / name / "query/scans"), truths, strict=True))
    assert right >= 0.99 and wrong == 0
    assert all(site.locate(scan).state == "searching" for scan in bitloc.open_drive(data / other / "query"))
    tracked = list(map(bitloc.Localizer(site).update, bitloc.open_drive(data / name / "query/scans")))
    assert all(estimate.state == "tracking" for estimate in tracked)
    assert pose_difference(np.array([estimate.T_map_sensor for estimate in tracked]), truths)[0].max() < 0.5
