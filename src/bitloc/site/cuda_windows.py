"""Sampling a published network on a GPU. Everything from the points to the last step of DDIM is one CUDA graph."""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from bitloc.engine.cuda.diffusion import CudaDiffusion
from bitloc.engine.cuda.projection import project_ranges
from bitloc.engine.cuda.runtime import Stream
from bitloc.engine.diffusion import FRAMES, POSE_SIZE, DiffusionModel, fixed_noise
from bitloc.geometry.range_image import RangeGrid
from bitloc.site.sensor import VIEW_POINTS, View

_BATCH = 32
_ARENA_BYTES = 1 << 28  # at most, in a batch
_RECORDINGS = 4


class CudaWindows:
    """Threads may share one; they take turns."""

    def __init__(self, grid: RangeGrid, model: DiffusionModel):
        self._network, self._lock = CudaDiffusion(model), threading.Lock()
        self._recording = lru_cache(_RECORDINGS)(partial(_Recording, self._network, grid))

    def sample(self, windows: Sequence[Sequence[View]], count: int) -> np.ndarray:
        """(B, count, POSE_SIZE) codes of each window's last frame. All windows have FRAMES views, or all have one."""
        frames, codes = len(windows[0]), np.empty((len(windows), count, POSE_SIZE))
        each = 8 * (frames * self._network.encoder.size + count * self._network.denoiser.size)
        batch = 1 if len(windows) == 1 else min(_BATCH, max(1, _ARENA_BYTES // each))
        for first in range(0, len(windows), batch):
            with self._lock:
                codes[first : first + batch] = self._recording(batch, frames, count).run(windows[first : first + batch])
        return codes


class _Recording:
    """The buffers and the CUDA graph for one size of batch."""

    def __init__(self, network: CudaDiffusion, grid: RangeGrid, batch: int, frames: int, count: int):
        stream, views = Stream(), batch * frames
        points, counts = stream.shared((views, VIEW_POINTS, 3), np.float32), stream.shared((views,), np.int32)
        codes = stream.shared((batch * count, FRAMES, POSE_SIZE), np.float64)
        self._points, self._counts = points.host, counts.host
        self._codes = codes.host.reshape(batch, count, FRAMES, POSE_SIZE)
        images, steps = network.plan(batch, frames, fixed_noise(count), codes.device, stream)
        fetched, nearest = stream.empty(points.host.shape, np.float32), stream.empty((views, grid.pixels), np.uint64)
        arguments = fetched, counts.device, stream.upload(grid.tables), nearest, images
        self._replay = stream.record(
            [
                partial(stream.copy, fetched, points.host),
                partial(stream.launch, project_ranges, views, 1024, *arguments),
                *steps,
            ]
        )

    def run(self, windows: Sequence[Sequence[View]]) -> np.ndarray:
        for n, view in enumerate(view for window in windows for view in window):
            self._points[n, : len(view.points)], self._counts[n] = view.points, len(view.points)
        self._replay()
        return self._codes[: len(windows), :, -1]
