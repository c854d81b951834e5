"""Limits on the size of a program or launch that is to be judged.

A line of text can declare a tensor that no memory holds. And the compiler fuses most values away,
whereas the reference makes several copies of each, in f64.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from accy.host.memory import no_room, require_free
from accy.ir import AccyError, Port, Program, Source, Var
from properties import Launch
from reports.settings import Standard

_MOST_IN_ONE = 2**26
_MOST_IN_ALL = 2**28
# The accuracy standard evaluates a large program in pieces, and judges a sample of its outputs.
_MOST_IF_SAMPLED = 2**31
# For each element of the largest value.
_BYTES_PER_ELEMENT = 128
# Such an op tends to end a kernel, and what each kernel reads and writes is kept to be judged.
_KEPT = ("reduce", "dot", "cumsum", "scatter")


def require_within_limits(
    function: Program | Launch, standard: Standard = Standard.DEFAULT
) -> None:
    """Refuse what is too large, for accy or for this machine, before any memory is taken for it."""
    is_sampled = _is_sampled(function, standard)
    advice = "Judge it at smaller extents"
    if isinstance(function, Program) and not is_sampled:
        advice += ', or with standard="accuracy"'
    for what, size, source in _values(function):
        _require(what, size, _MOST_IF_SAMPLED if is_sampled else _MOST_IN_ONE, advice, source)
    if not is_sampled:
        whole = f"{function.name}, with all of its arrays,"
        _require(whole, _kept_size(function), _MOST_IN_ALL, advice)
    try:
        require_free(bytes_needed(function, standard))
    except MemoryError as error:
        raise no_room(f"judging {function.name}", error) from None


def bytes_needed(function: Program | Launch, standard: Standard = Standard.DEFAULT) -> int:
    """An estimate of the peak memory for judging one case."""
    whole = _BYTES_PER_ELEMENT * max((size for _, size, _ in _values(function)), default=0)
    if not (isinstance(function, Program) and _is_sampled(function, standard)):
        return whole
    ports = (*function.inputs, *function.outputs)
    return min(whole, 2 * sum(_size(port) * port.format.nbytes for port in ports))


def _is_sampled(function: Program | Launch, standard: Standard) -> bool:
    """A launch is not, since the sanitizer must follow every element."""
    return standard is Standard.ACCURACY and isinstance(function, Program)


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


def _require(
    what: object, count: int, most: int, advice: str, source: Source | None = None
) -> None:
    if count > most:
        problem = f"{what} is too large to judge: {count:,} elements, where the limit is {most:,}"
        raise AccyError("limit", f"{problem}. {advice}.", source)
