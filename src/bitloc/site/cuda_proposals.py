"""Proposing on a GPU. Everything from the points to the best places is one CUDA graph."""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from bitloc.engine.cuda.engine import CudaEngine
from bitloc.engine.cuda.projection import POINTS_A_THREAD, project
from bitloc.engine.cuda.runtime import Array, Step, Stream
from bitloc.engine.graph import INPUT, Graph
from bitloc.geometry.polar import PolarGrid
from bitloc.site.cuda_decoding import cluster_each, rank, select
from bitloc.site.places import Places, no_poses
from bitloc.site.sensor import VIEW_POINTS, View

_BATCHES = (32, 1024)  # a recording has one size, so a batch takes the smallest that holds it
_SUM_BYTES = 1 << 29  # at most, in a batch
_RECORDINGS = 8


class CudaProposals:
    """Threads may share one; they take turns."""

    def __init__(self, graph: Graph, grid: PolarGrid, places: Places, temperature: float):
        _, rows, outputs = graph.shapes()[graph.operations[-1].target]
        self._batches = [max(2, min(batch, _SUM_BYTES // (4 * rows * outputs))) for batch in _BATCHES]
        self._recording = lru_cache(_RECORDINGS)(partial(_Recording, CudaEngine(graph), grid, places, temperature))
        self._places, self._temperature, self._lock = places, temperature, threading.Lock()

    def one(self, view: View, count: int, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """As `Places.decode` returns them."""
        with self._lock:
            recording = self._recording(1, count, True)
            recording.run([view], allowed)
            pool = recording.pools[0, : recording.sizes[0]]
            return self._places.gather(recording.pool_sums[0], np.arange(len(pool)), pool, self._temperature, count)

    def many(self, inputs: Sequence[View] | np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """(B, count, 4, 4) poses and (B, count) scores for views or images. A missing one has the score NaN."""
        poses, scores = no_poses(len(inputs), count)
        for first in range(0, len(inputs), self._batches[-1]):
            part = inputs[first : first + self._batches[-1]]
            batch, done = next(batch for batch in self._batches if batch >= len(part)), slice(first, first + len(part))
            with self._lock:
                recording = self._recording(batch, count, not isinstance(part, np.ndarray))
                recording.run(part, None)
                poses[done], scores[done] = recording.poses[: len(part)], recording.scores[: len(part)]
        return poses, scores


class _Recording:
    """The buffers and the CUDA graph for one size of batch.

    A batch is clustered on the device. One image is not: that work is serial, and the CPU does it sooner.
    """

    def __init__(
        self, engine: CudaEngine, grid: PolarGrid, places: Places, temperature: float, batch: int, count: int,
        from_views: bool,
    ):  # fmt: skip
        self._stream, self._batch = Stream(), batch
        tensors, network = engine.plan(batch, self._stream)
        steps = self._projecting(grid, tensors[INPUT]) if from_views else self._copying(tensors[INPUT])
        steps += network
        sums, bound = tensors[engine.graph.operations[-1].target], engine.graph.largest_sum()
        steps += self._decoding(sums, bound, places, temperature, count)
        self._replay = self._stream.record(steps)

    def run(self, inputs: Sequence[View] | np.ndarray, allowed: np.ndarray | None) -> None:
        """Slots that the inputs do not fill keep what they held, and their results mean nothing."""
        if isinstance(inputs, np.ndarray):
            self._images[: len(inputs)] = inputs
        else:
            for n, view in enumerate(inputs):
                self._points[n, : len(view.points)] = view.points
                self._counts[n], self._heights[n] = len(view.points), view.height
        self._allowed[:] = True if allowed is None else allowed
        self._replay()

    def _copying(self, images: Array) -> list[Step]:
        self._images = self._stream.shared(images.shape, np.uint32).host
        return [partial(self._stream.copy, images, self._images)]

    def _projecting(self, grid: PolarGrid, images: Array) -> list[Step]:
        stream, batch = self._stream, self._batch
        points = stream.shared((batch, VIEW_POINTS, 3), np.float32)
        counts, heights = stream.shared((batch,), np.int32), stream.shared((batch,), np.float64)
        self._points, self._counts, self._heights = points.host, counts.host, heights.host
        arguments = points.device, counts.device, heights.device, stream.upload(grid.tables), grid.sector[0], images
        return [partial(stream.launch, project, batch, VIEW_POINTS // POINTS_A_THREAD, *arguments)]

    def _decoding(self, sums: Array, bound: int, places: Places, temperature: float, count: int) -> list[Step]:
        stream, batch, total, size = self._stream, self._batch, len(places.positions), places.pool_size(count)
        headings = sums.size // (batch * total)
        layouts = ((batch, size), np.int64), ((batch,), np.int32), ((batch, headings, size), np.int32)
        if batch == 1:
            shared = [stream.shared(*layout) for layout in layouts]
            self.pools, self.sizes, self.pool_sums = (array.host for array in shared)
            pools, sizes, pool_sums = (array.device for array in shared)
        else:
            pools, sizes, pool_sums = (stream.empty(*layout) for layout in layouts)
        allowed = stream.shared((total,), np.bool_)
        self._allowed = allowed.host
        keys, chosen = stream.empty((batch, total), np.int64), stream.empty((batch, size), np.int64)
        steps: list[Step] = [
            partial(stream.spread, rank, keys.size, sums, headings, bound, allowed.device, keys),
            partial(stream.launch, select, batch, 512, sums, bound, keys, chosen, pools, sizes, pool_sums),
        ]
        if batch == 1:
            return steps
        self.poses, self.scores = (
            stream.shared((batch, count, 4, 4), np.float64).host,
            stream.shared((batch, count), np.float64).host,
        )
        slots, positions, ups, taken, poses, scores = stream.upload(
            (np.arange(size), places.positions, places.ups, np.zeros((batch, size), bool), self.poses, self.scores)
        )
        arguments = pool_sums, slots, pools, sizes, positions, ups, places.spacing, temperature, taken, poses, scores
        return [
            *steps,
            partial(stream.launch, cluster_each, batch, 1, *arguments),
            partial(stream.copy, self.poses, poses),
            partial(stream.copy, self.scores, scores),
        ]
