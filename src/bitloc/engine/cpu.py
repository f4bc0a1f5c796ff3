"""Running a graph on the CPU."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from bitloc.engine.forms import SPAN, aligned_empty, supported_forms
from bitloc.engine.graph import INPUT, BinaryConv, Graph, Threshold
from bitloc.engine.program import Program
from bitloc.engine.tiles import convolution_kernel, threshold
from bitloc.errors import BitlocError
from bitloc.jit import spare_threads

_WORDS_WORTH_A_THREAD = 4_000_000  # waking one takes about as long as counting this many


class CpuEngine:
    """Holds no state between runs, so any number of threads may share one."""

    def __init__(self, graph: Graph, form: str | None = None, threads: int = 1):
        """`form` is "avx512", "avx2" or "portable"; by default the fastest that this processor runs."""
        forms = {supported.name: supported for supported in supported_forms()}
        if form is not None and form not in forms:
            raise BitlocError(f"This processor cannot run the form {form!r}. Choose from {', '.join(forms)}.")
        if threads < 1:
            raise BitlocError(f"The engine needs at least one thread, not {threads}.")
        self.graph, self.form, self.threads = graph, forms[form or next(iter(forms))], threads
        self._shapes = graph.shapes()
        self._program = Program(graph, self.form) if graph.takes == "reals" else None
        self._steps = [
            (op.source, op.target, self._prepare(op))
            for op in graph.operations
            if isinstance(op, BinaryConv | Threshold)
        ]

    def run(self, images: np.ndarray, spans: np.ndarray | None = None) -> np.ndarray:
        """The graph's result for (batch, columns, channels / 32) uint32 images, or for real ones.

        With the rising numbers of `spans`, a final convolution works out only those runs of SPAN outputs.
        """
        if self._program:
            self.graph.check_images(images)
            return self._program.run(images).popitem()[1]
        source, target, last = self._steps[-1]
        tensor = self._run(images, self._steps[:-1])[source]
        if spans is None:
            return self._trim(target, last(tensor))
        _, columns, channels = self._shapes[target]
        spans = spans[spans * SPAN < channels]
        return last(tensor, spans)[:, :columns, : np.minimum(channels - spans * SPAN, SPAN).sum()]

    def trace(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Every tensor of the graph, by name."""
        if self._program:
            self.graph.check_images(images)
            return Program(self.graph, self.form, keep_all=True).run(images)
        return {name: self._trim(name, tensor) for name, tensor in self._run(images, self._steps).items()}

    def _run(self, images: np.ndarray, steps: list) -> dict[str, np.ndarray]:
        self.graph.check_images(images)
        tensors = {INPUT: np.ascontiguousarray(images)}
        for source, target, step in steps:
            tensors[target] = step(tensors[source])
        return tensors

    def _trim(self, name: str, tensor: np.ndarray) -> np.ndarray:
        _, columns, channels = self._shapes[name]
        return tensor[:, :columns, :channels]

    def _prepare(self, operation: BinaryConv | Threshold) -> Callable[..., np.ndarray]:
        _, columns, channels = self._shapes[operation.target]
        if isinstance(operation, BinaryConv):
            return self._prepare_convolution(operation, columns, channels)
        thresholds, flips = operation.thresholds.copy(), operation.flips.copy()

        def compare(sums: np.ndarray) -> np.ndarray:
            bits = np.empty((len(sums), columns, channels // 32), np.uint32)
            threshold(sums, thresholds, flips, bits)
            return bits

        return compare

    def _prepare_convolution(self, operation: BinaryConv, columns: int, channels: int) -> Callable[..., np.ndarray]:
        form, convolve, threads = self.form, convolution_kernel(self.form), self.threads
        size, stride, words = operation.kernel, operation.stride, operation.weights.shape[1]
        padded = np.pad(operation.weights, ((0, -channels % SPAN), (0, 0)))
        arranged = form.arrange(padded.reshape(-1, form.block, words)).reshape(len(padded) // SPAN, -1)
        every = _aligned(arranged, np.arange(len(arranged)))
        by_span = every.reshape(arranged.shape)

        def run(bits: np.ndarray, spans: np.ndarray | None = None) -> np.ndarray:
            weights, outputs = (
                (every, SPAN * len(by_span)) if spans is None else (_aligned(by_span, spans), SPAN * len(spans))
            )
            sums, blocks = (
                np.empty((len(bits), columns + -columns % form.rows, outputs), np.int32),
                outputs // form.block,
            )
            shares = min(threads, sums.size * words // _WORDS_WORTH_A_THREAD)
            if shares < 2:
                convolve(bits, weights, size, stride, sums, 0, blocks)
                return sums
            if len(bits) >= 4 * shares or blocks < shares:
                jobs = [(bits[a:b], weights, size, stride, sums[a:b], 0, blocks) for a, b in _split(len(bits), shares)]
            else:
                jobs = [(bits, weights, size, stride, sums, a, b) for a, b in _split(blocks, shares)]
            others = [spare_threads().submit(convolve, *job) for job in jobs[1:]]
            convolve(*jobs[0])
            for other in others:
                other.result()
            return sums

        return run


def _split(count: int, shares: int) -> list[tuple[int, int]]:
    return list(pairwise(count * share // shares for share in range(shares + 1)))


def _aligned(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A flat copy of some rows of bytes."""
    copy = aligned_empty(len(rows) * table.shape[1], table.dtype)
    table.take(rows, 0, copy.reshape(len(rows), table.shape[1]), "clip")
    return copy
