"""Branches and loops. StableHLO's one loop is `while`, and its regions see the values around."""

from collections.abc import Sequence

from accy.interop.exporting.control import Step, control_rules
from accy.interop.exporting.writer import Rule, write
from accy.interop.stablehlo.writing.native import native, native_all
from accy.interop.stablehlo.writing.text import array
from accy.ir import Op, Type
from accy.tensor import regions
from accy.tensor.indexing import counter
from accy.tensor.positional import Node, full, reshape


def _loop(test: Step, body: Step, carries: Sequence[Node]) -> list[Node]:
    types = [x.type for x in carries]
    bodies = regions.build(types, test), regions.build(types, body)
    return native_all("while", types, *carries, bodies=bodies)


def _scan(op: Op, *operands: Node) -> list[Node]:
    length, count, sliced = (op.attrs[key] for key in ("length", "carries", "sliced"))
    xs, whole = operands[count : count + sliced], operands[count + sliced :]
    start = [*operands[:count], *(full(var.format, 0, var.shape) for var in op.results[count:])]

    def step(state: list[Node]) -> list[Node]:
        trip, carries, stacks = state[0], state[1 : 1 + count], state[1 + count :]
        at = length - 1 - trip if op.attrs["reverse"] else trip
        yields = write(op.regions[0], [*carries, *(_row(x, at) for x in xs), *whole])
        stacks = [_with_row(*pair, at) for pair in zip(stacks, yields[count:], strict=True)]
        return [trip + 1, *yields[:count], *stacks]

    if length == 0:
        return start
    return _loop(lambda state: [state[0] < length], step, [full(counter(length), 0), *start])[1:]


def _corner(x: Node, at: Node) -> list[Node]:
    return [at, *[at.full(0)] * (x.rank - 1)]


def _row(x: Node, at: Node) -> Node:
    shape = 1, *x.shape[1:]
    types = [Type(x.format, shape)]
    (row,) = native_all("dynamic_slice", types, x, *_corner(x, at), slice_sizes=array(shape))
    return reshape(row, shape[1:])


def _with_row(x: Node, row: Node, at: Node) -> Node:
    return native("dynamic_update_slice", x, x, reshape(row, (1, *row.shape)), *_corner(x, at))


RULES: dict[str, Rule] = {"scan": _scan, **control_rules("stablehlo.if", _loop)}
