"""Checking that a device is there before anything is loaded for it."""

import ctypes
import sys
from importlib.util import find_spec

import numpy as np

from bitloc.errors import BitlocError

DEVICES = ("cpu", "cuda")
_OLDEST = (8, 0)  # the first with bit matrix instructions in AND form
_MAJOR, _MINOR = 75, 76  # the driver's numbers for the two parts of the compute capability


def require_device(device: str) -> None:
    if device not in DEVICES:
        raise BitlocError(f"There is no back end for the device {device!r}. Choose from: {', '.join(DEVICES)}.")
    if device == "cpu":
        return
    capability = _capability()
    if capability is None:
        raise BitlocError("No NVIDIA GPU was found. Check that `nvidia-smi` lists one, or use the device 'cpu'.")
    if capability < _OLDEST:
        raise BitlocError(
            f"The GPU has compute capability {capability[0]}.{capability[1]} and bitloc needs 8.0 (Ampere) or later. "
            "Use the device 'cpu'."
        )
    # Under NumPy 2.5, numba-cuda imports and then fails in its first compilation. The extra asks for an older one.
    if find_spec("numba_cuda") is None or np.lib.NumpyVersion(np.__version__) >= "2.5.0":
        raise BitlocError(
            "The device 'cuda' needs numba-cuda, with Python 3.14 or earlier and a NumPy below 2.5. "
            "In bitloc's source folder, run: pip install '.[cuda]'"
        )


def _capability() -> tuple[int, int] | None:
    """Of the first GPU. The driver is asked directly, so that nobody installs the extra only to learn there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(gpu), 0):
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, gpu)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, gpu)
    return major.value, minor.value
