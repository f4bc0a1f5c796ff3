import subprocess
import sys

import numpy as np
import pytest

import bitloc
from bitloc import BitlocError, Localizer, Scan, Settings, Site
from bitloc.geometry.poses import invert, pose_difference, transform
from bitloc.io.clouds import write_cloud
from bitloc.mapping import from_cloud
from bitloc.mapping.keyframes import select_keyframes
from bitloc.simulation import NarrowSensor, simulate
from tests import recordings
from tests.sites import remounted, turned
from tests.tracks import errors

UTM = turned((0, 0, 0), (500_000, 4_000_000, 0))


def merged(drive):
    keyframes = select_keyframes(drive, drive.trajectory)
    return np.vstack([transform(k.pose, k.straighten(k.raw()).points) for k in keyframes])


@pytest.fixture(scope="module")
def cloud():
    return merged(simulate("town", 31, length=90, spacing=2.5))


@pytest.fixture(scope="module")
def later():
    drive = simulate("town", 31, day=1, reverse=True, length=90, spacing=3)
    return list(drive), drive.trajectory.poses


@pytest.fixture(scope="module")
def map_only(cloud):
    return bitloc.build(cloud, preset="none")


def tracked(site, scans, truths, **options):
    start = truths[0] @ turned((0, 0, 15), (1.5, -1.0, 0))
    return errors(map(Localizer(site, start, **options).update, scans), truths)


def test_a_map_only_site_tracks_from_an_initial_pose_or_a_hint_and_asks_for_one(map_only, later):
    scans, truths = later
    assert tracked(map_only, scans, truths).max() < 0.2
    hinted = [map_only.locate(scan, near=(truth[:2, 3] + (6, -8), 15.0)) for scan, truth in zip(*later, strict=True)]
    assert (
        np.mean(errors(hinted, truths) < 0.2) > 0.85
        and not (np.isfinite(errors(hinted, truths)) & (errors(hinted, truths) > 2)).any()
    )
    for estimate in (map_only.locate(scans[0]), Localizer(map_only).update(scans[0])):
        assert estimate.state == "searching" and "initial pose" in estimate.reason
    with pytest.raises(BitlocError, match="no network"):
        map_only.propose(scans[0])


def test_a_map_only_site_believes_no_hint_for_a_scan_from_elsewhere(map_only, later):
    foreign = simulate("town", 32, length=90, spacing=3)
    assert all(
        map_only.locate(scan, (truth[:2, 3], 15.0)).state == "searching"
        for scan, truth in zip(foreign, later[1], strict=False)
    )


def test_a_map_only_site_finds_its_way_back_after_a_jump(map_only, later):
    order = [0, 1, 2, 3, 7, 8, 9, 10]
    scans = [Scan(later[0][n].points, times=later[0][n].times) for n in order]
    assert tracked(map_only, scans, later[1][order])[-2:].max() < 0.2


@pytest.mark.parametrize("suffix", [".laz", ".pcd"])
def test_case_28_a_map_in_utm_gives_the_same_errors_and_exports_whole(cloud, map_only, later, tmp_path, suffix):
    write_cloud(tmp_path / f"map{suffix}", Scan(transform(UTM, cloud)))
    bitloc.build(tmp_path / f"map{suffix}", output=tmp_path / "site", preset="none")
    site, (scans, truths) = Site.load(tmp_path / "site"), later
    assert np.median(abs(tracked(site, scans, UTM @ truths) - tracked(map_only, scans, truths))) < 0.01
    site.export(tmp_path / f"out{suffix}")
    assert abs(bitloc.read_scan(tmp_path / f"out{suffix}").points - site.points()).max() < 0.001


def test_case_29_a_wide_map_with_strays_is_thinned_as_it_is_read(cloud, later, monkeypatch):
    monkeypatch.setattr(from_cloud, "_MANY_MEANS", 100_000)
    far_off = turned((0, 0, 90), (15_000, 12_000, 40))
    strays = np.array([[1e9, 0, 0], [0, 0, 9000.0], [np.nan, 0, 0], [300, 300, -2000]])
    site = bitloc.build([cloud, strays, transform(far_off, cloud)], preset="none")
    assert np.ptp(site.points()[:, 2]) < 100
    assert tracked(site, later[0][:8], far_off @ later[1][:8]).max() < 0.2


@pytest.mark.parametrize("frame", [(180, 0, 30), (90, 0, 90), (14, -12, 0)])
def test_a_map_need_not_have_z_up(cloud, later, frame):
    site = bitloc.build(transform(turned(frame), cloud), preset="none")
    assert site.T_map_local[:3, 2] @ turned(frame)[:3, 2] > 0.995
    assert tracked(site, later[0][:8], turned(frame) @ later[1][:8]).max() < 0.2


@pytest.mark.parametrize("mount", [(180, 0, 0), (0, 40, 0)])
def test_case_31_a_mount_is_taken_from_the_settings_or_from_a_sample(cloud, map_only, mount):
    drive, truth = remounted(simulate("town", 31, day=1, length=90, spacing=3), turned(mount), np.eye(4))
    scans, truths = [drive[n] for n in range(8)], truth.poses[:8]
    assert tracked(map_only, scans, truths, settings=Settings(T_base_sensor=invert(turned(mount)))).max() < 0.2
    assert tracked(bitloc.build(cloud, preset="none", sensor=scans[3]), scans, truths).max() < 0.2


