"""The parts of a graph that the model must treat by what they are for, such as a softmax's sum."""

from __future__ import annotations

from accy.ir import ELEMENTWISE, Op, Region, Var
from oracle.accuracy import elementwise
from oracle.truth.tensor_ops import movement

_CHOICES = {*elementwise.COMPARISONS, *elementwise.STEPS, "custom_call"}


def lead_to_choices(body: Region) -> set[Op]:
    """The ops whose results are compared, with no sum or function in between to blur them."""
    found, wanted = set[Op](), set[Var]()
    for op in reversed(body.ops):
        found.update(inner for region in op.regions for inner in region.walk())
        is_wanted = not wanted.isdisjoint(op.results)
        if is_wanted:
            found.add(op)
        blurs = op.name in ("dot", "exp", "exp2") or op.attrs.get("op") == "add"
        converts = op.name == "convert" and not op.result.format.is_float
        if op.name in _CHOICES or op.regions or converts or (is_wanted and not blurs):
            wanted.update(op.operands)
    return found


def scaled_scores(body: Region) -> set[Op]:
    """The matmuls whose results are scaled by a constant and then exponentiated, as scores are."""
    found, constants = set(), set[Var]()
    ops = list(body.walk())
    for op in ops:
        is_copy = op.name in movement.MOVES or op.name == "convert"
        if op.name == "constant" or (is_copy and constants.issuperset(op.operands)):
            constants.add(op.result)
    exponentiated, scaled = set[Var](), set[Var]()
    for op in reversed(ops):
        if op.name == "dot" and op.result in scaled:
            found.add(op)
        elif op.name in ("exp", "exp2"):
            exponentiated.update(op.operands)
        elif (op.name in ELEMENTWISE or op.name in movement.MOVES) and op.result in exponentiated:
            exponentiated.update(op.operands)
            scales = op.name in ("mul", "div") and not constants.isdisjoint(op.operands)
            if scales or op.result in scaled:
                scaled.update(op.operands)
    return found


def softmax_sums(body: Region) -> dict[Op, Op]:
    """For each sum of `exp(x - maximum)`, the subtraction."""
    found, maxima = {}, set[Var]()
    shifted, weights = dict[Var, Op](), dict[Var, Op]()
    for op in body.walk():
        if op.name == "maximum" or (op.name == "reduce" and op.attrs["op"] == "maximum"):
            maxima.add(op.result)
        elif op.name == "sub" and op.operands[1] in maxima:
            shifted[op.result] = op
        elif op.name in ("exp", "exp2") and op.operands[0] in shifted:
            weights[op.result] = shifted[op.operands[0]]
        elif op.name == "reduce" and op.attrs["op"] == "add" and op.operands[0] in weights:
            found[op] = weights[op.operands[0]]
        elif op.name in ("broadcast", "reshape", "convert", "select"):
            if not maxima.isdisjoint(op.operands):
                maxima.add(op.result)
            for known in (shifted, weights):
                if op.name == "convert" and op.operands[0] in known:
                    known[op.result] = known[op.operands[0]]
    return found
