import json
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bitloc
from benchmarks.sequences import KINDS, Pair, axis_error_deg, sequence, split_error, turned
from bitloc import BitlocError, Bounds, register
from bitloc.geometry.poses import invert, make_pose, pose_difference, transform, yaw_rotation
from bitloc.registration.steps import moved, step_between
from bitloc.simulation import SimulatedDrive, SpinningSensor, simulate

seeds = st.integers(0, 2**32 - 1)


@cache
def pair_of(kind, seed=1, sensor=None):
    return next(sequence(kind, seed, 1, sensor))


def driven(kind, metres, seed=4, first=2, **options):
    """Two scans so many metres apart, and the pose between them."""
    drive = simulate(kind, seed, spacing=metres, skew=False, **options)
    poses = drive.trajectory.poses
    return drive[first + 1].points, drive[first].points, invert(poses[first]) @ poses[first + 1]


def assert_close(pose, truth, metres=0.02, degrees=0.2):
    distance, angle = pose_difference(pose, truth)
    assert distance < metres and angle < degrees


def assert_diagnosed(pair, fit):
    seen, slid = split_error(pair, fit.T_target_source)
    assert fit.converged and axis_error_deg(pair, fit.weak) < 5 and all(weak.strength > 0.5 for weak in fit.weak)
    assert np.linalg.norm(seen[:3]) < 0.02 and np.linalg.norm(seen[3:]) < np.radians(0.2)
    assert np.linalg.norm(slid[:3]) < 0.02 and np.linalg.norm(slid[3:]) < np.radians(0.2)


def mahalanobis(fit, truth):
    error = step_between(fit.T_target_source, truth)
    return error @ np.linalg.solve(fit.covariance, error)


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "guard rail with posts"])
def test_exactly_the_unseen_directions_are_reported_and_held(kind, seed):
    pair = turned(pair_of(kind, seed), np.random.default_rng(seed))
    fit = register(pair.source, pair.target, pair.guess)
    assert_diagnosed(pair, fit)
    assert mahalanobis(fit, pair.truth) < 12.6 and np.linalg.eigvalsh(fit.covariance).min() > 0
    assert all(later <= earlier * (1 + 1e-6) for earlier, later in pairwise(fit.solver.costs))
    for twist in pair.unseen / np.linalg.norm(pair.unseen, axis=1, keepdims=True):
        assert twist @ fit.covariance @ twist > 0.3**2


@pytest.mark.parametrize("kind", ["straight tunnel", "pipe", "open ground", "long room"])
@pytest.mark.parametrize("trouble", ["strays", "noise", "no noise", "thinned"])
def test_the_diagnosis_survives(kind, trouble):
    rng, noise = np.random.default_rng(0), {"noise": 0.05, "no noise": 0.0}.get(trouble, 0.02)
    pair = pair_of(kind, 5, SpinningSensor(noise=noise))

    def spoil(points):
        if trouble == "thinned":
            return points[np.unique(np.floor(points / 0.3), axis=0, return_index=True)[1]]
        rain = points[rng.random(len(points)) < 0.02 * (trouble == "strays")]
        return np.vstack([points, rain * rng.uniform(0.1, 0.95, (len(rain), 1))])

    assert_diagnosed(pair, register(spoil(pair.source), spoil(pair.target), pair.guess))


def surface(shape, rng, count=40_000):
    """Evenly sampled, as from a map or a model rather than a scanner, with its symmetries about the origin."""
    u, v, turn = rng.uniform(-1, 1, count), rng.uniform(-1, 1, count), rng.uniform(0, 2 * np.pi, count)
    side, sign = rng.integers(0, 3, count), rng.choice([-1, 1], count)
    box = np.where(side[:, None] == np.arange(3), sign[:, None], rng.uniform(-1, 1, (count, 3)))
    ring, eye = np.column_stack([np.cos(turn), np.sin(turn)]), np.eye(6)
    disc = np.column_stack([5 * ring * abs(v[:, None]) ** 0.5, 0 * u - 3])
    return {
        "plane": (np.column_stack([15 * u, 15 * v, 0 * u]), eye[[0, 1, 5]]),
        "duct": ((box * (25, 1, 1.2))[side > 0], eye[:1]),
        "tube": (np.column_stack([20 * u, 2 * ring]), eye[[0, 3]]),
        "silo": (np.vstack([np.column_stack([5 * ring, 3 * u]), disc]), eye[5:]),
        "sphere": (4 * np.column_stack([ring * np.sqrt(1 - u[:, None] ** 2), u]), eye[3:]),
        "room": (box * (20, 2, 1.5), eye[:0]),
    }[shape]  # fmt: skip


