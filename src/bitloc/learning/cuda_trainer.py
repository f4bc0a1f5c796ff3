"""Training on a GPU. A step is too small to keep one busy, so it is recorded once and replayed as a CUDA graph."""

import numpy as np
import torch
from numba import cuda
from scipy.spatial import KDTree
from torch import Tensor

from bitloc.errors import BitlocError
from bitloc.geometry.polar import BANDS, COLUMNS
from bitloc.learning.cuda_samples import CudaSampler
from bitloc.learning.network import HEADINGS, PlaceNetwork
from bitloc.learning.samples import Sampler
from bitloc.learning.trainer import BATCH, NEIGHBOURS, Learner, classes_among, schedule, soft_labels
from bitloc.progress import Progress

_RUN = 128  # steps whose samples are drawn at once
_UNRECORDED = 2  # torch sets up its libraries in the first steps, which a graph cannot hold


def get_ready() -> None:
    """Have torch load what training needs, which takes seconds and can overlap other work."""
    if not torch.cuda.is_available():
        raise BitlocError(
            f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of it, or use the device 'cpu'."
        )
    rows, signs = torch.arange(2, device="cuda"), torch.ones(BATCH, COLUMNS, 32 * BANDS, device="cuda")
    targets = rows.expand(BATCH, 2)
    Learner(2, COLUMNS, 0, "cuda").step(signs, rows, targets, targets.float(), signs[0, 0, 0])


def train(
    sampler: Sampler, chances: np.ndarray, places: np.ndarray, spacing: float, steps: int, seed: int, progress: Progress
) -> PlaceNetwork:
    """`trainer.train` on the device. The host prepares the next run of steps while the device takes this one."""
    rng, tree, painter = np.random.default_rng(seed), KDTree(places), CudaSampler(sampler)
    columns, stream = sampler.grid.sector[1], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step = _RecordedStep(Learner(len(places), columns, seed, "cuda"), stream)
        images = torch.empty((_RUN * BATCH, columns, BANDS), dtype=torch.int32, device="cuda")
        for first in range(0, steps, _RUN):
            run = range(first, min(first + _RUN, steps))
            changes, positions, headings = sampler.vary(rng.choice(len(chances), len(run) * BATCH, p=chances), rng)
            classes, shares = (a.reshape(len(run), BATCH, -1) for a in soft_labels(tree, spacing, positions, headings))
            rows = np.array([_rows(each, len(places), rng) for each in classes])
            targets = np.array([classes_among(*pair) for pair in zip(rows, classes, strict=True)])
            rates = np.array([schedule(n, steps) for n in run], np.float32)

            stream.synchronize()
            progress("Training", first, steps)
            painter.draw(changes, cuda.as_cuda_array(images, sync=False).view(np.uint32))
            labels = [torch.from_numpy(array).cuda() for array in (rows, targets, shares, rates)]
            for inputs in zip(images.split(BATCH)[: len(run)], *labels, strict=True):
                step(inputs)
        network = step.learner.network.cpu().eval()
    progress("Training", steps, steps)
    return network


class _RecordedStep:
    def __init__(self, learner: Learner, stream: torch.cuda.Stream):
        self.learner, self._stream, self._taken = learner, stream, 0
        self._graph, self._bits = torch.cuda.CUDAGraph(), torch.arange(32, dtype=torch.int32, device="cuda")
        self._inputs: list[Tensor] = []

    def __call__(self, inputs: tuple[Tensor, ...]) -> None:
        self._taken += 1
        if self._taken <= _UNRECORDED:
            self._step(*inputs)
            return
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            with cuda.defer_cleanup(), torch.cuda.graph(self._graph, None, self._stream, "thread_local"):
                self._step(*self._inputs)
        for recorded, tensor in zip(self._inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self._graph.replay()

    def _step(self, images: Tensor, rows: Tensor, targets: Tensor, shares: Tensor, rate: Tensor) -> None:
        signs = (images[..., None] >> self._bits & 1).flatten(2).float().mul_(2).sub_(1)
        self.learner.step(signs, rows, targets, shares, rate)


def _rows(classes: np.ndarray, places: int, rng: np.random.Generator) -> np.ndarray:
    """A batch's places, made up with others to the most that it could have, since a graph's shapes are fixed."""
    size, needed = min(places, BATCH * NEIGHBOURS), np.unique(classes // HEADINGS)
    others = rng.choice(places, size, replace=False)
    return np.sort(np.append(needed, others[~np.isin(others, needed)])[:size])
