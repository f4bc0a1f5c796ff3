"""What each command does. Results go to standard output, and all else to standard error."""

import json
import math
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import bitloc
from bitloc.cli.display import shown_progress

if TYPE_CHECKING:
    import numpy as np

    from bitloc.io.recording import Recording
    from bitloc.tracking.settings import Settings


def open_drive(path: str, args: Namespace) -> "Recording":
    return bitloc.open_drive(path, args.topic, args.deskewed)


def inspect(args: Namespace) -> None:
    found = bitloc.inspect(args.path, args.topic, args.deskewed)
    print(json.dumps(asdict(found), indent=1) if args.json else found)


def demo(args: Namespace) -> None:
    with shown_progress() as progress:
        site, evaluation = bitloc.run_demo(args.output, args.seed, args.length, args.steps, progress, args.device)
    print(f"{site.check}\n\nAnother day, the opposite lane, each scan on its own:\n{evaluation}")
    print(f"\nThe drives, the site and the run are in {args.output}.")


def build(args: Namespace) -> None:
    from bitloc.io.maps import is_map_cloud

    sources = [path if not args.poses and is_map_cloud(path) else open_drive(path, args) for path in args.source]
    with shown_progress() as progress:
        site = bitloc.build(
            sources, args.poses, args.output, preset=args.preset, sensor=args.sensor, odometry=args.odometry,
            imu=args.imu, settings=_settings(args), steps=args.steps, seed=args.seed, device=args.device,
            progress=progress,
        )  # fmt: skip
    print(f"{site}\nSaved the site to {args.output}.")


def update(args: Namespace) -> None:
    drive = open_drive(args.drive, args)
    with shown_progress() as progress:
        done = bitloc.update(
            args.site, drive, args.poses, initial_pose=_initial_pose(args), odometry=args.odometry, imu=args.imu,
            settings=_settings(args), steps=args.steps, seed=args.seed, progress=progress,
        )  # fmt: skip
    print(f"{done}\n{done.site.check}\nUpdated the site {args.site}.")


def export(args: Namespace) -> None:
    bitloc.Site.load(args.site).export(args.output)
    print(f"Saved {args.output}.")


def localize(args: Namespace) -> None:
    drive, start = open_drive(args.drive, args), _initial_pose(args)
    with shown_progress() as progress:
        outcomes = bitloc.localize(
            bitloc.Site.load(args.site, args.device), drive, args.output, progress, independent=args.independent,
            initial_pose=start, odometry=args.odometry, imu=args.imu, gnss=args.gnss, settings=_settings(args),
        )  # fmt: skip
    _summarize(outcomes, args.output)


def odometry(args: Namespace) -> None:
    drive = open_drive(args.drive, args)
    with shown_progress() as progress:
        outcomes = bitloc.run_odometry(
            drive, args.output, progress, odometry=args.odometry, imu=args.imu, settings=_settings(args)
        )
    _summarize(outcomes, args.output)


def _initial_pose(args: Namespace) -> "np.ndarray | None":
    from bitloc.geometry.poses import make_pose, yaw_rotation

    given = args.initial_pose
    return make_pose(yaw_rotation(math.radians(given[3] % 360)), given[:3]) if given else None


def _settings(args: Namespace) -> "Settings":
    from bitloc.io.matrices import read_pose

    mounts = {"T_base_sensor": read_pose(Path(args.mounting))} if args.mounting else {}
    if args.imu_mounting:
        mounts["R_imu_lidar"] = read_pose(Path(args.imu_mounting))[:3, :3]
    settings = bitloc.Settings(**mounts)
    return settings.calibrated(args.calibration) if args.calibration else settings


def _summarize(outcomes: Counter[str], output: str) -> None:
    total, posed = outcomes.total(), {state: outcomes.pop(state, 0) for state in ("tracking", "degraded", "coasting")}
    print(f"Found {sum(posed.values())} of {total} scans. Saved the run to {output}.")
    if posed["degraded"]:
        print(f"  Degraded for {posed['degraded']}: the surroundings leave a direction to the motion model.")
    if posed["coasting"]:
        print(f"  Coasting for {posed['coasting']}: the scan is blocked, or off the map.")
    for reason, count in outcomes.most_common():
        print(f"  No pose for {count}: {reason}.")


def evaluate(args: Namespace) -> None:
    evaluation = bitloc.evaluate(args.run, args.reference, args.topic)
    print(json.dumps(asdict(evaluation), indent=1) if args.json else evaluation)


def calibrate(args: Namespace) -> None:
    from bitloc.cli.calibrate import run

    run(args, open_drive(args.drive, args))


def register(args: Namespace) -> None:
    from bitloc.cli.register import run  # its imports are heavy, and no other command's

    run(args)
