"""A stand-in for an NVIDIA GPU, which runs the PTX that NVIDIA's compiler makes of our kernels.

It follows the PTX ISA, and stops at an access outside an array, a race between threads, or an argument of the wrong
type. It says nothing of speed, and leaves out the driver and the last step of compilation, from PTX to machine code.
"""

import pytest

from bitloc.engine.devices import require_device
from bitloc.errors import BitlocError


def why_no_gpu():
    try:
        require_device("cuda")
    except BitlocError as error:
        return str(error)
    return ""


needs_gpu = pytest.mark.skipif(bool(why_no_gpu()), reason=f"needs a GPU and the cuda extra. {why_no_gpu()}")
