"""A published network on the device: the encoder, and every step of the sampler."""

import math
from functools import partial

import numpy as np
from numba import cuda

from bitloc.engine.cuda.program import CudaProgram
from bitloc.engine.cuda.runtime import Array, Step, Stream, device_kernel
from bitloc.engine.diffusion import FRAMES, OCTAVES, POSE_SIZE, DiffusionModel, ddim_weights

_HARMONICS = POSE_SIZE * OCTAVES
_THREADS = 256


class CudaDiffusion:
    def __init__(self, model: DiffusionModel):
        self._model, self.encoder, self.denoiser = model, CudaProgram(model.encoder), CudaProgram(model.denoiser)

    def plan(
        self, windows: int, frames: int, noise: np.ndarray, codes: Array, stream: Stream
    ) -> tuple[Array, list[Step]]:
        """Where the images go, a flat one at the start of each row; and the steps that fill `codes` from them.

        A window has FRAMES images, or one that stands for them all. `noise` is (samples, FRAMES, POSE_SIZE), and
        `codes` is (windows·samples, FRAMES, POSE_SIZE).
        """
        model, samples = self._model, windows * len(noise)
        images, steps = self.encoder.plan(windows * frames, stream)
        arena, denoising = self.denoiser.plan(samples, stream)
        drawn, clocks = stream.upload((np.tile(noise, (windows, 1, 1)), model.clocks.astype(np.float64)))
        x = stream.empty(drawn.shape, np.float64)
        features = images, self.encoder.result, model.encoder.result_shape()[2], frames, len(noise)
        launch, weights = stream.launch, ddim_weights(model.times, model.velocity)
        for call, (kept, seen) in enumerate(weights):
            before, after = x if call else drawn, codes if call == len(weights) - 1 else x
            steps += [
                partial(launch, feed, samples * FRAMES, _THREADS, before, clocks, call, *features, arena),
                *denoising,
                partial(stream.spread, advance, x.size, before, kept, arena, self.denoiser.result, seen, after),
            ]
        return images, steps


@device_kernel(
    "float64[:, :, ::1], float64[:, ::1], int64, float64[:, ::1], int64, int64, int64, int64, float64[:, ::1]"
)
def feed(
    x: Array,
    clocks: Array,
    call: int,
    encoded: Array,
    feature: int,
    width: int,
    frames: int,
    samples: int,
    arena: Array,
) -> None:
    """`denoiser_input`, by a block for each frame of each sample."""
    sample, frame = divmod(cuda.blockIdx.x, FRAMES)
    clock_at = POSE_SIZE + 2 * _HARMONICS
    feature_at = clock_at + clocks.shape[1]
    flag_at = feature_at + width
    for c in range(cuda.threadIdx.x, flag_at + 1, _THREADS):
        if c < POSE_SIZE:
            value = x[sample, frame, c]
        elif c < clock_at:
            cosine, harmonic = divmod(c - POSE_SIZE, _HARMONICS)
            angle = x[sample, frame, harmonic % POSE_SIZE] * (1 << harmonic // POSE_SIZE)
            value = math.cos(angle) if cosine else math.sin(angle)
        elif c < feature_at:
            value = clocks[call, c - clock_at]
        elif c < flag_at:
            value = encoded[sample // samples * frames + frame % frames, feature + c - feature_at]
        else:
            value = 1.0 if frame == 0 else 0.0
        arena[sample, frame * (flag_at + 1) + c] = value


@device_kernel("float64[:, :, ::1], float64, float64[:, ::1], int64, float64, float64[:, :, ::1]")
def advance(before: Array, kept: float, arena: Array, result: int, seen: float, after: Array) -> None:
    """One step of `ddim`."""
    sample, n = divmod(cuda.grid(1), FRAMES * POSE_SIZE)
    if sample < len(before):
        frame, c = divmod(n, POSE_SIZE)
        after[sample, frame, c] = kept * before[sample, frame, c] + seen * arena[sample, result + n]
