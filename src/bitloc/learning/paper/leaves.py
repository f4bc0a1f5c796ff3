"""The layers that the published networks are put together from. Each has its counterpart in the engine.

Tensors are (B, tokens, channels).
"""

import math
from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitloc.engine.real_operations import Axis, Window
from bitloc.learning.layers import ActivationSign, ClippedSign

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


class Sign(Leaf):
    """sign(x + b), or with no width the plain sign."""

    relaxed = False
    """Whether to give, instead, the function whose slope the backward pass uses."""

    def __init__(self, width: int = 0):
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(width)) if width else None

    def forward(self, x: Tensor, reach: Tensor | None = None) -> Tensor:
        """With a `reach`, that function is a straight ramp of that half width. Without, it is a quadratic step."""
        x = x if self.offsets is None else x + self.kept(self.offsets)
        if not self.relaxed:
            return ActivationSign.apply(x) if reach is None else ClippedSign.apply(x, reach, 1 / reach)
        ramp = (x if reach is None else x / reach).clamp(-1, 1)
        return ramp * (2 - ramp.abs()) if reach is None else ramp


class _Layer(Leaf):
    """A linear layer or, with a window, a convolution. Weights are (outputs, taps·channels of a group)."""

    def __init__(self, inputs: int, outputs: int, window: Window, bias: bool, groups: int = 1):
        super().__init__()
        self.window, self.groups = window, groups
        length = inputs // groups * math.prod(axis.kernel for axis in window)
        self.weight = nn.Parameter((2 * torch.rand(outputs, length) - 1) / math.sqrt(length))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def product(self, x: Tensor, weights: Tensor, biased: bool = True) -> Tensor:
        bias = self.kept(self.bias) if biased and self.bias is not None else None
        if not self.window:
            return functional.linear(x, weights, bias)
        size, kernel, stride, dilation, padding = list(zip(*self.window, strict=True))[:5]
        image, weights = x.unflatten(1, size).permute(0, 3, 1, 2), weights.view(len(weights), *kernel, -1)
        result = functional.conv2d(image, weights.permute(0, 3, 1, 2), bias, stride, padding, dilation, self.groups)
        return result.permute(0, 2, 3, 1).flatten(1, 2)


class Dense(_Layer):
    def __init__(self, inputs: int, outputs: int, window: Window = (), bias: bool = True):
        super().__init__(inputs, outputs, window, bias)

    def quantized(self) -> tuple[Tensor, Tensor]:
        """Whole numbers within ±127, and each output's scale."""
        scales = self.kept((self.weight.abs().amax(1) / 127).clamp(min=1e-6))
        return (self.weight / scales[:, None]).round().clamp(-127, 127), scales

    def forward(self, x: Tensor) -> Tensor:
        if self.storage is not torch.float16:
            return self.product(x, self.weight)
        codes, scales = self.quantized()
        return self.product(x, codes * scales[:, None])


class BinaryLayer(_Layer):
    """α·sign(W − mean W) on sign(x + b), where α = mean |W| for each output."""

    def __init__(
        self, inputs: int, outputs: int, window: Window = (), bias: bool = False, groups: int = 1, centred: bool = True,
        sign: Sign | None = None,
    ):  # fmt: skip
        super().__init__(inputs, outputs, window, bias, groups)
        self.sign, self.centred = sign or Sign(inputs), centred

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The input's signs, the weights' signs, and the (outputs or 1, 1) scales."""
        scales = self.weight.detach().abs().mean(1, keepdim=True)
        latent = self.weight - self.weight.mean(1, keepdim=True) if self.centred else self.weight
        return self.sign(x), ClippedSign.apply(latent, 1.0, 1 / scales), self.kept(scales)

    def sums(self, x: Tensor) -> Tensor:
        """The whole numbers that the engine counts."""
        return self.product(*self.factors(x)[:2], biased=False)

    def forward(self, x: Tensor) -> Tensor:
        signs, weights, scales = self.factors(x)
        return self.product(signs, weights * scales)


class ElasticLayer(BinaryLayer):
    """The denoiser's: α_w·α_x·sign(W)·sign(x + b) + bias, with both α learned."""

    calibrating = False
    """Whether to set α_x from the input."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__(inputs, outputs, bias=True)
        self.reaches = nn.Parameter(torch.stack([torch.tensor(1.0), 2 * self.weight.detach().abs().mean()]))

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.calibrating:
            self.reaches.data[0] = 2 * x.detach().abs().mean()
        learned = self.reaches.clamp(min=1e-5)
        held = learned.detach()
        of_input, of_weight = (
            held[n] + (learned[n] - held[n]) / math.sqrt(max(each.numel(), 1))
            for n, each in enumerate((x, self.weight))
        )
        weights = ClippedSign.apply(self.weight, held[1], 1 / held[1])
        return self.sign(x, held[0]), weights, self.kept(of_input * of_weight).view(1, 1)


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
