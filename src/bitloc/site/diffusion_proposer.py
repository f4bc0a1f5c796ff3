"""A published network as a site's proposer. Its hypotheses are diffusion samples."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bitloc.engine.diffusion import FRAMES, WINDOW_STRIDE, DiffusionModel, fixed_noise
from bitloc.geometry.range_image import CHANNELS, PoseCode, RangeGrid
from bitloc.site.places import Places, no_poses
from bitloc.site.sensor import View
from bitloc.site.verdict import MIN_POINTS

if TYPE_CHECKING:
    from bitloc.site.cuda_windows import CudaWindows

_SAMPLES = 4  # for a search, which looks around them anyway
_PLACES_A_HYPOTHESIS = 16
_LEAST_WIDTH_M = 1.0


class RecentViews:
    """One sensor's last few."""

    def __init__(self) -> None:
        self._views: deque[View] = deque(maxlen=WINDOW_STRIDE * (FRAMES - 1))

    def window(self, view: View) -> View:
        """The next view, with its earlier frames once there are enough."""
        earlier = tuple(self._views)[::WINDOW_STRIDE] if len(self._views) == self._views.maxlen else ()
        self._views.append(view)
        return replace(view, earlier=earlier)


@dataclass(frozen=True, eq=False)
class DiffusionProposer:
    grid: RangeGrid
    code: PoseCode
    model: DiffusionModel
    places: Places
    device: str = "cpu"

    def __post_init__(self) -> None:
        if (self.model.encoder.columns, self.model.encoder.channels) != (self.grid.pixels, CHANNELS):
            raise ValueError("its network and its image differ in size")

    @cached_property
    def _gpu(self) -> "CudaWindows":
        from bitloc.site.cuda_windows import CudaWindows

        return CudaWindows(self.grid, self.model)

    def propose(self, view: View, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Poses T_local_level, and scores that sum to one. The sample that most others agree with comes first."""
        poses, scores = self.propose_views([view], count)
        return poses[0], scores[0]

    def propose_views(self, views: Sequence[View], count: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for each view: (B, count, 4, 4) and (B, count)."""
        poses, scores = no_poses(len(views), count)
        for n, samples in enumerate(self.code.decode(self._sample(views, count)) if len(views) else ()):
            gaps = np.linalg.norm(samples[:, None, :3, 3] - samples[:, :3, 3], axis=2)
            support = np.exp(-np.square(gaps / max(np.median(gaps), _LEAST_WIDTH_M))).sum(axis=1)
            order = np.argsort(-support, kind="stable")
            poses[n], scores[n] = samples[order], support[order] / support.sum()
        return poses, scores

    def likely_places(self, view: View, among: np.ndarray, hypotheses: int) -> np.ndarray:
        """Those nearest to a sample. A sample's own height, tilt and heading are too rough to register from."""
        if "samples" not in view.notes:
            view.notes["samples"] = self.propose(view, _SAMPLES)[0][:, :3, 3]
        distances = np.square(self.places.positions[among, None] - view.notes["samples"]).sum(axis=2).min(axis=1)
        return among[np.argsort(distances)[: _PLACES_A_HYPOTHESIS * hypotheses]]

    def _sample(self, views: Sequence[View], count: int) -> np.ndarray:
        """(B, count, POSE_SIZE)."""
        windows = [_window(view) for view in views]
        if self.device != "cpu":
            alone = not any(view.earlier for view in views)
            return self._gpu.sample([[view] for view in views] if alone else windows, count)
        features = (np.array([[self._feature(each) for each in window]]) for window in windows)
        return np.array([self.model.sample(each, fixed_noise(count))[:, -1] for each in features])

    def _feature(self, view: View) -> np.ndarray:
        if "feature" not in view.notes:
            view.notes["feature"] = self.model.encode(self.grid.project(view.points.T)[0])
        return view.notes["feature"]


def _window(view: View) -> list[View]:
    """The view itself stands in for earlier frames that are missing or empty."""
    earlier = [each if len(each.points) >= MIN_POINTS else view for each in view.earlier] or [view] * (FRAMES - 1)
    return [*earlier, view]
