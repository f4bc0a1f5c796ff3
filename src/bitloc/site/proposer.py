"""The packed network, with what goes in and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.graph import Graph
from bitloc.geometry.polar import PolarGrid
from bitloc.site.places import GROUP, Places, no_poses
from bitloc.site.sensor import View

if TYPE_CHECKING:
    from bitloc.site.cuda_proposals import CudaProposals

_CPU_BATCH = 8  # the sums of more would fall out of the cache


@dataclass(frozen=True, eq=False)
class Proposer:
    grid: PolarGrid
    graph: Graph
    temperature: float
    """Turns the network's integer sums into logits."""
    places: Places
    threads: int = 1
    device: str = "cpu"

    @cached_property
    def engine(self) -> CpuEngine:
        return CpuEngine(self.graph, threads=self.threads)

    @cached_property
    def _gpu(self) -> "CudaProposals":
        from bitloc.site.cuda_proposals import CudaProposals

        return CudaProposals(self.graph, self.grid, self.places, self.temperature)

    @cached_property
    def _outputs_a_place(self) -> int:
        return self.graph.shapes()[self.graph.operations[-1].target][2] // len(self.places.positions)

    def sums(self, view: View, groups: np.ndarray | None = None) -> np.ndarray:
        """(headings, places) of all places or of some groups, from the CPU: on a GPU they never leave the device."""
        spans = None if groups is None else (groups[:, None] * self._outputs_a_place + np.arange(self._outputs_a_place))
        image = self.grid.image(view.points, view.height)[None]
        return self._by_heading(self.engine.run(image, None if spans is None else spans.ravel())[0])

    def propose(self, view: View, count: int, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Poses T_local_level among the allowed places, and their probabilities, best first."""
        if self.device == "cpu" and allowed is None:
            poses, scores = self.places.decode(self.sums(view), self.temperature, count)
        elif self.device == "cpu" and allowed is not None:
            groups = np.flatnonzero(np.logical_or.reduceat(allowed, np.arange(0, len(allowed), GROUP)))
            numbers = (groups[:, None] * GROUP + np.arange(GROUP)).ravel()
            numbers = numbers[numbers < len(allowed)]
            poses, scores = self.places.decode(
                self.sums(view, groups), self.temperature, count, allowed[numbers], numbers
            )
        else:
            poses, scores = self._gpu.one(view, count, allowed)
        order = np.argsort(-scores, kind="stable")
        return poses[order], scores[order]

    def propose_views(self, views: Sequence[View], count: int) -> tuple[np.ndarray, np.ndarray]:
        """(B, count, 4, 4) poses and (B, count) probabilities, best first. NaN fills the rest where there are fewer."""
        if self.device != "cpu":
            return _best_first(*self._gpu.many(views, count))
        images = np.array([self.grid.image(view.points, view.height) for view in views], np.uint32)
        return self.propose_images(images, count) if len(views) else no_poses(0, count)

    def propose_images(self, images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The same for (B, columns, BANDS) images, as `grid.image` makes them."""
        self.graph.check_images(images)
        if self.device != "cpu":
            return _best_first(*self._gpu.many(images, count))
        poses, scores = no_poses(len(images), count)
        for first in range(0, len(images), _CPU_BATCH):
            for n, sums in enumerate(self.engine.run(images[first : first + _CPU_BATCH]), first):
                found, masses = self.places.decode(self._by_heading(sums), self.temperature, count)
                poses[n, : len(found)], scores[n, : len(found)] = found, masses
        return _best_first(poses, scores)

    def _by_heading(self, sums: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(sums if len(sums) > 1 else sums.reshape(-1, self._outputs_a_place).T)


def _best_first(poses: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    poses[np.isnan(scores)] = np.nan
    order = np.arange(len(scores))[:, None], np.argsort(-scores, kind="stable")
    return poses[order], scores[order]
