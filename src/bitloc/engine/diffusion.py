"""Drawing poses from a denoiser. The arithmetic serves NumPy arrays and torch tensors alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.graph import Graph
from bitloc.errors import BitlocError

Array = TypeVar("Array", bound=Any)

FRAMES, POSE_SIZE, NOISE_STEPS, OCTAVES = 3, 6, 100, 10
WINDOW_STRIDE = 2
"""Scans from one frame of a window to the next."""
SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.1, NOISE_STEPS))
"""ᾱ: the share of the variance that is still the pose's, after each step of noise."""


def sampling_times(steps: int) -> list[int]:
    """The noise steps at which the denoiser is called. The published sampler discards one more call, at the end."""
    return (np.linspace(-1, NOISE_STEPS - 1, steps + 1).astype(int)[:1:-1]).tolist()


def ddim_weights(times: list[int], velocity: bool) -> list[tuple[float, float]]:
    """For each call, the weights of x and of the denoiser's answer in the next x, with η = 0.

    The answer is the noise ε that it sees or, with `velocity`, √ᾱ·ε − √(1 − ᾱ)·x₀.
    """
    signal = np.sqrt(np.append(SIGNAL[times], 1.0))[:, None]
    noise, (x, answer) = np.sqrt(1 - signal**2), np.eye(2)
    seen = noise[:-1] * x + signal[:-1] * answer if velocity else answer
    pose = (x - noise[:-1] * seen) / signal[:-1]
    return list(map(tuple, (signal[1:] * pose + noise[1:] * seen).tolist()))


def ddim(denoise: Callable[[Array, int], Array], x: Array, times: list[int], velocity: bool = False) -> Array:
    """From noise `x` to poses. `denoise` also takes the call's number."""
    for call, (kept, seen) in enumerate(ddim_weights(times, velocity)):
        x = x * kept + denoise(x, call) * seen
    return x


def fixed_noise(samples: int) -> np.ndarray:
    """The same for every window, so that a scan's hypotheses depend on nothing but the scan."""
    return np.random.default_rng(0).standard_normal((samples, FRAMES, POSE_SIZE))


def denoiser_input(xp: Any, x: Array, clock: Array, features: Array) -> Array:
    """Each frame's noisy pose and its harmonics, the noise step's embedding, its feature, and a 1 for the first frame.

    `xp` is numpy or torch. The arrays are (B, FRAMES, ·), but `clock` is (B or 1, 1, ·).
    """
    angles, flag = xp.concatenate([x * 2**octave for octave in range(OCTAVES)], -1), xp.zeros_like(x[..., :1])
    flag[:, 0] = 1
    clock = xp.broadcast_to(clock, (*x.shape[:2], clock.shape[2]))
    return xp.concatenate([x, xp.sin(angles), xp.cos(angles), clock, features, flag], -1)


@dataclass(frozen=True, eq=False)
class DiffusionModel:
    """A published network, packed."""

    encoder: Graph
    denoiser: Graph
    clocks: np.ndarray
    """The embedding of each of `sampling_times`."""
    velocity: bool
    form: str | None = None

    def __post_init__(self) -> None:
        (_, tokens, width), inputs = self.encoder.result_shape(), (self.denoiser.columns, self.denoiser.channels)
        expected = (FRAMES, POSE_SIZE * (1 + 2 * OCTAVES) + self.clocks.shape[1] + width + 1)
        fits = tokens == 1 and inputs == expected and self.denoiser.result_shape() == ("reals", FRAMES, POSE_SIZE)
        if not (fits and 0 < len(self.clocks) < NOISE_STEPS):
            raise BitlocError("The denoiser does not fit its encoder.")

    @property
    def times(self) -> list[int]:
        return sampling_times(len(self.clocks) + 1)

    @cached_property
    def _engines(self) -> tuple[CpuEngine, CpuEngine]:
        return CpuEngine(self.encoder, self.form), CpuEngine(self.denoiser, self.form)

    def encode(self, image: np.ndarray) -> np.ndarray:
        """One (pixels, channels) image's feature."""
        return self._engines[0].run(image[None])[0, 0]

    def sample(self, features: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """(B, FRAMES, POSE_SIZE) from as much noise, and (B or 1, FRAMES, ·) features."""
        features = np.broadcast_to(features, (*noise.shape[:2], features.shape[2]))

        def denoise(x: np.ndarray, call: int) -> np.ndarray:
            return self._engines[1].run(denoiser_input(np, x, self.clocks[None, None, call], features))

        return ddim(denoise, noise, self.times, self.velocity)

    def to_parts(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        (encoder, first), (denoiser, second) = self.encoder.to_parts("e"), self.denoiser.to_parts("d")
        return {"encoder": encoder, "denoiser": denoiser, "velocity": self.velocity}, first | second | {
            "clocks": self.clocks
        }

    @classmethod
    def from_parts(cls, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> "DiffusionModel":
        encoder, denoiser = (Graph.from_parts(description[name], arrays, name[0]) for name in ("encoder", "denoiser"))
        return cls(encoder, denoiser, arrays["clocks"], bool(description["velocity"]))
