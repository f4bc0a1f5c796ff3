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
    from bitloc.site.site import Site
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
    _point_to_report(f"{args.output}/site")
    _point_to_report(f"{args.output}/run")


def build(args: Namespace) -> None:
    from bitloc.io.maps import is_map_cloud
    from bitloc.learning.paper import team

    sources = [path if not args.poses and is_map_cloud(path) else open_drive(path, args) for path in args.source]
    with shown_progress() as progress:
        site = bitloc.build(
            sources, args.poses, args.output, preset=args.preset, sensor=args.sensor, odometry=args.odometry,
            imu=args.imu, settings=_settings(args), steps=args.steps, seed=args.seed, device=args.device,
            progress=progress, teacher=args.teacher, save_teacher=args.save_teacher,
            teacher_weights=args.teacher_weights, labels=args.labels,
        )  # fmt: skip
    if team.rank():
        return
    print(f"{site}\nSaved the site to {args.output}.")
    _point_to_report(args.output)


def update(args: Namespace) -> None:
    drive = open_drive(args.drive, args)
    with shown_progress() as progress:
        done = bitloc.update(
            args.site, drive, args.poses, initial_pose=_initial_pose(args), odometry=args.odometry, imu=args.imu,
            settings=_settings(args), steps=args.steps, seed=args.seed, progress=progress,
        )  # fmt: skip
    print(f"{done}\n{done.site.check}\nUpdated the site {args.site}.")
    _point_to_report(args.site)


def export(args: Namespace) -> None:
    if (Path(args.folder) / "scans.csv").is_file():
        bitloc.export_run(args.folder, args.output, bitloc.Site.load(args.site) if args.site else None)
        print(f"Saved {args.output}" + ("." if args.site else ", with no map: --site adds one."))
    elif args.site or Path(args.output).suffix.lower() == ".mcap":
        raise bitloc.BitlocError(f"{args.folder} is not a run, and --site and .mcap files are for runs. Give a run.")
    else:
        bitloc.Site.load(args.folder).export(args.output)
        print(f"Saved {args.output}.")


def report(args: Namespace) -> None:
    print(f"Saved {bitloc.write_report(args.folder, args.reference, args.output, args.topic)}.")


def localize(args: Namespace) -> None:
    from bitloc.io.poses import read_poses

    drive, start = open_drive(args.drive, args), _initial_pose(args)
    reference = read_poses(args.reference, drive) if args.reference else None
    _check_mcap(args)
    with shown_progress() as progress:
        site = bitloc.Site.load(args.site, args.device)
        outcomes = bitloc.localize(
            site, drive, args.output, progress, independent=args.independent, initial_pose=start,
            odometry=args.odometry, imu=args.imu, gnss=args.gnss, settings=_settings(args), reference=reference,
        )  # fmt: skip
    _finish(outcomes, args, site)
    if reference is not None:
        print(bitloc.evaluate(args.output, reference))


def odometry(args: Namespace) -> None:
    drive = open_drive(args.drive, args)
    _check_mcap(args)
    with shown_progress() as progress:
        outcomes = bitloc.run_odometry(
            drive, args.output, progress, odometry=args.odometry, imu=args.imu, settings=_settings(args)
        )
    _finish(outcomes, args, None)


def ros(args: Namespace) -> None:
    from bitloc.cli.ros import run

    run(args)


def _check_mcap(args: Namespace) -> None:
    """Before the run, whose folder may be the file's own and not be there yet."""
    if args.mcap:
        from bitloc.report.replay import check_mcap_destination

        folder = Path(args.mcap).parent
        is_to_come = not folder.exists() and folder.resolve() == Path(args.output).resolve()
        if not (is_to_come and Path(args.mcap).suffix == ".mcap"):
            check_mcap_destination(args.mcap)


def _finish(outcomes: Counter[str], args: Namespace, site: "Site | None") -> None:
    _summarize(outcomes, args.output)
    _point_to_report(args.output)
    if args.mcap:
        bitloc.export_run(args.output, args.mcap, site)
        print(f"Saved {args.mcap}.")


def _point_to_report(folder: str) -> None:
    if (page := Path(folder) / "report.html").is_file():
        print(f"Report: {page}")


def _initial_pose(args: Namespace) -> "np.ndarray | None":
    from bitloc.geometry.poses import make_pose, yaw_rotation

    given = args.initial_pose
    return make_pose(yaw_rotation(math.radians(given[3] % 360)), given[:3]) if given else None


def _settings(args: Namespace) -> "Settings":
    from bitloc.cli.config import settings_from
    from bitloc.report.mountings import with_mountings

    settings = with_mountings(settings_from(args), args.mounting, args.imu_mounting)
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


def paper(args: Namespace) -> None:
    from bitloc.cli.paper import run

    run(args)


def calibrate(args: Namespace) -> None:
    from bitloc.cli.calibrate import run

    run(args, open_drive(args.drive, args))


def register(args: Namespace) -> None:
    from bitloc.cli.register import run  # its imports are heavy, and no other command's

    run(args)
