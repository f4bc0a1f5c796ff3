"""Describing a folder of scans, or a bag."""

from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.drives import open_drive
from bitloc.io.poses import drive_poses, find_ground_truth
from bitloc.io.recording import Recording
from bitloc.report.findings import Inspection, command, rounded, timing
from bitloc.report.inspect_clouds import FEW_POINTS, scan_findings

_SCANS_TRIED = 12
_WORLD_FRAMES = ("map", "odom", "world", "camera_init")


def describe_folder(path: Path, topic: str | None, deskewed: bool) -> Inspection:
    drive = open_drive(path, topic, deskewed)
    found, poses = Inspection("drive", str(path), {"layout": drive.kind}), []
    usable = _add_scans(found, drive)
    if truth := find_ground_truth(path):
        found.facts["poses"] = str(truth)
        poses = ["--poses", truth] if _poses_fit(found, drive, truth) else []
    if usable:
        _suggest(found, [path, *(["--topic", topic] if topic else []), *["--deskewed"] * deskewed], poses, [])
    return found


def describe_bag(path: Path, topic: str | None, deskewed: bool) -> Inspection:
    from bitloc.io.bags import messages, motion
    from bitloc.io.bags.bag import Bag
    from bitloc.io.bags.drive import BagDrive

    bag = Bag(path)
    listed = [{"topic": each.name, "type": each.type, "messages": len(each)} for each in bag.topics.values()]
    found, lidars = Inspection("bag", str(path), {"topics": listed}), bag.of_types(messages.CLOUD_TYPES)
    tracks = bag.of_types(messages.POSE_TYPES)
    if topic is None and len(lidars) != 1:
        found.problems.append(f"It has {len(lidars)} LiDAR topics. Choose one." if lidars else bag.lacks_lidar())
        found.next.extend(command("inspect", path, "--topic", lidar.name) for lidar in lidars)
        found.next.extend(command("evaluate", "RUN", f"{path}:{track.name}") for track in tracks if not lidars)
        return found
    drive = BagDrive(bag, topic, deskewed)
    found.facts["lidar"] = drive.topic.name
    if not _add_scans(found, drive):
        return found
    found.facts["frame"], aids = drive.frame, []
    if drive.frame in _WORLD_FRAMES:
        found.problems.append(f"The clouds are in the frame {drive.frame}. Use the topic that the driver publishes.")
    for imu in bag.of_types(messages.IMU_TYPES)[:1]:
        try:
            samples = motion.read_imu(bag, drive.frames, imu.name, drive.frame)
            found.facts["imu_rate_hz"] = timing(samples[:, 0], "samples")[0].get("rate_hz", 0)
            if samples[0, 0] > drive.stamps.max() + 1 or samples[-1, 0] < drive.stamps.min() - 1:
                raise BitlocError(f"{imu.name} is not on the scans' clock, so cannot be used.")
            aids = ["--imu", imu.name]
        except BitlocError as error:
            found.problems.append(str(error))
    if sources := [*drive.frames.worlds(drive.frame), *(track.name for track in tracks)]:
        found.facts["poses"] = sources
    # Wheel odometry drifts, and a site made with no poses at all is better than one made from it.
    drift_free = (source for source in sources if "odom" not in source)
    poses = next((["--poses", source] for source in drift_free if _poses_fit(found, drive, source)), [])
    chosen = ["--topic", drive.topic.name] if len(lidars) > 1 else []
    _suggest(found, [path, *chosen, *["--deskewed"] * deskewed], poses, aids)
    return found


def _add_scans(found: Inspection, drive: Recording) -> bool:
    """From a few scans, spread over the drive. Returns whether any of them is usable."""
    found.facts["scans"], scans, faults = len(drive), [], []
    if drive.stamps_assumed:
        found.problems.append("The scans have no stamps, so are counted at 10 Hz. Put a times.txt beside them.")
    else:
        facts, problems = timing(drive.stamps, "scans")
        found.facts.update(facts)
        found.problems.extend(problems)
    for index in np.unique(np.linspace(0, len(drive) - 1, _SCANS_TRIED).round().astype(int)).tolist():
        try:
            scans.append(drive[index])
        except BitlocError as error:
            faults.append(str(error))
    found.problems.extend(faults[:3])
    full = sorted((scan for scan in scans if len(scan) >= FEW_POINTS), key=len)
    if len(full) < len(scans):
        found.problems.append(f"{len(scans) - len(full)} of the {len(scans)} scans tried are empty, or nearly so.")
    if full:
        facts, problems = scan_findings(full[len(full) // 2])
        found.facts.update(facts, deskewed=drive.deskewed)
        found.problems.extend(problems)
        if not (facts["point_times"] or drive.deskewed):
            found.problems.append("The scans have no usable point times. If they are deskewed, give --deskewed.")
    return bool(full)


def _poses_fit(found: Inspection, drive: Recording, given: Path | str) -> bool:
    try:
        poses = drive_poses(drive, given)
    except BitlocError as error:
        found.problems.append(str(error))
        return False
    if drive.stamps_assumed:
        fit, theirs, ours = len(poses) == len(drive), f"number {len(poses)}", f"{len(drive)}"
    else:
        fit = np.mean((drive.stamps > poses.stamps[0] - 0.1) & (drive.stamps < poses.stamps[-1] + 0.1)) >= 0.5
        theirs, ours = ("from {} to {} s".format(*rounded(stamps[[0, -1]])) for stamps in (poses.stamps, drive.stamps))
        theirs = f"run {theirs}"
    if not fit:
        found.problems.append(f"The poses in {given} {theirs} and the scans {ours}, so they cannot be paired.")
    return bool(fit)


def _suggest(found: Inspection, drive: list, poses: list, aids: list) -> None:
    found.next.append(command("build", *drive, *poses, "-o", "site"))
    found.next.append(command("localize", "SITE", *drive, *aids, "-o", "run"))
    found.next.append(command("odometry", *drive, *aids, "-o", "run"))
