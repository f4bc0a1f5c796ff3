"""An encoder and its denoiser: the localization loss, and drawing poses."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from bitloc.engine.diffusion import NOISE_STEPS, OCTAVES, POSE_SIZE, SIGNAL, ddim, denoiser_input, sampling_times
from bitloc.geometry.range_image import CHANNELS
from bitloc.learning.paper import students, teacher
from bitloc.learning.paper.blocks import TransformerBlock, Unit
from bitloc.learning.paper.leaves import BatchNorm, Drop, LayerNorm, Leaf, LeakyReLU
from bitloc.learning.paper.products import Dense, ElasticLayer, Sign
from bitloc.learning.paper.recipes import Recipe, Size

_HEAD = 128
_ENCODERS = {
    "diffloc": teacher.diffloc,
    "reactnet": students.reactnet,
    "binaryvit": partial(students.vision_transformer, hybrid=False),
    "bhvit": partial(students.vision_transformer, hybrid=True),
}


class Clock(Leaf):
    """The embedding of a noise step."""

    def __init__(self, width: int):
        super().__init__()
        self.first, self.second = nn.Linear(2 * width, width), nn.Linear(width, width)

    def forward(self, times: Tensor) -> Tensor:
        width = self.second.in_features
        angles = times[:, None] * torch.exp(-math.log(1e4) / width * torch.arange(width).to(self.second.weight))
        return self.kept(self.second(nn.functional.silu(self.first(torch.cat([angles.cos(), angles.sin()], 1)))))


def denoiser_inputs(size: Size) -> int:
    return POSE_SIZE * (1 + 2 * OCTAVES) + size.clock + size.feature + 1


def _denoiser(size: Size, binary: bool) -> nn.Sequential:
    shape, drop = size.denoiser, partial(Drop, size.dropout)
    blocks = [
        TransformerBlock(
            shape, ElasticLayer if binary else Dense, Sign() if binary else nn.Sequential(LeakyReLU(0.0), drop()),
            drop, binary, size.dropout,
        )
        for _ in range(shape.depth)
    ]  # fmt: skip
    head: list[nn.Module] = [Dense(shape.width, _HEAD), LayerNorm(_HEAD), LeakyReLU(0.0), Dense(_HEAD, POSE_SIZE)]
    if binary:
        head = [Unit(shape.width, _HEAD, BatchNorm, centred=False), Unit(_HEAD, POSE_SIZE, BatchNorm, centred=False)]
    return nn.Sequential(Dense(denoiser_inputs(size), shape.width), *blocks, *head)


class PoseDiffusion(nn.Module):
    signal: Tensor

    def __init__(self, recipe: Recipe):
        super().__init__()
        self.recipe, self.encoder = recipe, _ENCODERS[recipe.encoder](recipe.size)  # type: ignore[operator]
        self.clock, self.denoiser = Clock(recipe.size.clock), _denoiser(recipe.size, recipe.binary)
        self.register_buffer("signal", torch.tensor(SIGNAL, dtype=torch.float32), persistent=False)
        if recipe.ranges_first:
            next(layer for layer in self.encoder.modules() if isinstance(layer, Dense)).weight.data.view(-1, CHANNELS)[
                :, 1:3
            ] = 0

    def features(self, images: Tensor) -> Tensor:
        """(B, FRAMES, pixels, CHANNELS) -> (B, FRAMES, feature)."""
        return self.encoder(images.flatten(0, 1)).view(*images.shape[:2], -1)

    def localization_loss(self, features: Tensor, codes: Tensor) -> Tensor:
        """L_loc = mean |ε̂ − ε| + mean |Δε̂ − Δε|, for poses as `PoseCode` has them."""
        features, codes = (x.repeat(self.recipe.draws, 1, 1) for x in (features, codes))
        times, noise = torch.randint(NOISE_STEPS, (len(codes),), device=codes.device), torch.randn_like(codes)
        signal = self.signal[times, None, None]
        noisy = signal.sqrt() * codes + (1 - signal).sqrt() * noise
        wanted = signal.sqrt() * noise - (1 - signal).sqrt() * codes if self.recipe.velocity else noise
        error = self.denoiser(denoiser_input(torch, noisy, self.clock(times)[:, None], features)).float() - wanted
        return error.abs().mean() + error.diff(dim=1).abs().mean()

    def clocks(self) -> Tensor:
        return self.clock(torch.tensor(sampling_times(self.recipe.sampling_steps), device=self.signal.device))

    def sample(self, features: Tensor, noise: Tensor) -> Tensor:
        clocks = self.clocks()

        def denoise(x: Tensor, call: int) -> Tensor:
            return self.denoiser(denoiser_input(torch, x, clocks[None, None, call], features))

        return ddim(denoise, noise, sampling_times(self.recipe.sampling_steps), self.recipe.velocity)

    @torch.no_grad()
    def calibrate(self, images: Tensor, codes: Tensor) -> None:
        """Set each α_x of the denoiser from a first batch."""
        layers = [layer for layer in self.modules() if isinstance(layer, ElasticLayer)]
        for layer in layers:
            layer.calibrating = True
        self.localization_loss(self.features(images), codes)
        for layer in layers:
            layer.calibrating = False
