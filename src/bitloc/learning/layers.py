"""Layers with 1-bit weights and activations. Throughout, sign(0) is +1."""

from typing import Any

import torch
from torch import Tensor, nn


def hard_sign(x: Tensor) -> Tensor:
    return x.sign().add_(0.5).sign_()


class ActivationSign(torch.autograd.Function):
    """Exactly ±1 forwards; backwards, the slope of a quadratic step, max(0, 2 − 2|x|)."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return hard_sign(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return context.saved_tensors[0].abs().mul_(-2).add_(2).clamp_(min=0).mul_(gradient)


class _WeightSign(torch.autograd.Function):
    """Exactly ±1 forwards; the gradient passes straight through."""

    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        return hard_sign(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


class ClippedSign(torch.autograd.Function):
    """Exactly ±1 forwards; backwards, `slope` where |x| is at most `reach`."""

    @staticmethod
    def forward(context: Any, x: Tensor, reach: Tensor | float, slope: Tensor) -> Tensor:
        context.save_for_backward(x.abs().le_(reach).mul_(slope))
        return hard_sign(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None


def windows(x: Tensor, kernel: int, stride: int) -> Tensor:
    """(B, columns, C) -> (B, columns / stride, kernel·C). Window j starts at column j·stride and wraps around."""
    grouped = x.reshape(len(x), -1, stride * x.shape[2])
    return torch.cat([grouped.roll(-step, 1) for step in range(kernel // stride)], 2) if kernel > stride else grouped


class BinaryConv(nn.Module):
    """A circular convolution along the azimuth. The kernel is a multiple of the stride."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int):
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.weight = nn.Parameter(0.05 * torch.randn(outputs, kernel * inputs))

    def forward(self, x: Tensor) -> Tensor:
        return windows(x, self.kernel, self.stride) @ _WeightSign.apply(self.weight).T


class NormSign(nn.Module):
    """Batch norm, then sign. Exported, it is one integer comparison a channel."""

    def __init__(self, channels: int):
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)
        nn.init.constant_(self.norm.weight, 0.7)

    def forward(self, sums: Tensor) -> Tensor:
        return ActivationSign.apply(self.norm(sums.flatten(0, 1))).view(sums.shape)
