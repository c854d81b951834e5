"""Runs a program one number at a time, and makes each choice that the contract leaves at random.

Tensors are arrays of Python numbers, and all arithmetic is the scalar tier's.
"""

import math
from functools import partial

import numpy as np

from accy.ir import APPROX_BOUNDS, ELEMENTWISE, SCALAR_OPS, f32, f64, other_axes
from oracle.truth import regions
from oracle.truth.exact import elementary, scalar
from oracle.truth.tensor_ops import movement, tensors
from tests.oracle.truth.support import numbers


class NotModelledError(Exception):
    """The result depends on a NaN's bits, which a Python float does not keep."""


class Product(float):
    """A rounded product that remembers its factors, wherever it is moved."""

    factors = ()


def product(rounded, a, b):
    result = Product(rounded)
    result.factors = a, b
    return result


def tensor(values, shape):
    return np.array([*values, None], object)[:-1].reshape(shape)


def objects(array):
    return tensor(numbers(np.ravel(array)), np.shape(array))


def stored(x, format):
    values = [scalar.convert(each, format) if format.is_float else each for each in x.flat]
    return (
        np.array(values, np.float64 if format.is_float else object)
        .astype(format.dtype)
        .reshape(x.shape)
    )


def moved(move, *xs):
    result = move(*xs)
    return result if isinstance(result, np.ndarray) else tensor([result], ())


