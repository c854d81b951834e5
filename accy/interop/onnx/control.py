"""Branches and loops. ONNX's subgraphs see the values around them."""

from collections.abc import Callable, Sequence

from accy.interop.exporting.control import Step, control_rules
from accy.interop.exporting.writer import Rule, write
from accy.interop.onnx.native import native_all
from accy.ir import Op, Type, i1, i64
from accy.tensor import regions
from accy.tensor.positional import Node, cut, full

# A body receives the number of its trip and the loop's condition, before the carries.
_HEAD = Type(i64), Type(i1)


def _while(test: Step, body: Step, carries: Sequence[Node]) -> list[Node]:
    def step(params: list[Node]) -> list[Node]:
        stepped = body(params[len(_HEAD) :])
        return [*test(stepped), *stepped]

    types = [x.type for x in carries]
    start = full(i64, i64.max), *test(list(carries)), *carries
    return native_all("Loop", types, *start, bodies=[regions.build([*_HEAD, *types], step)])


def counted_loop(
    length: int, body: Callable[[Node, list[Node]], list[Node]], carries: Sequence[Node]
) -> list[Node]:
    """`body` takes the trip and the carries. What it gives after the carries is stacked."""

    def step(params: list[Node]) -> list[Node]:
        trip, going, *state = params
        return [going, *body(trip, state)]

    types = [x.type for x in carries]
    region = regions.build([*_HEAD, *types], step)
    stacks = [Type(y.format, (length, *y.shape)) for y in region.yields[1 + len(types) :]]
    start = full(i64, length), full(i1, True), *carries
    return native_all("Loop", [*types, *stacks], *start, bodies=[region])


def _scan(op: Op, *operands: Node) -> list[Node]:
    length, count, sliced = (op.attrs[key] for key in ("length", "carries", "sliced"))
    carries, whole, (body,) = operands[:count], operands[count + sliced :], op.regions
    stacks = op.results[count:]
    if length == 0:
        return [*carries, *(full(var.format, 0, var.shape) for var in stacks)]
    direction = int(op.attrs["reverse"])
    if not sliced:
        results = counted_loop(length, lambda _, state: write(body, [*state, *whole]), carries)
        backwards = {0: slice(None, None, -1)} if direction else {}
        return [*results[:count], *(cut(y, backwards) for y in results[count:])]
    types = map(regions.type_of, body.params[: count + sliced])
    return native_all(
        "Scan",
        list(map(regions.type_of, op.results)),
        *operands[: count + sliced],
        bodies=[regions.build(types, lambda params: write(body, [*params, *whole]))],
        num_scan_inputs=sliced,
        scan_input_directions=(direction,) * sliced,
        scan_output_directions=(direction,) * len(stacks) or None,
    )


RULES: dict[str, Rule] = {"scan": _scan, **control_rules("If", _while)}
