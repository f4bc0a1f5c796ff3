"""Putting a whole drive on a site, the parts that the map no longer fits, or never had, included."""

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import invert
from bitloc.jit import thread_map
from bitloc.mapping.chain import Chain
from bitloc.mapping.keyframes import Keyframe
from bitloc.mapping.pose_graph import Edge, optimize
from bitloc.progress import Progress, tracked
from bitloc.site.estimate import State
from bitloc.site.site import Site
from bitloc.tracking.localizer import Localizer
from bitloc.tracking.settings import Settings

_ANCHOR = np.diag(np.square([0.02] * 3 + [np.radians(0.05)] * 3))
_FEWEST_ANCHORS = 3


def place(site: Site, chain: Chain, initial_pose: np.ndarray | None, progress: Progress) -> list[Keyframe]:
    """The keyframes in the map's frame: held to the map wherever that fixes them, and to one another in between."""
    probes, odometry, anchors = chain.every(site.sensor.scale / 5), chain.poses, []
    # The chain already bridges gaps, so the localizer need not coast.
    localizer = Localizer(site, initial_pose, Settings(coasting_limit=0.3))
    scans = thread_map(Keyframe.raw, [chain.keyframes[n] for n in probes], 1)
    for n, scan in zip(probes.tolist(), tracked(scans, len(probes), "Localizing the drive", progress), strict=True):
        estimate = localizer.update(scan, odometry[n])
        if estimate.state is State.TRACKING and estimate.T_map_sensor is not None and estimate.covariance is not None:
            anchors.append(Edge(0, n + 1, estimate.T_map_sensor, estimate.covariance + _ANCHOR, True))
    if len(anchors) < _FEWEST_ANCHORS:
        remedy = (
            "Give a drive that starts or ends in its mapped part" if site.finder.proposer else "Give its initial pose"
        )
        raise BitlocError(f"The drive could not be found in the site, which is unchanged. {remedy}.")
    groups, start = chain.joined(), odometry.copy()
    anchored = groups[[anchor.second - 1 for anchor in anchors]]
    for group in np.unique(anchored):
        middle = anchors[np.flatnonzero(anchored == group)[(anchored == group).sum() // 2]]
        start[groups == group] = middle.T_first_second @ invert(odometry[middle.second - 1]) @ odometry[groups == group]
    steps = [edge._replace(first=edge.first + 1, second=edge.second + 1) for edge in chain.edges]
    poses, borne_out = optimize(np.vstack([np.eye(4)[None], start]), [*anchors, *steps])
    if borne_out[: len(anchors)].mean() < 0.8:
        raise BitlocError(
            "The drive's own motion contradicts where it was found in the site, which is unchanged. "
            "Give its poses, or a drive without gaps."
        )
    return chain.moved_to(poses[1:]).only(np.isin(groups, anchored), "the site")[1]
