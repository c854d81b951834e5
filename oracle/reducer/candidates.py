"""A program or launch with its inputs, and how to make one from a changed body."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from accy.ir import Array, Kernel, Op, Port, Program, Region, Tree, Var
from accy.ptx_kernel import PtxKernel
from oracle.reducer.edits import Replacement, edit, prune, used_in
from properties import Launch


@dataclass(frozen=True, eq=False)
class Candidate:
    function: Program | Launch
    inputs: tuple[Array, ...]

    @property
    def code(self) -> Program | Kernel:
        return self.kernel if isinstance(self.function, Launch) else self.function

    @property
    def kernel(self) -> Kernel:
        assert isinstance(self.launch.kernel, Kernel), "PTX is not reduced"
        return self.launch.kernel

    @property
    def body(self) -> Region:
        return self.code.body

    @property
    def program(self) -> Program:
        assert isinstance(self.function, Program)
        return self.function

    @property
    def launch(self) -> Launch:
        assert isinstance(self.function, Launch)
        return self.function

    @property
    def key(self) -> Hashable:
        """Equal for candidates that would be judged alike."""
        digest = hashlib.sha256(b"".join(x.tobytes() for x in self.inputs)).digest()
        key = self.code.fingerprint, tuple(x.shape for x in self.inputs), digest
        if isinstance(launch := self.function, Launch):
            shape = launch.grid, launch.block, launch.shared_bytes
            return key, shape, tuple(launch.outputs), launch.reference is None
        return key, self.program.original

    def edited(self, replacements: Mapping[Op, Replacement]) -> Candidate:
        return self.with_body(edit(self.body, replacements))

    def with_body(self, body: Region, values: Mapping[Var, Array] | None = None) -> Candidate:
        """A copy with `body`, pruned. `values` has the arrays for a graph's new parameters."""
        body = prune(body, self.code)
        if isinstance(self.function, Launch):
            kernel = replace(self.kernel, body=body)
            return Candidate(replace(self.function, kernel=kernel), self.inputs)
        program, before, used = self.function, self.body, used_in(body)
        body = replace(body, params=tuple(var for var in body.params if var in used))
        arrays = {**dict(zip(before.params, self.inputs, strict=True)), **(values or {})}
        inputs = _ports(body.params, zip(before.params, program.inputs, strict=True), "v")
        outputs = _ports(body.yields, zip(before.yields, program.outputs, strict=True), "y")
        trees = Tree.of(body.params), Tree.of(body.yields)
        changed = Program(program.name, body, program.math, inputs, outputs, *trees)
        return Candidate(changed, tuple(arrays[var] for var in body.params))


def count_ops(function: Program | Kernel | PtxKernel | Launch) -> int:
    """The ops at any depth, but for constants; or the statements of PTX."""
    code = function.kernel if isinstance(function, Launch) else function
    if isinstance(code, PtxKernel):
        return code.text.count(";")
    return len(working_ops(code.body.walk()))


def working_ops(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.name != "constant"]


def fresh_names(prefix: str, taken: Iterable[str]) -> Iterator[str]:
    used, names = set(taken), (f"{prefix}{number}" for number in itertools.count())
    return (name for name in names if name not in used)


def _ports(vars: Sequence[Var], known: Iterable[tuple[Var, Port]], prefix: str) -> tuple[Port, ...]:
    """A value that had a port keeps it, and no other value gets a name that was in use."""
    ports = dict(known)
    names = fresh_names(prefix, (port.name for port in ports.values()))
    return tuple(ports.pop(var) if var in ports else Port.of(next(names), var) for var in vars)
