"""Running a graph of real tensors on the CPU, from end to end in one kernel call."""

import numpy as np

from bitloc.engine import interpreter
from bitloc.engine.forms import Form, aligned_empty
from bitloc.engine.graph import INPUT, Graph
from bitloc.engine.listing import Listing, Packing


class Program:
    def __init__(self, graph: Graph, form: Form, keep_all: bool = False):
        """With `keep_all` every tensor can be read afterwards. Otherwise they share room, and stay in the cache."""
        packing = Packing(
            lambda weights: _in_blocks(weights, interpreter.real_block(form)).transpose(0, 2, 1),
            lambda weights: (form.arrange(_in_blocks(weights, form.block)), np.zeros(len(weights))),
        )
        self._listing = Listing(graph, packing, range(len(graph.operations)), keep_all)
        self._kernel, self._room = interpreter.kernel_for(form), max(map(interpreter.room, self._listing.instructions))

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """The result, or every tensor."""
        batch, listing = len(inputs), self._listing
        arena = aligned_empty(batch * listing.size, np.dtype(np.float64))

        def tensor(name: str) -> np.ndarray:
            _, tokens, channels = listing.shapes[name]
            return arena[batch * listing.starts[name] :][: batch * tokens * channels].reshape(batch, tokens, channels)

        tensor(INPUT)[:] = inputs
        self._kernel(*listing.tables, arena, batch, self._room)
        return {name: tensor(name).copy() for name in listing.kept}


def _in_blocks(weights: np.ndarray, block: int) -> np.ndarray:
    return np.pad(weights, ((0, -len(weights) % block), (0, 0))).reshape(-1, block, weights.shape[1])
