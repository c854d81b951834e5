"""Groups of ops that PyTorch has one function for. Each rule gives None if it does not apply."""

import math

from accy.interop.pytorch.writing import sorts, windows
from accy.interop.pytorch.writing.code import Code, Rule, listed
from accy.interop.pytorch.writing.tensors import padded, reduced, starts_from_identity
from accy.ir import Op, Var, f32, i1, other_axes


def _reduction(code: Code, var: Var, name: str) -> Op | None:
    op = code.producer(var, "reduce")
    is_plain = op and op.attrs["op"] == name and op.operands[0].size
    return op if op and is_plain and starts_from_identity(code, op) else None


def _across(code: Code, var: Var, name: str) -> tuple[Var, int] | None:
    """The tensor and the axis, if `var` is a reduction along just one, repeated along it."""
    spread = code.producer(var, "broadcast")
    op = spread and _reduction(code, spread.operands[0], name)
    if not spread or not op or len(op.attrs["axes"]) != 1:
        return None
    x, (axis,) = op.operands[0], op.attrs["axes"]
    is_undone = x.shape == var.shape and spread.attrs["axes"] == other_axes(len(x.shape), [axis])
    return (x, axis) if is_undone else None


def _softmax(code: Code, op: Op) -> str | None:
    exp, found = code.producer(op.operands[0], "exp"), _across(code, op.operands[1], "add")
    shifted = exp and code.producer(exp.operands[0], "sub")
    if not shifted or not found:
        return None
    terms, axis = found
    summed = code.producer(terms, "exp")
    if not summed or summed.operands != shifted.results:
        return None
    x, most = shifted.operands
    if detached := code.producer(most, "stop_gradient"):
        (most,) = detached.operands
    return f"{code[x]}.softmax({axis})" if _across(code, most, "maximum") == (x, axis) else None


def _mean(code: Code, op: Op) -> str | None:
    total = _reduction(code, op.operands[0], "add")
    if not total or not op.result.format.is_float:
        return None
    x, axes = total.operands[0], total.attrs["axes"]
    if code.number(op.operands[1]) != math.prod(x.shape[axis] for axis in axes):
        return None
    return windows.pool(code, total, "avg") or f"{code[x]}.mean({listed(axes)})"


def _first_extreme(code: Code, op: Op) -> str | None:
    """What `accy.tensor.reductions.first_extreme` builds."""
    chosen, axes = code.producer(op.operands[0], "select"), op.attrs["axes"]
    if not chosen or len(axes) != 1 or not starts_from_identity(code, op):
        return None
    (axis,), (flags, positions, last) = axes, chosen.operands
    iota, either = code.producer(positions, "iota"), code.producer(flags, "or")
    equal = code.producer(either.operands[0] if either else flags, "eq")
    if not iota or not equal or iota.attrs["axis"] != axis or op.result.format.name != "i32":
        return None
    x, extreme = equal.operands
    nan = either and code.producer(either.operands[1], "isnan")
    has_nans = bool(nan and nan.operands[0] is x)
    if not bool(either) == has_nans == x.format.is_float or x.format is i1:
        return None
    for name, method in ("maximum", "argmax"), ("minimum", "argmin"):
        if _across(code, extreme, name) == (x, axis) and code.number(last) == x.shape[axis] - 1:
            return f"{code[x]}.{method}({axis}).int()"
    return None


def _reduce(code: Code, op: Op, *_: str) -> str | None:
    if op.attrs["op"] == "maximum":
        return windows.pool(code, op, "max")
    return _first_extreme(code, op) if op.attrs["op"] == "minimum" else None


def _narrowed(code: Code, op: Op, *_: str) -> str | None:
    """A sum of 16-bit floats that is taken in f32 and rounded once, as PyTorch's own are."""
    (wide,), to = op.operands, op.result.format
    if wide.format is not f32 or not to.is_float or to.bits != 16 or op.attrs["saturate"]:
        return None
    if (dot := code.producer(wide, "dot")) and dot.operands[0].format is to:
        return " @ ".join(code[var] for var in dot.operands)
    total = _reduction(code, wide, "add") or code.producer(wide, "cumsum")
    widened = total and code.producer(total.operands[0], "convert")
    if not total or not widened or widened.attrs["saturate"]:
        return None
    if (x := widened.operands[0]).format is not to:
        return None
    if total.name == "cumsum":
        return f"{code[x]}.cumsum({total.attrs['axis']})"
    return reduced(code, "add", x, total.attrs["axes"])


def _negative_padding(code: Code, op: Op) -> str | None:
    pad = code.producer(op.operands[0], "pad")
    if not pad or set(op.attrs["steps"]) != {1}:
        return None
    low = [n - start for n, start in zip(pad.attrs["low"], op.attrs["starts"], strict=True)]
    extents = list(zip(pad.operands[0].shape, op.result.shape, low, strict=True))
    high = [after - before - n for before, after, n in extents]
    # PyTorch crops first, and some of the operand must be left.
    is_left = all(n + min(a, 0) + min(b, 0) > 0 for (n, _, a), b in zip(extents, high, strict=True))
    return padded(code, pad, low, high) if is_left else None


RULES: dict[str, Rule] = {
    "convert": _narrowed,
    "div": lambda code, op, a, b: _softmax(code, op) or _mean(code, op),
    "dot": windows.convolution,
    "reduce": _reduce,
    "scan": sorts.sort,
    "slice": lambda code, op, x: _negative_padding(code, op) or windows.unfold(code, op),
}
