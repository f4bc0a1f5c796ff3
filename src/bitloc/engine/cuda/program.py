"""Running a graph of real tensors on an NVIDIA GPU, in a launch for each stage."""

from functools import partial

import numpy as np

from bitloc.engine.cuda import interpreter, products
from bitloc.engine.cuda.runtime import Array, Step, Stream
from bitloc.engine.cuda.stages import stages_of
from bitloc.engine.graph import Graph
from bitloc.engine.listing import Listing, Packing


class CudaProgram:
    """Its whole numbers equal the CPU's, and its reals differ only by the order of sums. Threads may share one."""

    def __init__(self, graph: Graph, keep_all: bool = False):
        """With `keep_all` every tensor can be read afterwards."""
        self._stream, self._stages = Stream(), stages_of(graph)
        turns = [turn for stage in self._stages for turn in stage.turns()]
        self._listing = listing = Listing(graph, Packing(np.transpose, _arranged), turns, keep_all)
        self._rooms = [max(map(interpreter.room, listing.instructions[s.first : s.end])) for s in self._stages]
        *tables, packed = listing.tables
        self._tables = self._stream.upload((*tables, packed.view(np.uint32).reshape(-1, products.STEP, 32)))
        self.size, self.result = listing.size, listing.starts[listing.kept[-1]]
        """A sample's values in the arena, and where its result starts among them. Its input starts at zero."""

    def plan(self, batch: int, stream: Stream) -> tuple[Array, list[Step]]:
        """The (batch, size) arena on the device, and the steps that queue the work, ready to be recorded."""
        stages = list(zip(self._stages, self._rooms, strict=True))
        spare = max(stage.blocks(batch) * stage.rows(batch) * room for stage, room in stages)
        arrays = stream.empty((batch, self.size), np.float64), *(stream.empty((spare,), t) for t in (float, np.uint32))
        return arrays[0], [
            partial(
                stream.launch, interpreter.run_stage, stage.blocks(batch), 32 * interpreter.WARPS, *self._tables,
                *arrays, stage.first, stage.end, stage.rows(batch), room,
            )
            for stage, room in stages
        ]  # fmt: skip

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """The result, or every tensor, for (batch, tokens, channels) inputs."""
        batch, arena = len(inputs), np.zeros((len(inputs), self.size))
        if batch:
            arena[:, : inputs[0].size] = inputs.reshape(batch, -1)
            on_device, steps = self.plan(batch, self._stream)
            self._stream.copy(on_device, arena)
            for step in steps:
                step()
            arena = self._stream.download(on_device)

        def tensor(name: str) -> np.ndarray:
            _, tokens, channels = self._listing.shapes[name]
            return arena[:, self._listing.starts[name] :][:, : tokens * channels].reshape(batch, tokens, channels)

        return {name: tensor(name) for name in self._listing.kept}


def _arranged(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    fragments, offsets = products.arrange(weights)
    return fragments.ravel().view(np.uint8), offsets[: len(weights)]
