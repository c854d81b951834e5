"""Tensors with contents, and the arrays that they share memory with."""

import pickle
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import accy
from accy.ir import FORMATS
from tests.accy.tensor.support import counting, op_names, true_results, vector


class Exporter:
    """An array that can be reached only through DLPack."""

    def __init__(self, source, versioned):
        self.source, self.versioned = source, versioned

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**(options if self.versioned else {}))

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


def test_numpy_gives_the_axes_in_the_order_asked_for():
    x = counting(row=2, col=3)
    assert x.axes == {"row": 2, "col": 3}
    assert x.numpy("col", "row").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert x.numpy("col", "row").flags.c_contiguous
    assert np.asarray(x).tolist() == x.numpy().tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_every_format_passes_through_dlpack_without_a_copy(format, versioned):
    array = np.arange(6).astype(format.dtype).reshape(2, 3).T
    back = accy.tensor(Exporter(accy.tensor(array, "a", "b"), versioned), "c", "d")
    assert back.format is format
    assert back.numpy().tolist() == array.tolist()
    assert np.shares_memory(back.numpy(), array)


WITH_JAX = """
import accy, jax.numpy as jnp, numpy as np

for format in accy.f32, accy.bf16, accy.f8e4m3, accy.f8e5m2:
    theirs = jnp.from_dlpack(accy.tensor(np.array([1, 2.5], format.dtype), "i"))
    ours = accy.tensor(jnp.ones(2, format.dtype), "i")
    assert (theirs.dtype, theirs.tolist(), ours.format) == (format.dtype, [1, 2.5], format)
"""


@pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
def test_jax_agrees_on_the_formats_of_dlpack():
    # In a process of its own, since JAX's threads would make later forks unsafe.
    subprocess.run([sys.executable, "-c", WITH_JAX], check=True)


def test_an_array_of_the_other_byte_order_keeps_its_values():
    assert true_results(abs, accy.tensor(np.array([-1.5], ">f4"), "i")).tolist() == [1.5]


def test_a_tensor_in_a_trace_is_one_constant():
    table = vector([1, 2])

    def function(x):
        return table * x + table.sum() - table

    assert true_results(function, vector([10, 10])).tolist() == [12, 21]
    assert op_names(accy.trace(lambda x: table * x - table, table)) == ["constant", "mul", "sub"]


def test_a_tensor_still_works_after_a_refused_step():
    table = vector([1, 2])

    def function(x):
        with pytest.raises(accy.AccyError):
            table + x.astype(accy.f16)
        return table + x

    assert true_results(function, table).tolist() == [2, 4]


def test_a_tensor_can_be_pickled():
    back = pickle.loads(pickle.dumps(counting(row=1, col=2)))
    assert (back.axes, back.numpy().tolist()) == ({"row": 1, "col": 2}, [[0, 1]])


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("constant_size", lambda: accy.tensor(np.zeros((2, 3)), "row")),
        ("unsupported_dtype", lambda: accy.tensor(np.zeros(2, complex), "i")),
        ("bad_operand", lambda: accy.tensor(["a"], "i")),
        ("unknown_axis", lambda: vector([1]).numpy("j")),
        ("missing_axis", lambda: counting(row=1, col=2).numpy("row")),
    ],
)
def test_mistakes_are_refused(kind, mistake):
    with pytest.raises(accy.AccyError) as caught:
        mistake()
    assert caught.value.kind == kind
