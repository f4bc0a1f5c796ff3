"""Reading a kernel's PTX."""

import re
from typing import NamedTuple

import numpy as np

from tests.gpu_simulator.arithmetic import TYPES

MEETINGS = ("shfl", "vote", "mma", "bar")
"""Instructions at which threads wait for their warp or their block."""
_REGISTERS = {"p": "pred", "rs": "b16", "r": "b32", "f": "b32", "temp": "b32", "rd": "b64", "fd": "b64"}


class Line(NamedTuple):
    guard: str
    words: list
    operands: list


class Code:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*", "", ptx)
        head, body = re.search(r"\.entry \S+\((.*?)\)\s*\{(.*?)\n\}", ptx, re.DOTALL).groups()
        self.parameters = [(name, TYPES[kind]) for kind, name in re.findall(r"\.param \.(\w+) (\w+)", head)]
        self.shared = {name: int(size) for name, size in re.findall(r"\.shared .*? (\S+)\[(\d+)\];", ptx)}
        self.tables = {
            name: np.resize(np.array(values.split(",") + ["0"] * int(size), np.uint8), int(size))
            for name, size, values in re.findall(r"\.global .*? (\S+)\[(\d+)\] = \{(.*?)\};", ptx)
        }
        self.lines, self.labels = [], {}
        for label, guard, name, operands in re.findall(r"^\s*(?:(\$\w+):|(@\S+)?\s*([a-z][\w.]*)([^;]*);)", body, re.M):
            if label:
                self.labels[label] = len(self.lines)
            else:
                self.lines.append(Line(guard[1:], name.split("."), re.findall(r"\{.*?\}|[^\s,]+", operands)))
        self.starts = {*self.labels.values()} | {n for n, line in enumerate(self.lines) if line.words[0] in MEETINGS}
        """Of the runs of instructions that threads take together."""
        self.lasting, made = set(), set()
        """Registers that are read in another run than wrote them."""
        for n, line in enumerate(self.lines):
            made = set() if n in self.starts or self.lines[n - 1].words[0] == "bra" else made
            registers = [set(re.findall(r"%\w+", operand)) for operand in (line.guard, *line.operands, "")]
            written = set() if line.words[0] == "st" else registers.pop(1)
            self.lasting |= set().union(*registers) - made
            made |= written


def register_type(name):
    return TYPES[_REGISTERS[name.strip("%0123456789")]]


def members(operand):
    return operand.strip("{}").split(", ")


def constant(text):
    """Its bits."""
    return np.array([int(text[2:], 16) if text[:2] in ("0d", "0f") else int(text.rstrip("U"), 0) % 2**64], np.uint64)
