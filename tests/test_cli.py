import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bitloc
from bitloc.cli.main import main
from bitloc.geometry.poses import invert, transform
from bitloc.io.clouds import write_cloud
from bitloc.io.matrices import read_pose
from bitloc.simulation import simulate
from tests.recordings import cloud, write_bag


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=False
    )


def without(module, *arguments):
    return python(
        f"import sys; sys.modules[{module!r}] = None; from bitloc.cli.main import main; sys.exit(main())", *arguments
    )


def rows_of(run):
    return list(csv.reader((run / "scans.csv").read_text().splitlines()))


def test_localize_and_evaluate_need_no_torch(town, tmp_path):
    code = "import sys; from bitloc.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    localized = python(code, "localize", town / "site", town / "query/scans", "-o", tmp_path, "--independent")
    assert localized.returncode == 0 and localized.stdout.startswith("Found"), localized.stderr
    result = json.loads(python(code, "evaluate", tmp_path, town / "query/poses.tum", "--json").stdout)
    assert result["right_share"] >= 0.98 and result["wrong"] == 0 and result["position_m"]["median"] < 0.03
    header, *rows = rows_of(tmp_path)
    assert ",".join(header).startswith("index,stamp,state,x,y,z,qx,qy,qz,qw") and len(rows) == result["scans"]
    assert (tmp_path / "poses.tum").read_text().splitlines() == [" ".join([r[1], *r[3:10]]) for r in rows if r[3]]


def test_a_bag_localizes_as_its_folder_does(town, tmp_path):
    scans = list(bitloc.open_drive(town / "query"))[:6]
    records = [("/points", cloud(scan.points, scan.stamp, "hesai", scan.times)) for scan in scans]
    bag, run = write_bag(tmp_path / "lz4.bag", [*records, ("/rear", records[0][1])]), tmp_path / "run"
    assert main(["localize", str(town / "site"), str(bag), "--topic", "/points", "--independent", "-o", str(run)]) == 0
    site = bitloc.Site.load(town / "site")
    expected = [pose for scan in scans if (pose := site.locate(scan).T_map_sensor) is not None]
    assert len(expected) > 3 and np.allclose(bitloc.read_trajectory(run / "poses.tum").poses, expected, atol=0.02)


