"""The packed engine beside the same network as int8 in ONNX Runtime and as float32 in torch, on one thread.

Each form runs in a process of its own, so that Numba and torch can both be held to its instruction set. ONNX Runtime
always uses the best that the processor has.
"""

import json
import os
import subprocess
import sys
import timeit

import numpy as np

from bitloc.engine.cpu import CpuEngine
from bitloc.engine.forms import supported_forms
from bitloc.engine.graph import unpack_bits

_ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt", "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}  # fmt: skip


def compare(site):
    rows = []
    for form in (form.name for form in supported_forms()):
        environment = os.environ | (_ONLY_AVX2 if form == "avx2" else {})
        arguments = [sys.executable, "-m", "benchmarks.network", str(site), form]
        rows += json.loads(subprocess.run(arguments, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    return rows


def _microseconds(function, batch):
    function()
    calls = max(1, 64 // batch)
    return 1e6 * np.median(timeit.repeat(function, number=calls, repeat=15)) / calls / batch


def _int8_session(graph, fused):
    """Each convolution as a gather and an integer product, with the weights ±1. `fused` takes the product that also
    converts to float, which ONNX Runtime runs on its fastest integer kernels."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    first, threshold, last = graph.operations
    flips, nodes, constants = unpack_bits(threshold.flips).astype(bool), [], {}

    def node(kind, *inputs, **options):
        names = [x if isinstance(x, str) else f"c{len(nodes)}.{n}" for n, x in enumerate(inputs)]
        constants.update({name: x for name, x in zip(names, inputs, strict=True) if not isinstance(x, str)})
        nodes.append(helper.make_node(kind, names, [f"t{len(nodes)}"], **options))
        return nodes[-1].output[0]

    def convolve(x, operation, columns):
        """Of bits as 0 and 1. The ±1 sum is twice this, less the sum of the weights."""
        taps = (np.arange(0, columns, operation.stride)[:, None] + np.arange(operation.kernel)) % columns
        weights = 2 * unpack_bits(operation.weights).astype(np.int8).T - 1
        x = node("Reshape", node("Gather", x, taps, axis=1), np.array([0, len(taps), -1]))
        scales = np.ones(1, np.float32), np.ones(1, np.float32)
        product = ("MatMulIntegerToFloat", x, weights, *scales) if fused else ("MatMulInteger", x, weights)
        return node(*product, domain="com.microsoft" if fused else ""), weights.sum(axis=0)

    sums, total = convolve("bits", first, graph.columns)
    least = (-(-(threshold.thresholds + total) // 2)).astype(np.float32 if fused else np.int32)
    bits = node("Cast", node("Xor", node("GreaterOrEqual", sums, least), flips), to=TensorProto.UINT8)
    sums, total = convolve(bits, last, graph.columns // first.stride)
    model = helper.make_model(
        helper.make_graph(
            nodes, "network",
            [helper.make_tensor_value_info("bits", TensorProto.UINT8, [None, graph.columns, graph.channels])],
            [helper.make_tensor_value_info(sums, TensorProto.FLOAT if fused else TensorProto.INT32, None)],
            [numpy_helper.from_array(values, name) for name, values in constants.items()],
        ),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)], ir_version=8,
    )  # fmt: skip
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda bits: session.run(None, {"bits": bits})[0], total


def _measure(site, form):
    import torch

    import bitloc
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
        bits, integers = unpack_bits(images), []
        for run, total in (_int8_session(graph, fused) for fused in (False, True)):
            assert np.array_equal(engines[0].run(images), 2 * run(bits) - total)
            integers.append(_microseconds(lambda run=run, x=bits: run(x), batch))
        one, two = (_microseconds(lambda e=engine, x=images: e.run(x), batch) for engine in engines)
        yield {
            "Form": form, "Batch": batch, "µs an image": f"{one:.0f}", "On two threads": f"{two:.0f}",
            "ONNX Runtime int8 µs": f"{min(integers):.0f}", "Times as fast": f"{min(integers) / one:.1f}",
            "torch float32 µs": f"{theirs:.0f}", "Times as fast as that": f"{theirs / one:.1f}",
        }  # fmt: skip


if __name__ == "__main__":
    print(json.dumps(list(_measure(*sys.argv[1:]))))
