"""Searching by the shape of the ground, for two clouds that have little else."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.registration.equations import RESIDUAL
from bitloc.registration.pair.fitting import DISAGREE, Fit, Pair
from bitloc.registration.pair.prior import Prior
from bitloc.registration.steps import apart
from bitloc.registration.terrain import search
from bitloc.registration.terrain.ground import Ground
from bitloc.registration.terrain.matching import ReliefProblem

_SWEEP_M = 22.0
_WITNESSES, _MOST_CONFLICT = 600, 0.04


@dataclass(frozen=True, eq=False)
class _GroundFit(Fit):
    """Its matches are to the two reliefs. Between a scan's rings, planes cannot be fitted."""

    @cached_property
    def residuals(self) -> np.ndarray:
        residuals = self.alignment.matches[RESIDUAL]
        return residuals[abs(residuals) < self.pair.tolerance]

    @property
    def overlap(self) -> float:
        return len(self.residuals) / self.alignment.matches.shape[1]

    @cached_property
    def objection(self) -> str:
        return ""

    def covariance(self, prior: np.ndarray) -> np.ndarray:
        return self.alignment.covariance(prior, doubt=search.DOUBT)


class Terrain:
    def __init__(self, pair: Pair, prior: Prior, source: Ground, target: Ground):
        self._pair, self._prior, self._source, self._target = pair, prior, source, target
        self._problem = ReliefProblem(source, target.relief, np.zeros(len(source.points) + len(target.points)), target)
        self.bare, self.objection = source.bare and target.bare, ""

    @classmethod
    def of(cls, pair: Pair, prior: Prior) -> "Terrain | None":
        """None unless both clouds are open ground that rolls."""
        source = Ground.of(pair.source.centroids)
        target = source and Ground.of(pair.target.centroids)
        return cls(pair, prior, source, target) if source and target else None

    def search(self) -> list[Fit]:
        """Landmarks reach any distance. The sweep, around the prior, also shows up look-alikes that have none."""
        source, target, pair = self._source, self._target, self._pair
        spots = search.lattice((target.T_level_cloud @ self._prior.pose)[:3, 3], _SWEEP_M)
        starts = np.vstack([target.landmarks.starts(source.landmarks), search.sweep(source, target.relief, spots)])
        alignment, self.objection = search.find(self._problem, starts, self._prior.allows)
        if alignment is None:
            return []
        if pair.conflict(alignment.pose, _WITNESSES) > _MOST_CONFLICT:
            self.objection = DISAGREE
            return []
        if not self.bare:  # whatever stands on the ground fixes a pose more finely than slopes do
            fit = pair.fit(alignment.pose, alignment.pose)
            if not (fit.objection or len(fit.alignment.slides) or apart(fit.pose, alignment.pose, 0.5, 2.0)):
                return [fit]
        return [_GroundFit(pair, alignment)]

    def sifted(self, fits: list[Fit]) -> list[Fit]:
        """Of another search's fits. Bare ground that this one could not place fixes no pose, whatever planes say."""
        if not self.bare:
            return fits
        return [fit for fit in fits if len(fit.alignment.slides) and search.placing(self._problem, fit.pose).fits]
