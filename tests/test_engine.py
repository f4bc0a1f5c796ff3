import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding, ir

from bitloc import BitlocError
from bitloc.engine import cpu
from bitloc.engine.cpu import CpuEngine
from bitloc.engine.forms import FORMS, I8, I32, I64, supported_forms
from bitloc.engine.graph import INPUT, BinaryConv, Graph, Threshold, pack_bits, unpack_bits
from bitloc.engine.tiles import emit_tile


@pytest.fixture(params=FORMS, ids=lambda form: form.name)
def form(request):
    if request.param not in supported_forms():
        pytest.skip(f"this processor lacks {', '.join(request.param.needs)}")
    return request.param.name


def words(rng, *shape):
    return rng.integers(0, 2**32, shape, dtype=np.uint32)


def plain_convolution(bits, operation):
    x, w = unpack_bits(bits) * 2.0 - 1, unpack_bits(operation.weights) * 2.0 - 1
    taps = (np.arange(0, x.shape[1], operation.stride)[:, None] + np.arange(operation.kernel)) % x.shape[1]
    return x[:, taps].reshape(len(x), len(taps), -1) @ w.T


@given(
    seed=st.integers(0, 2**32 - 1),
    rows=st.integers(1, 9),
    stride=st.integers(1, 3),
    width=st.integers(1, 9),
    outputs=st.integers(1, 150),
)
def test_any_convolution_equals_the_plain_one(form, seed, rows, stride, width, outputs):
    rng = np.random.default_rng(seed)
    kernel = int(rng.integers(1, rows * stride + 1))
    operation = BinaryConv(INPUT, "out", kernel, stride, words(rng, outputs, kernel * width))
    images = words(rng, 2, rows * stride, width)
    sums = CpuEngine(Graph(rows * stride, 32 * width, (operation,)), form).run(images)
    assert np.array_equal(sums, plain_convolution(images, operation))


@given(seed=st.integers(0, 2**32 - 1), outputs=st.integers(1, 400))
def test_some_spans_equal_that_part_of_the_whole(form, seed, outputs):
    rng = np.random.default_rng(seed)
    engine = CpuEngine(Graph(5, 64, (BinaryConv(INPUT, "out", 3, 1, words(rng, outputs, 6)),)), form)
    images, spans = words(rng, 2, 5, 2), np.flatnonzero(rng.random(8) < 0.5)
    assert np.array_equal(
        engine.run(images, spans), engine.run(images)[..., np.isin(np.arange(outputs) // cpu.SPAN, spans)]
    )


def test_counters_hold_when_every_bit_differs(form):
    graph = Graph(4, 32 * 600, (BinaryConv(INPUT, "out", 4, 1, np.zeros((3, 2400), np.uint32)),))
    assert (CpuEngine(graph, form).run(np.full((1, 4, 600), 2**32 - 1, np.uint32)) == -32 * 2400).all()


@pytest.mark.parametrize("batch", [1, 13])
def test_a_graph_gives_the_plain_result_on_any_number_of_threads(form, batch, monkeypatch):
    monkeypatch.setattr(cpu, "_WORDS_WORTH_A_THREAD", 1)
    rng = np.random.default_rng(0)
    first, last = BinaryConv(INPUT, "a", 3, 2, words(rng, 96, 6)), BinaryConv("b", "c", 5, 1, words(rng, 300, 15))
    middle = Threshold("a", "b", rng.integers(-8, 8, 96, dtype=np.int32), words(rng, 3))
    graph, images = Graph.from_parts(*Graph(10, 64, (first, middle, last)).to_parts()), words(rng, batch, 10, 2)
    bits = pack_bits(plain_convolution(images, first) >= middle.thresholds) ^ middle.flips
    for threads in (1, 2, 3):
        tensors = CpuEngine(graph, form, threads).trace(images)
        assert np.array_equal(tensors["b"], bits) and np.array_equal(tensors["c"], plain_convolution(bits, last))


def test_what_does_not_fit_is_refused():
    operation = BinaryConv(INPUT, "out", 2, 1, np.zeros((3, 2), np.uint32))
    with pytest.raises(BitlocError, match="does not fit"):
        Graph(4, 64, (operation,))
    with pytest.raises(BitlocError, match="shape"):
        CpuEngine(Graph(4, 32, (operation,))).run(np.zeros((1, 3, 1), np.uint32))
    with pytest.raises(BitlocError, match="Choose from"):
        CpuEngine(Graph(4, 32, (operation,)), "sse")


@pytest.mark.parametrize(
    ("form", "triple", "processor", "instruction"),
    [
        (FORMS[0], "x86_64-linux-gnu", "icelake-server", "vpopcntd"),
        (FORMS[1], "x86_64-linux-gnu", "haswell", "vpshufb"),
        (FORMS[2], "aarch64-linux-gnu", "cortex-a78", "cnt\tv"),
    ],
)
def test_each_form_compiles_to_its_instruction(form, triple, processor, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(processor)
    except RuntimeError:
        pytest.skip(f"this llvmlite has no {triple} back end")
    module = ir.Module()
    kinds = [I32.as_pointer(), I64, I8.as_pointer(), I64, I32.as_pointer(), I64]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tile(builder, form, *function.args)
    builder.ret_void()
    assert machine.emit_assembly(binding.parse_assembly(str(module))).count(instruction) >= 16
