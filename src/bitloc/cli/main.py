"""Arguments in; exit status out. Nothing heavy is imported until a command runs."""

import argparse
import gc
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from bitloc.cli.interrupts import plain_interrupts
from bitloc.errors import BitlocError
from bitloc.progress import on_compile

_TOUR = """examples:
  bitloc demo                                 # try it on a simulated town
  bitloc inspect monday.mcap                  # see what a recording holds
  bitloc build monday.mcap -o site            # map a place
  bitloc localize site tuesday.mcap -o run    # then open run/report.html
  bitloc ros site                             # localize live

`bitloc COMMAND --help` has each command's options and examples."""


def _add_drive_options(command: argparse.ArgumentParser) -> None:
    """For every command that opens a drive; `commands.open_drive` applies them."""
    command.add_argument("--topic", metavar="NAME", help="the LiDAR of a bag that has several, or a nuScenes scene")
    command.add_argument("--deskewed", action="store_true", help="the scans are corrected for motion already")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # it takes longer to import than all else that `--help` needs

        print(f"bitloc {version('bitloc')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    """Each command runs the function of its name in `commands`. Any option added here can be set in a TOML file."""
    layout = argparse.RawDescriptionHelpFormatter
    about = "LiDAR localization from one scan, on one CPU core."
    parser = argparse.ArgumentParser(prog="bitloc", description=about, epilog=_TOUR, formatter_class=layout)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parser.set_defaults(commands=commands.choices)

    def command(name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        epilog = "examples:\n" + "\n".join(f"  bitloc {name} {example}" for example in examples)
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog, formatter_class=layout)
        added.add_argument("--config", metavar="FILE", help="a TOML file of options and settings")
        added.set_defaults(settings={})
        return added

    demo = command(
        "demo", "Simulate a town and a second drive, then build, localize and evaluate.", "-o demo", "--length 100"
    )
    demo.add_argument("-o", "--output", default="bitloc-demo", metavar="DIR", help="default: %(default)s")
    demo.add_argument(
        "--length", type=float, default=400.0, metavar="METRES", help="of the route; default: %(default)s"
    )

    inspect = command(
        "inspect", "Say what a file holds, what looks wrong, and what to run next.", "drive.mcap", "site --json"
    )
    inspect.add_argument("path", metavar="PATH", help="a scan, map cloud, drive, bag, trajectory, IMU log, run or site")
    _add_drive_options(inspect)
    inspect.add_argument("--json", action="store_true", help="print one JSON object")

    build = command(
        "build",
        "Make a site from a drive or a map cloud.",
        "drive.mcap -o site",
        "drive/scans --poses poses.tum -o site",
        "map.pcd --preset none -o site",
    )
    build.add_argument("source", nargs="+", metavar="SOURCE", help="a drive, or a map: PCD, PLY, LAS, LAZ or Autoware")
    build.add_argument(
        "--poses", nargs="+", metavar="FILE_OR_TOPIC", help="of the LiDAR, for each drive; default: work them out"
    )
    build.add_argument("-o", "--output", required=True, metavar="SITE", help="a new folder, or a site to replace")
    build.add_argument(
        "--preset",
        default="fast",
        metavar="NAME",
        help="fast (the default); none, for a map alone; or the paper's diffloc, reactnet, binaryvit, bhvit, biloc or "
        "biloc-paper, each also with -small",
    )
    build.add_argument("--sensor", metavar="NAME_OR_SCAN", help="for a map: such as ouster-os1; default: any all-round")
    teacher = build.add_argument_group("the teacher of the presets biloc, biloc-paper and diffloc")
    teacher.add_argument("--teacher", metavar="FILE", help="one that an earlier build of this site saved")
    teacher.add_argument("--save-teacher", metavar="FILE", help="keep the one that is trained, as safetensors")
    teacher.add_argument(
        "--labels", nargs="+", metavar="DIR", help="static labels for each drive; default: from the map"
    )

    paper = command(
        "paper", "Run the BiLoc paper's protocols, ablations and diagnostics.", "nclt NCLT -o study --device cuda",
        "compare monday --test tuesday -o study --small", "ablate NCLT -o study", "diagnose monday -o study --small",
    )  # fmt: skip
    paper.add_argument("action", choices=("oxford", "nclt", "compare", "ablate", "diagnose"))
    paper.add_argument("source", nargs="+", metavar="SOURCE", help="Oxford's or NCLT's folder, or drives to train on")
    paper.add_argument("-o", "--output", required=True, metavar="DIR", help="a new folder, or a study to go on with")
    paper.add_argument("--poses", nargs="+", metavar="FILE_OR_TOPIC", help="for each drive; default: its folder's")
    paper.add_argument("--test", nargs="+", default=[], metavar="DRIVE", help="to score on, in the same frame")
    paper.add_argument("--test-poses", nargs="+", metavar="FILE_OR_TOPIC", help="default: each folder's")
    names = ("diffloc", "reactnet", "binaryvit", "bhvit", "biloc", "biloc-paper")
    paper.add_argument("--presets", nargs="+", choices=names, default=names, metavar="NAME", help="default: all six")
    paper.add_argument("--small", action="store_true", help="at the reduced size, which a CPU can train")
    paper.add_argument("--seeds", type=int, default=1, metavar="N", help="train each model N times")
    paper.add_argument("--steps", type=int, metavar="N", help="train each for at most N steps")
    paper.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    _add_drive_options(paper)
    for teaches in (teacher, paper):
        teaches.add_argument("--teacher-weights", metavar="NAME_OR_FILE", help="to start from: facebook/dinov2-small")

    update = command("update", "Fold a new drive into a site.", "site drive.mcap")
    update.add_argument("site", metavar="SITE", help="it stays whole until the new one is complete")
    update.add_argument("drive", metavar="DRIVE", help="a bag, a data set's folder or a folder of scans")
    update.add_argument("--poses", metavar="FILE_OR_TOPIC", help="in the site's frame; default: localize the drive")
    for trains in (demo, build, update):
        trains.add_argument(
            "--steps", type=int, metavar="N", help="train at most N steps; by default they follow the site's size"
        )
        trains.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")

    export = command(
        "export", "Write a site's map or poses, or a run as MCAP, for other tools.", "site -o map.pcd",
        "run --site site -o run.mcap",
    )  # fmt: skip
    export.add_argument("folder", metavar="SITE_OR_RUN", help="made by `bitloc build`, `localize` or `odometry`")
    export.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="of a site: .pcd, .ply, .las, .laz or .tum; of a run: .mcap",
    )
    export.add_argument("--site", metavar="SITE", help="for a run: put this site's map in the MCAP file")

    report = command(
        "report", "Write the HTML report of a run or a site again.", "run --reference truth.tum", "site -o site.html"
    )
    report.add_argument("folder", metavar="RUN_OR_SITE", help="made by `bitloc localize`, `odometry` or `build`")
    report.add_argument("--reference", metavar="REFERENCE", help="true poses, as for `evaluate`; adds the errors")
    report.add_argument("--topic", metavar="NAME", help="the LiDAR, if the reference is a bag that has several")
    report.add_argument("-o", "--output", metavar="FILE", help="default: report.html in that folder")

    localize = command(
        "localize",
        "Track a drive on a site, from a cold start.",
        "site drive.mcap -o run",
        "site drive.mcap -o run --imu /imu/data --odometry /wheel/odom",
        "site drive/scans -o run --reference truth.tum --mcap run.mcap",
    )
    localize.add_argument("site", metavar="SITE", help="a folder made by `bitloc build`")
    odometry = command("odometry", "Follow a drive with no map.", "drive/scans -o run --imu imu.csv")
    for follows in (localize, odometry):
        follows.add_argument("drive", metavar="DRIVE", help="a bag, a data set's folder, a folder of scans, or a scan")
        follows.add_argument("-o", "--output", required=True, metavar="RUN", help="a new folder, or a run to replace")
        follows.add_argument("--mcap", metavar="FILE", help="also write the run for Foxglove, RViz or `ros2 bag play`")
    localize.add_argument("--reference", metavar="FILE_OR_TOPIC", help="true poses; used only to report the errors")
    for follows in (localize, odometry, build, update):
        _add_drive_options(follows)
        follows.add_argument("--odometry", metavar="FILE_OR_TOPIC", help="a trajectory from the wheels, or a TF frame")
        follows.add_argument("--mounting", metavar="FILE", help="T_base_sensor; default: from a bag's TF, or none")
        follows.add_argument("--imu", metavar="FILE_OR_TOPIC", help="CSV: stamp,gx,gy,gz,ax,ay,az")
        follows.add_argument("--imu-mounting", metavar="FILE", help="T_imu_sensor; default: from a bag's TF, or none")
        follows.add_argument("--calibration", metavar="FILE", help="of the IMU, from `bitloc calibrate`")
    for finds in (localize, update):
        finds.add_argument(
            "--initial-pose", nargs=4, type=float, metavar=("X", "Y", "Z", "YAW_DEG"), help="roughly; it is checked"
        )
    localize.add_argument("--gnss", metavar="FILE", help="CSV: stamp,x,y,radius in the map's frame; narrows searches")

    ros = command(
        "ros", "Localize live, as a ROS 2 node.", "site", "site --topic /ouster/points --imu /ouster/imu",
        "site --ros-args -p base_frame:=base_footprint -p use_sim_time:=true",
    )  # fmt: skip
    ros.add_argument("site", nargs="?", metavar="SITE", help="a folder made by `bitloc build`")
    ros.add_argument("--topic", metavar="NAME", help="PointCloud2 or Livox CustomMsg; default: the only such topic")
    ros.add_argument("--deskewed", action="store_true", help="the scans are corrected for motion already")
    ros.add_argument("--odometry", metavar="TOPIC", help="nav_msgs/Odometry; default: from /tf, if it is there")
    ros.add_argument("--mounting", metavar="FILE", help="T_base_sensor; default: from /tf_static")
    ros.add_argument("--imu", metavar="TOPIC", help="sensor_msgs/Imu")
    ros.add_argument("--imu-mounting", metavar="FILE", help="T_imu_sensor; default: from /tf_static")
    ros.add_argument("--calibration", metavar="FILE", help="of the IMU, from `bitloc calibrate`")
    ros.add_argument("--initial-pose", nargs=4, type=float, metavar=("X", "Y", "Z", "YAW_DEG"), help="of the base")
    ros.add_argument("--share", action="store_true", help="print the folder of the launch and RViz files, and exit")
    ros.set_defaults(parameters={})
    for runs_network in (demo, build, localize, ros):
        runs_network.add_argument(
            "--device", choices=("cpu", "cuda"), default="cpu", help="of the network; default: %(default)s"
        )
    localize.add_argument("--independent", action="store_true", help="use no history: find each scan on its own")

    register = command(
        "register",
        "Align two clouds or two images, and say what they leave unconstrained.",
        "new.pcd old.pcd --guess guess.txt",
        "before.png after.png -o flow.npz",
    )
    register.add_argument("source", metavar="SOURCE", help="the cloud to move")
    register.add_argument("target", nargs="?", metavar="TARGET", help="the fixed one; with none, diagnose SOURCE alone")
    register.add_argument("--guess", metavar="FILE", help="T_target_source, good to 0.5 m; with none, search for it")
    register.add_argument("--guess-covariance", metavar="FILE", help="6x6: x, y, z, then rotations")
    register.add_argument(
        "--vehicle", nargs=3, type=float, metavar=("METRES", "STEERING_DEG", "WHEELBASE"),
        help="bound weak directions by the furthest drive and the sharpest steering",
    )  # fmt: skip
    register.add_argument(
        "--gyro", nargs=5, type=float, metavar=("X", "Y", "Z", "SECONDS", "ERROR"),
        help="bound weak rotations by a mean rate and its greatest error, in rad/s",
    )  # fmt: skip
    register.add_argument("--dictionary", metavar="FILE", help="label the scene, and remember it in this JSON file")
    register.add_argument(
        "-o",
        "--output",
        metavar="CLOUD",
        help="write the aligned SOURCE, as PCD, PLY, LAS or LAZ; for images, the flow as .npz",
    )
    register.add_argument("--threads", type=int, default=1, metavar="N", help="default: %(default)s")
    register.add_argument("--json", action="store_true", help="print one JSON object")

    calibrate = command(
        "calibrate", "Find how an IMU is turned and timed against the LiDAR.", "drive.mcap --imu /imu -o imu.json"
    )
    calibrate.add_argument("drive", metavar="DRIVE", help="a bag, a data set's folder or a folder of scans")
    calibrate.add_argument("--imu", required=True, metavar="FILE_OR_TOPIC", help="CSV: stamp,gx,gy,gz,ax,ay,az")
    calibrate.add_argument("-o", "--output", metavar="FILE", help="for --calibration; written only if healthy")
    _add_drive_options(calibrate)
    calibrate.add_argument("--json", action="store_true", help="print one JSON object")

    evaluate = command(
        "evaluate",
        "Compare a run or a trajectory with a reference.",
        "run drive/poses.tum",
        "run drive.mcap:/ground_truth --json",
    )
    evaluate.add_argument("run", metavar="RUN_OR_TRAJECTORY", help="the poses to judge")
    evaluate.add_argument(
        "reference", metavar="REFERENCE", help="in the same frame: a pose file, a data set's folder, or BAG:TOPIC"
    )
    evaluate.add_argument("--topic", metavar="NAME", help="the LiDAR, if the reference is a bag that has several")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _arguments(argv: list[str]) -> argparse.Namespace:
    """All that follows `--ros-args` is for ROS."""
    ours = argv[: argv.index("--ros-args")] if argv[:1] == ["ros"] and "--ros-args" in argv else argv
    parser, early = _parser(), argparse.ArgumentParser(prog="bitloc", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    commands = parser.get_default("commands")
    if (config := early.parse_known_args(ours)[0].config) and ours[0] in commands:
        from bitloc.cli.config import apply_config

        apply_config(Path(config), commands, ours[0])
    args = parser.parse_args(ours or ["--help"])
    if args.config != config:
        commands[args.command].error("write --config in full")
    args.ros_args = argv[len(ours) :]
    return args


def main(argv: Sequence[str] | None = None) -> int:
    said: set[str] = set()

    def say_once(words: str) -> None:
        if words not in said:
            said.add(words)
            print(words, file=sys.stderr, flush=True)

    on_compile.append(lambda: say_once("Compiling kernels for this machine. That can take a minute, and happens once."))
    try:
        with plain_interrupts(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {message}")
            args = _arguments(list(sys.argv[1:] if argv is None else argv))
            getattr(import_module("bitloc.cli.commands"), args.command)(args)
    except (BitlocError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        return getattr(interrupt, "status", 130)
    finally:
        on_compile.pop()
    return 0


def program() -> int:
    """`main` as a whole process. Sweeping Numba's many objects for garbage, while it loads and again at the exit, would
    take a good part of a short run."""
    gc.set_threshold(20_000)
    status = main()
    gc.freeze()
    return status