def test_inspect_describes_a_site(town, capsys):
    assert main(["inspect", str(town / "site"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["kind"] == "site" and "Self-check" in found["facts"]["check"] and "localize" in found["next"][0]


def test_build_without_torch_says_how_to_get_it(town, tmp_path):
    result = without("torch", "build", town / "map", "--poses", town / "map/poses.tum", "-o", tmp_path / "site")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "pip install '.[train]'" in result.stderr


def test_help_loads_no_numerical_library():
    assert "localize" in without("numpy", "--help").stdout


def test_the_demo_runs_twice_and_the_readme_example_runs_on_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for length, steps in (("90", "1"), ("70", "300")):
        assert main(["demo", "--length", length, "--steps", steps]) == 0
    printed = capsys.readouterr()
    assert "(100.0%)" in printed.out and "Self-check" in printed.out and "Training: 300 of 300" in printed.err
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)[1])
    assert "tracking" in capsys.readouterr().out


def test_the_default_demo_finds_its_scans_to_centimetres(tmp_path):
    site, evaluation = bitloc.run_demo(tmp_path)
    assert site.check.grade == "good" and evaluation.right_share >= 0.97 and evaluation.position_m.median < 0.03


def test_a_damaged_scan_costs_only_its_own_pose(town, tmp_path, capsys):
    drive = shutil.copytree(town / "query", tmp_path / "drive")
    (drive / "scans/000003.pcd").write_bytes((drive / "scans/000003.pcd").read_bytes()[:999])
    assert main(["localize", str(town / "site"), str(drive), "-o", str(tmp_path / "run"), "--independent"]) == 0
    assert "000003.pcd: it is cut short" in capsys.readouterr().err
    assert [row[2] for row in rows_of(tmp_path / "run")[3:6]] == ["tracking", "searching", "tracking"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build nowhere --poses map/poses.tum -o new", "nowhere does not exist"),
        ("build map --poses nowhere.tum -o new", "Cannot read nowhere.tum"),
        ("build map --poses map/poses.tum -o query", "left alone"),
        ("build map --poses map/times.txt -o site", "TUM trajectory has 8"),
        ("build site --poses map/poses.tum -o new", "no scan files"),
        ("build map --poses map/poses.tum -o map/poses.tum/site", "Cannot write"),
        ("localize map query -o new --independent", "not a bitloc site"),
        ("localize site query -o query --independent", "left alone"),
        ("localize site query -o site --independent", "left alone"),
        ("evaluate site query/poses.tum", "not a run"),
        ("demo -o map", "left alone"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(town, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(town)
    before = {file: file.stat().st_mtime_ns for file in town.rglob("*")}
    assert main(arguments.split()) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
    assert {file: file.stat().st_mtime_ns for file in town.rglob("*")} == before


@pytest.fixture(scope="module")
def tunnel(tmp_path_factory):
    """Two scans of a bare tunnel, and the pose between them."""
    folder, drive = tmp_path_factory.mktemp("tunnel"), simulate("tunnel", 4, length=30, spacing=1.0, skew=False)
    drive.save(folder)
    poses = drive.trajectory.poses
    return folder / "scans/000003.pcd", folder / "scans/000002.pcd", invert(poses[2]) @ poses[3]


def register(capsys, *arguments):
    return main(["register", *map(str, arguments)]), *capsys.readouterr()


@pytest.mark.parametrize("suffix", [".pcd", ".ply"])
def test_register_explains_itself_and_writes_the_aligned_cloud(tunnel, tmp_path, capsys, suffix):
    (source, target, truth), guess, aligned = tunnel, tmp_path / "guess.txt", tmp_path / f"aligned{suffix}"
    np.savetxt(guess, truth)
    status, words, _ = register(capsys, source, target, "--guess", guess, "-o", aligned)
    assert status == 0 and re.search(r"translation along 1.00 \S+ \S+ is unconstrained; kept at your guess", words)
    fit = json.loads(register(capsys, source, target, "--guess", guess, "--json")[1])
    assert fit["converged"] and fit["findings"][0] in words and fit["weak"][0]["kind"] == "translation"
    assert np.allclose(fit["T_target_source"], truth, atol=0.01) and fit["schur_translation"]["eigenvalue_ratio"] > 100
    before, after = bitloc.read_scan(source), bitloc.read_scan(aligned)
    assert np.allclose(after.points, transform(np.array(fit["T_target_source"]), before.points), atol=1e-4)
    assert np.array_equal(after.intensity, before.intensity)
    assert "is unconstrained." in register(capsys, source)[1]
    bounded = register(capsys, source, target, "--guess", guess, "--vehicle", 0.4, 30, 2, "--gyro", 0, 0, 0, 0.1, 1)[1]
    assert "0.400000" in bounded


@pytest.mark.parametrize("suffix", [".pcd", ".ply"])
def test_a_cloud_in_map_coordinates_keeps_its_millimetres(tmp_path, suffix):
    points = np.random.default_rng(0).normal((5e5, 5.4e6, 300), 10, (50, 3))
    write_cloud(tmp_path / f"map{suffix}", bitloc.Scan(points))
    assert np.array_equal(bitloc.read_scan(tmp_path / f"map{suffix}").points, points)


@pytest.mark.parametrize(
    "text",
    [
        "0 -1 0 1.5\n1 0 0 2\n0 0 1 3\n0 0 0 1\n", "\ufeff0;-1;0;1,5\r\n1;0;0;2\r\n0;0;1;3\r\n",
        "# KITTI\n0,-1,0,1.5,1,0,0,2,0,0,1,3", "1.5 2 3 0 0 0.70711 0.70711", "17.2 1.5 2 3 0 0 0.70711 0.70711",
        "x,y,z,qw,qx,qy,qz\n1.5,2,3,0.70711,0,0,0.70711", "[[0, -1, 0, 1.5], [1, 0, 0, 2], [0, 0, 1, 3]]",
        "[[ 0. -1.  0.  1.5]\n [ 1.  0.  0.  2. ]\n [ 0.  0.  1.  3. ]\n [ 0.  0.  0.  1. ]]",
        '{"T_target_source": [[0, -1, 0, 1.5], [1, 0, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]]}',
    ],
)  # fmt: skip
def test_a_guess_reads_as_people_save_it(tmp_path, text):
    (tmp_path / "guess").write_bytes(text.encode())
    assert np.allclose(read_pose(tmp_path / "guess"), [[0, -1, 0, 1.5], [1, 0, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]])


def test_register_names_mistakes_and_loses_nothing(tunnel, tmp_path, capsys):
    source, target, _ = tunnel
    (tmp_path / "short.txt").write_text("1 2 3")
    write_cloud(tmp_path / "few.pcd", bitloc.Scan(np.eye(3)))
    original = source.read_bytes()
    for arguments, words in (
        ((source, target, "-o", source), "left alone"), ((source, target, "-o", tmp_path / "a.xyz"), ".pcd"),
        ((source, target, "--guess", tmp_path / "short.txt"), "A pose is"), ((source, tmp_path / "no.pcd"), "no.pcd"),
        ((source, target, "--dictionary", source), "left alone"), ((source, target, "--vehicle", 1, 95, 2), "steering"),
        ((tmp_path / "few.pcd", target, "-o", tmp_path / "never.pcd"), "too few"),
    ):  # fmt: skip
        status, printed, complaint = register(capsys, *arguments)
        assert status == 1 and not printed and words in complaint
    assert source.read_bytes() == original and not (tmp_path / "never.pcd").exists()
    assert json.loads(register(capsys, tmp_path / "few.pcd", target, "--json")[1])["converged"] is False
