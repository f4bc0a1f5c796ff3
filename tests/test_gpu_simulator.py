"""The simulator must catch the mistakes that it is there for."""

import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="needs the cuda extra, though no GPU")

from numba import cuda

from bitloc.engine.cuda.runtime import Stream, device_kernel
from tests.gpu_simulator.device import Device
from tests.gpu_simulator.memory import Fault


@device_kernel("float64[::1], float64[::1], int64, int64")
def rotate(staging, out, barrier, step):
    n = cuda.grid(1)
    staging[n] = n
    if n < barrier:
        cuda.syncthreads()
    out[n] = staging[(n + step) % 64]


def rotated(monkeypatch, blocks=1, barrier=64, size=64, dtype=np.float64):
    Device(monkeypatch)
    stream = Stream()
    out = stream.empty((size,), dtype)
    stream.launch(rotate, blocks, 64 // blocks, stream.empty((64,), np.float64), out, barrier, 33)
    return stream.download(out)


def test_a_sound_kernel_runs(monkeypatch):
    assert np.array_equal(rotated(monkeypatch), np.roll(np.arange(64), -33))


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ({"barrier": 0}, "race"),
        ({"blocks": 2}, "race"),
        ({"barrier": 32}, "race"),
        ({"size": 63}, "outside"),
        ({"dtype": np.float32}, "was given"),
    ],
)
def test_mistakes_are_caught(monkeypatch, mistake, fault):
    with pytest.raises(Fault, match=fault):
        rotated(monkeypatch, **mistake)
