"""Learning how well right and wrong poses fit on this site."""

from dataclasses import replace

import numpy as np

from bitloc.geometry.poses import pose_difference
from bitloc.geometry.voxels import cell_numbers
from bitloc.jit import thread_map
from bitloc.mapping.surfaces import PosedView
from bitloc.mapping.views import Renderer
from bitloc.progress import Progress, tracked
from bitloc.registration.equations import DISTANCE, RESIDUAL, TILT
from bitloc.registration.icp import FLAT_TILT
from bitloc.registration.surface_map import SurfaceMap
from bitloc.registration.terrain.ground import Ground
from bitloc.site.calibration import Calibration
from bitloc.site.candidates import DISTINCT_DEG, DISTINCT_M, Matcher
from bitloc.site.finder import THOROUGH, Finder
from bitloc.site.region import EVERYWHERE, Region
from bitloc.site.sample import Sample
from bitloc.site.sensor import SensorProfile

_FIRST_TOLERANCE_M = 0.08
_HINT_M = 20.0


def measure_fit(surfaces: SurfaceMap, sensor: SensorProfile, held_out: list[PosedView]) -> Calibration:
    """The tolerance and the usual fit, from views that are not in the map; no look-alikes yet."""
    held_out = held_out[:: max(1, len(held_out) // 100)]
    grounds = [Ground.of(posed.view.points) for posed in held_out[:: len(held_out) // 9 + 1]]
    bare = 2 * sum(bool(ground and ground.bare) for ground in grounds) > len(grounds)
    matchers = [Matcher(surfaces, _FIRST_TOLERANCE_M, Sample(posed.view, sensor.scale, bare)) for posed in held_out]
    aligned = [m.register(posed.T_local_level[None], 1)[0] for m, posed in zip(matchers, held_out, strict=True)]
    matches = np.hstack([m.matches(c.pose, c.motion) for m, c in zip(matchers, aligned, strict=True)])
    residuals = abs(matches[RESIDUAL, (matches[TILT] < FLAT_TILT) & (matches[DISTANCE] < surfaces.fine.voxel)])
    tolerance = float(np.clip(3.5 * np.median(residuals), 0.06, 0.2)) if len(residuals) else _FIRST_TOLERANCE_M
    matchers = [replace(matcher, tolerance=tolerance) for matcher in matchers]
    scored = [matcher.score(c.pose, c.motion) for matcher, c in zip(matchers, aligned, strict=True)]
    fit = float(np.median([candidate.fit for candidate in scored]))
    conflict = float(np.percentile([m.conflict(c) for m, c in zip(matchers, scored, strict=True)], 70))
    return Calibration(
        tolerance, fit, conflict, np.empty((0, 4, 4)), np.empty((0, 4, 4)), np.empty(0), np.empty(0), bare
    )


def hinted(finder: Finder, position: np.ndarray) -> Region:
    """Where a build searches for a view: everywhere or, with no network, as far as a GNSS fix might leave open."""
    return EVERYWHERE if finder.proposer else Region(position, np.eye(3)[:2], _HINT_M, trusted=False)


def spread_out(views: list[PosedView], finder: Finder) -> list[PosedView]:
    """Enough of a drive's views to stand for all of it. A map-only site is searched near a hint, so needs fewer."""
    chosen, step = views[:1], finder.places.spacing * (0.45 if finder.proposer else 2.0)
    for posed in views[1:]:
        distance, angle = pose_difference(chosen[-1].T_local_level, posed.T_local_level)
        if distance > step or (angle > (10 if finder.proposer else 25) and not finder.sensor.all_round):
            chosen.append(posed)
    return chosen


def spread_over(renderer: Renderer, finder: Finder) -> list[PosedView]:
    """Rendered views to stand for a bare map."""
    places, looks = finder.places, 1 if finder.sensor.all_round else 3
    pitch = places.spacing * (2 if finder.proposer else 6)
    chosen = np.unique(cell_numbers(places.positions * (1, 1, pitch / 2), pitch), return_index=True)[1].repeat(looks)
    return list(thread_map(lambda n: renderer.view(chosen[n], np.random.default_rng([3, n])), range(len(chosen))))


def find_look_alikes(finder: Finder, chosen: list[PosedView], progress: Progress) -> Calibration:
    """For each view, the best fit that a thorough search finds anywhere but at the truth."""

    def best_impostor(posed: PosedView) -> tuple[np.ndarray, float, float]:
        matcher, truth = finder.matcher(posed.view), posed.T_local_level
        hypotheses = finder.proposals(posed.view, THOROUGH.hypotheses, hinted(finder, truth[:3, 3]))
        seeds = matcher.seeds(hypotheses, THOROUGH.at_any_heading, THOROUGH.seeds)
        poses = matcher.approach(seeds, THOROUGH.approached + 1)
        distance, angle = pose_difference(poses, truth)
        candidates = matcher.register(poses[(distance > DISTINCT_M) | (angle > DISTINCT_DEG)], THOROUGH.scored)
        pose, fit = max(
            ((c.pose, c.fit) for c in candidates if c.differs_from(truth)),
            key=lambda pair: pair[1],
            default=(truth, 0.0),
        )
        return pose, fit, matcher.sample.weights.sum()

    impostors, fits, footprints = zip(
        *tracked(thread_map(best_impostor, chosen), len(chosen), "Finding look-alikes", progress), strict=True
    )
    poses = np.array([posed.T_local_level for posed in chosen])
    return replace(
        finder.calibration,
        poses=poses,
        impostors=np.array(impostors),
        impostor_fits=np.array(fits),
        footprints=np.array(footprints),
    )
