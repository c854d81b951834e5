"""How large a program or launch may be, to be judged.

A line of text can declare a tensor that no memory holds. And the compiler fuses most values away,
whereas the reference makes several copies of each, in f64.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from accy.ir import AccyError, Port, Program, Source, Var
from accy.ir.memory import no_room, require_free
from properties import Launch

_MOST_IN_ONE = 2**26
_MOST_IN_ALL = 2**28
# For each element of the largest value.
_BYTES_PER_ELEMENT = 128
# Such an op tends to end a kernel, and what each kernel reads and writes is kept to be judged.
_KEPT = ("reduce", "dot", "cumsum", "scatter")


def require_modest(function: Program | Launch) -> None:
    """Refuse what is too large, for accy or for this machine, before any memory is taken for it."""
    for what, size, source in _values(function):
        _require(what, size, _MOST_IN_ONE, source)
    _require(f"{function.name}, with all of its arrays,", _kept_size(function), _MOST_IN_ALL)
    try:
        require_free(bytes_needed(function))
    except MemoryError as error:
        raise no_room(f"judging {function.name}", error) from None


def bytes_needed(function: Program | Launch) -> int:
    """About the most that judging one case takes."""
    return _BYTES_PER_ELEMENT * max((size for _, size, _ in _values(function)), default=0)


def _values(function: Program | Launch) -> Iterator[tuple[object, int, Source | None]]:
    """What to call each value, its elements, and the line that made it."""
    if isinstance(function, Launch):
        yield from ((port, _size(port), None) for port in _arguments(function))
        if isinstance(function.reference, Program):
            yield from _values(function.reference)
        return
    for op in function.body.walk():
        yield from ((var.type, _size(var), op.source) for var in op.results)
    yield from ((port, _size(port), None) for port in function.inputs)


def _kept_size(function: Program | Launch) -> int:
    if isinstance(function, Launch):
        return sum(map(_size, _arguments(function)))
    body = function.body
    between_kernels = (op.result for op in body.walk() if op.name in _KEPT)
    return sum(map(_size, {*body.params, *body.yields, *between_kernels}))


def _arguments(launch: Launch) -> list[Port]:
    return list(map(launch.port, range(len(launch.args))))


def _size(value: Port | Var) -> int:
    return math.prod(value.shape)


def _require(what: object, count: int, most: int, source: Source | None = None) -> None:
    if count > most:
        problem = f"{what} is too large to judge: {count:,} elements, where the limit is {most:,}"
        raise AccyError("limit", f"{problem}. Judge it at smaller extents.", source)
