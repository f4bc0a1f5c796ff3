"""Laying a graph of real tensors out as flat tables, which a kernel on the CPU or the GPU then follows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitloc.engine.forms import aligned_empty
from bitloc.engine.graph import Graph, inputs_of, unpack_bits
from bitloc.engine.instructions import CODES, STEPS, Instruction
from bitloc.engine.real_operations import WITH_TENSOR, Attend, BinaryProduct, Blend, Product, Tokenwise, cells

_LINE = 64  # bytes


class Packing(NamedTuple):
    """How a back end wants its weights."""

    reals: Callable[[np.ndarray], np.ndarray]
    bits: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """One group's, as bytes; and what must be added to each of its sums."""


class _Table:
    """Arrays laid end to end, each from the start of a cache line."""

    def __init__(self, dtype: type):
        self._dtype, self._parts, self._size = np.dtype(dtype), list[tuple[int, np.ndarray]](), 0

    def add(self, values: Any) -> int:
        start, flat = self._size, np.asarray(values, self._dtype).ravel()
        self._parts.append((start, flat))
        self._size += flat.size + -flat.size % (_LINE // self._dtype.itemsize)
        return start

    def whole(self) -> np.ndarray:
        table = aligned_empty(self._size, self._dtype)
        for start, flat in self._parts:
            table[start : start + flat.size] = flat
        return table


class Listing:
    def __init__(self, graph: Graph, packing: Packing, turns: Sequence[int], keep_all: bool):
        """`turns` never falls. Operations with the same one may overlap in time, so their tensors share no room.
        With `keep_all` none do, and every tensor can be read afterwards."""
        self._packing, self.shapes = packing, graph.shapes()
        self.starts, self.size = _allot(graph, [0] * len(turns) if keep_all else turns)
        self.kept = list(self.shapes) if keep_all else [graph.operations[-1].target]
        self._reals, self._whole, self._floats, self._bytes = map(_Table, (np.float64, np.int32, np.float32, np.uint8))
        self.instructions = [Instruction(**self._fields(operation)) for operation in graph.operations]
        tables = (table.whole() for table in (self._reals, self._whole, self._floats, self._bytes))
        self.tables = np.array(self.instructions, np.int64), *tables
        del self._reals, self._whole, self._floats, self._bytes

    def _fields(self, operation: Any) -> dict[str, Any]:
        (_, tokens_in, width_in), (_, tokens, width) = self.shapes[operation.source], self.shapes[operation.target]
        fields = {
            "code": CODES.index(type(operation)), "source": self.starts[operation.source],
            "target": self.starts[operation.target], "tokens_in": tokens_in, "width_in": width_in, "tokens": tokens,
            "width": width,
        }  # fmt: skip
        if isinstance(operation, Tokenwise):
            steps, epsilon = list(self._steps(operation, tokens, width)), self._reals.add(operation.epsilon)
            return fields | {"table": self._whole.add(steps), "taps": len(steps), "constants": epsilon}
        if isinstance(operation, Attend):
            keys, values = operation.others
            return fields | {
                "table": self._whole.add([self.starts[keys], self.starts[values]]), "groups": operation.heads,
                "tokens_in": self.shapes[keys][1], "constants": self._reals.add(operation.levels),
                "taps": len(operation.levels),
            }  # fmt: skip
        table = cells(operation.window, tokens_in)
        fields |= {"table": self._whole.add(table), "taps": table.shape[1]}
        if isinstance(operation, Blend):
            even = np.full((table.shape[1], width), 1 / table.shape[1])
            return fields | {"constants": self._reals.add(operation.weights if len(operation.weights) else even)}
        if isinstance(operation, Product):
            return fields | {"weights": self._floats.add(self._packing.reals(operation.weights))}
        return fields | self._binary_fields(operation, table, width_in)

    def _binary_fields(self, operation: BinaryProduct, table: np.ndarray, channels: int) -> dict[str, int]:
        weights, offsets = zip(*map(self._packing.bits, np.split(operation.weights, operation.groups)), strict=True)
        length = table.shape[1] * channels // operation.groups
        # The kernels take a padded tap for −1 in every channel, and the zeros that fill a word for agreement.
        corrections, padded = np.concatenate(offsets)[None] - (-length % 32), bool((table < 0).any())
        if padded:
            signs = 2.0 * unpack_bits(operation.weights)[:, :length] - 1
            corrections = corrections + (table < 0) @ signs.reshape(len(signs), table.shape[1], -1).sum(axis=2).T
        return {
            "weights": self._bytes.add(weights), "constants": self._reals.add(operation.offsets),
            "groups": operation.groups, "corrections": self._whole.add(corrections), "padded": padded,
        }  # fmt: skip

    def _steps(self, operation: Tokenwise, tokens: int, width: int) -> Iterator[tuple[int, int, int]]:
        """Each one's code, its operand's start and width. Runs of scales and shifts become one; the first is such."""
        rows, others = iter(operation.constants.astype(np.float64)), iter(operation.others)
        identity = np.array([np.ones(width), np.zeros(width)])
        affine: np.ndarray | None = identity
        for step in [*operation.steps.split(), "end"]:
            if step in ("scale", "shift"):
                affine = identity if affine is None else affine
                affine = affine * next(rows) if step == "scale" else affine + np.outer((0, 1), next(rows))
                continue
            if affine is not None:
                yield STEPS.index("affine"), self._reals.add(affine), width
            affine = None
            if step in WITH_TENSOR:
                other = next(others)
                yield STEPS.index(step), self.starts[other], self.shapes[other][2]
            elif step != "end":
                taken = [next(rows) for _ in range({"leak": 1, "place": tokens}.get(step, 0))]
                yield STEPS.index(step), self._reals.add(taken), width


def _allot(graph: Graph, turns: Sequence[int]) -> tuple[dict[str, int], int]:
    """Where each tensor starts, for a batch of one: in the first gap among those that are still in use."""
    last_use = {
        name: turn
        for turn, operation in zip(turns, graph.operations, strict=True)
        for name in (operation.target, *inputs_of(operation))
    }
    starts: dict[str, int] = {}
    ends: dict[str, int] = {}
    live: list[str] = []
    for turn, (name, (_, tokens, channels)) in zip((-1, *turns), graph.shapes().items(), strict=True):
        live = [other for other in live if last_use[other] >= turn]
        size, start = tokens * channels + -(tokens * channels) % 8, 0
        for other in sorted(live, key=starts.__getitem__):
            if start + size <= starts[other]:
                break
            start = ends[other]
        starts[name], ends[name] = start, start + size
        live.append(name)
    return starts, max(ends.values())
