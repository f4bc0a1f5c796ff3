import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import bitloc
from benchmarks.calibration import LIMITS, Cast, errors
from bitloc import BitlocError, Settings
from bitloc.cli.main import main
from bitloc.geometry.trajectory import twists_between
from bitloc.simulation import SCENES, SpinningSensor
from bitloc.simulation.rigs import WavedRig, Waving
from bitloc.tracking.calibration import calibrate
from bitloc.tracking.calibration.gyro import Gyro
from bitloc.tracking.calibration.witness import Steps

seeds = st.integers(0, 2**32 - 1)
SCENE = SCENES["hall"](np.random.default_rng(0), np.random.default_rng(0), length=25)
HEADER = "stamp,gx,gy,gz,ax,ay,az"


def rig(seed=1, **changes):
    return WavedRig(SCENE, SpinningSensor(32, 256, 22, -22), replace(Waving(14.0, hertz=0.5), **changes), seed)


def true_steps(truth):
    """What a good odometry would report, without the cost of one."""
    poses, count = truth.trajectory.poses, len(truth) - 1
    turns = twists_between(poses[:-1], poses[1:])[:, :3] + np.diff(
        np.random.default_rng(0).normal(0, 1e-4, (count + 1, 3)), axis=0
    )
    return Steps(
        truth.stamps[:-1], truth.stamps[1:], turns, np.zeros(count), np.full(count, 5.0), *np.ones((3, count), bool)
    )


def judged(truth, log=None):
    log = truth.imu_log() if log is None else log
    return calibrate._judged(true_steps(truth), Gyro(log[:, 0], log[:, 1:4]), False, lambda problems: None).result


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    truth, folder = rig(), tmp_path_factory.mktemp("waved")
    truth.save(folder)
    np.savetxt(folder / "imu.csv", truth.imu_log(), "%.7f", ",", header=HEADER, comments="")
    return truth, folder


@given(seeds)
def test_the_gyros_turns_are_the_product_of_its_small_ones(seed):
    rng, times = np.random.default_rng(seed), np.arange(0, 2, 0.002)
    rates = np.sin(times[:, None] * rng.uniform(3, 9, 3) + rng.uniform(0, 6, 3))
    first, total = rng.integers(900), Rotation.identity()
    for n in range(first, first + 50):
        total = total * Rotation.from_rotvec((rates[n] + rates[n + 1]) * 0.001)
    np.testing.assert_allclose(
        Gyro(times, rates).turns(times[[first]], times[[first + 50]])[0], total.as_rotvec(), atol=3e-5
    )


@given(seeds)
@settings(max_examples=8)
def test_any_mounting_offset_and_bias_are_recovered(seed):
    truth = rig(seed)
    truth.time_offset *= 4
    found = judged(truth)
    assert found.healthy and not found.problems and (errors(found, truth) < LIMITS / 3).all()


def spoiled(change):
    return lambda: judged(rig(), change(rig().imu_log()))


@pytest.mark.parametrize(
    ("make", "healthy", "words"),
    [
        (lambda: judged(rig(vibration=(3, 6))), True, "vibration"),
        (lambda: judged(rig(vibration=(-1, 99))), False, "vibration"),
        (lambda: judged(rig(jerking=(3, 6))), True, "motion blur"),
        (lambda: judged(rig(swing_deg=(0.2, 0.2, 0.2))), False, "hardly turns"),
        (lambda: judged(rig(swing_deg=(0, 30, 0))), False, "one axis only, the LiDAR's y"),
        (lambda: judged(rig(seconds=2)), False, "too little data"),
        (spoiled(lambda log: np.delete(log, np.s_[700:1300], axis=0)), True, "IMU gaps"),
        (spoiled(lambda log: log * (1, 1, -1, 1, 1, 1, 1)), False, "left-handed"),
        (spoiled(lambda log: log * (1, 1.2, 1.2, 1.2, 1, 1, 1)), False, "1.20 times as fast"),
        (spoiled(lambda log: log * (1.004, 1, 1, 1, 1, 1, 1)), False, "too uncertain"),
        (spoiled(lambda log: rig(2, hertz=0.9).imu_log()), False, "disagreement"),
    ],
)
def test_each_fault_is_named_and_only_a_good_result_is_healthy(make, healthy, words):
    found = make()
    assert found.healthy == healthy and words in " ".join(found.problems) and words[1:] in str(found)
    assert not healthy or ((errors(found, rig()) < LIMITS / 2).all() and found.skipped_s > 2)
    json.dumps(found.to_json(), allow_nan=False)


