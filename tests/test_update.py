import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial import KDTree

import bitloc
from bitloc import BitlocError, Localizer, Scan, Site, Trajectory
from bitloc.cli.main import main
from bitloc.simulation import SpinningSensor, simulate
from tests.recordings import EPOCH, cloud, write_bag
from tests.sites import Altered, Listed, contents, turned
from tests.tracks import errors


@pytest.fixture
def folder(town, tmp_path):
    return shutil.copytree(town / "site", tmp_path / "site")


def share_right(site, drive):
    found = errors(map(site.locate, drive), drive.trajectory.poses)
    assert not (np.isfinite(found) & (found > 2)).any()
    return np.mean(found < 0.5)


def test_a_rebuilt_town_is_restored_while_the_old_site_stays_in_use(folder):
    old, queries = Site.load(folder), simulate("town", 21, day=2, reverse=True, length=300, spacing=6, rebuilt=0.4)
    drive = simulate("town", 21, day=2, length=300, spacing=1.2, rebuilt=0.4)
    update = bitloc.update(folder, drive)
    new = Site.load(folder)
    assert share_right(old, queries) < 0.8 and share_right(new, queries) > 0.95 and 0.3 < update.changed_share < 0.9

    # What a build from the drive alone would hold, with little left over of the houses that were pulled down.
    fresh = KDTree(bitloc.build(drive, drive.trajectory, preset="none").points())
    route = KDTree(drive.trajectory.poses[-70:, :2, 3])

    def ghosts(site):
        points = site.points()
        return np.sum(fresh.query(points[route.query(points[:, :2])[0] < 13], distance_upper_bound=1.0)[0] > 1.0)

    assert ghosts(new) < 0.25 * ghosts(old)


def test_the_same_drive_again_changes_little(town, folder):
    before = Site.load(folder)
    update = bitloc.update(folder, town / "map", town / "map/poses.tum")
    surfels = len(before.finder.surfaces.fine.surfels)
    assert update.changed_share < 0.1 and update.dropped < 0.03 * surfels and update.added < 0.03 * surfels


def test_what_a_covered_sensor_could_not_see_is_not_dropped(town, folder):
    def covered(scan):
        kept = np.full(len(scan), scan.stamp < 12) | ((scan.stamp > 24) & (scan.points[:, 1] > 0))
        return Scan(scan.points[kept], times=scan.times[kept], stamp=scan.stamp)

    surfels = len(Site.load(folder).finder.surfaces.fine.surfels)
    update = bitloc.update(folder, Altered(bitloc.open_drive(town / "map"), covered), town / "map/poses.tum", steps=5)
    assert update.dropped < 0.03 * surfels


@pytest.mark.parametrize("preset", ["fast", "none"])
def test_a_drive_that_leaves_the_map_extends_it_on_any_side(tmp_path, preset):
    mapping, drive = (simulate("underpass", 5, day=day, reverse=True, length=1, spacing=1.2) for day in (0, 1))
    scans = Listed(list(mapping)[:35])
    bitloc.build(scans, Trajectory(scans.stamps, mapping.trajectory.poses[:35]), tmp_path, preset=preset, steps=200)
    truths = drive.trajectory.poses
    update = bitloc.update(tmp_path, drive, initial_pose=truths[0], steps=200)
    site, ends = Site.load(tmp_path), [*range(3, 10), *range(len(drive) - 10, len(drive) - 3)]
    assert update.new_places > 150 and site.check.route_m > 100
    found = [site.locate(mapping[n], None if preset == "fast" else (truths[n, :2, 3], 10)) for n in ends]
    assert np.mean(errors(found, mapping.trajectory.poses[ends]) < 0.3) > 0.85
    assert Localizer(site, truths[-8]).update(drive[len(drive) - 8]).state == "tracking"


def test_a_drive_from_elsewhere_or_in_another_frame_leaves_the_site_as_it_was(town, folder):
    before, foreign, poses = (
        contents(folder),
        simulate("town", 5, length=40),
        bitloc.read_trajectory(town / "query/poses.tum"),
    )
    with pytest.raises(BitlocError, match="could not be found"):
        bitloc.update(folder, foreign)
    for shift, message in ((3.0, "fit the map nowhere"), (4e6, "limit is 40 km")):
        with pytest.raises(BitlocError, match=message):
            bitloc.update(
                folder, town / "query", Trajectory(poses.stamps, turned((0, 0, 0), (shift, shift, 0)) @ poses.poses)
            )
    with pytest.raises(BitlocError, match="not a bitloc site"):
        bitloc.update(folder / "missing", foreign)
    assert contents(folder) == before


def test_an_update_that_is_cut_short_leaves_the_site_and_keeps_others_off_meanwhile(town, folder):
    before = contents(folder)

    def interrupt(stage, done, total):
        if stage == "Self-check":
            with ThreadPoolExecutor(1) as other, pytest.raises(BitlocError, match="Another build or update"):
                other.submit(bitloc.update, folder, town / "query").result()
            assert Site.load(folder).check.grade == "good"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bitloc.update(folder, town / "query", town / "query/poses.tum", steps=1, progress=interrupt)
    assert contents(folder) == before


def test_a_bag_becomes_a_site_that_is_updated_inspected_and_exported_from_the_command_line(tmp_path, capsys):
    def run(*words):
        status, said = main([str(word) for word in words]), capsys.readouterr()
        return status, said.out + said.err

    site, bags = tmp_path / "site", []
    for day in (0, 1):
        scans = simulate("town", 36, day=day, length=30, sensor=SpinningSensor(32, 500))
        records = [("/points", cloud(s.points, EPOCH + s.stamp, "ouster", s.times, s.intensity)) for s in scans]
        bags.append(write_bag(tmp_path / f"{day}.mcap", records))
    assert run("build", bags[0], "-o", site, "--preset", "none")[0] == 0
    assert "--initial-pose X Y Z" in run("inspect", site)[1]
    status, said = run("localize", site, bags[1], "-o", tmp_path / "run")
    assert status == 1 and "map-only" in said
    assert "Updated the site" in run("update", site, bags[1], "--initial-pose", 0, 0, 0, 0)[1]
    assert run("export", site, "-o", tmp_path / "map.laz")[0] == 0
    assert run("build", tmp_path / "map.laz", "-o", tmp_path / "again", "--preset", "none", "--sensor", "os1")[0] == 0
    said = run("localize", tmp_path / "again", bags[1], "-o", tmp_path / "run", "--initial-pose", 0.5, 0, 0, 5)[1]
    assert f"Found {len(scans)} of {len(scans)}" in said
    assert (
        run("export", tmp_path / "again", "-o", tmp_path / "poses.tum")[0]
        == run("export", site, "-o", "map.xyz")[0]
        == 1
    )
