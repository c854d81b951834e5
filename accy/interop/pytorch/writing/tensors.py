"""Ops that move and combine a tensor's elements."""

import math

from accy.interop.pytorch.writing.code import Code, Rule, dtype, indexed, listed, literal, permuted
from accy.ir import Op, Var, i1, i64, other_axes, u64
from accy.ir.graph_ops import identity
from accy.tensor.positional import inverse

_COMBINED = {"add": "{} + {}", "mul": "{} * {}", "and": "{} & {}", "or": "{} | {}"}
_REDUCTIONS = {"add": "sum", "mul": "prod", "and": "amin", "or": "amax"}
_REDUCTIONS |= {"minimum": "amin", "maximum": "amax", "fmin": "amin", "fmax": "amax"}


def _broadcast(code: Code, op: Op, x: str) -> str:
    axes, shape = op.attrs["axes"], op.result.shape
    index = [":" if axis in axes else "None" for axis in range(min(axes, default=0), len(shape))]
    x = indexed(permuted(x, inverse(axes)), index if axes else [])
    return f"{x}.expand({code.shape(shape)})"


def span(start: int, count: int, step: int, extent: int) -> str:
    """A slice of `count` elements, from an axis that has `extent`."""
    if not count:
        return ":0"
    stop = start + (count - 1) * step + 1
    return f"{start or ''}:{stop if stop + step <= extent else ''}" + f":{step}" * (step != 1)


def _slice(code: Code, op: Op, x: str) -> str:
    steps = op.attrs["steps"]
    each = zip(op.attrs["starts"], op.result.shape, steps, op.operands[0].shape, strict=True)
    spans = [span(min(a, a + (n - 1) * step), n, abs(step), extent) for a, n, step, extent in each]
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    return indexed(x, spans) + f".flip{listed(backwards)}" * bool(backwards)


def padded(code: Code, op: Op, low: list[int], high: list[int]) -> str | None:
    """`F.pad` in place of the pad `op`, if it can be. Its fill passes through a double."""
    x, fill = op.operands
    number = code.number(fill)
    if number is None or any(op.attrs["interior"]) or not x.size or not x.shape:
        return None
    if x.format.is_integer and abs(number) > 2**53:
        return None
    ends = [n for pair in zip(low[::-1], high[::-1], strict=True) for n in pair]
    while ends[2:] and ends[-2:] == [0, 0]:
        del ends[-2:]
    return f"F.pad({code[x]}, {listed(ends)}, value={literal(number)})"


def pad_interior(code: Code, op: Op) -> str:
    """Assign the pad's result, with only its fill so far. Return the view for its operand."""
    y, (x, fill) = code[op.result], op.operands
    code.add(f"{y} = {code[fill]}.expand({code.shape(op.result.shape)}).clone()")
    steps = [gap + 1 for gap in op.attrs["interior"]]
    return indexed(y, list(map(span, op.attrs["low"], x.shape, steps, op.result.shape)))


def _pad(code: Code, op: Op, x: str, fill: str) -> str | None:
    if call := padded(code, op, op.attrs["low"], op.attrs["high"]):
        return call
    code.add(f"{pad_interior(code, op)}.copy_({x})")
    return None


def _positions(code: Code, ids: Var, extent: int) -> str:
    """As an i64 with at least one axis. One that is out of range stays so, on the same side."""
    text = code[ids] + "[None]" * (not ids.shape) + ".long()" * (ids.format is not i64)
    if ids.format is u64:
        name = code.let(text)
        return f"torch.where({name} < 0, {code.size(extent)}, {name})"
    return text


def _gather(code: Code, op: Op, table: str, *_: str) -> str:
    source, *indices = op.operands
    axes = op.attrs["axes"]
    clamped = [
        code.let(f"{_positions(code, ids, n)}.clamp(0, {code.size(n)} - 1)")
        for ids, n in zip(indices, (source.shape[axis] for axis in axes), strict=True)
    ]
    table = permuted(table, (*axes, *other_axes(len(source.shape), axes)))
    return f"{table}[{', '.join(clamped)}]" + "[0]" * (not indices[0].shape)


