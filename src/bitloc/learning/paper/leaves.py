"""The layers that the published networks are put together from. Each has its counterpart in the engine.

Here are what all share and those that work on each value alone. The rest are in `products` and `mixers`.
Tensors are (B, tokens, channels).
"""

from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitloc.engine.real_operations import Axis, Window

M = TypeVar("M", bound=nn.Module)
Grid = tuple[int, int]


class Leaf(nn.Module):
    storage: torch.dtype | None = None
    """Set by `as_stored`."""

    def kept(self, values: Tensor) -> Tensor:
        return values if self.storage is None else values.to(self.storage).to(values.dtype)


def as_stored(model: M, compact: bool) -> M:
    """A float64 copy that computes what the packed model does. `compact` keeps int8 matrices and float16 vectors."""
    model = deepcopy(model).cpu().double().eval().requires_grad_(False)
    for leaf in model.modules():
        if isinstance(leaf, Leaf):
            leaf.storage = torch.float16 if compact else torch.float32
    return model


def window(grid: Grid, kernel: Grid, stride: Grid = (1, 1), dilation: int = 1, padded: bool = False) -> Window:
    return tuple(
        Axis(size, taps, step, dilation, margin := padded * dilation * (taps - 1) // 2, margin)
        for size, taps, step in zip(grid, kernel, stride, strict=True)
    )


def plus(x: Tensor, shortcut: Tensor) -> Tensor:
    """A shortcut is repeated to widen it, and neighbouring channels are averaged to narrow it."""
    width, given = x.shape[2], shortcut.shape[2]
    if given == width:
        return x + shortcut
    if given < width:
        return (x.unflatten(2, (-1, given)) + shortcut[:, :, None]).flatten(2)
    return x + shortcut @ functional.adaptive_avg_pool1d(torch.eye(given, dtype=x.dtype, device=x.device), width)


class Affine(Leaf):
    def __init__(self, width: int, gain: float, bias: bool = True, learned: bool = True):
        super().__init__()
        self.gain = nn.Parameter(torch.full((width,), gain), learned)
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.kept(self.gain)
        return x * gain if self.bias is None else torch.addcmul(self.kept(self.bias), x, gain)


class Positions(Leaf):
    def __init__(self, tokens: int, width: int):
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(tokens, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.kept(self.table)


class LayerNorm(Leaf):
    def __init__(self, width: int, epsilon: float = 1e-5):
        super().__init__()
        self.gain, self.bias, self.epsilon = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width)), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.gain.shape, self.kept(self.gain), self.kept(self.bias), self.epsilon)


class BatchNorm(Leaf):
    def __init__(self, width: int):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)

    def folded(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        gain = self.kept(norm.weight * (norm.running_var + norm.eps).rsqrt())
        return gain, self.kept(norm.bias - gain * norm.running_mean)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.norm(x.flatten(0, 1)).view(x.shape)
        gain, bias = self.folded()
        return torch.addcmul(bias, x, gain)


class RPReLU(Leaf):
    """PReLU(x − γ) + ζ. A bias always comes just before it, and that stands for −γ as well."""

    def __init__(self, width: int):
        super().__init__()
        self.slope, self.lift = nn.Parameter(torch.full((width,), 0.25)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.prelu(x.flatten(0, 1), self.kept(self.slope)).view(x.shape) + self.kept(self.lift)


class LeakyReLU(Leaf):
    def __init__(self, slope: float):
        super().__init__()
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.kept(torch.tensor(self.slope, dtype=torch.float64)).item())


class Drop(Leaf):
    """Dropout or, with `whole`, drop-path."""

    def __init__(self, rate: float, whole: bool = False):
        super().__init__()
        self.rate, self.whole = rate, whole

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        draws = torch.rand((len(x), 1, 1) if self.whole else x.shape, device=x.device)
        return x * ((draws >= self.rate) / (1 - self.rate)).to(x.dtype)