class Execution:
    def __init__(self, freedoms, random):
        self.freedoms, self.random = freedoms, random

    def __call__(self, program, inputs):
        with np.errstate(all="ignore"):
            results = self.run(program.body, list(map(objects, inputs)))
            return [
                stored(x, port.format) for x, port in zip(results, program.outputs, strict=True)
            ]

    def run(self, region, arguments):
        return regions.run(region, arguments, self.apply)

    def toss(self):
        return self.random.random() < 0.5

    def takes(self, freedom):
        return freedom in self.freedoms and self.toss()

    def flushed(self, x, format, *, is_atomic=False):
        is_tiny = format.is_float and 0 < abs(x) < 2.0**format.min_exponent
        flushes = is_tiny and (self.takes("flush") or (is_atomic and self.toss()))
        return math.copysign(0, x) if flushes else x

    def apply(self, op, *xs):
        if op.name in ELEMENTWISE:
            xs = np.broadcast_arrays(*xs)
            rows = zip(*(x.flat for x in xs), strict=True)
            return tensor([self.element(op, *row) for row in rows], xs[0].shape)
        if op.name in movement.MOVES:
            return moved(partial(movement.MOVES[op.name], **op.attrs), *xs)
        return getattr(self, f"_{op.name}")(op, *xs)

    def element(self, op, *xs):
        format, to = op.operands[-1].format, op.result.format
        if op.name == "select":
            return xs[1] if xs[0] else xs[2]
        if op.name == "bitcast":
            if xs[0] != xs[0]:
                raise NotModelledError
            return numbers(stored(tensor(xs, ()), format).view(to.dtype))
        if op.name in ("neg", "abs", "copysign", "isnan") or (
            not format.is_float and op.name != "convert"
        ):
            return scalar.apply(op.name, format, *xs)
        xs = [self.flushed(x, format) for x in xs]
        kept = f32 if to.is_narrow and not op.attrs.get("saturate") and self.takes("excess") else to
        if op.name == "convert":
            result = scalar.convert(xs[0], kept, op.attrs["rounding"], op.attrs["saturate"])
        elif SCALAR_OPS[op.name].rounds or SCALAR_OPS[op.name].elementary:
            result = self.arithmetic(op.name, kept, op.attrs["rounding"], xs)
            result = self.approximate(op, result, xs)
        else:
            return scalar.apply(op.name, format, *xs)
        return self.flushed(result, to)

    def arithmetic(self, name, format, rounding, xs):
        if rounding != "nearest_even":
            return scalar.apply(name, format, *xs, rounding=rounding)
        if name in ("add", "sub") and self.takes("contract"):
            (a, b), sign = xs, -1 if name == "sub" else 1
            if isinstance(a, Product):
                return scalar.apply("fma", format, *a.factors, sign * b)
            if isinstance(b, Product):
                return scalar.apply("fma", format, sign * b.factors[0], b.factors[1], a)
        if name == "div" and self.takes("reciprocal"):
            name, xs = "mul", [xs[0], scalar.apply("div", format, 1.0, xs[1])]
        if SCALAR_OPS[name].elementary:
            result = self.random.choice(elementary.faithful(name, format, *xs))
        else:
            result = scalar.apply(name, format, *xs)
        if name == "mul" and "contract" in self.freedoms:
            return product(result, *xs)
        return result

    def approximate(self, op, result, xs):
        """Off by up to half of the bound, to leave room for the rounding that `result` has had."""
        if op.name not in APPROX_BOUNDS or op.result.format is not f32 or not self.takes("approx"):
            return result
        if op.attrs["rounding"] != "nearest_even" or not all(
            0 < abs(x) < math.inf for x in (result, *xs)
        ):
            return result
        bound = APPROX_BOUNDS[op.name]
        reach = max(bound.relative - 2.0**-23, 0) * abs(result) + bound.absolute / 2
        return scalar.convert(result + self.random.choice((-1, 1)) * reach, f32)

    def combine(self, name, terms, format, *, is_atomic=False):
        """In a random order and tree. An f32 partial result may be kept wider."""
        terms = self.random.sample(terms, len(terms))
        wider = f64 if format is f32 and self.toss() else format
        is_chain, flushed = self.toss(), partial(self.flushed, format=format, is_atomic=is_atomic)
        while len(terms) > 1:
            a, b = flushed(terms.pop()), flushed(terms.pop())
            if name == "add" and isinstance(b, Product) and self.toss():
                result = scalar.apply("fma", wider, *b.factors, a)
            else:
                result = scalar.apply(name, wider, a, b)
            if wider is not format and self.random.random() < 0.2:
                result = scalar.convert(result, format)
            place = len(terms) if is_chain else self.random.randint(0, len(terms))
            terms.insert(place, flushed(result))
        return scalar.convert(terms[0], format) if wider is not format else terms[0]

    def _constant(self, op):
        return objects(op.attrs["value"].array)

    def _iota(self, op):
        positions = movement.positions(**op.attrs).ravel().tolist()
        return tensor([scalar.convert(i, op.result.format) for i in positions], op.result.shape)

    def _gather(self, op, table, *indices):
        ids = [stored(x, var.format) for x, var in zip(indices, op.operands[1:], strict=True)]
        places = movement.gather(np.arange(table.size).reshape(table.shape), ids, op.attrs["axes"])
        return tensor(table.ravel()[places.ravel()], op.result.shape)

    def _scatter(self, op, x, updates, *indices):
        name, terms = op.attrs["op"], [[each] for each in x.flat]
        ids = [stored(each, var.format) for each, var in zip(indices, op.operands[2:], strict=True)]
        places = movement.destinations(x.shape, ids, op.attrs["axes"])
        for place, update in zip(places, updates.flat, strict=True):
            if place >= 0:
                terms[place] = [update] if name == "replace" else [*terms[place], update]
        combine = partial(self.combine, name, format=op.result.format, is_atomic=name == "add")
        return tensor([combine(each) if len(each) > 1 else each[0] for each in terms], x.shape)

    def _reduce(self, op, x, init):
        axes, shape = op.attrs["axes"], op.result.shape
        rows = x.transpose((*other_axes(x.ndim, axes), *axes))
        terms = ([init[()], *rows[(*at, ...)].flat] for at in np.ndindex(shape))
        return tensor([self.combine(op.attrs["op"], t, op.result.format) for t in terms], shape)

    def _cumsum(self, op, x):
        axis = op.attrs["axis"]
        terms = (
            x[(*at[:axis], slice(at[axis] + 1), *at[axis + 1 :])] for at in np.ndindex(x.shape)
        )
        return tensor([self.combine("add", list(t), op.result.format) for t in terms], x.shape)

    def _dot(self, op, a, b):
        format, to = op.operands[0].format, op.result.format
        as_tf32 = format is f32 and self.takes("tf32")

        def term(*factors):
            factors = [self.flushed(x, format) for x in factors]
            factors = [scalar.apply("tf32_round", f32, x) if as_tf32 else x for x in factors]
            rounded = scalar.apply("mul", to, *factors)
            return product(rounded, *factors) if to in (f32, f64) else rounded

        zero = 0.0 if to.is_float else 0
        sums = (
            self.combine("add", [zero, *map(term, a[(*at, row)], b[(*at, ..., column)])], to)
            for *at, row, column in np.ndindex(op.result.shape)
        )
        return tensor(sums, op.result.shape)

    def _custom_call(self, op, *xs):
        operands = [stored(x, var.format) for x, var in zip(xs, op.operands, strict=True)]
        return list(map(objects, tensors.call_reference(op, operands)))

    def _if(self, op, predicate, *xs):
        return self.run(op.regions[0 if predicate[()] else 1], xs)

    def _while(self, op, *carries):
        while self.run(op.regions[0], carries)[0][()]:
            carries = self.run(op.regions[1], carries)
        return carries

    def _scan(self, op, *xs):
        body = partial(self.run, op.regions[0])
        return regions.scan(op, xs, body, moved, lambda var: np.empty(var.shape, object))

    def _iterate(self, op, *xs):
        count, shape = op.attrs["carries"], op.results[0].shape
        xs = np.broadcast_arrays(*xs)
        results = [np.empty(shape, object) for _ in range(count)]
        for at in np.ndindex(shape):
            state = [x[(*at, ...)] for x in xs]
            for _ in range(op.attrs["max_steps"]):
                *state[:count], go_on = self.run(op.regions[0], state)
                if not go_on[()]:
                    break
            for result, x in zip(results, state, strict=False):
                result[at] = x[()]
        return results
