"""Help, settings files, progress, notices and Ctrl-C."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bitloc.cli.commands import _settings
from bitloc.cli.main import _arguments, _parser, main

ROOT = Path(__file__).parents[1]
COMMANDS = _parser().get_default("commands")
AS_A_COMMAND = """
import signal, sys
from bitloc.cli import commands, display, main
signal.signal(signal.SIGINT, signal.default_int_handler)
commands.inspect = job
sys.exit(main.main(["inspect", "."]))
"""


def as_a_command(folder, job, stderr=subprocess.PIPE, **environment):
    if not (folder / "job.py").exists():  # writing it again would void its cached kernels
        (folder / "job.py").write_text(job + AS_A_COMMAND)
    return subprocess.run(
        [sys.executable, folder / "job.py"],
        stderr=stderr,
        text=True,
        env=os.environ | environment,
        check=False,
        timeout=300,
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_example_in_the_help_parses(name):
    examples = re.findall(r"^  bitloc (.*)", COMMANDS[name].format_help() + _parser().format_help(), re.MULTILINE)
    assert name in [_arguments(shlex.split(example, comments=True)).command for example in examples]


def test_the_readmes_commands_parse_and_every_link_in_the_docs_leads_somewhere():
    for line in re.findall(r"^    bitloc (.*)", (ROOT / "README.md").read_text(), re.MULTILINE):
        _arguments(shlex.split(line, comments=True))
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([\w./-]+\.\w+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_help_imports_nothing_slow():
    code = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules)); from bitloc.cli.main import main; main([])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "bitloc demo" in printed and not {"numpy", "rich", "plotly", "yaml"} & set(printed.split())


def test_a_settings_file_gives_defaults_and_the_command_line_wins(tmp_path):
    (tmp_path / "mount.txt").write_text("1 2 3 0 0 0 1")
    (config := tmp_path / "robot.toml").write_bytes(
        '\ufefftopic = "/points"\r\nimu = "/imu/data"\r\nmounting = "mount.txt"\r\nseed = 3\r\n'
        '[localize]\r\noutput = "run"\r\ninitial-pose = [1, 2.5, 0, 90]\r\n'
        'deskewed = true\r\nodometry = "wheels.tum"\r\n'
        '[ros]\r\nbase_frame = "foot"\r\n[settings]\r\ncoasting_limit = 5\r\n'.encode()
    )
    args = _arguments(["localize", "site", "drive", "--topic", "/rear", f"--config={config}"])
    assert (args.topic, args.imu, args.initial_pose, args.deskewed) == ("/rear", "/imu/data", [1, 2.5, 0, 90], True)
    assert (args.output, args.odometry) == (str(tmp_path / "run"), str(tmp_path / "wheels.tum"))
    assert _settings(args).coasting_limit == 5 and np.array_equal(_settings(args).T_base_sensor[:3, 3], (1, 2, 3))
    args = _arguments(["ros", "site", "--config", str(config), "--ros-args", "-p", "a:=1"])
    assert (args.topic, args.parameters, args.ros_args) == (
        "/points",
        {"base_frame": "foot"},
        ["--ros-args", "-p", "a:=1"],
    )
    assert _arguments(["demo", "--config", str(config)]).seed == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("topic = /points", "not valid TOML"), ("topik = 'a'", "Did you mean topic?"), ("[localise]", "localize"),
        ("coasting_limit = 3", "under [settings]"), ("deskewed = 'no'", "true or false"),
        ("device = 'tpu'", "cpu, cuda"),
        ("initial_pose = [1, 2]", "a list of 4"), ("[localize]\nsteps = 3", "no option of [localize]"),
        ("[settings]\ngyro_nose = 1", "gyro_noise?"), ("[settings]\ngyro_noise = '1'", "positive number"),
        ("[settings]\nT_base_sensor = [1, 2]", "4×4"), ("[settings]\nR_imu_lidar = [[1], 2]", "R_imu_lidar"),
    ],
)  # fmt: skip
def test_a_mistake_in_a_settings_file_is_named(town, tmp_path, capsys, text, words):
    (tmp_path / "robot.toml").write_text(text)
    arguments = ["localize", town / "site", town / "query", "-o", tmp_path / "run", "--config", tmp_path / "robot.toml"]
    assert main(list(map(str, arguments))) == 1 and not (tmp_path / "run").exists()
    said = capsys.readouterr().err
    assert "robot.toml" in said and words in said


KERNEL = """
from bitloc.jit import kernel
@kernel
def twice(x):
    return 2 * x
def job(_):
    assert twice(2) == 4
"""


def test_a_notice_comes_only_while_kernels_first_compile(tmp_path):
    first, second = (as_a_command(tmp_path, KERNEL) for _ in range(2))
    assert first.returncode == second.returncode == 0 and "Compiling" in first.stderr and not second.stderr


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "__pycache__").touch()  # a file, so that not even root can write in it
    blocked = str(tmp_path / "__pycache__/below")
    result = as_a_command(tmp_path, KERNEL, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR="")
    assert result.returncode == 0 and "Set NUMBA_CACHE_DIR" in result.stderr


@pytest.mark.parametrize(
    "lands",
    [
        "press()",
        "ctypes.CFUNCTYPE(None)(press)(); [time.sleep(0.1) for _ in range(2000)]",
        "try: press()\n    except KeyboardInterrupt as error: raise SystemError from error",
    ],
    ids=["in Python", "in a callback of the compiler", "in a kernel"],
)
def test_ctrl_c_leaves_no_traceback(tmp_path, lands):
    job = f"import ctypes, time\ndef press(): signal.raise_signal(signal.SIGINT)\ndef job(_):\n    {lands}\n"
    result = as_a_command(tmp_path, job)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


def test_sigterm_lets_a_command_clear_up(tmp_path):
    job = "def job(_):\n    try: signal.raise_signal(signal.SIGTERM)\n    finally: print('Cleared.', file=sys.stderr)\n"
    result = as_a_command(tmp_path, job)
    assert (result.returncode, result.stderr) == (143, "Cleared.\nInterrupted.\n")


def test_progress_is_bars_on_a_terminal_and_lines_in_a_log(tmp_path):
    job = "def job(_):\n    with display.shown_progress() as p:\n        for n in range(4): p('Work [red]', n, 3)\n"
    assert re.fullmatch(r"Work \[red\]: 3 of 3 in \S+ s", as_a_command(tmp_path, job).stderr.splitlines()[-1])
    screen, terminal = pytest.importorskip("pty").openpty()
    as_a_command(tmp_path, job, terminal, TERM="xterm", PYTHONIOENCODING="utf-8")
    os.write(terminal, b"the end")
    shown = b""
    while b"the end" not in shown:
        shown += os.read(screen, 1 << 16)
    assert all(part in shown.decode() for part in ("Work [red]", "━", "3/3"))
