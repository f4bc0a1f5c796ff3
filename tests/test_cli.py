import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bitloc
from bitloc.cli.main import main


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
