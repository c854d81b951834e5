"""Finds the loads and stores that go through global memory in order, which gain from prefetching.

A processor's own prefetcher stops at each page's end, and while a kernel works on other data.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from accy.ir import BufferType, Kernel, Op, Var

PAGE = 4096


def is_global(buffer: Var) -> bool:
    return isinstance(buffer.type, BufferType) and buffer.type.space == "global"


def moved_lanes(access: Op) -> int:
    return math.prod((access.result if access.results else access.operands[2]).shape)


def find_streams(kernel: Kernel) -> set[Op]:
    """The accesses that move on a little with each trip of a loop that may be long."""
    ops = list(kernel.body.walk())
    numbers = {
        op.result: int(op.attrs["value"].array.item())
        for op in ops
        if op.name == "constant" and op.result.format.is_integer and not op.result.shape
    }
    streams = {access for op in ops if op.name == "for" for access in _streams(op, numbers)}
    # What lies past a gathered row is not what comes next.
    gathered = _from_data(ops)
    return {access for access in streams if access.operands[1] not in gathered}


def _from_data(ops: Iterable[Op]) -> set[Var]:
    found: set[Var] = set()
    for op in ops:
        if op.name == "load" or not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def _streams(loop: Op, numbers: Mapping[Var, int]) -> Iterator[Op]:
    (body,), (lower, upper, step, *_) = loop.regions, loop.operands
    if step not in numbers or any(op.name == "prefetch" for op in body.ops):
        return
    length = numbers.get(upper, PAGE) - numbers.get(lower, 0)
    # How much each value grows in a trip, if it does so evenly.
    strides = {body.params[0]: numbers[step]}
    sums: dict[Var, tuple[Var, int]] = {}
    passes: dict[tuple[Var, Var], list[tuple[int, Op]]] = defaultdict(list)
    for op in body.walk():
        if op.name in ("load", "store"):
            buffer, index, *_ = op.operands
            stride = strides.get(index, 0) * buffer.format.nbytes
            if moved_lanes(op) > 1 and is_global(buffer) and stride < PAGE // 2 <= length * stride:
                if moved_lanes(op) < strides[index]:
                    yield op
                else:
                    base, offset = sums.get(index, (index, 0))
                    passes[buffer, base].append((offset * buffer.format.nbytes, op))
        elif op.name == "add" and not strides.keys().isdisjoint(op.operands):
            strides[op.result] = sum(strides.get(operand, 0) for operand in op.operands)
            if op.operands[1] in numbers:
                sums[op.result] = op.operands[0], numbers[op.operands[1]]
        elif op.name == "mul" and op.operands[0] in strides and op.operands[1] in numbers:
            strides[op.result] = strides[op.operands[0]] * numbers[op.operands[1]]
    # A window's taps pass over the same memory, so only the one in front need prefetch.
    for accesses in passes.values():
        ahead = math.inf
        for offset, op in sorted(accesses, key=lambda access: -access[0]):
            if ahead - offset >= PAGE:
                yield op
            ahead = offset