@pytest.mark.parametrize("noise", [0.0, 0.02])
@pytest.mark.parametrize("shape", ["plane", "duct", "tube", "silo", "sphere", "room"])
def test_evenly_sampled_shapes(shape, noise):
    rng = np.random.default_rng(0)
    truth = moved(np.eye(4), np.array([0.5, 0.3, 0.2, 0.03, -0.02, 0.05]))
    (target, unseen), source = surface(shape, rng), transform(invert(truth), surface(shape, rng)[0])
    unseen[:, :3] += np.cross(unseen[:, 3:], truth[:3, 3]) * (shape != "plane") * (1 if shape != "tube" else (0, 1, 1))
    guess = moved(truth, np.array([0.2, -0.1, 0.1, 0.01, 0.01, -0.02]))
    pair = turned(Pair(rng.normal(source, noise), rng.normal(target, noise), truth, guess, unseen), rng)
    assert_diagnosed(pair, register(pair.source, pair.target, pair.guess))


@pytest.mark.parametrize("kind", ["guard rail", "guard rail with posts"])
def test_a_rail_that_few_rings_touch_never_locks_the_pose_at_no_motion(kind):
    rng = np.random.default_rng(0)
    for pair in (
        turned(pair, rng) for seed in (5000, 5004, 5008) for pair in sequence(kind, seed, 4) for _ in range(2)
    ):
        fit = register(pair.source, pair.target, pair.guess)
        allowed = max(3 * np.sqrt(np.trace(fit.covariance[:3, :3])), 0.12)
        assert pose_difference(fit.T_target_source, pair.truth)[0] < allowed


@pytest.mark.parametrize(("seed", "number"), [(33002, 0), (33004, 2), (33020, 3)])
def test_a_bare_rail_is_never_called_constrained_in_any_axes(seed, number):
    rng = np.random.default_rng(0)
    pairs = [[turned(pair, rng) for _ in range(8)] for pair in sequence("guard rail", seed, 4)][number]
    assert all(register(pair.source, pair.target, pair.guess).weak for pair in pairs)


def test_one_scan_is_diagnosed_alone():
    (weak,) = bitloc.diagnose(simulate("tunnel", 1, length=30)[3])
    assert weak.kind == "translation" and weak.axis[0] > 0.99 and weak.strength > 0.9
    assert bitloc.diagnose(simulate("town", 1, length=60)[3]) == ()


def test_a_weak_rotation_is_a_screw_about_the_axis_of_the_ramp():
    scan = simulate(
        "gallery", 1, length=20, bend_radius=30, slope=0.1, skew=False, sensor=SpinningSensor(64, 900, 30, -30)
    )[5]
    (weak,) = bitloc.diagnose(scan)
    assert weak.kind == "rotation" and weak.axis[2] > 0.99
    assert weak.point[1] == pytest.approx(30.5, abs=1.5)
    ahead, _, up = np.cross(weak.point, weak.axis) + weak.pitch * weak.axis  # how the screw moves the sensor
    assert up / ahead == pytest.approx(0.1, abs=0.02)


def test_a_passing_car_does_not_become_the_motion():
    drive = simulate("tunnel", 2, length=30, skew=False)
    scene = replace(drive.scene, traffic=(((4.4, 1.8, 1.5), -1.6, -8.0, 12.0),))
    busy = SimulatedDrive(scene, scene.sensor, 1.5, False, False, (3, 0))
    for n in range(0, len(busy) - 1, 3):
        truth = invert(busy.trajectory.poses[n]) @ busy.trajectory.poses[n + 1]
        assert mahalanobis(register(busy[n + 1], busy[n], truth), truth) < 12.6


def test_weak_directions_keep_the_covariance_of_the_guess():
    source, target, truth = driven("tunnel", 1.0, length=30)
    fit = register(source, target, truth, guess_covariance=np.diag([0.2, 0.2, 0.2, 0.1, 0.1, 0.1]) ** 2)
    assert np.sqrt(np.diag(fit.covariance)[:3]) == pytest.approx((0.2, 0.011, 0.011), abs=0.005)


def test_bounds_hold_weak_directions_and_leave_seen_ones_alone():
    source, target, truth = driven("apron", 0.5)
    wild = moved(truth, np.array([2.0, 0, 0.1, 0, 0, 0.3]))
    fit = register(source, target, wild, bounds=Bounds.vehicle(0.6, 30, 2.5))
    motion = step_between(np.eye(4), fit.T_target_source)
    assert fit.clamped and motion[[0, 5]] == pytest.approx((0.6, 0.6 * np.tan(np.pi / 6) / 2.5), abs=2e-3)
    assert np.sqrt(fit.covariance[0, 0]) == pytest.approx(0.6, abs=0.01) and "as far as the bounds allow" in str(fit)
    assert abs(split_error(Pair(None, None, truth, truth, np.eye(6)[[0, 1, 5]]), fit.T_target_source)[0][2]) < 0.05
    both = Bounds.vehicle(3, 30, 2.5) & Bounds.gyro((0, 0, 0.2), 0.1, 0.05)
    assert step_between(np.eye(4), register(source, target, wild, bounds=both).T_target_source)[5] == pytest.approx(
        0.025, abs=1e-3
    )
    assert not register(source, target, truth, bounds=Bounds.vehicle(0.6, 30, 2.5)).clamped
    source, target, truth = driven("town", 1.0, length=60)
    assert_close(register(source, target, truth, bounds=Bounds.vehicle(0.1, 30, 2.5)).T_target_source, truth)


