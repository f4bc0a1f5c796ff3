"""What a file or folder holds, what looks wrong with it, and what to run next."""

import os
import warnings
from pathlib import Path
from typing import Any

from bitloc.errors import BitlocError, BitlocWarning
from bitloc.io.listing import SCAN_SUFFIXES, bag_files
from bitloc.io.maps import is_map_cloud
from bitloc.report.findings import Inspection, command, rounded
from bitloc.report.inspect_clouds import describe_cloud
from bitloc.report.inspect_drives import describe_bag, describe_folder
from bitloc.report.inspect_tables import describe_run, describe_table


def inspect(path: str | os.PathLike[str], topic: str | None = None, deskewed: bool = False) -> Inspection:
    """Describe a scan, map cloud, drive, bag, trajectory, IMU log, run or site. One that cannot be read raises.

    Warnings become `problems`, for which it takes over the process's warning filters while it runs.
    """
    path = Path(path)
    if not path.exists():
        raise BitlocError(f"{path} does not exist. Give a scan, a map cloud, a drive, a trajectory or a site.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BitlocWarning)
        found = _describe(path, topic, deskewed)
    said = [str(warning.message) for warning in caught if issubclass(warning.category, BitlocWarning)]
    found.problems[:] = dict.fromkeys(said + found.problems)
    return found


def _describe(path: Path, topic: str | None, deskewed: bool) -> Inspection:
    if (path / "site.json").is_file():
        return _describe_site(path)
    if (path / "run.json").is_file():
        return describe_run(path)
    if bag_files(path):
        return describe_bag(path, topic, deskewed)
    if is_map_cloud(path) or (path.is_file() and path.suffix.lower() in (*SCAN_SUFFIXES, ".png")):
        return describe_cloud(path)
    return describe_folder(path, topic, deskewed) if path.is_dir() else describe_table(path)


def _describe_site(path: Path) -> Inspection:
    from bitloc.site.diffusion_proposer import DiffusionProposer
    from bitloc.site.site import Site
    from bitloc.site.storage import WORK

    site = Site.load(path)
    fine, low_high = site.finder.surfaces.fine, site.bounds()
    facts: dict[str, Any] = {
        "network": site.finder.proposer is not None,
        "surfels": len(fine.surfels),
        "voxel_m": fine.voxel,
    }
    facts |= {"places": len(site.finder.places.positions), "min_m": rounded(low_high[0]), "max_m": rounded(low_high[1])}
    found = Inspection(
        "site", str(path), facts | {"sensor": str(site.sensor), "check": str(site.check), "grade": site.check.grade}
    )
    if site.check.grade in ("poor", "unsafe"):
        found.problems.append(f"Its self-check graded it {site.check.grade}. Map the weak spots with another drive.")
    if (path / WORK).exists():
        found.problems.append("A build that was to replace it is running, or was cut short. Run it again to finish it.")
    start = ("--initial-pose", "X", "Y", "Z", "YAW_DEG") if site.finder.needs_hint else ()
    found.next.append(command("localize", path, "DRIVE", "-o", "run", *start))
    found.next.extend([] if isinstance(site.finder.proposer, DiffusionProposer) else [command("update", path, "DRIVE")])
    found.next.append(command("export", path, "-o", "map.pcd"))
    return found
