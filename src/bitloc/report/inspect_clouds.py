"""Describing one scan, or a map cloud."""

from pathlib import Path
from typing import Any

import numpy as np

from bitloc.geometry.scan import Scan
from bitloc.io.maps import MapCloud, is_map_cloud, open_map
from bitloc.io.scans import read_scan
from bitloc.report.findings import Inspection, command, rounded

FEW_POINTS = 100
_MOST_SCAN_POINTS = 600_000
_FAR_M, _NEAR_M = 500.0, 0.3  # for half of a scan's points


def describe_cloud(path: Path) -> Inspection:
    cloud = open_map(path) if is_map_cloud(path) else None
    if cloud and (path.is_dir() or cloud.count > _MOST_SCAN_POINTS):
        return _describe_map(path, cloud)
    scan = read_scan(path)
    if cloud and len(scan) and not _is_seen_from_origin(scan):
        return _describe_map(path, cloud)
    facts, problems = scan_findings(scan)
    found = Inspection("scan", str(path), facts, problems)
    if len(scan) >= FEW_POINTS:
        found.next.extend([command("register", path), command("localize", "SITE", path, "-o", "run", "--independent")])
        found.next.extend([command("build", path, "-o", "site")] if cloud else [])
    return found


def scan_findings(scan: Scan) -> tuple[dict[str, Any], list[str]]:
    facts: dict[str, Any] = {"points": len(scan)}
    if len(scan) < FEW_POINTS:
        return facts, [f"A scan has {len(scan)} valid points, too few to place. Check that the sensor was uncovered."]
    x, y, z = scan.points.T
    ranges, problems = np.linalg.norm(scan.points, axis=1), []
    around = np.sort(np.degrees(np.arctan2(y, x)))
    field = 360 - np.diff(around, append=around[0] + 360).max()
    facts |= {
        "median_range_m": rounded(middle := np.median(ranges)),
        "furthest_m": rounded(ranges.max()),
        "field_of_view_deg": round(field),
        "elevations_deg": rounded(np.percentile(np.degrees(np.arctan2(z, np.hypot(x, y))), [0.5, 99.5]), 1),
        "intensity": scan.intensity is not None and bool(scan.intensity.any()),
        "point_times": scan.times is not None,
    }
    if scan.times is not None:
        facts["sweep_s"] = rounded([scan.times.min(), scan.times.max()], 4)
    if not _NEAR_M < middle < _FAR_M:
        problems.append(f"Half of the points lie {middle:,.2f} m away. Scans must be in metres, in the sensor's frame.")
    elif field < 100:
        problems.append(
            f"The field of view is only {field:.0f} deg, so one scan may not fix a pose. Track, which joins scans, "
            "rather than localize them with --independent."
        )
    return facts, problems


def _is_seen_from_origin(scan: Scan) -> bool:
    """A sensor's points thin out with range. A map's do not, and its origin may be anywhere."""
    near, middle, far = np.percentile(np.linalg.norm(scan.points, axis=1), [2, 50, 99])
    return bool(near < 25 and (middle < 40 or (scan.times is not None and far < _FAR_M)))


def _describe_map(path: Path, cloud: MapCloud) -> Inspection:
    low, high, valid = np.full(3, np.inf), np.full(3, -np.inf), 0
    for chunk in cloud.chunks():
        low, high, valid = np.minimum(low, chunk.min(axis=0)), np.maximum(high, chunk.max(axis=0)), valid + len(chunk)
    found = Inspection("map cloud", str(path), {"files": len(cloud.files), "points": valid})
    if not valid:
        found.problems.append("It has no valid points. Export the map again.")
        return found
    found.facts.update(lowest_m=rounded(low), highest_m=rounded(high), size_m=rounded(high - low))
    if valid < cloud.count:
        found.facts["invalid_points"] = cloud.count - valid
    if np.sort(high - low)[1] < 0.5 and (high - low).max() > 5:
        found.problems.append("It is long in one direction only. Check that x and y are metres, and not degrees.")
    found.next.extend([command("build", path, "-o", "site"), command("build", path, "--preset", "none", "-o", "site")])
    return found
