"""Running small functions of tensors, on a device or on the reference."""

import numpy as np

import accy
from accy.ir import flatten
from oracle.truth import evaluate


def counting(format=accy.f32, /, **extents):
    """A tensor of 0, 1, 2... in C order."""
    shape = tuple(extents.values())
    return accy.tensor(np.arange(np.prod(shape)).reshape(shape).astype(format.dtype), *extents)


def vector(values, format=accy.f32, axis="i"):
    return accy.tensor(np.array(values, format.dtype), axis)


def assert_tensor(actual, expected, *axes):
    """`actual` has exactly these axes, in order, and these values."""
    assert actual.axis_names == axes
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual.numpy().astype(np.float64), expected)


def true_results(fn, *args):
    """`fn` of nested tensors by the reference, as arrays in the middle of their enclosures."""
    program = accy.trace(fn, *args)
    arrays = [x.numpy() for x in flatten(args)[0]]
    return program.results.build(middles(program, arrays))


def middles(program, arrays):
    found = []
    for each in evaluate(program, arrays):
        low, high = each.lo.astype(np.float64), each.hi.astype(np.float64)
        np.testing.assert_allclose(low, high, rtol=1e-5, atol=1e-6, err_msg="it is undecided")
        found.append(
            np.where(each.may_be_nan, np.nan, np.where(low == high, low, low / 2 + high / 2))
        )
    return found


def op_names(program):
    return [op.name for op in program.body.walk()]
