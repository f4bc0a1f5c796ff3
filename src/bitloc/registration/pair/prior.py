"""What is known of the pose before looking at the clouds."""

from dataclasses import dataclass

import numpy as np

from bitloc.errors import BitlocError
from bitloc.geometry.poses import checked_matrix, invert
from bitloc.registration.pair.bounds import Bounds
from bitloc.registration.pair.cloud import Cloud
from bitloc.registration.pair.patches import MATCH_M
from bitloc.registration.steps import moved, screw_step, shifted_covariance, step_between

_NO_IDEA = np.diag([10.0**2] * 3 + [1.0] * 3)
_ROUGH_IDEA = np.diag([2.0**2] * 3 + [0.35**2] * 3)
_SLACK = np.array([0.1] * 3 + [0.02] * 3)  # a rough pose this far outside the bounds may yet be refined into them


@dataclass(frozen=True, eq=False)
class Prior:
    """Its poses are between the clouds' local frames."""

    pose: np.ndarray
    covariance: np.ndarray
    bounds: Bounds | None
    guessed: bool
    stated: bool
    """Whether poses beyond the covariance are ruled out."""
    T_target_local: np.ndarray
    T_local_source: np.ndarray

    @classmethod
    def of(
        cls, source: Cloud, target: Cloud,
        guess: np.ndarray | None, covariance: np.ndarray | None, bounds: Bounds | None,
    ) -> "Prior":  # fmt: skip
        pose = np.eye(4) if guess is None else guess.copy()
        pose[:3, 3] += pose[:3, :3] @ source.centre - target.centre
        left, _, right = np.linalg.svd(pose[:3, :3])  # about the clouds, not about an origin that may be far off
        pose[:3, :3] = left @ right
        if covariance is None:
            spread = _NO_IDEA if guess is None else _ROUGH_IDEA
        else:
            spread = shifted_covariance(covariance, pose[:3, :3] @ source.centre)
        spread = bounds.narrowed(spread) if bounds else spread
        frames = target.T_cloud_local, invert(source.T_cloud_local)
        return cls(pose, spread, bounds, guess is not None, covariance is not None, *frames)

    @property
    def is_wide(self) -> bool:
        """Whether the truth may lie beyond the reach of matching. A bare guess is taken to be within it."""
        if self.guessed and not self.stated and not self.bounds:
            return False
        return 9 * np.linalg.eigvalsh(self.covariance[:3, :3])[-1] > MATCH_M**2

    def in_clouds(self, pose: np.ndarray) -> np.ndarray:
        """T_target_source."""
        return self.T_target_local @ pose @ self.T_local_source

    def allows(self, pose: np.ndarray, slides: np.ndarray | None = None) -> bool:
        """Within the bounds, after any slide, and within three deviations of a guess that has some."""
        clamped = None if slides is None else self.clamped(pose, slides)
        if (abs(self._excess(pose if clamped is None else clamped)) > _SLACK).any():
            return False
        step = step_between(self.pose, pose)
        for at in (slice(3), slice(3, 6)) if self.stated else ():
            size = np.linalg.norm(step[at]) + 1e-9
            if size > 3 * np.sqrt(step[at] @ self.covariance[at, at] @ step[at]) / size + _SLACK[at][0]:
                return False
        return True

    def clamped(self, pose: np.ndarray, slides: np.ndarray) -> np.ndarray | None:
        """The pose slid into the bounds along the weak twists, or None if that moves nothing."""
        if not self.bounds or not len(slides):
            return None
        start, slides = pose, slides / np.linalg.norm(slides, axis=1, keepdims=True)
        outside = np.zeros(6, bool)
        for _ in range(8):
            excess, here = self._excess(pose), self._motion(pose)
            outside |= abs(excess) > 1e-9
            if not outside.any():
                break
            rates = np.array([self._motion(moved(pose, 1e-5 * slide)) - here for slide in slides])[:, outside] / 1e-5
            left, sizes, right = np.linalg.svd(rates.T, full_matrices=False)
            # A slide that barely touches a component must not be sent far off to mend it.
            amounts = right.T @ np.where(sizes > 0.1, left.T @ excess[outside] / sizes.clip(0.1), 0.0)
            pose = moved(pose, screw_step(-amounts @ slides))
        return pose if abs(step_between(start, pose)).max() > 1e-4 else None

    def _motion(self, pose: np.ndarray) -> np.ndarray:
        return step_between(np.eye(4), self.in_clouds(pose))

    def _excess(self, pose: np.ndarray) -> np.ndarray:
        return self.bounds.excess(self._motion(pose)) if self.bounds else np.zeros(6)


def checked_covariance(covariance: np.ndarray) -> np.ndarray:
    matrix = checked_matrix(covariance, 6, "The guess's covariance")
    size = abs(matrix).max()
    if abs(matrix - matrix.T).max() > 1e-6 * size or np.linalg.eigvalsh(matrix)[0] < -1e-6 * size:
        raise BitlocError("The guess's covariance must be symmetric, with no negative variance.")
    return matrix
