"""The `fast` preset: a 1-bit convolution describes each direction, and a 1-bit template for each place slides round.

A turn of the sensor shifts the image's columns. Correlating the features with a place's template at every shift
therefore scores place and heading together, and nothing has to learn that heading does not matter.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from bitloc.engine.graph import unpack_bits
from bitloc.geometry.polar import BANDS, COLUMNS, RINGS
from bitloc.learning.layers import BinaryConv, NormSign, hard_sign, windows

HEADINGS = COLUMNS // 2
CHANNELS = 64


class PlaceNetwork(nn.Module):
    templates: Tensor
    """(places, HEADINGS, CHANNELS) latent weights. A step touches few of them, so the trainer updates them itself."""

    def __init__(self, places: int, columns: int):
        super().__init__()
        self.columns = columns
        self.encoder = nn.Sequential(BinaryConv(BANDS * RINGS, CHANNELS, kernel=4, stride=2), NormSign(CHANNELS))
        self.register_buffer("templates", 0.01 * torch.randn(places, HEADINGS, CHANNELS))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(1.1 / math.sqrt(columns * CHANNELS / 2))))

    def forward(self, images: Tensor) -> Tensor:
        """(B, columns, BANDS·RINGS) of ±1 -> (B, HEADINGS, places) whole-numbered sums."""
        features = self.encoder(images)
        unseen = nn.functional.pad(features, (0, 0, 0, HEADINGS - features.shape[1]))
        return windows(unseen, HEADINGS, 1) @ hard_sign(self.templates).flatten(1).T


def as_signs(images: np.ndarray) -> Tensor:
    """Packed images as ±1 floats."""
    return torch.from_numpy(unpack_bits(images)).float().mul_(2).sub_(1)


class FourierCorrelation:
    """The sums of `PlaceNetwork.forward` through a discrete Fourier transform, for an eighth of the arithmetic."""

    def __init__(self, device: str = "cpu"):
        self.terms = HEADINGS // 2 + 1
        angles = torch.outer(torch.arange(self.terms), torch.arange(HEADINGS)).to(device) * (2 * math.pi / HEADINGS)
        self.analysis = torch.stack([angles.cos(), angles.sin()], 1).flatten(0, 1)
        self.synthesis = self.analysis * (2 / HEADINGS)
        self.synthesis[[0, -2]] /= 2  # the constant and the highest term have no mirror image

    def __call__(self, features: Tensor, templates: Tensor) -> Tensor:
        """(B, up to HEADINGS, C) and (P, HEADINGS, C) -> (B, P, HEADINGS)."""
        batch, seen, channels = features.shape
        cos, sin = (self.analysis[:, :seen] @ features).view(batch, self.terms, 2, channels).permute(2, 1, 0, 3)
        left = torch.cat([torch.cat([cos, sin], 2), torch.cat([sin, -cos], 2)], 1)
        right = (self.analysis @ templates).view(-1, self.terms, 2 * channels).permute(1, 2, 0)
        return (torch.bmm(left, right).view(2 * self.terms, -1).T @ self.synthesis).view(batch, -1, HEADINGS)