def test_faults_are_told_as_they_are_found_and_skipped_in_real_scans():
    truth, heard = rig(seconds=18, vibration=(1, 3), jerking=(8, 10)), []
    found = bitloc.calibrate(truth, truth.imu_log(), lambda *_: heard.append(""), heard.append)
    assert heard[0].startswith("vibration") and any(said.startswith("motion blur") for said in heard)
    assert found.healthy and (errors(found, truth) < LIMITS).all()


def test_bent_scans_without_point_times_are_not_healthy():
    truth = rig(seconds=6, swing_deg=(25, 25, 60), hertz=0.6)
    found = bitloc.calibrate(Cast(truth, timed=False), truth.imu_log())
    assert not found.healthy and "point times" in " ".join(found.problems)


def test_of_a_long_drive_the_liveliest_part_is_used():
    times = np.arange(0, 400, 0.02)
    rates = np.sin(times[:, None] * (2, 3, 1)) * np.where(abs(times - 250)[:, None] < 40, 0.5, (0, 0, 0.9))
    chosen = calibrate._liveliest(np.arange(0, 400, 0.1), Gyro(times, rates))
    assert chosen[0] <= 2130 and chosen[-1] >= 2870


def test_the_command_writes_a_file_that_trackers_take(recorded, tmp_path, capsys):
    (truth, folder), saved = recorded, tmp_path / "imu.json"
    drive = [str(folder / "scans"), "--imu", str(folder / "imu.csv")]
    assert main(["calibrate", *drive, "--json", "-o", str(saved)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(saved.read_text()) and printed["healthy"] and printed["problems"] == []
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    taken = Settings(coasting_limit=5.0).calibrated(saved)
    np.testing.assert_allclose(taken.R_imu_lidar, truth.R_imu_lidar, atol=0.005)
    np.testing.assert_allclose(bitloc.Odometry(taken).gyro_bias, truth.gyro_bias, atol=0.0015)
    assert abs(taken.imu_time_offset - truth.time_offset) < 0.003 and taken.coasting_limit == 5
    assert main(["odometry", *drive, "--calibration", str(saved), "-o", str(tmp_path / "run")]) == 0
    assert "contradict" not in capsys.readouterr().err
    with pytest.raises(BitlocError, match="Leave out one"):
        Settings(R_imu_lidar=np.eye(3)).calibrated(saved)


def test_an_unhealthy_drive_prints_its_object_and_saves_nothing(tmp_path, capsys):
    truth = rig(seconds=5, swing_deg=(0, 0, 30))
    truth.save(tmp_path)
    np.savetxt(tmp_path / "imu.csv", truth.imu_log(), "%.7f", ",", header=HEADER, comments="")
    command = ["calibrate", str(tmp_path / "scans"), "--imu", str(tmp_path / "imu.csv"), "--json", "-o"]
    assert main([*command, str(tmp_path / "out.json")]) == 1 and not (tmp_path / "out.json").exists()
    text = capsys.readouterr().out
    printed = json.loads(text)
    assert (
        not printed["healthy"] and printed["undetermined_axis"][2] > 0.99 and np.shape(printed["R_imu_lidar"]) == (3, 3)
    )
    assert main([*command, str(tmp_path / "imu.csv")]) == 1 and "left alone" in capsys.readouterr().err
    for content, words in (
        (text, "not healthy"),
        ("[1, 2]", "not a calibration"),
        ('{"R_imu_lidar": 1}', "not a calibration"),
    ):
        (tmp_path / "given.json").write_text(content)
        with pytest.raises(BitlocError, match=words):
            Settings().calibrated(tmp_path / "given.json")


def test_input_that_cannot_be_calibrated_is_named(recorded):
    truth = recorded[0]
    for imu, words in ((truth.imu_log() + 1e3 * np.eye(7)[0], "same clock"), (np.zeros((5, 3)), r"\(N, 7\)")):
        with pytest.raises(BitlocError, match=words):
            bitloc.calibrate(truth, imu)
    with pytest.raises(BitlocError, match="initial_gyro_bias"):
        Settings(initial_gyro_bias=0.1)
