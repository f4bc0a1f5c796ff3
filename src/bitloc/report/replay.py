"""A run as a ROS 2 MCAP file, for Foxglove, RViz and `ros2 bag play`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import yaml
from mcap.writer import Writer

from bitloc.errors import BitlocError
from bitloc.io.bags import outgoing
from bitloc.io.bags.messages import POINT_CLOUD, full_name, typestore
from bitloc.io.drafts import check_replaceable, drafted
from bitloc.report.run_files import STATES, Run

if TYPE_CHECKING:
    from bitloc.site.site import Site

File = str | os.PathLike[str]
_LIBRARY = "bitloc run export"
_TYPES = {
    "/bitloc/map": POINT_CLOUD,
    "/bitloc/path": outgoing.PATH,
    "/tf_static": outgoing.TF,
    "/bitloc/pose": outgoing.POSE,
    "/bitloc/state": outgoing.TEXT,
    "/tf": outgoing.TF,
}
_LATCHED = ("/bitloc/map", "/bitloc/path", "/tf_static")
_PATH_POSES = 5000


def check_mcap_destination(path: File) -> None:
    check_replaceable(Path(path), ".mcap", _LIBRARY)


def export_run(run: File, output: File, site: "Site | None" = None) -> None:
    """Write a run's poses, states and TF and, given its site, the map. Only an earlier export is ever replaced."""
    check_mcap_destination(output)
    saved = Run(Path(run))
    if not 0 <= saved.stamps.min() <= saved.stamps.max() < 2**31:
        raise BitlocError(f"The stamps of {run} lie outside ROS's range of 0 to 2**31 s. Shift the drive's times.")
    with drafted(Path(output)) as draft, draft.open("wb") as stream:
        writer, channels = Writer(stream), {}
        writer.start("ros2", _LIBRARY)
        for topic, stamp_ns, raw in _messages(saved, site):
            if topic not in channels:
                name = full_name(_TYPES[topic])
                definition = typestore("cdr").generate_msgdef(name, ros_version=2)[0]
                schema = writer.register_schema(name, "ros2msg", definition.encode())
                channels[topic] = writer.register_channel(topic, "cdr", schema, _offered(topic in _LATCHED))
            writer.add_message(channels[topic], stamp_ns, raw, stamp_ns)
        writer.finish()


def _messages(run: Run, site: "Site | None") -> Iterator[tuple[str, int, bytes]]:
    world, sensor = "odom" if run.about.mode == "odometry" else "map", run.about.frame or "lidar"
    stamps = (np.rint(run.stamps * 1e6).astype(np.int64) * 1000).tolist()
    found, start = np.flatnonzero(run.found).tolist(), min(stamps)
    placings = dict(zip(found, outgoing.placing(run.poses[found]), strict=True)) if found else {}
    if site is not None:
        cloud, link = outgoing.map_cloud(start, world, site.points())
        yield from [("/tf_static", start, link)] if link else []
        yield "/bitloc/map", start, cloud
    if shown := found[:: len(found) // _PATH_POSES + 1]:
        yield "/bitloc/path", start, outgoing.path(world, [stamps[n] for n in shown], (placings[n] for n in shown))
    states, covariances = [outgoing.text(state) for state in STATES], np.nan_to_num(run.covariances)
    for scan in np.argsort(stamps, kind="stable").tolist():
        stamp = stamps[scan]
        yield "/bitloc/state", stamp, states[run.states[scan]]
        if where := placings.get(scan):
            yield "/tf", stamp, outgoing.transform(stamp, world, sensor, where)
            yield "/bitloc/pose", stamp, outgoing.pose(stamp, world, where, covariances[scan])


def _offered(latched: bool) -> dict[str, str]:
    """Keep-last and reliable, by rmw's numbers as Humble records them, which later releases read too."""
    never = {"sec": 9223372036, "nsec": 854775807}
    profile = {"history": 1, "depth": 1 if latched else 10, "reliability": 1, "durability": 1 if latched else 2}
    times = {name: dict(never) for name in ("deadline", "lifespan", "liveliness_lease_duration")}
    rest = {"liveliness": 1, "avoid_ros_namespace_conventions": False}
    return {"offered_qos_profiles": yaml.safe_dump([profile | times | rest])}
