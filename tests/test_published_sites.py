import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial import KDTree

import bitloc
from bitloc import BitlocError
from bitloc.cli.main import main
from bitloc.geometry.poses import invert, make_pose, pose_difference, transform, yaw_rotation
from bitloc.io.labels import Labels
from bitloc.learning.paper.recipes import SMALL
from bitloc.mapping.from_drives import checked_keyframes, from_drives
from bitloc.mapping.journal import Journal
from bitloc.mapping.published import labelled_cells, persistent_cells, view_lessons
from bitloc.mapping.teaching import syllabus_for
from bitloc.progress import silent
from bitloc.research import material
from bitloc.research.protocols import PROTOCOLS
from bitloc.simulation import SpinningSensor, simulate
from bitloc.site.diffusion_proposer import RecentViews
from tests.sites import contents

SENSOR = SpinningSensor(32, 400)


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    folder = tmp_path_factory.mktemp("street")
    simulate("town", 36, length=30, sensor=SENSOR).save(folder / "map")
    simulate("town", 36, day=1, reverse=True, length=30, spacing=2, sensor=SENSOR).save(folder / "query")
    assert build(folder, "site", "--save-teacher", folder / "teacher.safetensors") == 0
    return folder


def build(folder, site, *more, preset="biloc-small"):
    arguments = (
        "build",
        folder / "map",
        "--poses",
        folder / "map",
        "-o",
        folder / site,
        "--preset",
        preset,
        "--steps",
        8,
    )
    return main(list(map(str, (*arguments, *more))))


def test_a_published_network_proposes_locates_and_tracks(street):
    site, drive = bitloc.Site.load(street / "site"), bitloc.open_drive(street / "query")
    truths, localizer = bitloc.read_trajectory(street / "query/poses.tum").poses, bitloc.Localizer(site)
    lone = site.propose(drive[4], 5)
    assert len(lone) == 5 and sum(h.score for h in lone) == pytest.approx(1) and lone[0].score >= lone[-1].score
    for found, alike in (
        (site.propose(drive[4], 5, [drive[4], drive[4]]), True), (site.propose_batch([drive[4]], 5)[0], True),
        (site.propose(drive[4], 5, [np.zeros((0, 3))] * 2), True),
        (site.propose(drive[4], 5, [drive[0], drive[2]]), False),
    ):  # fmt: skip
        assert np.array_equal(found[0].T_map_sensor, lone[0].T_map_sensor) == alike
    assert site.propose(np.zeros((0, 3))) == [] and site.locate(np.zeros((0, 3))).state == "searching"
    for locate in (site.locate, localizer.update):
        found = [(estimate.T_map_sensor, truth) for estimate, truth in zip(map(locate, drive), truths, strict=True)]
        misses = [pose_difference(pose, truth)[0] for pose, truth in found if pose is not None]
        assert len(misses) > len(drive) / 2 and max(misses) < 0.5
    assert site.locate(simulate("town", 37, length=30, sensor=SENSOR)[5]).T_map_sensor is None
    with pytest.raises(BitlocError, match="anew from all its drives"):
        bitloc.update(street / "site", drive)

    recent, views = RecentViews(), [site.sensor.view(scan) for scan in drive][:6]
    assert [recent.window(view).earlier for view in views] == [()] * 4 + [(views[0], views[2]), (views[1], views[3])]


def test_it_runs_without_torch(street):
    code = "import sys, bitloc; print(len(bitloc.Site.load(sys.argv[1]).propose([[3, 1, 0]])), 'torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code, street / "site"], capture_output=True, check=True).stdout.strip()
        == b"8 False"
    )


def test_a_saved_teacher_gives_the_same_site_and_stays_out_of_it(street):
    reports = []
    bitloc.build(
        street / "map", street / "map", street / "again", preset="biloc-small", steps=8,
        teacher=street / "teacher.safetensors", progress=lambda stage, done, _: reports.append((stage, done)),
    )  # fmt: skip
    assert reports.count(("Rendering views", 0)) == 1
    first, again = contents(street / "site"), contents(street / "again")
    logs = [
        {row["model"] for row in csv.DictReader(site.pop("training.csv").decode().splitlines())}
        for site in (first, again)
    ]
    assert logs == [{"the teacher", "biloc-small"}, {"biloc-small"}]
    assert first["site.json"] == again["site.json"]
    assert sum(len(data) for name, data in first.items() if name.startswith("network")) < 300_000


