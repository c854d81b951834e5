"""A step with a `custom_call`. Importing this registers its target, so that any process has it."""

from __future__ import annotations

from typing import Any

import accy
from accy import kernel as k
from accy.ir import Type, f32
from accy.tensor.positional import Node
from properties.programs.generator import ProgramGenerator, Step

TARGET, LENGTH = "properties.mirror", 37
_TYPE = Type(f32, (LENGTH,))


# It reads across its outputs, so it goes wrong if a plan lets one share an operand's buffer.
@k.define(*[k.buffer(f32, LENGTH)] * 4, grid=1, block=LENGTH)
def _mirror(x: k.Buffer, y: k.Buffer, negated: k.Buffer, difference: k.Buffer) -> None:
    thread = k.thread_id()
    negated[thread] = -x[LENGTH - 1 - thread]
    difference[thread] = x[thread] - y[thread]


def _derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
    dx, dy = tangents
    return -dx.slice({"0": slice(None, None, -1)}), dx - dy


accy.register_custom_call(
    TARGET, 1, _mirror, reference=lambda x, y: (-x[::-1], x - y), derivative=_derivative
)


def custom_call(gen: ProgramGenerator, x: Node) -> Node:
    builder, kept = gen.builder, min(x.type.size, LENGTH)
    flat = builder.slice(builder.reshape(x.astype(f32), (x.type.size,)), [0], [kept])
    fitted = builder.pad(flat, builder.full(f32, 1), [0], [LENGTH - kept])
    first, second = builder.custom_call(TARGET, 1, [fitted, gen.tensor(_TYPE)], [fitted] * 2)
    gen.tensors.append(first)
    made: Node = second
    return made


STEPS = (Step(custom_call, 0.5),)
