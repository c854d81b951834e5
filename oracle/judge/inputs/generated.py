"""The generated inputs of a user's program or launch.

Beside the kinds that the suites use, each float input gets a NaN and each infinity. Each comes in
a set of its own, because in one sum they would mask each other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from accy.ir import Array, Program
from oracle.judge.inputs.indices import brought_in_range
from oracle.judge.inputs.reads import elements_read
from properties import INPUT_KINDS, Launch, choose_inputs
from properties.inputs import STABILITY_KINDS
from reports.settings import Standard

_UNREAD = "unread_nan"
_NON_FINITE = {"nan": math.nan, "+inf": math.inf, "-inf": -math.inf}
_INFORMATIVE = ("scaled", "positive", "random", "small_integers", "positive_integers")
# A NaN, an infinity or the end of a format's range tests a formula, and not its accuracy.
_FOR_ACCURACY = (*_INFORMATIVE, "sparse", "constant", *STABILITY_KINDS)
# The default standard tries each of these kinds only on a graph that has one of its ops.
_UNSTABLE_OPS = {"large_mean": {"reduce"}, "large_logits": {"exp", "exp2", "tanh"}}
# These give NaNs on negative values, which would mask the one that is planted.
_PARTIAL_OPS = frozenset({"log", "log2", "log1p", "sqrt", "rsqrt", "pow"})


def input_kinds(
    function: Program | Launch, standard: Standard = Standard.DEFAULT
) -> tuple[str, ...]:
    """The kinds of input that a default check tries."""
    if not function.inputs:
        return INPUT_KINDS[:1]
    graph = function if isinstance(function, Program) else function.reference
    if standard is Standard.ACCURACY and graph is not None:
        return _FOR_ACCURACY
    planted = _planted(function)
    ops = {op.name for op in graph.body.walk()} if isinstance(graph, Program) else set()
    unstable = [kind for kind, needed in _UNSTABLE_OPS.items() if planted and ops & needed]
    unread = [_UNREAD] if planted and graph is not None else []
    return (*INPUT_KINDS, *unstable, *planted, *unread)


def is_informative(kind: str) -> bool:
    """Whether a pass on such inputs is evidence. Zeros, fills and extremes exercise few ops."""
    is_planted = kind == _UNREAD or kind.partition(":")[0] in _NON_FINITE
    return kind in _INFORMATIVE or not (is_planted or kind in (*INPUT_KINDS, *STABILITY_KINDS))


def generate(function: Program | Launch, kind: str, seed: int) -> tuple[Array, ...]:
    return brought_in_range(function, _of_kind(function, kind, seed))


def _of_kind(function: Program | Launch, kind: str, seed: int) -> tuple[Array, ...]:
    planted = _planted(function)
    if kind not in (*planted, _UNREAD):
        return choose_inputs(function, seed=seed, kinds=[kind])[0].arrays
    ordinary, masks = _ordinary(function, seed)
    arrays = [np.array(x) for x in ordinary]
    if kind == _UNREAD:
        for port, x, is_read in zip(function.inputs, arrays, masks, strict=True):
            if port.format.is_float:
                x[~is_read] = math.nan
    else:
        position, value = planted[kind]
        rng = np.random.default_rng([seed % 2**64, position, *kind.partition(":")[0].encode()])
        places = np.flatnonzero(masks[position]) if masks[position].any() else arrays[position].size
        arrays[position].flat[rng.choice(places)] = value
    return tuple(arrays)


def _planted(function: Program | Launch) -> dict[str, tuple[int, float]]:
    """By kind, as in "nan:x", the position of an input and the value that it gets."""
    return {
        f"{name}:{port.name}": (position, value)
        for position, port in enumerate(function.inputs)
        for name, value in _NON_FINITE.items()
        if port.format.is_float
        and 0 not in port.shape
        and (port.format.has_infinity or math.isnan(value))
    }


@functools.lru_cache(maxsize=1)
def _ordinary(function: Program | Launch, seed: int) -> tuple[Sequence[Array], Sequence[Array]]:
    """Ordinary inputs, and which of their elements the reference reads."""
    graph = function if isinstance(function, Program) else function.reference
    ops = graph.body.walk() if isinstance(graph, Program) else ()
    kind = "positive" if any(op.name in _PARTIAL_OPS for op in ops) else "scaled"
    arrays = choose_inputs(function, seed=seed, kinds=[kind])[0].arrays
    return arrays, elements_read(function, arrays)