def test_case_31_a_bags_tf_turns_a_bare_map_site_over(map_only, tmp_path):
    drive, truth = remounted(simulate("town", 31, day=1, length=90, spacing=1), turned((180, 0, 0)), np.eye(4))
    records = [("/tf_static", recordings.tf(0.0, "base_link", "lidar", turned((180, 0, 0), (0, 0, 1.8))))]
    records += [("/points", recordings.cloud(drive[n].points, drive.stamps[n], times=drive[n].times)) for n in range(6)]
    bag = recordings.write_bag(tmp_path / "drive.mcap", records)
    assert bitloc.localize(map_only, bag, tmp_path / "run", initial_pose=truth.poses[0]) == {"tracking": 6}


def test_a_real_cloud_with_only_scraps_of_floor_gets_a_poor_site(data):
    assert bitloc.build(data / "formats/las/1_4_w_evlr.laz", preset="none").check.grade == "poor"


def test_case_32_a_named_narrow_sensor_tracks(cloud):
    drive = simulate("town", 31, day=1, length=90, spacing=0.8, sensor=NarrowSensor())
    site = bitloc.build(cloud, preset="none", sensor="Livox Mid-70")
    assert site.sensor.azimuth_deg == 70
    assert np.median(tracked(site, [drive[n] for n in range(25)], drive.trajectory.poses[:25])) < 0.1


def test_a_network_trained_on_a_bare_map_finds_a_sensor_that_it_was_not_told_of(cloud, later):
    site = bitloc.build(cloud, steps=500)
    found = errors(map(site.locate, later[0]), later[1])
    assert site.check.scans is None and np.mean(found < 0.2) >= 0.9 and not (np.isfinite(found) & (found > 2)).any()
    assert np.median([pose_difference(site.propose(s)[0].T_map_sensor, t)[0] for s, t in zip(*later, strict=True)]) < 2


def test_places_are_on_each_floor_and_not_on_the_ceiling_or_on_furniture():
    site = bitloc.build(merged(simulate("corridor", 3, length=15, spacing=0.7)), preset="none")
    places = transform(site.T_map_local, site.finder.places.positions)
    assert abs(places[:, 2] - site.sensor.height).max() < 0.1 and np.ptp(places[:, 0]) > 14
    site = bitloc.build(merged(simulate("car_park", 3, floors=2, spacing=4)), preset="none")
    floors = transform(site.T_map_local, site.finder.places.positions)[:, 2] - site.sensor.height
    assert min(np.mean(abs(floors - deck) < 0.3) for deck in (0, 3)) > 0.2


def test_a_map_only_site_is_built_and_used_without_torch(town, tmp_path):
    program = f"""
import sys
import bitloc
site = bitloc.build({str(town / "map")!r}, {str(town / "map/poses.tum")!r}, preset="none")
start = bitloc.read_trajectory({str(town / "query/poses.tum")!r}).poses[0]
print(bitloc.localize(site, {str(town / "query")!r}, {str(tmp_path / "run")!r}, initial_pose=start)["tracking"])
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(done.stdout) >= 45 and bitloc.evaluate(tmp_path / "run", town / "query/poses.tum").right_share > 0.95


def test_what_is_not_a_map_is_refused_with_its_cause(cloud, town, tmp_path):
    wall = np.random.default_rng(0).uniform(0, 0.3, (3000, 3))
    for source, options, message in [
        (cloud[:100], {}, "under 500"),
        (cloud * 1000, {}, "in metres"),
        (wall, {}, "in metres"),
        (cloud, {"sensor": "velodyne-9000"}, "ouster-os1"),
        ([cloud, town / "map"], {}, "not both"),
        (town / "map", {"sensor": "ouster-os1"}, "only with a map"),
        (cloud, {"imu": "imu.csv"}, "Leave them out"),
    ]:
        with pytest.raises(BitlocError, match=message):
            bitloc.build(source, output=tmp_path / "site", preset="none", **options)
        assert not (tmp_path / "site").exists()


def test_the_merged_cloud_of_a_real_drive_serves_its_queries(data):
    drive, poses = bitloc.open_drive(data / "nclt/map"), bitloc.read_trajectory(data / "nclt/map/poses.tum").poses
    site = bitloc.build(
        np.vstack([transform(pose, scan.points) for scan, pose in zip(drive, poses, strict=True)]), preset="none"
    )
    truths = bitloc.read_trajectory(data / "nclt/query/poses.tum").poses
    assert np.mean(tracked(site, bitloc.open_drive(data / "nclt/query"), truths) < 0.5) > 0.98


def test_a_lost_localizer_does_not_take_its_last_whereabouts_for_a_hint():
    mapping, drive = (simulate("corridor", 42, day=day, length=45, spacing=0.5) for day in (0, 1))
    localizer = Localizer(bitloc.build(mapping, mapping.trajectory, preset="none"), drive.trajectory.poses[0])
    order = [0, 1, 2, *range(62, 80)]
    estimates = [localizer.update(Scan(drive[n].points, times=drive[n].times)) for n in order]
    found = errors(estimates, drive.trajectory.poses[order])
    assert found[-1] < 0.2 and not ((found > 2) & [estimate.state == "tracking" for estimate in estimates]).any()


def test_thinly_mapped_open_country_is_not_expected_to_fit_like_a_street():
    mapping, drive = (simulate("terrain", 41, day=day, length=80, spacing=1.5 + 2 * day) for day in (0, 1))
    assert np.mean(tracked(bitloc.build(merged(mapping), preset="none"), drive, drive.trajectory.poses) < 0.5) > 0.9
