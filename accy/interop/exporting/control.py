"""`if`, `while` and `iterate`, from another format's branch and while loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from accy.interop.exporting.writer import Rule, foreign, write
from accy.interop.lowerings.reductions import ScalarFunction
from accy.ir import Op, Region, i1
from accy.tensor import regions
from accy.tensor.indexing import counter
from accy.tensor.positional import Node, full
from accy.tensor.reductions import reduce
from accy.tracing.elementwise import select

Step: TypeAlias = Callable[[list[Node]], list[Node]]
# It takes the test, the body and the carries.
Loop: TypeAlias = Callable[[Step, Step, Sequence[Node]], list[Node]]


def control_rules(branch: str, loop: Loop) -> dict[str, Rule]:
    """`branch` names an op that takes only a predicate, and whose regions see the values around."""
    return {
        "if": partial(_if, branch),
        "iterate": partial(_iterate, loop),
        "while": partial(_while, loop),
    }


def _if(name: str, op: Op, predicate: Node, *operands: Node) -> list[Node]:
    def branch(region: Region) -> Region:
        return regions.build([], lambda _: write(region, operands))

    types = list(map(regions.type_of, op.results))
    return foreign(name, types, [predicate], list(map(branch, op.regions)), {})


def _while(loop: Loop, op: Op, *carries: Node) -> list[Node]:
    test, body = op.regions
    return loop(partial(write, test), partial(write, body), carries)


def _iterate(loop: Loop, op: Op, *operands: Node) -> list[Node]:
    """All elements step together, and each keeps its carries once it has stopped."""
    count, most = op.attrs["carries"], op.attrs["max_steps"]

    def test(state: list[Node]) -> list[Node]:
        trip, running, *_ = state
        return [(trip < most) & reduce(running, "or", False, range(running.rank))]

    def step(state: list[Node]) -> list[Node]:
        trip, running, *carries = state
        *stepped, go_on = ScalarFunction(op.regions[0])([*carries, *operands[count:]])
        return [trip + 1, running & go_on, *map(partial(select, running), stepped, carries)]

    start = full(counter(most), 0), full(i1, True, operands[0].shape), *operands[:count]
    return loop(test, step, start)[2:]
