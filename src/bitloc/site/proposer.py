"""The packed network, with what goes in and what comes out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.graph import Graph
from bitloc.geometry.polar import PolarGrid
from bitloc.site.places import Places
from bitloc.site.sensor import View


@dataclass(frozen=True, eq=False)
class Proposer:
    grid: PolarGrid
    graph: Graph
    temperature: float
    """Turns the network's integer sums into logits."""
    places: Places
    threads: int = 1

    @cached_property
    def engine(self) -> CpuEngine:
        return CpuEngine(self.graph, threads=self.threads)

    def sums(self, view: View) -> np.ndarray:
        """(headings, places)."""
        sums = self.engine.run(self.grid.image(view.points, view.height)[None])[0]
        return np.ascontiguousarray(sums if len(sums) > 1 else sums.reshape(len(self.places.positions), -1).T)

    def propose(self, view: View, count: int, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Poses T_local_level among the allowed places, and their probabilities, best first."""
        poses, scores = self.places.decode(self.sums(view), self.temperature, count, allowed)
        order = np.argsort(-scores, kind="stable")
        return poses[order], scores[order]
