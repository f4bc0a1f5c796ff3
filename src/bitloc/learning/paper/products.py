"""The leaves that multiply by a matrix, real or 1-bit, and the sign that feeds the 1-bit ones."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitloc.engine.real_operations import Window
from bitloc.learning.layers import ActivationSign, ClippedSign
from bitloc.learning.paper.leaves import Leaf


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
