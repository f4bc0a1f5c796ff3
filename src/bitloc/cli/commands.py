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
    with shown_progress() as progress:
        site = bitloc.build(
            args.source,
            args.poses,
            args.output,
            preset=args.preset,
            steps=args.steps,
            seed=args.seed,
            device=args.device,
            progress=progress,
        )
    print(f"{site.sensor}\n{site.check}\nSaved the site to {args.output}.")


def localize(args: Namespace) -> None:
    drive, start = open_drive(args.drive, args), None
    if args.initial_pose:
        from bitloc.geometry.poses import make_pose, yaw_rotation

        start = make_pose(yaw_rotation(math.radians(args.initial_pose[3] % 360)), args.initial_pose[:3])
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


def _settings(args: Namespace) -> "Settings":
    from bitloc.io.matrices import read_pose

    mounts = {"T_base_sensor": read_pose(Path(args.mounting))} if args.mounting else {}
    if args.imu_mounting:
        mounts["R_imu_lidar"] = read_pose(Path(args.imu_mounting))[:3, :3]
    return bitloc.Settings(**mounts)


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


def register(args: Namespace) -> None:
    from bitloc.cli.register import run  # its imports are heavy, and no other command's

    run(args)