def _scatter(code: Code, op: Op, x: str, updates: str, *_: str) -> str:
    """The indexed axes become one, with a spare row for the updates that are dropped."""
    target, given, *indices = op.operands
    axes, name = op.attrs["axes"], op.attrs["op"]
    if not given.size:
        return x
    order = (*axes, *other_axes(len(target.shape), axes))
    shape = [target.shape[axis] for axis in order]
    extents, rest = shape[: len(axes)], list(map(code.size, shape[len(axes) :]))
    spare, row, tests = " * ".join(map(code.size, extents)), "", []
    for ids, extent in zip(indices, extents, strict=True):
        at = code.let(f"{_positions(code, ids, extent)}.flatten()")
        tests.append(f"({at} >= 0) & ({at} < {code.size(extent)})")
        row = f"({row}) * {code.size(extent)} + {at}" if row else at
    row = code.let(f"torch.where({' & '.join(tests)}, {row}, {spare})")
    rows = code.let(f"{permuted(x, order)}.reshape({listed([spare, *rest])})")
    rows = code.let(f"torch.cat([{rows}, {rows}[:1]])")
    updates = code.let(f"{updates}.reshape({listed([-1, *rest])})")
    if name == "replace":
        # PyTorch does not order writes to one place, so all but the last go to the spare row.
        turns = code.let(f"torch.arange(len({row}))")
        last = code.let(f'{row}.new_zeros({spare} + 1).scatter_reduce(0, {row}, {turns}, "amax")')
        code.add(f"{rows}[torch.where({last}[{row}] == {turns}, {row}, {spare})] = {updates}")
    elif name == "add":
        code.add(f"{rows}.index_add_(0, {row}, {updates})")
    else:
        places = f"{indexed(row, [':', *['None'] * len(rest)])}.expand_as({updates})"
        code.add(f'{rows}.scatter_reduce_(0, {places}, {updates}, "{_REDUCTIONS[name]}")')
    return permuted(f"{rows}[:-1].reshape({code.shape(shape)})", inverse(order))


def starts_from_identity(code: Code, op: Op) -> bool:
    """Whether PyTorch's reductions, which take no init, can stand for `op`. Either zero will do."""
    number, neutral = code.number(op.operands[1]), identity(op.attrs["op"], op.result.format)
    if number is None or not op.attrs["axes"]:
        return False
    return number == neutral or (math.isnan(number) and math.isnan(neutral))


def _reduce(code: Code, op: Op, x: str, init: str) -> str:
    source, name, axes = op.operands[0], op.attrs["op"], op.attrs["axes"]
    if not source.size:
        return f"{init}.expand({code.shape(op.result.shape)})"
    total = reduced(code, name, source, axes) if axes else x
    if starts_from_identity(code, op):
        return total
    return _COMBINED.get(name, f"torch.{name}({{}}, {{}})").format(total, init)


def reduced(code: Code, name: str, source: Var, axes: tuple[int, ...]) -> str:
    x, format, rank = code[source], source.format, len(source.shape)
    method, dims = _REDUCTIONS[name], [] if len(axes) == rank else [listed(axes)]
    if len(axes) == 1 and dims:
        dims = [str(axes[0])]
    elif name == "mul" and dims:  # which takes only one
        kept = other_axes(rank, axes)
        x, dims = f"{permuted(x, (*kept, *axes))}.flatten({len(kept)})", ["-1"]
    if format is i1:
        method = "all" if method == "amin" else "any"
    if name in ("add", "mul") and format.is_integer:
        dims.append(f"dtype={dtype(format)}")
    arguments = ", ".join(dims)
    if name in ("fmin", "fmax") and format.is_float:
        is_nan, ignored = code.let(f"{x}.isnan()"), math.inf if name == "fmin" else -math.inf
        total = f"{x}.masked_fill({is_nan}, {literal(ignored)}).{method}({arguments})"
        return f"{total}.masked_fill({is_nan}.all({arguments}), torch.nan)"
    return f"{x}.{method}({arguments})"


def _cumsum(code: Code, op: Op, x: str) -> str:
    format = op.result.format
    return f"{x}.cumsum({op.attrs['axis']}{f', dtype={dtype(format)}' * format.is_integer})"


def _dot(code: Code, op: Op, a: str, b: str) -> str:
    to = op.result.format
    widen = f".to({dtype(to)})" * (op.operands[0].format is not to)
    return f"{a}{widen} @ {b}{widen}"


RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "concatenate": lambda code, op, *parts: f"torch.cat([{', '.join(parts)}], {op.attrs['axis']})",
    "cumsum": _cumsum,
    "dot": _dot,
    "gather": _gather,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": lambda code, op, x: f"{x}.reshape({code.shape(op.result.shape)})",
    "scatter": _scatter,
    "slice": _slice,
    "stop_gradient": lambda code, op, x: f"{x}.detach()",
    "transpose": lambda code, op, x: permuted(x, op.attrs["order"]),
}