def test_mistakes_about_the_teacher_are_refused_before_any_work(street, tmp_path, capsys):
    teacher, notes = street / "teacher.safetensors", tmp_path / "notes.txt"
    notes.write_text("mine")
    for preset, options, cause in (
        ("fast", ("--teacher", teacher), "no teacher"),
        ("bhvit-small", ("--save-teacher", tmp_path / "new"), "no teacher"),
        ("biloc-small", ("--teacher", notes), "not a bitloc teacher"),
        ("biloc-small", ("--teacher", tmp_path / "absent"), "not a bitloc teacher"),
        ("biloc-small", ("--save-teacher", notes), "left alone"),
        ("biloc-small", ("--teacher", teacher, "--labels", tmp_path), "not trained again"),
        ("biloc-small", ("--labels", tmp_path), "0 .label or .npy files"),
        ("biloc-small", ("--teacher-weights", notes), "full-size"),
        ("biloc", ("--teacher", teacher), "other size"),
    ):
        assert build(street, "refused", *options, preset=preset) == 1
        said = capsys.readouterr().err
        assert cause in said and "Fusing" not in said
    assert notes.read_text() == "mine" and not (street / "refused").exists()
    truth = bitloc.read_trajectory(street / "map/poses.tum")
    moved = bitloc.Trajectory(truth.stamps, make_pose(np.eye(3), (500, 0, 0)) @ truth.poses)
    with pytest.raises(BitlocError, match="another site"):
        bitloc.build(street / "map", moved, preset="biloc-small", teacher=teacher)


def points_of(image, grid):
    filled = image.any(axis=1)
    return (image * grid.deviation + grid.mean)[filled, 1:4], filled


def test_training_views_lie_on_the_map_at_their_labels_and_carry_the_users_static_labels(street, tmp_path):
    drive, truth = bitloc.open_drive(street / "map"), bitloc.read_trajectory(street / "map/poses.tum")
    for n, (scan, pose) in enumerate(zip(drive, truth.poses, strict=True)):
        high = transform(pose, scan.points)[:, 2] > pose[2, 3]
        np.save(tmp_path / f"{n}.npy", high) if n % 2 else np.where(high, 50 + (7 << 16), 10).astype("<u4").tofile(
            tmp_path / f"{n}.label"
        )
    keyframes, labels = checked_keyframes([drive], [truth]), Labels(tmp_path, drive)
    groundwork = from_drives(keyframes, False, Journal(None), silent)
    syllabus = syllabus_for(groundwork.renderer, groundwork.recorded, 8, 0, "cpu", silent)
    lessons = view_lessons(syllabus, SMALL, labelled_cells(groundwork, keyframes, {id(drive): labels}, silent))
    batch, persistent = lessons.draw(8, np.random.default_rng(0), True), persistent_cells(groundwork)
    mapped, heights, static = KDTree(np.vstack([part for part, _ in groundwork.surfaces.fine.parts()])), [], []
    for image, pose, label in zip(
        batch.images[:, -1], lessons.code.decode(batch.codes[:, -1]), batch.static[:, -1], strict=True
    ):
        points, filled = points_of(image, lessons.grid)
        assert np.median(mapped.query(transform(pose, points[points[:, 2] > 0]))[0]) < 0.3
        heights.append(points[:, 2])
        static.append(label[filled])
    heights, static = np.hstack(heights), np.hstack(static)
    assert static[heights > 1].mean() > 0.7 and static[heights < -1].mean() < 0.05
    seen = groundwork.recorded[3].local_points()
    assert persistent.holds(seen).mean() > 0.6 and persistent.holds(seen + np.array([0, 0, 40])).mean() == 0
    with pytest.raises(BitlocError, match=r"0\.label.*each of the scan's"):
        labels.static(0, len(drive[0]) + 1)


WORLD = np.random.default_rng(0).uniform((-30, -30, -4), (30, 30, 2), (400, 3))
INS_HEADER = (
    "timestamp,ins_status,latitude,longitude,altitude,northing,easting,down,utm_zone,"
    "velocity_north,velocity_east,velocity_down,roll,pitch,yaw"
)


def data_set(root, name):
    """Each of a protocol's drives, in its own format, through one small world whose z is down."""
    stamps, yaws = 1_547_000_000_000_000 + 100_000 * np.arange(16), 0.05 * np.arange(16)
    for number, drive in enumerate(PROTOCOLS[name].train + PROTOCOLS[name].test):
        folder, rows = root / drive, [(stamp, 0.9 * n, 0.3 * number, yaws[n]) for n, stamp in enumerate(stamps)]
        scans = folder / ("velodyne_sync" if name == "nclt" else "velodyne_left")
        scans.mkdir(parents=True)
        if name == "nclt":
            (truth := folder / f"groundtruth_{drive}.csv").write_text(
                "".join(f"{t},{x},{y},0,0,0,{yaw}\n" for t, x, y, yaw in rows)
            )
        else:
            (folder / "gps").mkdir()
            lines = (f"{t},GOOD,51,-1,112,{x + 5735000},{y + 620000},0,30U,1,0,0,0,0,{yaw}" for t, x, y, yaw in rows)
            (truth := folder / "gps/ins.csv").write_text("\n".join([INS_HEADER, *lines]))
        origin = np.array([5735000, 620000, 0]) * (name == "oxford")
        poses = (
            make_pose(yaw_rotation(yaws), [np.add((x, y, 0), origin) for _, x, y, _ in rows])
            if name == "nclt"
            else bitloc.read_trajectory(truth).poses
        )
        for stamp, pose in zip(stamps, poses, strict=True):
            points, shine = transform(invert(pose), WORLD + origin), np.arange(400) % 200
            if name == "nclt":
                np.column_stack([np.rint((points + 100) / 0.005), shine]).astype("<u2").tofile(scans / f"{stamp}.bin")
            else:
                np.vstack([points.T, shine]).astype("<f4").tofile(scans / f"{stamp}.bin")
    return root


