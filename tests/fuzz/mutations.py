"""Seeded damage to a file's bytes."""

import re

import numpy as np

_NUMBER = re.compile(rb"-?\d+(\.\d+)?(e[-+]?\d+)?")
_VALUE = re.compile(rb'"[^"\n]{0,40}"(?!:)|\[[^][]{0,200}\]|true|false|null|' + _NUMBER.pattern)
_NUMBERS = b"0 -1 1 3 0.5 255 65536 2147483647 4294967296 99999999999999999999 1e-9 1e9 -1e30 1e308 1e999 NaN".split()
_VALUES = (b'""', b'"a"', b'"\\u0000"', b"[]", b"[1]", b"[[1, 2]]", b"{}", b"null", b"true", b"7", b"[" * 3000)
_WORDS = [
    *(np.array(value, "<u4").tobytes() for value in (0, 1, 1000, 2**16, 2**31 - 1, 2**31, 2**32 - 1)),
    *(np.array(value, "<i8").tobytes() for value in (0, -1, 2**32, 2**63 - 1, -(2**63))),
    *(np.array(value, kind).tobytes() for value in (np.nan, np.inf, -3e38, 1e-30, 1e5) for kind in ("<f4", "<f8")),
]


def mutated(content, rng):
    """With one to three faults. `rng` is a `random.Random`."""
    kinds = _IN_TEXT if content[:16].isascii() and b"\0" not in content[:16] else _IN_BYTES
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        if content:
            rng.choice(kinds)(content, rng)
    return bytes(content)


def _place(content, rng):
    """Headers come first and indexes last, and zeros mark the counts and lengths between them."""
    near, anywhere = int(len(content) ** rng.random()) - 1, rng.randrange(len(content))
    return rng.choice((near, len(content) - 1 - near, anywhere, max(content.find(b"\0\0", anywhere) - 1, 0)))


def _cut(content, rng):
    del content[_place(content, rng) :]


def _flip(content, rng):
    for _ in range(rng.choice((1, 1, 4, 30))):
        content[_place(content, rng)] ^= 1 << rng.randrange(8)


def _overwrite(content, rng):
    word, at = rng.choice(_WORDS), _place(content, rng)
    at -= at % len(word) * rng.randrange(2)
    content[at : at + len(word)] = word[: len(content) - at]


def _splice(content, rng):
    """Drop, repeat or blank a stretch."""
    at = _place(content, rng)
    stretch = content[at : at + 2 ** rng.randrange(13)]
    content[at : at + len(stretch)] = rng.choice((b"", 2 * stretch, bytes(len(stretch))))


def _change_line(content, rng):
    lines = content.splitlines(keepends=True)
    at = rng.choice((int(len(lines) ** rng.random()) - 1, rng.randrange(len(lines))))
    lines[at] = rng.choice((b"", 2 * lines[at], rng.choice(lines), lines[at].rstrip()))
    content[:] = b"".join(lines)


def _replacing(pattern, choices):
    def replace(content, rng):
        if spans := [match.span() for match in pattern.finditer(content)]:
            content[slice(*rng.choice(spans[: rng.choice((12, None, None))]))] = rng.choice(choices)

    return replace


_IN_BYTES = (_cut, _flip, _flip, _overwrite, _overwrite, _overwrite, _splice)
_IN_TEXT = (*_IN_BYTES, *[_change_line, _replacing(_VALUE, _VALUES)] * 3, *[_replacing(_NUMBER, _NUMBERS)] * 7)
