"""What `engine/cuda/runtime.py` asks of Numba and of the driver."""

import ctypes
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
from cuda.bindings import driver
from numba import cuda
from numba.core import sigutils

from bitloc.engine.cuda import runtime
from tests.gpu_simulator.launch import Launch
from tests.gpu_simulator.memory import Fault, Memory
from tests.gpu_simulator.ptx import Code


@cache
def ptx_of(kernel, capability=(9, 0)):
    # Numba asks the GPU what to compile a kernel's helpers for, even when it has been told.
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=capability)):
        return cuda.compile_ptx(kernel.function, kernel.signature, cc=capability)[0]


@cache
def _code_of(kernel):
    return Code(ptx_of(kernel)), sigutils.normalize_signature(kernel.signature)[0]


class DeviceArray:
    """The host cannot read it."""

    def __init__(self, values):
        self.values, self.shape, self.size, self.dtype = values, values.shape, values.size, values.dtype
        self.nbytes, self.__cuda_array_interface__ = values.nbytes, values.__array_interface__

    def __len__(self):
        return len(self.values)

    def reshape(self, *shape):
        return DeviceArray(self.values.reshape(shape))


class Device:
    def __init__(self, monkeypatch):
        self._memory, self._recording = Memory(), None
        numbas = SimpleNamespace(
            current_context=lambda: None, external_stream=lambda handle: None, defer_cleanup=nullcontext,
            device_array=lambda *layout: DeviceArray(self._allocate(*layout)), mapped_array=self._allocate,
        )  # fmt: skip
        calls = {
            "cuMemcpyAsync": lambda *copy: self._queue(partial(ctypes.memmove, *copy[:3])),
            "cuStreamBeginCapture": self._begin, "cuStreamEndCapture": self._end,
            "cuGraphInstantiate": lambda graph, flags: graph,
            "cuGraphLaunch": lambda graph, _: [job() for job in graph],
        }  # fmt: skip
        idle = "cuCtxGetCurrent cuCtxSetCurrent cuStreamCreate cuStreamDestroy cuStreamSynchronize cuGraphDestroy"
        for name in (*calls, *idle.split(), "cuGraphExecDestroy"):
            call = calls.get(name, lambda *arguments: 0)
            monkeypatch.setattr(driver, name, lambda *given, call=call: (driver.CUresult.CUDA_SUCCESS, call(*given)))
        monkeypatch.setattr(runtime, "cuda", numbas)
        monkeypatch.setattr(
            runtime.Kernel, "compiled", property(lambda kernel: _Compiled(partial(self._launch, kernel)))
        )
        monkeypatch.setattr("bitloc.engine.devices._capability", lambda: (9, 0))

    def _allocate(self, shape, dtype):
        if self._recording is not None:
            raise Fault("memory was allocated while recording")
        return self._memory.allocate(shape, dtype)

    def _begin(self, stream, mode):
        self._recording = []

    def _end(self, stream):
        graph, self._recording = self._recording, None
        return graph

    def _queue(self, job):
        if self._recording is None:
            job()
        else:
            self._recording.append(job)

    def _launch(self, kernel, blocks, threads, *arguments):
        code, kinds = _code_of(kernel)
        if not (blocks > 0 and 0 < threads <= 1024):
            raise Fault(f"a launch of {blocks} blocks of {threads} threads")
        flat = [number for pair in zip(kinds, arguments, strict=True) for number in self._flat(*pair)]
        self._queue(lambda: Launch(code, self._memory, blocks, threads, flat).run())

    def _flat(self, kind, value):
        """As Numba passes an argument. It checks no type where a kernel has a signature, so this does."""
        if isinstance(kind, numba.types.BaseTuple):
            return [number for pair in zip(kind, value, strict=True) for number in self._flat(*pair)]
        if not isinstance(kind, numba.types.Array):
            return [np.array(value).astype(str(kind), casting="safe")]
        array = getattr(value, "values", value)
        if numba.typeof(array) != kind:
            raise Fault(f"a kernel takes {kind} and was given {numba.typeof(array)}")
        return [0, 0, array.size, array.itemsize, self._memory.address(array), *array.shape, *array.strides]


class _Compiled:
    def __init__(self, launch):
        self._launch = launch

    def __getitem__(self, shape):
        return partial(self._launch, *shape[:2])
