"""Cutting a graph of real tensors into stages, each of which is one launch.

A block of threads takes a few tokens of one sample through all of a stage's operations. Blocks cannot wait for each
other, so a stage ends where an operation needs tokens that another block has just made. Samples of very few tokens
stay in one block, and so the whole denoiser is one stage.
"""

from typing import NamedTuple

from bitloc.engine.graph import Graph
from bitloc.engine.real_operations import Attend, Axis

_WHOLE = 4  # tokens
_MOST_ROWS = 8
_BLOCKS = 128  # about as many as a large GPU runs at once


class Stage(NamedTuple):
    first: int
    end: int
    tokens: int

    def rows(self, batch: int) -> int:
        """The tokens that a block takes. More of them share each weight that it loads; fewer fill the GPU."""
        if self.tokens <= _WHOLE:
            return self.tokens
        return min(_MOST_ROWS, 1 << (batch * self.tokens // _BLOCKS).bit_length())

    def blocks(self, batch: int) -> int:
        return batch * -(-self.tokens // self.rows(batch))

    def turns(self) -> list[int]:
        """For `Listing`. The blocks of one sample may be at different operations."""
        return [n if self.tokens <= _WHOLE else self.first for n in range(self.first, self.end)]


def stages_of(graph: Graph) -> list[Stage]:
    shapes, stages, made = graph.shapes(), list[Stage](), set[str]()
    for n, operation in enumerate(graph.operations):
        tokens = shapes[operation.target][1]
        if isinstance(operation, Attend):
            across = set(operation.others)
        else:
            alone = all(tuple(axis) == Axis(axis[0]) for axis in getattr(operation, "window", ()))
            across = set() if alone else {operation.source}
        if not stages or tokens != stages[-1].tokens or (tokens > _WHOLE and across & made):
            stages.append(Stage(n, n, tokens))
            made.clear()
        stages[-1] = stages[-1]._replace(end=n + 1)
        made.add(operation.target)
    return stages
