"""Running a kernel. Threads that are at the same instruction take it together, as one NumPy operation."""

from functools import cache

import numpy as np

from tests.gpu_simulator.arithmetic import TYPES, bit_product, meaning
from tests.gpu_simulator.memory import Fault
from tests.gpu_simulator.ptx import MEETINGS, constant, members, register_type

_meaning, _constant, _register_type = cache(meaning), cache(constant), cache(register_type)
_ATOMICS = {"add": np.add, "or": np.bitwise_or, "min": np.minimum}
U32, U64 = TYPES["u32"], TYPES["u64"]


class Launch:
    def __init__(self, code, memory, blocks, size, arguments):
        self.code, self.memory, self.size = code, memory, size
        threads = np.arange(blocks * size)
        self.launched = memory.clock = memory.clock + 1
        self.since, self.running = np.full(blocks, self.launched), np.full(blocks, size)
        self.registers = {
            "%tid.x": threads % size, "%ctaid.x": threads // size, "%laneid": threads % size % 32,
            "%ntid.x": np.full(len(threads), size),
        }  # fmt: skip
        self.registers = {name: values.astype(U32) for name, values in self.registers.items()}
        for name, count in code.shared.items():
            self.registers[name] = U64.type(
                [memory.address(memory.allocate(count, "u1")) for _ in range(blocks)]
            ).repeat(size)
        for name, values in code.tables.items():
            (table := memory.allocate(values.shape, values.dtype))[:] = values
            self.registers[name] = np.full(len(threads), memory.address(table), U64)
        self.arguments = {
            name: np.array([value]).astype(kind) for (name, kind), value in zip(code.parameters, arguments, strict=True)
        }
        self.count, self.ready, self.waiting = len(threads), {0: [threads]}, {}
        self.offered = np.zeros(self.count, U32)

    def run(self):
        with np.errstate(all="ignore"):
            while self.ready or self.waiting:
                if self.ready:
                    at = min(self.ready)
                    self._follow(at, self.ready.pop(at))
                else:
                    self._release()

    def _release(self):
        """Let on the warps, or else the blocks, whose threads have all come to one meeting."""
        names = {at: self.code.lines[at].words[0] for at in sorted(self.waiting)}
        # A warp's lanes may be at different shuffles, which the compiler makes when it copies one into two branches.
        meetings = [[at for at in names if names[at] == "shfl"], *([at] for at in names if names[at] != "shfl")]
        for places in sorted(filter(None, meetings), key=lambda places: names[places[0]] == "bar"):
            size = self.size if names[places[0]] == "bar" else 32
            parts = [np.sort(np.concatenate(self.waiting[at])) for at in places]
            come = np.bincount(np.concatenate(parts) // size, minlength=self.count // size)
            whole = (come == (self.running if names[places[0]] == "bar" else 32)) & (come > 0)
            if not whole.any():
                continue
            if names[places[0]] == "bar":
                self.since[whole] = self.memory.clock = self.memory.clock + 1
            going = {at: threads[whole[threads // size]] for at, threads in zip(places, parts, strict=True)}
            for at, threads in zip(places, parts, strict=True):
                del self.waiting[at]
                self._queue(at, threads[~whole[threads // size]])
                if names[at] == "shfl":
                    self.offered[going[at]] = self.registers[self.code.lines[at].operands[1]][going[at]]
            for at, threads in going.items():
                if len(threads):
                    self._follow(at, [threads])
            return
        raise Fault("threads wait for others that never come")

    def _queue(self, at, threads):
        if len(threads):
            (self.waiting if self.code.lines[at].words[0] in MEETINGS else self.ready).setdefault(at, []).append(
                threads
            )

    def _follow(self, at, parts):
        self.threads, self.read, self.written = np.concatenate(parts), {}, {}
        while True:
            guard, words, operands = self.code.lines[at]
            at += 1
            if words[0] == "ret":
                self.running -= np.bincount(self.threads // self.size, minlength=len(self.running))
                return
            if words[0] == "bra":
                taken = self._each(self._get(guard.lstrip("!"), TYPES["pred"]) != (guard[0] == "!") if guard else True)
                self._queue(self.code.labels[operands[0]], self.threads[taken])
                self._queue(at, self.threads[~taken])
                break
            if guard:
                raise NotImplementedError(words)
            getattr(self, f"_{words[0]}", self._plain)(words, *operands)
            if at in self.code.starts:
                self._queue(at, self.threads)
                break
        for name in self.written.keys() & self.code.lasting:
            if name not in self.registers:
                self.registers[name] = np.zeros(self.count, self.written[name].dtype)
            self.registers[name][self.threads] = self.written[name]

    def _each(self, values):
        return np.broadcast_to(values, self.threads.shape)

    def _get(self, name, kind):
        """One value for all threads, where they agree, or one for each."""
        if name not in self.read:
            if name[0] in "-0123456789":
                self.read[name] = _constant(name)
            else:  # the compiler may move a register that it has not set
                values = self.registers[name][self.threads] if name in self.registers else np.zeros(1, U64)
                self.read[name] = values[:1] if values[0] == values[-1] and (values == values[0]).all() else values
        values = self.read[name]
        return values.astype(bool) if kind.kind == "b" else values.astype(f"u{kind.itemsize}", copy=False).view(kind)

    def _set(self, name, values):
        kind = _register_type(name)
        self.read[name] = self.written[name] = (
            values.view(kind) if values.itemsize == kind.itemsize else values.astype(kind)
        )

    def _plain(self, words, target, *sources):
        function, kinds = _meaning(tuple(words))
        self._set(target, function(*map(self._get, sources, kinds)))

    def _mov(self, words, target, source):
        if source[0] == "{":
            low, high = (self._get(name, U32).astype(U64) for name in members(source))
            self._set(target, low | high << 32)
        elif target[0] == "{":
            for name, shift in zip(members(target), (0, 32), strict=True):
                self._set(name, (self._get(source, U64) >> shift).astype(U32))
        else:
            self._plain(words, target, source)

    def _cells(self, operand, kind, number=0):
        base, _, offset = operand.strip("[]").partition("+")
        return self.memory.cells(self._get(base, U64) + _constant(str(int(offset or 0) + number * kind.itemsize)), kind)

    def _note(self, cells, kind, writing):
        since = self.since[self.threads // self.size]
        self.memory.note(self._each(cells), kind.itemsize, writing, self.threads, self.size, since, self.launched)

    def _ld(self, words, target, source):
        kind = TYPES[words[-1]]
        if words[1] == "param":
            self._set(target, self.arguments[source.strip("[]")].view(kind))
            return
        for number, name in enumerate(members(target)):
            memory, cells = self._cells(source, kind, number)
            self._note(cells, kind, False)
            self._set(name, memory[cells])

    def _st(self, words, target, source):
        memory, cells = self._cells(target, kind := TYPES[words[-1]])
        self._note(cells, kind, True)
        memory[self._each(cells)] = self._get(source, kind)

    def _atom(self, words, target, address, source):
        memory, cells = self._cells(address, kind := TYPES[words[-1]])
        before = np.empty(len(self.threads), kind)
        for n, (cell, value) in enumerate(zip(self._each(cells), self._each(self._get(source, kind)), strict=True)):
            before[n], memory[cell] = memory[cell], _ATOMICS[words[2]](memory[cell], value)
        self._set(target, before)

    def _bar(self, words, number):
        pass

    def _shfl(self, words, targets, source, distance, *whole_warp):
        assert words[2] == "bfly"
        self._set(targets.split("|")[0], self.offered[self.threads ^ self._get(distance, U32)])

    def _vote(self, words, target, source, whole_warp):
        assert words[2] == "ballot"
        votes = np.packbits(self._each(self._get(source, TYPES["pred"])), bitorder="little")
        self._set(target, votes.view(U32).repeat(32))

    def _mma(self, words, targets, *fragments):
        assert ".".join(words).endswith("m16n8k256.row.col.s32.b1.b1.s32.and.popc")
        results = bit_product(*([self._each(self._get(name, U32)) for name in members(each)] for each in fragments))
        for name, values in zip(members(targets), results, strict=True):
            self._set(name, values)
