"""The packed engine beside the same network in torch float32, on one thread.

Each form runs in a process of its own, so that Numba and torch can both be held to its instruction set.
"""

import json
import os
import subprocess
import sys
import timeit

import numpy as np

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.forms import supported_forms

_ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt", "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}  # fmt: skip


def compare(place):
    rows = []
    for form in (form.name for form in supported_forms()):
        environment = os.environ | (_ONLY_AVX2 if form == "avx2" else {})
        arguments = [sys.executable, "-m", "benchmarks.network", str(place.site), form]
        rows += json.loads(subprocess.run(arguments, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    return [{"Site": place.name, **row} for row in rows]


def _microseconds(function, batch):
    function()
    calls = max(1, 64 // batch)
    return 1e6 * np.median(timeit.repeat(function, number=calls, repeat=15)) / calls / batch


def _measure(site, form):
    import torch

    import bitloc
    from bitloc.engine.graph import unpack_bits
    from bitloc.learning.layers import hard_sign, windows
    from bitloc.learning.network import as_signs

    torch.set_num_threads(1)
    graph = bitloc.Site.load(site).finder.proposer.graph
    first, threshold, last = graph.operations
    # Weights are made ±1 and the norm is folded beforehand: torch pays only for running the network.
    weights = [as_signs(operation.weights) for operation in (first, last)]
    offsets, signs = (
        torch.tensor(threshold.thresholds - 0.5).float(),
        torch.tensor(1 - 2.0 * unpack_bits(threshold.flips)).float(),
    )
    kernels = [
        w.view(len(w), op.kernel, -1).permute(0, 2, 1).contiguous()
        for w, op in zip(weights, (first, last), strict=True)
    ]

    def by_product(x, layer, operation):
        return windows(x, operation.kernel, operation.stride) @ weights[layer].T

    def by_convolution(x, layer, operation):
        wrapped = torch.nn.functional.pad(x.transpose(1, 2), (0, operation.kernel - operation.stride), "circular")
        return torch.nn.functional.conv1d(wrapped, kernels[layer], stride=operation.stride).transpose(1, 2)

    @torch.inference_mode()
    def forward(x, convolve):
        return convolve(hard_sign((convolve(x, 0, first) - offsets) * signs), 1, last)

    for batch in (1, 32):
        images = np.random.default_rng(0).integers(
            0, 2**32, (batch, graph.columns, graph.channels // 32), dtype=np.uint32
        )
        floats, engines = as_signs(images), [CpuEngine(graph, form, threads) for threads in (1, 2)]
        assert np.array_equal(engines[0].run(images), forward(floats, by_product))
        theirs = min(
            _microseconds(lambda x=floats, way=way: forward(x, way), batch) for way in (by_product, by_convolution)
        )
        one, two = (_microseconds(lambda e=engine, x=images: e.run(x), batch) for engine in engines)
        yield {
            "Form": form, "Batch": batch, "µs an image": f"{one:.0f}", "torch µs": f"{theirs:.0f}",
            "Times as fast": f"{theirs / one:.1f}", "µs on two threads": f"{two:.0f}",
        }  # fmt: skip


if __name__ == "__main__":
    print(json.dumps(list(_measure(*sys.argv[1:]))))
