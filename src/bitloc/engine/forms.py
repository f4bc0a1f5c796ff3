"""The three ways to count differing bits, each a few lines of LLVM that `tiles.emit_tile` builds its loop around."""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
SPAN = 64  # outputs; a whole number of blocks in every form


class Form:
    """XOR and population count on whole vectors, a 32-bit word of one output's weights in each lane."""

    name: str
    needs: tuple[str, ...] = ()
    rows = 4
    vectors = 4
    """A tile of `rows` × `vectors` counters stays in registers."""
    lanes: int
    """Outputs in a vector."""
    counter: ir.VectorType
    safe_words: int
    """How many words the counters can take before they might overflow."""
    word_bytes = 4
    """What one word of one output's weights takes once arranged."""

    @property
    def block(self) -> int:
        return self.vectors * self.lanes

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        """(blocks, block, words) uint32 -> the bytes that `count` reads in order."""
        return np.ascontiguousarray(weights.transpose(0, 2, 1)).view(np.uint8)

    def count(self, builder: Any, words: list[Any], weights: Any, counters: list[list[Any]]) -> None:
        """Add to `counters[row][vector]` the bits that differ between each row's word and the block's next words."""
        lanes = ir.VectorType(I32, self.lanes)
        loaded = [load_vector(builder, weights, vector * 4 * self.lanes, lanes) for vector in range(self.vectors)]
        ctpop = declare(builder, f"llvm.ctpop.v{self.counter.count}{self.counter.element}", self.counter, 1)
        for word, row in zip(words, counters, strict=True):
            spread = splat(builder, word, self.lanes)
            for vector, weight in enumerate(loaded):
                different = builder.bitcast(builder.xor(spread, weight), self.counter)
                row[vector] = builder.add(row[vector], builder.call(ctpop, [different]))

    def widen(self, builder: Any, counter: Any) -> Any:
        """A counter as `lanes` int32."""
        return counter


class Avx512(Form):
    name, needs = "avx512", ("avx512f", "avx512vpopcntdq")
    lanes, counter, safe_words = 16, ir.VectorType(I32, 16), 1 << 20


class Portable(Form):
    """Counts in bytes on 128-bit vectors, which is NEON's `cnt`. LLVM finds an equivalent on any other processor."""

    name = "portable"
    lanes, counter, safe_words = 4, ir.VectorType(I8, 16), 31

    def widen(self, builder: Any, counter: Any) -> Any:
        lanes = ir.VectorType(I32, 4)
        words, mask = builder.bitcast(counter, lanes), lanes([0x00FF00FF] * 4)
        pairs = builder.add(builder.and_(words, mask), builder.and_(builder.lshr(words, lanes([8] * 4)), mask))
        return builder.and_(builder.add(pairs, builder.lshr(pairs, lanes([16] * 4))), lanes([0xFFFF] * 4))


class Avx2(Form):
    """AVX2 cannot count bits, so weights are spread to a nibble a byte and `pshufb` looks the counts up.

    Each nibble of activations picks the table, so the XOR is free.
    """

    name, needs = "avx2", ("avx2",)
    vectors, lanes, counter, safe_words, word_bytes = 2, 32, ir.VectorType(I8, 32), 7, 8

    def arrange(self, weights: np.ndarray) -> np.ndarray:
        nibbles = weights[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15
        return np.ascontiguousarray(nibbles.transpose(0, 2, 3, 1), np.uint8)

    def count(self, builder: Any, words: list[Any], weights: Any, counters: list[list[Any]]) -> None:
        shuffle = declare(builder, "llvm.x86.avx2.pshuf.b", self.counter, 2)
        # It never saturates. But LLVM reorders plain additions until the counters no longer fit in registers.
        add = declare(builder, "llvm.uadd.sat.v32i8", self.counter, 2)
        tables = _nibble_tables(builder.module)
        for nibble in range(8):
            loaded = [
                load_vector(builder, weights, nibble * self.block + 32 * v, self.counter) for v in range(self.vectors)
            ]
            for word, row in zip(words, counters, strict=True):
                chosen = builder.zext(builder.and_(builder.lshr(word, I32(4 * nibble)), I32(15)), I64)
                table = builder.load(builder.gep(tables, [I64(0), chosen]), align=32)
                for vector, weight in enumerate(loaded):
                    row[vector] = builder.call(add, [row[vector], builder.call(shuffle, [table, weight])])

    def widen(self, builder: Any, counter: Any) -> Any:
        return builder.zext(counter, ir.VectorType(I32, 32))


FORMS = (Avx512(), Avx2(), Portable())
"""Fastest first."""


def supported_forms() -> list[Form]:
    """The forms that the processor Numba compiles for can run."""
    features = numba.config.CPU_FEATURES
    flags = (binding.get_host_cpu_features().flatten() if features is None else features).split(",")
    return [form for form in FORMS if all(f"+{need}" in flags for need in form.needs)]


def aligned_empty(size: int, dtype: np.dtype) -> np.ndarray:
    """It starts on a cache line, so that no vector load spans two."""
    room = np.empty(size * dtype.itemsize + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][: size * dtype.itemsize].view(dtype)


def splat(builder: Any, value: Any, count: int) -> Any:
    vector = ir.VectorType(value.type, count)
    first = builder.insert_element(vector(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, vector(ir.Undefined), ir.VectorType(I32, count)(None))


def load_vector(builder: Any, pointer: Any, offset: int, kind: ir.VectorType) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [I64(offset)]), kind.as_pointer()), align=1)


def declare(builder: Any, name: str, kind: ir.VectorType, arguments: int) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * arguments), name)


def _nibble_tables(module: Any) -> Any:
    """tables[a][w] = popcount(a XOR w), in both halves of a vector."""
    if "nibble_tables" not in module.globals:
        row = ir.VectorType(I8, 32)
        rows = [row([(a ^ w % 16).bit_count() for w in range(32)]) for a in range(16)]
        cgutils.global_constant(module, "nibble_tables", ir.ArrayType(row, 16)(rows)).align = 32
    return module.globals["nibble_tables"]