@pytest.mark.parametrize("metres", [0.5, 3.7])
@pytest.mark.parametrize(("kind", "option"), [("gallery", "post_spacing"), ("tunnel", "lamp_spacing")])
def test_posts_give_the_shift_up_to_their_period(kind, option, metres):
    source, target, truth = driven(kind, metres, length=40, **{option: 3.2})
    fit = register(source, target)
    assert fit.ambiguous and fit.period == pytest.approx(3.2, abs=0.05) and "period of 3." in str(fit)
    assert [weak.repeats for weak in fit.weak] == [True] and fit.covariance[0, 0] > 3.2**2
    assert fit.T_target_source[0, 3] == pytest.approx(0.5, abs=0.05)
    assert pose_difference(np.array(fit.candidates), truth)[0].min() < 0.12

    rough = moved(truth, np.array([1.3, 0, 0, 0, 0, 0]))
    told = register(source, target, rough, guess_covariance=np.diag([0.5, 0.1, 0.1, 0.02, 0.02, 0.02]) ** 2)
    assert not told.ambiguous and not told.weak
    assert_close(told.T_target_source, truth, 0.03)
    assert register(source, target, rough, guess_covariance=np.eye(6) * 4).ambiguous


@pytest.mark.parametrize(("kind", "metres"), [("town", 9.0), ("car_park", 4.0), ("terrain", 5.0), ("corridor", 1.5)])
def test_with_no_guess_any_rotation_and_a_large_offset_are_found(kind, metres):
    source, target, truth = driven(kind, metres)
    pair = turned(Pair(source, target, truth, truth, np.zeros((0, 6))), np.random.default_rng(1))
    fit = register(pair.source, pair.target)
    assert fit.converged and not fit.ambiguous and not fit.weak
    assert_close(fit.T_target_source, pair.truth, 0.06, 0.3)


def test_with_no_guess_a_bare_tunnel_stays_at_no_motion_and_a_bare_room_is_ambiguous():
    fit = register(*driven("tunnel", 1.0, length=30)[:2])
    assert len(fit.weak) == 1 and abs(fit.T_target_source[0, 3]) < 0.02 and "kept at no motion" in str(fit)
    source, target, truth = driven("hall", 1.0, first=6, length=18)
    fit = register(source, target)
    assert fit.ambiguous and not fit.weak and pose_difference(np.array(fit.candidates), truth)[1].max() > 179
    assert_close(fit.T_target_source, truth)


@pytest.mark.parametrize("far", ["target", "both"])
def test_map_coordinates_change_nothing(far):
    source, target, truth = driven("town", 1.0, length=60)
    T_map = make_pose(yaw_rotation(2.0), np.array([5e5, 5.4e6, 300]))
    T_own = T_map if far == "both" else np.eye(4)
    guess = T_map @ moved(truth, np.array([0.3, 0.2, 0, 0, 0, 0.02])) @ invert(T_own)
    for start in (guess, None):
        fit = register(transform(T_own, source), transform(T_map, target), start)
        assert fit.converged and not fit.weak
        assert_close(invert(T_map) @ fit.T_target_source @ T_own, truth)


def test_a_scan_and_a_map_register_either_way():
    drive = simulate("town", 4, length=400, spacing=4, skew=False)
    poses = drive.trajectory.poses
    whole = np.vstack([transform(poses[n], drive[n].points[::3]) for n in range(0, len(drive), 2)])
    guess = moved(poses[31], np.array([0.3, -0.3, 0.1, 0, 0, 0.02]))
    assert_close(register(drive[31], whole, guess).T_target_source, poses[31], 0.03)
    assert_close(invert(register(whole, drive[31], invert(guess)).T_target_source), poses[31], 0.03)


def test_clouds_that_were_cropped_to_overlap_in_part():
    source, target, truth = driven("town", 1.0, length=60)
    fit = register(source[source[:, 0] > -8], target[target[:, 0] < 12], np.eye(4))
    assert fit.converged and not fit.weak
    assert_close(fit.T_target_source, truth, 0.03)


