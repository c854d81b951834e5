"""How large a program or launch may be, to be judged.

A line of text can declare a tensor that no memory holds. And the compiler fuses most values away,
whereas the reference makes several copies of each, in f64.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from accy.ir import AccyError, Port, Program, Source, Var
from properties import Launch

_MOST_IN_ONE = 2**26
_MOST_IN_ALL = 2**28
# Such an op tends to end a kernel, and what each kernel reads and writes is kept to be judged.
_KEPT = ("reduce", "dot", "cumsum", "scatter")


def require_modest(function: Program | Launch) -> None:
    """Refuse what is too large, before any memory is taken for it."""
    kept: Iterable[Port | Var]
    if isinstance(function, Launch):
        kept = ports = list(map(function.port, range(len(function.args))))
        if isinstance(function.reference, Program):
            require_modest(function.reference)
    else:
        body, ports = function.body, list(function.inputs)
        for op in body.walk():
            for var in op.results:
                _require(var.type, math.prod(var.shape), _MOST_IN_ONE, op.source)
        between_kernels = (op.result for op in body.walk() if op.name in _KEPT)
        kept = {*body.params, *body.yields, *between_kernels}
    for port in ports:
        _require(port, math.prod(port.shape), _MOST_IN_ONE)
    total = sum(math.prod(each.shape) for each in kept)
    _require(f"{function.name}, with all of its arrays,", total, _MOST_IN_ALL)


def _require(what: object, count: int, most: int, source: Source | None = None) -> None:
    if count > most:
        problem = f"{what} is too large to judge: {count:,} elements, where the limit is {most:,}"
        raise AccyError("limit", f"{problem}. Judge it at smaller extents.", source)
