"""Updating a site by a drive."""

from pathlib import Path

import numpy as np

from bitloc.errors import BitlocError
from bitloc.io.drives import as_drive
from bitloc.io.poses import drive_poses
from bitloc.mapping.build import check_training, require_training
from bitloc.mapping.chain import Aids, follow
from bitloc.mapping.folding import Update, fold_in
from bitloc.mapping.from_drives import checked_keyframes
from bitloc.mapping.loops import close_loops
from bitloc.mapping.placing import place
from bitloc.mapping.sources import File, Poses, Source
from bitloc.mapping.survey import Survey, survey
from bitloc.progress import Progress, silent
from bitloc.report.reports import add_site_report
from bitloc.site import storage
from bitloc.site.diffusion_proposer import DiffusionProposer
from bitloc.site.site import Site
from bitloc.tracking.settings import Settings


def update(
    site: File, drive: Source, poses: Poses | None = None, *, initial_pose: np.ndarray | None = None,
    odometry: Poses | None = None, imu: File | None = None, settings: Settings | None = None, steps: int | None = None,
    seed: int = 0, progress: Progress = silent,
) -> Update:  # fmt: skip
    """Bring the site in that folder up to date with a drive. It stays whole and readable until the new one replaces it.

    The drive is localized, unless its T_map_sensor `poses` are given. `initial_pose` is as a `Localizer` takes it.
    """
    check_training(steps, seed)
    if poses is not None and any(given is not None for given in (initial_pose, odometry, imu)):
        raise BitlocError("With poses, an initial pose, odometry and an IMU serve no purpose. Leave them out.")
    folder, drive = Path(site), as_drive(drive)
    storage.require_site(folder)
    with storage.reserved(folder):
        old = Site.load(folder)
        if isinstance(old.finder.proposer, DiffusionProposer):
            raise BitlocError(
                "A published network cannot relearn one part of a site. Build the site anew from all its drives."
            )
        if old.finder.proposer:
            require_training()
        if poses is None:
            chain = follow(drive, Aids(odometry, imu, settings), progress)
            findings = survey(chain.keyframes)
            chain = close_loops(chain, findings.sensor, progress)
            keyframes = place(_for_sensor(old, findings), chain, initial_pose, progress)
        else:
            keyframes = checked_keyframes([drive], [drive_poses(drive, poses)])
            findings = survey(keyframes)
        result = fold_in(old, _for_sensor(old, findings).finder, keyframes, findings, steps, seed, progress)
        result.site.save(folder)
        add_site_report(result.site, folder)
    return result


def _for_sensor(site: Site, findings: Survey) -> Site:
    if findings.sensor.all_round != site.sensor.all_round:
        raise BitlocError(
            f"The site is for a sensor {site.sensor.azimuth_deg:.0f} deg wide, and the drive's is "
            f"{findings.sensor.azimuth_deg:.0f} deg. Update it with the same kind, or build a new site."
        )
    return site.upright_at(np.array(findings.sensor.up))
