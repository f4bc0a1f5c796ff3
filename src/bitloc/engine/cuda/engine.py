"""Running a graph on an NVIDIA GPU."""

from collections import Counter
from functools import partial

import numpy as np

from bitloc.engine.cuda import products
from bitloc.engine.cuda.program import CudaProgram
from bitloc.engine.cuda.runtime import Array, Step, Stream
from bitloc.engine.graph import INPUT, BinaryConv, Graph, Threshold


class CudaEngine:
    """Holds a graph on the device. Its results equal `CpuEngine`'s, reals but for rounding. Threads may share one."""

    def __init__(self, graph: Graph):
        self.graph, self.stream, self._shapes = graph, Stream(), graph.shapes()
        self._operations = [op for op in graph.operations if isinstance(op, BinaryConv | Threshold)]
        self._constants = {op.target: self.stream.upload(_constants(op)) for op in self._operations}
        self._program = CudaProgram(graph) if graph.takes == "reals" else None

    def run(self, images: np.ndarray) -> np.ndarray:
        """The graph's result for (batch, columns, channels / 32) uint32 images, or for real ones."""
        target = self.graph.operations[-1].target
        return self._fetch(images, [target], fuse=True)[target]

    def trace(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Every tensor of the graph, by name."""
        return self._fetch(images, list(self._shapes), fuse=False)

    def plan(self, batch: int, stream: Stream, fuse: bool = True) -> tuple[dict[str, Array], list[Step]]:
        """For a graph of bits: tensors on the device, and the steps that queue the work, ready to be recorded.

        With `fuse`, sums that only a threshold reads are never stored.
        """
        readers = Counter(op.source for op in self.graph.operations)
        fused = {
            op.source: op
            for op in self.graph.operations
            if fuse and isinstance(op, Threshold) and readers[op.source] == 1
        }
        tensors = {name: stream.empty(*self._layout(name, batch)) for name in self._shapes if name not in fused}
        steps = [
            self._step(op, fused.get(op.target), tensors, stream) for op in self._operations if op.source not in fused
        ]
        return tensors, steps

    def _step(
        self, operation: BinaryConv | Threshold, then: Threshold | None, tensors: dict[str, Array], stream: Stream
    ) -> Step:
        source, constants = tensors[operation.source], self._constants[operation.target]
        target = _rows(tensors[(then or operation).target])
        if isinstance(operation, Threshold):
            return partial(stream.spread, products.threshold, source.size, _rows(source), *constants, target)
        threads = 32 * -(-len(target) // products.ROWS) * len(constants[0])
        arguments = threads, source, *constants, operation.kernel, operation.stride
        if then is None:
            return partial(stream.spread, products.convolve, *arguments, target)
        return partial(
            stream.spread, products.convolve_and_threshold, *arguments, *self._constants[then.target], target
        )

    def _layout(self, name: str, batch: int) -> tuple[tuple[int, int, int], type]:
        kind, columns, channels = self._shapes[name]
        return (
            ((batch, columns, channels // 32), np.uint32) if kind == "bits" else ((batch, columns, channels), np.int32)
        )

    def _fetch(self, images: np.ndarray, names: list[str], fuse: bool) -> dict[str, np.ndarray]:
        self.graph.check_images(images)
        if self._program:
            return (self._program if fuse else CudaProgram(self.graph, keep_all=True)).run(images)
        if not len(images):
            return {name: np.empty(*self._layout(name, 0)) for name in names}
        tensors, steps = self.plan(len(images), self.stream, fuse)
        images = np.ascontiguousarray(images)
        self.stream.copy(tensors[INPUT], images)
        for step in steps:
            step()
        return {name: self.stream.download(tensors[name]) for name in names}


def _constants(operation: BinaryConv | Threshold) -> tuple[np.ndarray, ...]:
    if isinstance(operation, BinaryConv):
        return products.arrange(operation.weights)
    return operation.thresholds, operation.flips


def _rows(tensor: Array) -> Array:
    return tensor.reshape(tensor.shape[0] * tensor.shape[1], tensor.shape[2])