def hopeless():
    rng, (town, *_) = np.random.default_rng(0), driven("town", 1.0, length=60)
    return town, {
        "empty": np.empty((0, 3)), "tiny": town[:12], "not finite": np.full((500, 3), np.nan),
        "infinite": np.full((500, 3), np.inf), "zeros": np.zeros((500, 3)), "one spot": np.ones((500, 3)),
        "a line": np.linspace((1, 0, 0), (30, 0, 0), 2000), "noise": rng.uniform(-20, 20, (20_000, 3)),
        "millimetres": town * 1000, "huge": town * 1e200, "another town": driven("town", 1.0, 9, length=60)[0],
        "a car park": driven("car_park", 1.0)[0],
    }  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("guess", [None, np.eye(4)])
def test_hopeless_clouds_give_no_pose(guess):
    town, others = hopeless()
    for name, other in (others | ({} if guess is None else {"far off": np.add(town, (400, 0, 0))})).items():
        for fit in (register(other, town, guess), register(town, other, guess)):
            assert not fit.converged and fit.reason and len(fit.weak) == 6, name
            assert np.allclose(fit.T_target_source, np.eye(4)) and np.diag(fit.covariance).min() > 0.1, name
            json.dumps(fit.to_json(), allow_nan=False)


@given(seeds)
def test_a_bad_guess_gives_the_right_pose_or_none(seed):
    pair, rng = pair_of("car park"), np.random.default_rng(seed)
    fit = register(pair.source, pair.target, moved(pair.truth, rng.normal(0, (1.5, 1.5, 0.3, 0.03, 0.03, 0.3))))
    assert not fit.converged or mahalanobis(fit, pair.truth) < 25


def test_input_types_invalid_points_and_threads_change_nothing():
    source, target, truth = driven("town", 1.0, length=60)
    source, target = (points.astype(np.float32)[:20_000] for points in (source, target))
    expected = register(source, target, truth).T_target_source
    assert np.array_equal(
        register(bitloc.Scan(source), np.asfortranarray(target), truth.tolist(), threads=2).T_target_source, expected
    )
    holed = np.insert(target, range(0, 20_000, 7), (np.nan, 0, np.inf), axis=0)
    assert_close(register(source, holed, truth).T_target_source, expected, 1e-6, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"guess": np.eye(3)}, "4×4"), ({"guess": np.full((4, 4), np.nan)}, "not finite"), ({"guess": "I"}, "numbers"),
        ({"guess": np.diag([2.0, 2, 2, 1])}, "rigid"), ({"guess": np.diag([-1.0, 1, 1, 1])}, "rigid"),
        ({"guess": make_pose(np.eye(3), np.ones(3)).T}, "transposed"), ({"guess_covariance": -np.eye(6)}, "negative"),
        ({"bounds": (0, 1)}, "Bounds"), ({"threads": 0}, "threads"), ({"source": np.ones((9, 4))}, "shape"),
    ],
)  # fmt: skip
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(BitlocError, match=words):
        register(**{"source": np.ones((9, 3)), "target": np.ones((9, 3))} | arguments)


def test_the_real_pair_with_and_without_a_guess(data):
    source, target = (bitloc.read_scan(data / f"pair/{name}.ply").points for name in ("source", "target"))
    truth, turn = np.loadtxt(data / "pair/T_target_source.txt"), make_pose(yaw_rotation(2.5), np.zeros(3))
    for fit, expected in (
        (register(source, target, np.eye(4)), truth),
        (register(source @ turn[:3, :3], target), truth @ turn),
    ):
        assert fit.converged and not fit.weak and not fit.ambiguous and mahalanobis(fit, expected) < 12.6
        assert_close(fit.T_target_source, expected, 0.03, 0.5)


@pytest.mark.parametrize(("name", "weak_share"), [("kitti/full", 0), ("kitti/map", 0), ("nclt/query", 0.03)])
def test_consecutive_real_scans(data, name, weak_share):
    rng, poses = np.random.default_rng(0), bitloc.read_trajectory(data / name / "poses.tum").poses
    truths, scans = invert(poses[:-1]) @ poses[1:], pairwise(bitloc.open_drive(data / name))
    fits = [
        register(b, a, moved(truth, rng.normal(0, [0.1] * 3 + [0.015] * 3)))
        for (a, b), truth in zip(scans, truths, strict=True)
    ]
    distance, angle = pose_difference(np.array([fit.T_target_source for fit in fits]), truths)
    assert np.mean([bool(fit.weak) for fit in fits]) <= weak_share and np.median(distance) < 0.02
    assert np.percentile(angle[[fit.converged for fit in fits]], 95) < 0.5
    assert np.mean(np.array(list(map(mahalanobis, fits, truths))) < 12.6) > 0.85
