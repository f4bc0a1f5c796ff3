"""The leaves that mix tokens with one another."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitloc.engine.real_operations import Axis, Window
from bitloc.learning.paper.leaves import Grid, Leaf


def _selection(axis: Axis) -> Tensor:
    """(count, kernel, size): one for the position under each tap."""
    return (torch.from_numpy(axis.taps())[..., None] == torch.arange(axis.size)).float()


class Pool(Leaf):
    """The mean under a window, padding included. It also pads, crops and upsamples."""

    down: Tensor
    along: Tensor

    def __init__(self, window: Window):
        super().__init__()
        self.window = window
        for name, axis in zip(("down", "along"), window, strict=True):
            self.register_buffer(name, _selection(axis).sum(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        down, along = self.window
        x = self.along @ (self.down @ x.reshape(len(x), down.size, -1)).view(-1, along.size, x.shape[2])
        return x.view(-1, down.count * along.count, x.shape[2]) / (down.kernel * along.kernel)


class Neighbours(Leaf):
    """One axis' share of Σ LS₀(Sⱼh): means of 3 and 5 taps and, if `circular`, channel quarters rolled by 1 and 2."""

    basis: Tensor
    selection: Tensor

    def __init__(self, grid: Grid, width: int, axis: int, circular: bool):
        super().__init__()
        self.axis = axis
        self.window = tuple(
            Axis(size, 5, 1, 1, 2, 2, circular) if n == axis else Axis(size) for n, size in enumerate(grid)
        )
        basis = torch.zeros(4 if circular else 2, 5, 4, width // 4)
        basis[0, 1:4], basis[1] = 1 / 3, 1 / 5
        for distance in range(1, len(basis) - 1):
            basis[1 + distance, 2 + distance, 2 * axis] = basis[1 + distance, 2 - distance, 2 * axis + 1] = 1
        self.register_buffer("basis", basis.flatten(2), persistent=False)
        self.register_buffer("selection", _selection(self.window[axis]).transpose(0, 1).flatten(0, 1), persistent=False)
        self.gains = nn.Parameter(torch.zeros(len(basis), 1, width))

    def weights(self) -> Tensor:
        return self.kept((self.basis * self.gains).sum(0))

    def forward(self, x: Tensor) -> Tensor:
        lines = x.reshape(len(x) * self.window[0].size ** self.axis, self.window[self.axis].size, -1)
        taps = (self.selection @ lines).view(len(lines), 5, -1, x.shape[2])
        return (taps * self.weights()[:, None]).sum(1).view(x.shape)


class Attention(Leaf):
    def __init__(self, heads: int, levels: int = 0, dropout: float = 0.0):
        """`levels` is 0 for real probabilities, 1 for BinaryViT's a·M₀, and 3 for BHViT's."""
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.steps = nn.Parameter(torch.tensor([0.005, 1.0, 1.0][:levels])) if levels else None

    def levels(self) -> Tensor | None:
        if self.steps is None:
            return None
        return self.kept(functional.pad(self.steps, (0, 3 - len(self.steps)), value=1.0).clamp(min=1e-4))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (queries, keys, values))
        shares = (queries @ keys.transpose(2, 3) / math.sqrt(keys.shape[3])).softmax(3)
        if (levels := self.levels()) is not None:
            (a, a2, a3), top = levels, shares.amax(3, keepdim=True)
            m0, m1, m2 = ((shares > least).to(shares.dtype) for least in (a / 2, 0.7 * top, 0.9 * top))
            stepped = a * (m0 - m1 + a2 * (m1 - m2) + a3 * m2)
            shares = stepped + stepped.detach() * (shares - shares.detach())
        return (functional.dropout(shares, self.dropout, self.training) @ values).transpose(1, 2).flatten(2)
