"""Values and small programs for the reference's tests."""

import functools
import itertools

import numpy as np

from accy.ir import SCALAR_OPS, Constant, Program, Type, as_format, i1
from accy.tracing import Trace
from oracle.truth import Enclosure, evaluate, judge
from oracle.truth.derivatives.duals import run_duals
from oracle.truth.enclosure import extremes, from_ordinal, is_nan, ordinal


def build(body, *inputs, math="strict"):
    """The program that `body(op, *parameters)` records, where `op` adds one op."""
    trace = Trace("graph")

    def op(name, /, *operands, **attrs):
        results = trace.emit(name, *operands, **attrs)
        return results[0] if len(results) == 1 else results

    op.trace = trace
    op.constant = lambda value: op("constant", value=Constant.of(np.asarray(value)))
    arrays = [x.lo if isinstance(x, Enclosure) else np.asarray(x) for x in inputs]
    results = body(op, *(trace.parameter(Type(as_format(x.dtype), x.shape)) for x in arrays))
    yields = results if isinstance(results, tuple) else (results,)
    return Program.of("test", trace.finish(yields), math)


def enclose(body, *inputs, math="strict", ulps=None):
    results = evaluate(build(body, *inputs, math=math), inputs, ulps=ulps)
    return results[0] if len(results) == 1 else results


def one_op(name, *inputs, math="strict", ulps=None, **attrs):
    return enclose(lambda op, *xs: op(name, *xs, **attrs), *inputs, math=math, ulps=ulps)


def allows(enclosure, values):
    with np.errstate(all="ignore"):
        observed = np.broadcast_to(np.asarray(values).astype(enclosure.lo.dtype), enclosure.shape)
    return not judge(enclosure, observed).failed.any()


def is_exactly(enclosure, values):
    return bool((enclosure.is_point | enclosure.is_nan).all()) and allows(enclosure, values)


def numbers(array):
    with np.errstate(all="ignore"):
        return (array.astype(np.float64) if as_format(array.dtype).is_float else array).tolist()


def same(a, b):
    """Equal in value and in the sign of a zero, or both NaN."""
    if isinstance(a, float) or isinstance(b, float):
        return repr(float(a)) == repr(float(b))
    return a == b


@functools.cache
def edges(format):
    if format is i1:
        return np.array([False, True])
    if not format.is_float:
        values = [0, 1, 2, 3, 7, format.bits - 1, format.bits, format.max // 2 + 1, format.max]
        return np.array([*values, *(-x % 2**format.bits for x in (1, 2, 7))], np.uint64).astype(
            format.dtype
        )
    tiny = 2.0**format.min_exponent
    epsilon = 2.0**-format.fraction_bits
    values = [0, tiny * epsilon, tiny, 0.5, 1, 1 + epsilon, 2, 2.5, 3, format.max, np.inf]
    return np.array([*values, *(-float(x) for x in values), np.nan]).astype(format.dtype)


def random_values(format, count, rng):
    """Half are any bits at all, and half are of ordinary size, some with few digits."""
    if format is i1:
        return rng.random(count) < 0.5
    bits = rng.integers(0, 256, count * format.nbytes, np.uint8).view(format.dtype)
    ordinary = rng.standard_normal(count) * 4
    ordinary = np.where(rng.random(count) < 0.4, np.round(ordinary * 2) / 2, ordinary)
    if not format.is_float:
        ordinary = ordinary.astype(np.int64)
    return np.where(rng.random(count) < 0.5, bits, ordinary.astype(format.dtype))


def operands(format, arity, count, seed=0):
    """The cross product of edges (a sample of it, for three operands), then random values."""
    rng, special = np.random.default_rng(seed), edges(format)
    grid = np.array([*itertools.product(range(len(special)), repeat=arity)])
    grid = rng.permutation(grid)[:600]
    return [
        np.concatenate([special[column], random_values(format, count, rng)]) for column in grid.T
    ]


GRAPH_OPS = [row for row in SCALAR_OPS.values() if not row.kernel_only]


def intervals(format, count, rng):
    """Random intervals, and a function that draws one member of each."""
    pool = np.concatenate([np.repeat(edges(format), 8), random_values(format, 300, rng)])
    pool = pool[~is_nan(pool)]
    first, second = (ordinal(rng.choice(pool, count)).astype(object) for _ in range(2))
    lowest, highest = (int(ordinal(end)) for end in extremes(format))
    nearby = np.clip(first + rng.choice([0, 0, 0, 1, -1, 5, -40], count), lowest, highest)
    second = np.where(rng.random(count) < 0.5, nearby, second)
    lo, hi = np.minimum(first, second), np.maximum(first, second)
    may_be_nan = (rng.random(count) < 0.1) & format.is_float
    only_nan = may_be_nan & (rng.random(count) < 0.4)

    def values(ordinals, nan):
        found = from_ordinal(ordinals.astype(ordinal(pool).dtype), format)
        return np.where(nan, np.array(np.nan, format.dtype), found) if nan.any() else found

    def member():
        anywhere = lo + (hi - lo) * rng.integers(0, 1025, count).astype(object) // 1024
        special = np.clip(ordinal(rng.choice(pool, count)).astype(object), lo, hi)
        picked = np.where(rng.random(count) < 0.4, anywhere, special)
        return values(picked, only_nan | (may_be_nan & (rng.random(count) < 0.5)))

    return Enclosure.between(values(lo, only_nan), values(hi, only_nan), may_be_nan), member


def escapes(outer, inner):
    """Where `inner` allows something that `outer` does not."""
    ends = judge(outer, inner.lo).failed | judge(outer, inner.hi).failed
    return ends | (inner.may_be_nan & ~outer.may_be_nan)


def differentiate(program, primals, tangents):
    """The outputs and their tangents by dual numbers. A tangent of None is zero."""
    results = run_duals(program, primals, tangents)
    return [x.value for x in results], [x.tangent for x in results]


def gradient(program, primals, wrt=0):
    """Of the first output, a scalar, in one input. It takes one pass for each element."""
    shape = program.inputs[wrt].shape
    result = np.zeros(shape)
    for at in np.ndindex(shape):
        tangents = [None] * len(primals)
        tangents[wrt] = direction = np.zeros(shape)
        direction[at] = 1
        result[at] = differentiate(program, primals, tangents)[1][0]
    return result
