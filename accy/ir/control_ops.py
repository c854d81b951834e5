"""Ops with regions."""

from __future__ import annotations

from collections.abc import Sequence

from accy.errors import AccyError, require
from accy.ir.formats import i1
from accy.ir.nodes import Region, Var
from accy.ir.scalar_ops import ELEMENTWISE, same_type
from accy.ir.table import Types, define
from accy.ir.types import Type

_FLAG = Type(i1)


def _expect(what: str, found: Sequence[Var], expected: Sequence[object], kind: str) -> None:
    types = [var.type for var in found]
    if types != list(expected):
        kind = "missing_yield" if kind == "carry_mismatch" and not found else kind
        raise AccyError(kind, f"{what} {types or 'nothing'}, but must have {list(expected)}")


def _signature(name: str, region: Region, params: Sequence[Type], yields: Sequence[object]) -> None:
    _expect(f"the {name} receives", region.params, params, "bad_type")
    _expect(f"the {name} yields", region.yields, yields, "carry_mismatch")


def _yielded(vars: Sequence[Var]) -> list[Type]:
    types = [var.type for var in vars if isinstance(var.type, Type)]
    require(len(types) == len(vars), "bad_type", "a region cannot yield a buffer")
    return types


@define("if", "graph", "kernel", "tile", pure=False, regions=2)
def _if(predicate: Type, *operands: Type, regions: Sequence[Region]) -> Types:
    """Runs one of two regions on `operands`."""
    require(predicate == _FLAG, "bad_type", f"the predicate is {predicate}, not a scalar i1")
    results = _yielded(regions[0].yields or regions[1].yields)
    _signature("first branch", regions[0], operands, results)
    _signature("second branch", regions[1], operands, results)
    return tuple(results)


@define("while", "graph", "kernel", "tile", pure=False, regions=2)
def _while(*carries: Type, regions: Sequence[Region]) -> Types:
    """Runs the second region for as long as the first yields true."""
    _signature("test", regions[0], carries, [_FLAG])
    _signature("body", regions[1], carries, carries)
    return carries


@define("for", "kernel", "tile", pure=False, regions=1)
def _for(lower: Type, upper: Type, step: Type, *carries: Type, regions: Sequence[Region]) -> Types:
    """Makes max(0, ceil((upper - lower) / step)) trips, or none if the step is not positive."""
    same_type(lower, upper, step)
    scalar_integer = lower.format.is_integer and not lower.shape
    require(scalar_integer, "bad_type", f"the counter is {lower}, not a scalar integer")
    _signature("body", regions[0], (lower, *carries), carries)
    return carries


@define("scan", "graph", regions=1)
def _scan(
    *operands: Type,
    length: int,
    carries: int,
    sliced: int = 0,
    reverse: bool = False,
    unstable_along: tuple[int, ...] = (),
    regions: Sequence[Region],
) -> Types:
    """Runs the body `length` times, from the last position to the first if `reverse`.

    The operands are the carries, then tensors `sliced` along their first axis, then values that
    every step sees whole. The body yields the carries, then values to stack on a new first axis.

    An axis in `unstable_along` changes no result. It says that the two results are keys sorted
    along it and their indices, and that the source would allow equal keys in any order.
    """
    require(length >= 0, "negative_length", f"the length is {length}; it cannot be negative")
    counted = min(carries, sliced) >= 0 and carries + sliced <= len(operands)
    require(counted, "bad_arity", "it has fewer operands than carries and sliced tensors")
    carried, xs = operands[:carries], operands[carries : carries + sliced]
    for x in xs:
        require(x.shape[:1] == (length,), "shape_mismatch", f"{x} does not have {length} slices")
    slices = [Type(x.format, x.shape[1:]) for x in xs]
    ys = _yielded(regions[0].yields[carries:])
    params = (*carried, *slices, *operands[carries + sliced :])
    _signature("body", regions[0], params, (*carried, *ys))
    return (*carried, *(Type(y.format, (length, *y.shape)) for y in ys))


@define("iterate", "graph", regions=1)
def _iterate(*operands: Type, max_steps: int, carries: int, regions: Sequence[Region]) -> Types:
    """A do-while for each element, of at most `max_steps` steps.

    The operands have one shape: the carries, then values that stay fixed. The body receives one
    element of each, and yields the carries and whether to go on.
    """
    require(max_steps >= 1, "bad_attribute", f"max_steps is {max_steps}; it must be at least 1")
    require(1 <= carries <= len(operands), "no_carry", "it needs at least one carry")
    require(len({x.shape for x in operands}) == 1, "shape_mismatch", "the operands differ in shape")
    elements = [Type(x.format) for x in operands]
    _signature("body", regions[0], elements, (*elements[:carries], _FLAG))
    for op in regions[0].ops:
        on_elements = (op.name in ELEMENTWISE or op.name == "constant") and not op.result.shape
        require(on_elements, "not_elementwise", f"the body must be elementwise, but has {op.name}")
    return operands[:carries]
