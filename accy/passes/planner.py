"""From fused groups to a plan: a kernel for each group, and a buffer for each value."""

from __future__ import annotations

from collections.abc import Sequence

from accy.ir import (
    AccyError,
    BufferType,
    Constant,
    Op,
    Program,
    Region,
    Target,
    Var,
    find_custom_call,
)
from accy.passes.fuse import Fused, Unfused
from accy.passes.plan import Branch, Copy, Launch, Loop, Plan, Slot, Step
from accy.schedules import Group, schedule


def make_plan(fused: Fused, target: Target) -> Plan:
    body = fused.program.body
    inputs, outputs = _slots(body.params), _slots(body.yields)
    steps = _Planner(target).run(fused, inputs, outputs)
    return Plan(fused.program, target, inputs, outputs, steps)


def _slots(vars: Sequence[Var]) -> tuple[Slot, ...]:
    return tuple(Slot(var.format, var.size) for var in vars)


def _copies(to: Sequence[Slot], sources: Sequence[Slot]) -> list[Step]:
    return [Copy(a, b) for a, b in zip(to, sources, strict=True) if a is not b and a.count]


class _Planner:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.slots: dict[Var, Slot] = {}

    def run(
        self, fused: Fused, inputs: Sequence[Slot], outputs: Sequence[Slot]
    ) -> tuple[Step, ...]:
        """The steps that fill `outputs`, none of which is among `inputs`."""
        body = fused.program.body
        self.slots.update(zip(body.yields, outputs, strict=True))
        self.slots.update(zip(body.params, inputs, strict=True))
        steps: list[Step] = []
        for node in fused.nodes:
            steps += [self._launch(node)] if isinstance(node, Group) else self._unfused(node, fused)
        return (*steps, *_copies(outputs, self._of(body.yields)))

    def _of(self, vars: Sequence[Var]) -> tuple[Slot, ...]:
        for var in vars:
            if var not in self.slots:
                (self.slots[var],) = _slots([var])
        return tuple(self.slots[var] for var in vars)

    def _launch(self, group: Group) -> Launch:
        body, made = group.graph.body, schedule(group, self.target)
        return Launch(
            made.kernel,
            made.schedule,
            (made.blocks, 1, 1),
            (made.threads, 1, 1),
            group.graph,
            self._of(body.params),
            self._of(body.yields),
            tuple(Slot(type.format, type.size) for type in made.workspace),
            made.scalars,
            updates=group.kind == "scatter",
        )

    def _unfused(self, node: Unfused, fused: Fused) -> list[Step]:
        op = node.op
        if op.name == "constant":
            value: Constant = op.attrs["value"]
            self.slots[op.result] = Slot(value.type.format, value.type.size, value)
            return []
        operands, results = self._of(op.operands), self._of(op.results)
        if op.name == "if":
            first, second = (self.run(body, operands[1:], results) for body in node.bodies)
            return [Branch(operands[0], first, second)]
        if op.name == "while":
            return self._while(node, operands, results)
        if op.name == "scan":
            return self._scan(node, operands, results)
        return [_custom_call(op, fused.program, operands, results)]

    def _trip(
        self,
        body: Fused,
        inputs: Sequence[Slot],
        carries: Sequence[Slot],
        rest: Sequence[Slot] = (),
    ) -> tuple[Step, ...]:
        """One trip of a loop. New carries are written aside, as the old ones are still read."""
        region = body.program.body
        pairs = zip(carries, region.params, region.yields, strict=False)
        nexts = [slot if old is new else Slot(slot.format, slot.count) for slot, old, new in pairs]
        return (*self.run(body, inputs, [*nexts, *rest]), *_copies(carries, nexts))

    def _while(self, node: Unfused, inits: Sequence[Slot], carries: Sequence[Slot]) -> list[Step]:
        test, body = node.bodies
        (flag,) = _slots(test.program.body.yields)
        loop = Loop(
            self._trip(body, carries, carries), test=self.run(test, carries, [flag]), flag=flag
        )
        return [*_copies(carries, inits), loop]

    def _scan(self, node: Unfused, operands: Sequence[Slot], results: Sequence[Slot]) -> list[Step]:
        (body,), attrs = node.bodies, node.op.attrs
        region, count, end = body.program.body, attrs["carries"], attrs["carries"] + attrs["sliced"]
        carries = results[:count]
        xs, ys = _slots(region.params[count:end]), _slots(region.yields[count:])
        steps = (
            *(Copy(x, stack, stack) for x, stack in zip(xs, operands[count:end], strict=True)),
            *self._trip(body, [*carries, *xs, *operands[end:]], carries, ys),
            *(Copy(stack, y, stack) for y, stack in zip(ys, results[count:], strict=True)),
        )
        return [*_copies(carries, operands[:count]), Loop(steps, attrs["length"], attrs["reverse"])]


def _custom_call(
    op: Op, within: Program, reads: tuple[Slot, ...], writes: tuple[Slot, ...]
) -> Launch:
    target = op.attrs["target"]
    try:
        kernel = find_custom_call(target, op.attrs["version"]).kernel
    except AccyError as error:
        raise error.at(op.source) from None
    types, slots = [param.type for param in kernel.body.params], (*reads, *writes)
    if len(types) != len(slots) or not all(
        type in (BufferType(slot.format), BufferType(slot.format, slot.count))
        for type, slot in zip(types, slots, strict=True)
    ):
        wanted = [BufferType(slot.format, slot.count) for slot in slots]
        message = f"the kernel for {target!r} takes {types}, but this call needs {wanted}"
        raise AccyError("bad_arity", message, op.source)
    assert kernel.grid
    assert kernel.block
    params = tuple(Var(var.type) for var in op.operands)
    call = Op(op.name, params, op.results, op.attrs, source=op.source)
    graph = Program.of(op.name, Region(params, (call,), op.results), within.math)
    return Launch(kernel, "custom", kernel.grid, kernel.block, graph, reads, writes)
