"""Arguments in; exit status out. Nothing heavy is imported until a command runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from bitloc.errors import BitlocError


def _add_drive_options(command: argparse.ArgumentParser) -> None:
    """For every command that opens a drive; `commands.open_drive` applies them."""
    command.add_argument("--topic", metavar="NAME", help="the LiDAR of a bag that has several, or a nuScenes scene")
    command.add_argument("--deskewed", action="store_true", help="the scans are corrected for motion already")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bitloc", description="LiDAR localization from one scan, on one CPU core.")
    parser.add_argument("--version", action="version", version=f"bitloc {version('bitloc')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=f"Example: bitloc {name} {example}")

    demo = command("demo", "Simulate a town and a second drive, then build, localize and evaluate.", "-o demo")
    demo.add_argument("-o", "--output", default="bitloc-demo", metavar="DIR", help="default: %(default)s")
    demo.add_argument(
        "--length", type=float, default=400.0, metavar="METRES", help="of the route; default: %(default)s"
    )

    inspect = command("inspect", "Say what a file holds, what looks wrong, and what to run next.", "drive.mcap")
    inspect.add_argument("path", metavar="PATH", help="a scan, map cloud, drive, bag, trajectory, IMU log, run or site")
    _add_drive_options(inspect)
    inspect.add_argument("--json", action="store_true", help="print one JSON object")

    build = command("build", "Make a site from a drive or a map cloud.", "drive.mcap -o site")
    build.add_argument("source", nargs="+", metavar="SOURCE", help="a drive, or a map: PCD, PLY, LAS, LAZ or Autoware")
    build.add_argument(
        "--poses", nargs="+", metavar="FILE_OR_TOPIC", help="of the LiDAR, for each drive; default: work them out"
    )
    build.add_argument("-o", "--output", required=True, metavar="SITE", help="a new folder, or a site to replace")
    build.add_argument(
        "--preset", default="fast", metavar="NAME", help="the network, or `none` for a map alone; default: %(default)s"
    )
    build.add_argument("--sensor", metavar="NAME_OR_SCAN", help="for a map: such as ouster-os1; default: any all-round")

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
        "export", "Write a site's map as a cloud, or the poses that its build worked out.", "site -o map.pcd"
    )
    export.add_argument("site", metavar="SITE", help="a folder made by `bitloc build`")
    export.add_argument("-o", "--output", required=True, metavar="FILE", help=".pcd, .ply, .las, .laz or .tum")

    localize = command("localize", "Track a drive on a site, from a cold start.", "site drive/scans -o run")
    localize.add_argument("site", metavar="SITE", help="a folder made by `bitloc build`")
    odometry = command("odometry", "Follow a drive with no map.", "drive/scans -o run --imu imu.csv")
    for follows in (localize, odometry):
        follows.add_argument("drive", metavar="DRIVE", help="a bag, a data set's folder, a folder of scans, or a scan")
        follows.add_argument("-o", "--output", required=True, metavar="RUN", help="a new folder, or a run to replace")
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
    for runs_network in (demo, build, localize):
        runs_network.add_argument(
            "--device", choices=("cpu", "cuda"), default="cpu", help="of the network; default: %(default)s"
        )
    localize.add_argument("--independent", action="store_true", help="use no history: find each scan on its own")

    register = command(
        "register", "Align two clouds, and say what they do and do not constrain.", "new.pcd old.pcd --guess guess.txt"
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
    register.add_argument("-o", "--output", metavar="CLOUD", help="write the aligned SOURCE, as PCD, PLY, LAS or LAZ")
    register.add_argument("--threads", type=int, default=1, metavar="N", help="default: %(default)s")
    register.add_argument("--json", action="store_true", help="print one JSON object")

    calibrate = command("calibrate", "Find how an IMU is turned and timed against the LiDAR.", "drive.mcap --imu /imu")
    calibrate.add_argument("drive", metavar="DRIVE", help="a bag, a data set's folder or a folder of scans")
    calibrate.add_argument("--imu", required=True, metavar="FILE_OR_TOPIC", help="CSV: stamp,gx,gy,gz,ax,ay,az")
    calibrate.add_argument("-o", "--output", metavar="FILE", help="for --calibration; written only if healthy")
    _add_drive_options(calibrate)
    calibrate.add_argument("--json", action="store_true", help="print one JSON object")

    evaluate = command("evaluate", "Compare a run or a trajectory with a reference.", "run drive/poses.tum")
    evaluate.add_argument("run", metavar="RUN_OR_TRAJECTORY")
    evaluate.add_argument(
        "reference", metavar="REFERENCE", help="in the same frame: a pose file, a data set's folder, or BAG:TOPIC"
    )
    evaluate.add_argument("--topic", metavar="NAME", help="the LiDAR, if the reference is a bag that has several")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    said: set[str] = set()

    def show_once(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            print(f"Warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_once
            getattr(import_module("bitloc.cli.commands"), args.command)(args)
    except (BitlocError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
