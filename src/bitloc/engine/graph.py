"""A packed model: a list of operations on named tensors, and its weights. Every back end runs this same graph.

A tensor is (batch, columns, channels). Bits are packed 32 to a uint32, lowest first, with 1 for +1 and 0 for −1.
Sums are int32. Nothing here depends on a processor, and nothing is rounded. A graph whose input is real holds
`real_operations` instead.
"""

from dataclasses import dataclass, fields
from typing import Any, get_args

import numpy as np

from bitloc.engine.real_operations import RealOperation, Shape
from bitloc.errors import BitlocError

INPUT = "image"


@dataclass(frozen=True, eq=False)
class BinaryConv:
    """Bits -> sums. Output column j is the ±1 dot product with `kernel` input columns from j·stride on, wrapping."""

    source: str
    target: str
    kernel: int
    stride: int
    weights: np.ndarray
    """(outputs, kernel·channels / 32) uint32."""

    def output_shape(self, kind: str, columns: int, channels: int) -> tuple[str, int, int]:
        fits = self.weights.dtype == np.uint32 and self.weights.shape[1:] == (self.kernel * channels // 32,)
        if not (
            kind == "bits" and fits and 0 < self.kernel <= columns and self.stride > 0 and columns % self.stride == 0
        ):
            raise BitlocError(f"The convolution to {self.target!r} does not fit its input.")
        return "sums", columns // self.stride, len(self.weights)


@dataclass(frozen=True, eq=False)
class Threshold:
    """Sums -> bits: `(sum >= threshold) XOR flip`, channel by channel."""

    source: str
    target: str
    thresholds: np.ndarray
    """(channels,) int32."""
    flips: np.ndarray
    """(channels / 32,) uint32."""

    def output_shape(self, kind: str, columns: int, channels: int) -> tuple[str, int, int]:
        typed = self.thresholds.dtype == np.int32 and self.flips.dtype == np.uint32
        if not (kind == "sums" and typed and self.thresholds.shape == (channels,) == (32 * self.flips.size,)):
            raise BitlocError(f"The threshold to {self.target!r} does not fit its input.")
        return "bits", columns, channels


Operation = BinaryConv | Threshold | RealOperation
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Operation)}


def inputs_of(operation: Operation) -> tuple[str, ...]:
    return operation.source, *getattr(operation, "others", ())


@dataclass(frozen=True, eq=False)
class Graph:
    columns: int
    channels: int
    """Of the input."""
    operations: tuple[Operation, ...]
    """In the order that they run. The last one gives the result."""
    takes: str = "bits"

    def __post_init__(self) -> None:
        self.shapes()  # the kernels check no bounds, so a graph that does not add up must never exist

    def shapes(self) -> dict[str, Shape]:
        """Each tensor's kind ("bits", "sums" or "reals"), columns and channels."""
        shapes = {INPUT: (self.takes, self.columns, self.channels)}
        for operation in self.operations:
            if any(name not in shapes for name in inputs_of(operation)) or operation.target in shapes:
                raise BitlocError(f"The operation from {operation.source!r} to {operation.target!r} is out of order.")
            first, *others = (shapes[name] for name in inputs_of(operation))
            shapes[operation.target] = operation.output_shape(*first, *others)
        return shapes

    def result_shape(self) -> Shape:
        return self.shapes()[self.operations[-1].target]

    def check_images(self, images: np.ndarray) -> None:
        packed = self.takes == "bits"
        shape, kind = (self.columns, self.channels // (32 if packed else 1)), "uint32" if packed else "float"
        if not (images.dtype == np.uint32 if packed else images.dtype.kind == "f") or images.shape[1:] != shape:
            raise BitlocError(f"The model takes {kind} images of shape {shape}, not {images.dtype} {images.shape[1:]}.")

    def largest_sum(self) -> int:
        """No sum in any tensor is further from zero."""
        return max(32 * op.weights.shape[1] for op in self.operations if isinstance(op, BinaryConv))

    def to_parts(self, prefix: str = "") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description for JSON, and the arrays that it names."""
        described, arrays = [], {}
        for operation in self.operations:
            entry = {"kind": type(operation).__name__}
            for field in fields(operation):
                value = getattr(operation, field.name)
                if isinstance(value, np.ndarray):
                    arrays[f"{prefix}{operation.target}.{field.name}"] = value
                else:
                    entry[field.name] = value
            described.append(entry)
        return {
            "columns": self.columns,
            "channels": self.channels,
            "takes": self.takes,
            "operations": described,
        }, arrays

    @classmethod
    def from_parts(cls, description: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str = "") -> "Graph":
        operations = []
        for entry in description["operations"]:
            kind = _KINDS[entry["kind"]]
            stem = prefix + entry["target"]
            values = [entry[f.name] if f.name in entry else arrays[f"{stem}.{f.name}"] for f in fields(kind)]
            operations.append(kind(*values))
        return cls(description["columns"], description["channels"], tuple(operations), description.get("takes", "bits"))


def pack_bits(values: np.ndarray) -> np.ndarray:
    """(..., 32·n) booleans -> (..., n) uint32."""
    return np.ascontiguousarray(np.packbits(values, axis=-1, bitorder="little")).view(np.uint32)


def unpack_bits(words: np.ndarray) -> np.ndarray:
    """(..., n) uint32 -> (..., 32·n) uint8."""
    return np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
