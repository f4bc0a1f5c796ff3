"""Cloud messages. `test_case_NN` names follow the list of inputs in docs/recordings.md."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitloc import BitlocError, open_drive
from bitloc.io.bags.clouds import scan_from_point_cloud
from tests.recordings import EPOCH, POINTS, SHINE, TIMES, VENDORS, cloud, livox, types, write_bag

pytestmark = pytest.mark.filterwarnings("error::bitloc.BitlocWarning")


def through_bag(tmp_path, message, name="a.mcap"):
    (scan,) = open_drive(write_bag(tmp_path / name, [("/points", message)]))
    return scan


def decoded(message):
    return scan_from_point_cloud(message(types(False)))


def is_clean(scan, times=TIMES, kept=slice(None)):
    return np.array_equal(scan.points, POINTS[kept]) and np.allclose(scan.times, times[kept], rtol=0, atol=1e-5)


@pytest.mark.parametrize("vendor", [vendor for vendor in VENDORS if vendor not in ("bare", "reordered")])
def test_case_01_every_vendors_point_times_are_the_same_seconds(tmp_path, vendor):
    scan = through_bag(tmp_path, cloud(POINTS, EPOCH + 0.25, vendor, TIMES, SHINE))
    assert is_clean(scan) and scan.stamp == EPOCH + 0.25 and scan.intensity.tolist() == SHINE.tolist()


@pytest.mark.parametrize("vendor", ["velodyne", "robosense"])
@pytest.mark.parametrize("times", [TIMES - 0.1, TIMES / 4])
def test_case_01_a_stamp_at_the_end_and_a_partial_sweep_keep_real_seconds(vendor, times):
    assert is_clean(decoded(cloud(POINTS, EPOCH, vendor, times)), times)


@pytest.mark.parametrize("name", ["a.bag", "sqlite3", "big.mcap"])
@pytest.mark.parametrize("frame", ["", "livox", "livox_frame"])
def test_case_01_livox_custom_messages(tmp_path, name, frame):
    scan = through_bag(tmp_path, livox(POINTS, EPOCH, TIMES, SHINE, frame, EPOCH - 0.0625), name)
    assert is_clean(scan, TIMES - 0.0625) and scan.intensity.tolist() == SHINE.tolist()


def test_case_02_point_times_that_say_nothing_are_left_out():
    rounded = cloud(POINTS, EPOCH, "velodyne", EPOCH + 63.95 + TIMES)  # float32 steps by 128 s there
    for message in (cloud(POINTS, EPOCH, "bare"), cloud(POINTS, EPOCH, "ouster", 0 * TIMES), rounded):
        assert (scan := decoded(message)).times is None and np.array_equal(scan.points, POINTS)


@pytest.mark.parametrize("vendor", ["velodyne", "ouster", "hesai"])
@pytest.mark.parametrize("strays", [1, 14])
def test_case_03_points_with_stray_times_are_dropped(vendor, strays):
    stray = (SHINE >= 50) & (50 + strays > SHINE)
    scan = decoded(cloud(POINTS, EPOCH, vendor, np.where(stray, 3.6, TIMES), SHINE))
    assert is_clean(scan, kept=~stray) and scan.intensity.tolist() == SHINE[~stray].tolist()


@pytest.mark.parametrize("clock", [1234.5, EPOCH - 37, EPOCH + 0.75])
def test_case_04_a_point_clock_far_from_the_header_is_anchored_to_it(tmp_path, clock):
    assert all(is_clean(decoded(cloud(POINTS, EPOCH, vendor, TIMES, clock=clock))) for vendor in ("hesai", "livox"))
    assert is_clean(through_bag(tmp_path, livox(POINTS, EPOCH, TIMES, SHINE, timebase=clock)))


def test_case_04_a_simulated_clock_near_zero_is_still_absolute():
    assert is_clean(decoded(cloud(POINTS, 0.5, "hesai", TIMES)))


@given(st.sampled_from([1, 4, 8]), st.integers(0, 17))
def test_case_06_padded_points_and_rows(rows, padding):
    assert is_clean(decoded(cloud(POINTS, EPOCH, "ouster", TIMES, rows=rows, padding=padding)))


def test_case_06_a_dense_organized_cloud_of_any_width_keeps_its_times():
    for width in (1250, 1024, 514):
        times = np.tile(np.linspace(0, 0.1, width), 128)
        assert np.allclose(decoded(cloud(np.ones((len(times), 3)), EPOCH, "ouster", times, rows=128)).times, times)


def test_case_07_big_endian_float64_and_reordered_fields():
    for vendor, order in (("reordered", "<"), ("reordered", ">"), ("ouster", ">")):
        assert is_clean(decoded(cloud(POINTS, EPOCH, vendor, TIMES, order=order)))
    assert decoded(cloud(POINTS, EPOCH, "reordered", TIMES)).intensity is None


@given(st.integers(0, 2**32 - 1), st.sampled_from([np.nan, np.inf, -np.inf, 0.0]))
def test_case_08_invalid_points_go_with_their_times_though_the_cloud_claims_to_be_dense(seed, miss):
    kept = np.random.default_rng(seed).random(200) < 0.5
    points, times = np.where(kept[:, None], POINTS, miss), np.where(kept, TIMES, -EPOCH)
    scan = decoded(cloud(points, EPOCH, "hesai", times, SHINE, rows=4))
    assert is_clean(scan, kept=kept) and scan.intensity.tolist() == SHINE[kept].tolist()


def test_a_cloud_that_claims_more_than_it_holds_is_refused():
    message = cloud(POINTS, EPOCH)(types(False))
    for width, words in ((201, "cut short"), (2**31, "limit")):
        message.width = width
        with pytest.raises(BitlocError, match=words):
            scan_from_point_cloud(message)
