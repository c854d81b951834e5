"""Results that are built by writes through views. Each writes only to a tensor of its own."""

import itertools

from accy.interop.pytorch.writing.code import Code, Rule, dtype, indexed
from accy.interop.pytorch.writing.tensors import pad_interior, span
from accy.ir import Op, Var

_UPDATES = {
    **{name: f"{name}_" for name in ("add", "sub", "mul", "neg", "abs", "floor", "sqrt", "tanh")},
    **{name: f"bitwise_{name}_" for name in ("and", "or", "xor", "not")},
}


def _store(code: Code, view: str, value: Var) -> None:
    """Write `value` to `view`, doing its last op there if that has an in-place form."""
    if (op := code.producer(value, *_UPDATES)) and value.size:
        first, *others = op.operands
        view = code.let(view)
        code.add(f"{view}.copy_({code[first]})")
        code.add(f"{view}.{_UPDATES[op.name]}({', '.join(map(code.scalar, others))})")
    else:
        code.add(f"{view}.copy_({code[value]})")


def _pad(code: Code, op: Op, *_: str) -> str:
    _store(code, pad_interior(code, op), op.operands[0])
    return code[op.result]


def _concatenate(code: Code, op: Op, *_: str) -> str:
    axis, y = op.attrs["axis"], op.result
    code.add(f"{code[y]} = torch.empty({code.shape(y.shape)}, dtype={dtype(y.format)})")
    starts = itertools.accumulate((part.shape[axis] for part in op.operands), initial=0)
    for start, part in zip(starts, op.operands, strict=False):
        index = [*[":"] * axis, span(start, part.shape[axis], 1, y.shape[axis])]
        _store(code, indexed(code[y], index), part)
    return code[y]


def _update(code: Code, op: Op, first: str, *_: str) -> str | None:
    """An elementwise op on a copy, through two views that are both taken before either write."""
    shape, y = op.result.shape, code[op.result]
    if max(shape, default=0) < 2 or code.number(op.operands[0]) is not None:
        return None
    axis = shape.index(max(shape))
    halves = (":1", "1:") if len(shape) % 2 else ("::2", "1::2")
    indices = [[*[":"] * axis, half] for half in halves]
    code.add(f"{y} = {first}.clone()")
    for view, index in zip([code.let(indexed(y, each)) for each in indices], indices, strict=True):
        others = (
            indexed(code[var], index) if code.scalar(var) == code[var] else code.scalar(var)
            for var in op.operands[1:]
        )
        code.add(f"{view}.{_UPDATES[op.name]}({', '.join(others)})")
    return y


def _select(code: Code, op: Op, predicate: str, if_true: str, if_false: str) -> str | None:
    if (fill := code.scalar(op.operands[1])) == if_true or not op.result.shape:
        return None
    y = code[op.result]
    code.add(f"{y} = {if_false}.clone()", f"{y}[{predicate}] = {fill}")
    return y


RULES: dict[str, Rule] = dict.fromkeys(("sub", "mul", "neg", "abs", "xor", "or"), _update)
RULES |= {"concatenate": _concatenate, "pad": _pad, "select": _select}
