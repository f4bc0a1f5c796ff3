"""What PTX's plain instructions do, on an array that has a value for each thread."""

import operator

import numpy as np

TYPES = {"pred": np.dtype(bool), "f32": np.dtype("f4"), "f64": np.dtype("f8")} | {
    f"{letter}{8 * size}": np.dtype(f"{'i' if letter == 's' else 'u'}{size}")
    for letter in "bus"
    for size in (1, 2, 4, 8)
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fused(a, b, c):
    return (a.astype(np.longdouble) * b + c).astype(c.dtype)


def _shifted(a, count, left):
    bits = 8 * a.itemsize
    by = np.minimum(count, bits - 1).astype(a.dtype)
    return np.where((count >= bits) & (left or a.dtype.kind == "u"), a.dtype.type(0), a << by if left else a >> by)


def _inserted(field, base, start, length):
    start, length = start.astype(base.dtype), length.astype(base.dtype)
    mask = (base.dtype.type(1) << length) - 1 << start
    return base & ~mask | field << start & mask


_PLAIN = {
    "add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": abs, "min": np.fmin, "max": np.fmax,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert, "div": _quotient,
    "rem": np.fmod, "fma": _fused, "sqrt": np.sqrt, "rcp": np.reciprocal, "ex2": np.exp2, "mov": lambda a: a,
    "cvta": lambda a: a, "copysign": lambda sign, size: np.copysign(size, sign),
    "popc": lambda a: np.bitwise_count(a).astype(np.uint32),
}  # fmt: skip


def meaning(words):
    """For an instruction's name, split at its dots: its function, and the types of its operands."""
    name, *options, last = words
    kind, u32 = TYPES[last], TYPES["u32"]
    if name == "cvt":
        return _conversion(options[0], TYPES[options[-1]]), [kind]
    if name == "setp":
        compare, or_nan = _COMPARISONS[options[0][:2]], options[0].endswith("u")
        return lambda a, b: np.where((a != a) | (b != b), or_nan, compare(a, b)), [kind] * 2
    if name == "selp":
        return lambda a, b, first: np.where(first, a, b), [kind, kind, TYPES["pred"]]
    if name in ("shl", "shr"):
        return lambda a, count: _shifted(a, count, name == "shl"), [kind, u32]
    if name == "bfi":
        return _inserted, [kind, kind, u32, u32]
    if name == "mul" and "wide" in options:
        return lambda a, b: a.astype(f"{kind.kind}{2 * kind.itemsize}") * b, [kind] * 2
    if name == "mul" and "hi" in options:
        return lambda a, b: (a.astype(object) * b.astype(object) >> 8 * kind.itemsize).astype(kind), [kind] * 2
    if name == "mul":
        return operator.mul, [kind] * 2
    if name == "mad" and options == ["lo"]:
        return lambda a, b, c: a * b + c, [kind] * 3
    if "cc" in options or "sat" in options:
        raise KeyError(words)
    return _PLAIN[name], [kind] * 3


def _conversion(option, kind):
    def convert(a):
        if option not in _ROUNDINGS:
            return a.astype(kind)
        whole = _ROUNDINGS[option](a)
        if kind.kind != "f":  # which saturates
            whole = np.nan_to_num(whole.astype(np.longdouble)).clip(np.iinfo(kind).min, np.iinfo(kind).max)
        return whole.astype(kind)

    return convert


def bit_product(a, b, c):
    """`mma.m16n8k256.and.popc` on fragments of 4, 2 and 4 registers, each (warps·32,).

    Lane 4·g + t has words t and t + 4 of A's rows g and g + 8 and of B's column g, and columns 2·t and 2·t + 1 of
    C's rows g and g + 8.
    """
    a, b = ([register.reshape(-1, 8, 4) for register in fragment] for fragment in (a, b))
    rows, columns = np.block([[a[0], a[2]], [a[1], a[3]]]), np.concatenate(b, 2)
    counts = np.bitwise_count(rows[:, :, None] & columns[:, None]).sum(axis=3, dtype=np.uint32)
    return [c[n] + counts[:, n // 2 * 8 :][:, :8, n % 2 :: 2].ravel() for n in range(4)]
