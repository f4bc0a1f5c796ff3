"""Laying a graph of real tensors out as flat tables, which one kernel call then runs from end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bitloc.engine import interpreter
from bitloc.engine.forms import Form, aligned_empty
from bitloc.engine.graph import INPUT, Graph, inputs_of, unpack_bits
from bitloc.engine.interpreter import CODES, INSTRUCTION, STEPS
from bitloc.engine.real_operations import WITH_TENSOR, Attend, BinaryProduct, Blend, Product, Tokenwise, cells

_LINE = 64  # bytes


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


class Program:
    def __init__(self, graph: Graph, form: Form, keep_all: bool = False):
        """With `keep_all` every tensor can be read afterwards. Otherwise they share room, and stay in the cache."""
        self._form, self._shapes, self._room = form, graph.shapes(), 0
        self._starts, self._size = _allot(graph, keep_all)
        self._reals, self._whole, self._floats, self._bytes = map(_Table, (np.float64, np.int32, np.float32, np.uint8))
        self.instructions = np.zeros(len(graph.operations), INSTRUCTION)
        for instruction, operation in zip(self.instructions, graph.operations, strict=True):
            for name, value in self._fields(operation).items():
                instruction[name] = value
        self.tables = tuple(table.whole() for table in (self._reals, self._whole, self._floats, self._bytes))
        del self._reals, self._whole, self._floats, self._bytes
        self._kept = list(self._shapes) if keep_all else [graph.operations[-1].target]
        self._kernel = interpreter.kernel_for(form)

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """The result, or every tensor."""
        batch = len(inputs)
        arena = aligned_empty(batch * self._size, np.dtype(np.float64))

        def tensor(name: str) -> np.ndarray:
            _, tokens, channels = self._shapes[name]
            return arena[batch * self._starts[name] :][: batch * tokens * channels].reshape(batch, tokens, channels)

        tensor(INPUT)[:] = inputs
        self._kernel(self.instructions, *self.tables, arena, batch, self._room)
        return {name: tensor(name).copy() for name in self._kept}

    def _fields(self, operation: Any) -> dict[str, Any]:
        (_, tokens_in, width_in), (_, tokens, width) = self._shapes[operation.source], self._shapes[operation.target]
        fields = {
            "code": CODES.index(type(operation)), "source": self._starts[operation.source],
            "target": self._starts[operation.target], "tokens_in": tokens_in, "width_in": width_in, "tokens": tokens,
            "width": width,
        }  # fmt: skip
        if isinstance(operation, Tokenwise):
            steps = list(self._steps(operation, tokens, width))
            return fields | {"table": self._whole.add(steps), "count": len(steps), "epsilon": operation.epsilon}
        if isinstance(operation, Attend):
            keys, values = operation.others
            self._room = max(self._room, self._shapes[keys][1])
            return fields | {
                "table": self._whole.add([self._starts[keys], self._starts[values]]), "groups": operation.heads,
                "tokens_in": self._shapes[keys][1], "constants": self._reals.add(operation.levels),
                "count": len(operation.levels),
            }  # fmt: skip
        table = cells(operation.window, tokens_in)
        fields |= {"table": self._whole.add(table), "count": table.shape[1]}
        if isinstance(operation, Blend):
            even = np.full((table.shape[1], width), 1 / table.shape[1])
            return fields | {"constants": self._reals.add(operation.weights if len(operation.weights) else even)}
        self._room = max(self._room, table.shape[1] * width_in, width + _LINE)
        if isinstance(operation, Product):
            blocks = _in_blocks(operation.weights, interpreter.real_block(self._form))
            return fields | {"weights": self._floats.add(blocks.transpose(0, 2, 1))}
        self._room = max(self._room, tokens_in * width_in // 16)
        return fields | self._binary_fields(operation, table, width_in)

    def _binary_fields(self, operation: BinaryProduct, table: np.ndarray, channels: int) -> dict[str, int]:
        groups, form = np.split(operation.weights, operation.groups), self._form
        length = table.shape[1] * channels // operation.groups
        # The kernel takes a padded tap for −1 in every channel, and the zeros that fill a word for agreement.
        corrections, padded = np.full((1, len(operation.weights)), -(-length % 32)), bool((table < 0).any())
        if padded:
            signs = 2.0 * unpack_bits(operation.weights)[:, :length] - 1
            corrections = corrections + (table < 0) @ signs.reshape(len(signs), table.shape[1], -1).sum(axis=2).T
        return {
            "weights": self._bytes.add([form.arrange(_in_blocks(group, form.block)) for group in groups]),
            "constants": self._reals.add(operation.offsets), "groups": operation.groups,
            "corrections": self._whole.add(corrections), "padded": padded,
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
                yield STEPS.index(step), self._starts[other], self._shapes[other][2]
            elif step != "end":
                taken = [next(rows) for _ in range({"leak": 1, "place": tokens}.get(step, 0))]
                yield STEPS.index(step), self._reals.add(taken), width


def _in_blocks(weights: np.ndarray, block: int) -> np.ndarray:
    return np.pad(weights, ((0, -len(weights) % block), (0, 0))).reshape(-1, block, weights.shape[1])


def _allot(graph: Graph, keep_all: bool) -> tuple[dict[str, int], int]:
    """Where each tensor starts, for a batch of one: in the first gap among those that are still to be read."""
    last_read = {name: n for n, operation in enumerate(graph.operations) for name in inputs_of(operation)}
    starts: dict[str, int] = {}
    ends: dict[str, int] = {}
    live: list[str] = []
    for n, (name, (_, tokens, channels)) in enumerate(graph.shapes().items(), -1):
        live = [other for other in live if keep_all or last_read.get(other, -1) >= n]
        size, start = tokens * channels + -(tokens * channels) % 8, 0
        for other in sorted(live, key=starts.__getitem__):
            if start + size <= starts[other]:
                break
            start = ends[other]
        starts[name], ends[name] = start, start + size
        live.append(name)
    return starts, max(ends.values())