@pytest.mark.parametrize("name", ["oxford", "nclt"])
def test_the_papers_protocols_run_on_files_in_their_formats(name, tmp_path, capsys):
    root, protocol = data_set(tmp_path / name, name), PROTOCOLS[name]
    lessons = material.of_protocol(protocol, root, SMALL).lessons
    batch = lessons.draw(6, np.random.default_rng(0), True)
    world = KDTree((WORLD + np.array([5735000, 620000, 0]) * (name == "oxford")) * (1, -1, -1))
    for image, code, static in zip(*(part.reshape(18, *part.shape[2:]) for part in batch), strict=True):
        (points, filled), pose = points_of(image, lessons.grid), lessons.code.decode(code.astype(float))
        distances, which = world.query(transform(pose, points))
        assert distances.max() < 0.02 and pose[2, 2] > 0.9  # the augmented cloud, at its label
        assert np.allclose(image[filled, 4] * protocol.deviation[4] + protocol.mean[4], which % 200, atol=0.01)
        assert static[filled].mean() > 0.9 and not static[~filled].any()
    trained_on = lessons._poses[np.unique(lessons._windows), :3, 3]
    assert KDTree(trained_on).query(lessons.validation.poses[:, :3, 3])[0].min() > 0.1

    command = ["paper", name, str(root), "-o", str(tmp_path / "study"), "--small", "--steps", "2", "--seeds", "2"]
    assert main([*command, "--presets", "biloc-paper", "reactnet"]) == 0
    rows = list(csv.DictReader((tmp_path / "study/results.csv").read_text().splitlines()))
    assert len(rows) == 16 and {row["drive"] for row in rows} == set(protocol.test)
    mean = np.mean([float(row["position_m"]) for row in rows if row["model"] == "reactnet"])
    assert f"{mean:.2f} +- " in capsys.readouterr().out
    again = bitloc.run_study(name, root, tmp_path / "study", presets="reactnet", small=True, steps=2)
    first = [float(row["position_m"]) for row in rows if (row["model"], row["seed"]) == ("reactnet", "0")]
    assert [row["position_m"] for row in again.rows] == pytest.approx(first) and again.path.name == "results.csv"
    shutil.rmtree(root / protocol.test[1])
    assert main(command) == 1 and protocol.test[1] in capsys.readouterr().err


def test_ablations_and_diagnostics_share_a_study(tmp_path, capsys):
    options = [str(data_set(tmp_path / "nclt", "nclt")), "-o", str(tmp_path / "study"), "--small", "--steps", "1"]
    assert main(["paper", "ablate", *options]) == 0
    rows = list(csv.DictReader((tmp_path / "study/ablations.csv").read_text().splitlines()))
    assert len({row["model"] for row in rows}) == 17 and len({row["position_m"] for row in rows}) > 20
    capsys.readouterr()
    assert main(["paper", "diagnose", *options]) == 0
    assert [
        line.split(",")[0]
        for line in capsys.readouterr().err.splitlines()
        if line.startswith("Training") and " in " in line
    ] == ["Training biloc"]
    found = json.loads((tmp_path / "study/diagnostics.json").read_text())
    assert np.isfinite([*found["biloc"]["cosine"], *found["bhvit"]["position_bits"]]).all()
    assert "Knowledge points" in (tmp_path / "study/diagnostics.html").read_text(encoding="utf-8")
    assert main(["paper", "ablate", options[0], "-o", options[0]]) == 1 and "left alone" in capsys.readouterr().err


def test_presets_are_compared_on_a_users_drives(street, tmp_path, capsys):
    command = [
        "paper",
        "compare",
        str(street / "map"),
        "-o",
        str(tmp_path),
        "--small",
        "--steps",
        "1",
        "--presets",
        "binaryvit",
    ]
    assert main(command) == 1 and "--test" in capsys.readouterr().err
    assert main([*command, "--test", str(street / "query")]) == 0 and "binaryvit" in capsys.readouterr().out


def test_mistakes_in_a_study_are_refused_with_their_cause(street, tmp_path):
    unsaved = simulate("town", 36, length=30, sensor=SENSOR)
    for action, source, options, cause in (
        ("reproduce", street / "map", {}, "no study"),
        ("compare", [], {}, "at least one drive"),
        ("compare", street / "map", {"presets": ["fast"]}, "Choose the presets"),
        ("compare", street / "map", {"seeds": 0}, "at least 1"),
        ("nclt", unsaved, {}, "only the data set's folder"),
        ("diagnose", unsaved, {}, "Give its poses"),
        ("diagnose", unsaved, {"poses": [unsaved.trajectory] * 2}, "one for each"),
    ):
        with pytest.raises(BitlocError, match=cause):
            bitloc.run_study(action, source, tmp_path, **options)
