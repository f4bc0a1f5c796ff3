"""Kernels, streams, and recording a run of kernels as a CUDA graph."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver
from numba import cuda

from bitloc.errors import BitlocError

Array = Any
"""An array that kernels can reach. Numba's classes for them have no annotations."""
Step = Callable[[], None]
"""Queues a piece of work on a stream."""
ALL_LANES = 0xFFFFFFFF

# One scan cannot fill a large GPU, and the user can do nothing about it.
cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False

device_function = cuda.jit(device=True, forceinline=True)


class Kernel:
    """A function with its argument types, which let it be compiled where there is no GPU to take them from."""

    def __init__(self, function: Callable[..., None], signature: str):
        self.function, self.signature = function, f"void({signature})"

    @cached_property
    def compiled(self) -> Any:
        return cuda.jit(self.signature, cache=True, max_registers=64)(self.function)  # or 1,024 threads may not fit


def device_kernel(signature: str) -> Callable[[Callable[..., None]], Kernel]:
    """Compile on first use, and cache on disk."""
    return lambda function: Kernel(function, signature)


class Shared(NamedTuple):
    """Host memory that kernels read and write in place. For a few values, that is quicker than a copy."""

    device: Array
    host: np.ndarray


class Stream:
    """A queue of work for the GPU. Nothing on it waits for the default stream, which the application may be using."""

    def __init__(self) -> None:
        cuda.current_context()
        self._context = _checked(driver.cuCtxGetCurrent())
        self.handle = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._numba = cuda.external_stream(int(self.handle))
        weakref.finalize(self, driver.cuStreamDestroy, self.handle)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return cuda.device_array(shape, dtype)

    def shared(self, shape: tuple[int, ...], dtype: Any) -> Shared:
        """Zeroed."""
        array = cuda.mapped_array(shape, dtype)
        host = np.asarray(array)
        host[:] = 0
        return Shared(array, host)

    def upload(self, values: Any) -> Any:
        """A copy of an array on the device. In a tuple, each array is copied and each number kept."""
        if isinstance(values, tuple):
            return tuple(self.upload(value) if isinstance(value, np.ndarray) else value for value in values)
        array = self.empty(values.shape, values.dtype)
        if values.size:
            self.copy(array, np.ascontiguousarray(values))
            self.wait()
        return array

    def download(self, array: Array) -> np.ndarray:
        values = np.empty(array.shape, array.dtype)
        self.copy(values, array)
        self.wait()
        return values

    def copy(self, target: Array, source: Array) -> None:
        """Between contiguous arrays of one size, each on the host or the device."""
        _checked(driver.cuCtxSetCurrent(self._context))
        _checked(driver.cuMemcpyAsync(_address(target), _address(source), source.nbytes, self.handle))

    def launch(self, kernel: Kernel, blocks: int, threads: int, *arguments: Any) -> None:
        kernel.compiled[blocks, threads, self._numba](*arguments)

    def spread(self, kernel: Kernel, count: int, *arguments: Any) -> None:
        """Launch at least `count` threads."""
        self.launch(kernel, -(-count // 128), 128, *arguments)

    def wait(self) -> None:
        _checked(driver.cuStreamSynchronize(self.handle))

    def record(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that replays the steps in one launch, and waits for them."""
        for step in steps:  # kernels cannot be loaded while recording
            step()
        self.wait()
        with cuda.defer_cleanup():  # nor can memory be freed
            _checked(
                driver.cuStreamBeginCapture(self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            )
            try:
                for step in steps:
                    step()
            finally:
                graph = _checked(driver.cuStreamEndCapture(self.handle))
        recording = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))

        def replay(keeping_arrays_alive: Sequence[Step] = steps) -> None:
            _checked(driver.cuCtxSetCurrent(self._context))  # a new thread has none
            _checked(driver.cuGraphLaunch(recording, self.handle))
            self.wait()

        weakref.finalize(replay, driver.cuGraphExecDestroy, recording)
        return replay


def _address(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.__cuda_array_interface__["data"][0]


def _checked(result: tuple) -> Any:
    """The value that a call to the driver returned, if it has one."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise BitlocError(f"The GPU reported {result[0].name}. Check it with `nvidia-smi`, or use the device 'cpu'.")
    return result[-1]
