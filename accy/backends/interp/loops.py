"""Finds what the exit of a loop depends on, so that the sanitizer can tell if it will end."""

from __future__ import annotations

from collections.abc import Sequence

from accy.ir import Op, Var, i1, reachable
from accy.sanitizer import Loop

WRITES = frozenset({"store", "atomic", "copy_async"})
_READS = {"load": 0, "atomic_load": 0, "atomic": 0, "copy_async": 2}
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge"})
_COUNTING = _COMPARISONS | {"add", "sub", "store"}


def within(op: Op) -> list[Op]:
    """`op` and all ops inside it."""
    return [op, *(inner for region in op.regions for inner in region.walk())]


def analyze_loop(op: Op, carries: Sequence[Var], trips_left: Var) -> Loop:
    if op.name == "for":
        return Loop((trips_left,), gauges=((trips_left,),), only_counts=True)
    test, body = op.regions
    ops = (*test.ops, *body.ops)
    sources: dict[Var, Sequence[Var]] = {var: _inputs(each) for each in ops for var in each.results}
    for carry, *params, later in zip(carries, test.params, body.params, body.yields, strict=True):
        sources |= {carry: [later], **{param: [carry] for param in params}}

    def slice_for(roots: Sequence[Var], kept: Sequence[Op] = ()) -> tuple[set[Var], list[Op]]:
        starts = [*roots, *(var for each in kept for var in _inputs(each))]
        needed = reachable(starts, sources.get)
        return needed, [*kept, *(each for each in ops if not needed.isdisjoint(each.results))]

    needed, deciding = slice_for(test.yields)
    reads = [inner for each in deciding for inner in within(each) if inner.name in _READS]
    if reads:
        # What the loop writes may be what ends it, if only by way of another thread.
        writers = [each for each in ops if any(inner.name in WRITES for inner in within(each))]
        needed, deciding = slice_for(test.yields, writers)
        reads = [inner for each in deciding for inner in within(each) if inner.name in _READS]
    polls = any(read.name.startswith("atomic") for read in reads)
    mixed, _ = slice_for([var for each in deciding if not _counts(each) for var in _inputs(each)])
    changing = (*carries, *(var for read in reads for var in read.results))
    return Loop(
        tuple(carry for carry in carries if carry in needed),
        tuple(dict.fromkeys(read.operands[_READS[read.name]] for read in reads)),
        polls,
        tuple(each.operands for each in deciding if each.name in _COMPARISONS),
        mixed.isdisjoint(changing) and not (polls or any(each.regions for each in deciding)),
    )


def _counts(op: Op) -> bool:
    """A narrow counter may be about to wrap round to its bound."""
    widths = {var.format.bits for var in op.operands} - {i1.bits}
    return not widths or (op.name in _COUNTING and min(widths) >= 32)


def _inputs(op: Op) -> list[Var]:
    return [*op.operands, *(var for region in op.regions for var in region.captures())]
