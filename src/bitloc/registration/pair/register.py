"""Registering two clouds, from raw points to an explained pose."""

import os
from dataclasses import replace
from functools import cache

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_pose
from bitloc.geometry.scan import Scan, as_points
from bitloc.jit import side_by_side
from bitloc.registration.diagnosis import WeakDirection
from bitloc.registration.markings.strip import has_intensity, lone_shift
from bitloc.registration.pair.bounds import Bounds
from bitloc.registration.pair.cloud import Cloud
from bitloc.registration.pair.dictionary import StructureDictionary, describe
from bitloc.registration.pair.fitting import Fit, Pair
from bitloc.registration.pair.markings import by_markings
from bitloc.registration.pair.prior import Prior, checked_covariance
from bitloc.registration.pair.result import Registration, SolverReport
from bitloc.registration.pair.search import search
from bitloc.registration.pair.structure import find_planes, layout
from bitloc.registration.pair.terrain import Terrain
from bitloc.registration.refine import MIN_MATCHES
from bitloc.registration.solver import STOPS
from bitloc.registration.steps import shifted_covariance, step_between

_ALL_WEAK = tuple(WeakDirection(kind, axis, 1.0) for kind in ("translation", "rotation") for axis in np.eye(3))


def register(
    source: Scan | np.ndarray, target: Scan | np.ndarray, guess: np.ndarray | None = None, *,
    guess_covariance: np.ndarray | None = None, bounds: Bounds | None = None,
    dictionary: StructureDictionary | str | os.PathLike[str] | None = None, threads: int = 1,
) -> Registration:  # fmt: skip
    """Find T_target_source: refine a guess that is good to about half a metre or, with none, search for one.

    Directions that the clouds do not fix stay at the guess (or at no motion), within `bounds`, and keep the guess's
    covariance. A weak translation is read from the markings on the walls, if both scans have intensity.
    With a `dictionary` file, scenes are labelled and remembered there; otherwise nothing is kept.
    """
    if not (isinstance(threads, int) and threads >= 1):
        raise BitlocError(f"`threads` must be a whole number of 1 or more, not {threads!r}.")
    if bounds is not None and not isinstance(bounds, Bounds):
        raise BitlocError(f"`bounds` must be a bitloc.Bounds, not a {type(bounds).__name__}.")
    guess = None if guess is None else checked_pose(guess, "The guess", mend=False)
    covariance = None if guess_covariance is None else checked_covariance(guess_covariance)
    known = StructureDictionary(dictionary) if isinstance(dictionary, str | os.PathLike) else dictionary
    moving, fixed = side_by_side(
        lambda: Cloud.source(as_points(source)), lambda: Cloud.target(as_points(target)), threads
    )
    prior = Prior.of(moving, fixed, guess, covariance, bounds)
    for name, cloud in (("source", moving), ("target", fixed)):
        if cloud.cells.finest <= MIN_MATCHES:
            return _failure(prior, f"the {name} has too few valid points, or is too small (lengths are in metres)")

    pair = Pair(moving, fixed, prior.pose if prior.guessed else None)
    planes = cache(lambda: find_planes(fixed))

    def usual_period() -> float | None:
        return known.period(describe(*layout(planes()), None)) if known else None

    first = cache(lambda: pair.fit(prior.pose, prior.pose))
    if prior.guessed and not first().objection:
        fits = [pair.along_posts(first(), prior, usual_period) if prior.is_wide or known else first()]
    else:
        # A guess that led nowhere is only further off than it claimed, and still rules out distant look-alikes.
        wide = replace(prior, stated=True) if prior.guessed else prior
        terrain = Terrain.of(pair, wide)
        if not (fits := terrain.search() if terrain else []):
            fits = search(first(), find_planes(moving), planes(), wide, usual_period) or [first()]
            if terrain and not (fits := terrain.sifted(fits)):
                return _failure(prior, terrain.objection)
    if fits[0].objection:
        return _failure(prior, fits[0].objection)
    if source is not target and has_intensity(source) and has_intensity(target):
        fits = by_markings(source, target, fits, prior)
    result = _success(prior, fits)
    if known:
        return replace(result, scene=known.learn(describe(*layout(planes()), fits[0].period)).label)
    return result


def diagnose(scan: Scan | np.ndarray) -> tuple[WeakDirection, ...]:
    """The directions that one scan could not fix in any registration, in its own frame."""
    return register(scan, scan, np.eye(4)).weak


def _failure(prior: Prior, reason: str) -> Registration:
    covariance = shifted_covariance(prior.covariance, prior.pose[:3, :3] @ prior.T_local_source[:3, 3])
    return Registration(prior.in_clouds(prior.pose), covariance, False, _ALL_WEAK, reason, guessed=prior.guessed)


def _success(prior: Prior, fits: list[Fit]) -> Registration:
    fit = fits[0]
    alignment, weak = fit.alignment, fit.alignment.diagnosis.weak(fit.pose[:3, 3])
    spread, slides = prior.covariance, alignment.slides if weak else np.zeros((0, 6))
    recovered: tuple[WeakDirection, ...] = ()
    if fit.marked is not None and (n := lone_shift(slides)) is not None:
        along = np.zeros((6, 6))
        along[:3, :3] = alignment.diagnosis.held[:3, :3]
        spread = (np.eye(6) - along) @ spread @ (np.eye(6) - along) + fit.marked**2 * along
        weak, slides, recovered = weak[:n] + weak[n + 1 :], np.delete(slides, n, axis=0), (weak[n],)
    covariance = fit.covariance(spread)
    clamped = prior.clamped(fit.pose, slides) if weak else None
    pose = fit.pose if clamped is None else clamped
    others = [*fit.repeats, *(other for rival in fits[1:] for other in (rival.pose, *rival.repeats))]
    if others:
        steps = np.array([step_between(pose, other) for other in others])
        covariance = covariance + steps.T @ steps / 4  # each lies within two deviations
    if fit.repeats:
        axis = step_between(fit.pose, fit.repeats[0])[:3]
        weak += (WeakDirection("translation", axis / np.linalg.norm(axis), 1.0, repeats=True),)
    iterations, stop, jacobi = alignment.solver
    return Registration(
        prior.in_clouds(pose),
        shifted_covariance(covariance, pose[:3, :3] @ prior.T_local_source[:3, 3]),
        converged=True,
        weak=tuple(direction.in_frame(prior.T_target_local) for direction in weak),
        recovered=tuple(direction.in_frame(prior.T_target_local) for direction in recovered),
        candidates=tuple(map(prior.in_clouds, [pose, *others])) if others else (),
        period=fit.period,
        clamped=clamped is not None,
        guessed=prior.guessed,
        overlap=fit.overlap,
        rms=float(np.sqrt(fit.residuals @ fit.residuals / len(fit.residuals))),
        noise=fit.pair.target.noise,
        information=alignment.information,
        solver=SolverReport(
            alignment.rounds, tuple(alignment.costs), iterations, STOPS[stop], "Jacobi" if jacobi else "IC(0)"
        ),
    )
