"""`jit` compiles once for each kind of argument, and leaves results on the device."""

import gc

import numpy as np
import pytest

import accy
from tests.accy.tensor.support import assert_tensor, counting, op_names, vector


def test_it_traces_once_for_each_structure_format_and_axes():
    traces = []

    @accy.jit
    def same(x):
        traces.append(x)
        return x

    kinds = [counting(i=2), counting(i=3), counting(j=2), counting(accy.i8, i=2), [counting(i=2)]]
    for x in kinds * 2:
        same(x)
    assert len(traces) == len(kinds)


def test_python_values_are_fixed_and_numpy_scalars_are_not():
    traces = []

    @accy.jit(device="interp")
    def scaled(x, *, by):
        traces.append(by)
        return x * by

    x = vector([1], accy.f16)
    factors = [2, 0.0, -0.0, np.float16(3), np.float16(4)]
    found = [scaled(x, by=by).numpy()[0] for by in factors]
    assert np.array(found).tobytes() == np.array(factors, np.float16).tobytes()
    assert len(traces) == 4


def test_it_takes_freedoms():
    def residue(x):
        return x * x - 16785408

    x = vector([4097])
    assert_tensor(accy.jit(residue)(x), [0], "i")
    assert_tensor(accy.jit(math="contract")(residue)(x), [1], "i")


def test_it_is_inlined_in_a_trace():
    inner = accy.jit(accy.exp)
    assert op_names(accy.trace(lambda x: -inner(x), accy.spec("f32"))) == ["exp", "neg"]


def test_a_result_goes_to_the_next_call_without_leaving_the_device(device, monkeypatch):
    double = accy.jit(lambda x: x + x, device=device)
    x = double(vector([1, 2]))
    with monkeypatch.context() as patch:
        for transfer in ("upload", "download", "wrap", "unwrap"):
            patch.setattr(device, transfer, None)
        x = double(double(x))
    assert_tensor(x, [8, 16], "i")


def test_a_result_moves_to_another_device():
    x = accy.jit(abs, device="interp")(vector([-1]))
    assert_tensor(accy.jit(lambda x: x + 1, device="cpu")(x), [2], "i")


def test_a_result_is_freed_with_its_tensor_but_its_array_lives_on(device):
    negate = accy.jit(lambda x: -x, device=device)
    y = negate(vector([1, 2]))
    array = y.numpy()
    buffer = None if device.name == "cpu" else y.contents.buffer  # there it is just the array
    del y
    gc.collect()
    negate(vector([3, 4]))
    assert buffer is None or not buffer.is_live
    assert array.tolist() == [-1, -2]


def test_results_keep_their_nesting_and_arguments_may_be_views(device):
    both = accy.jit(lambda x, y: {"sum": x + y, "rest": (None, x.sum("i"))}, device=device)
    array = np.arange(6, dtype=np.float32)
    found = both(accy.tensor(array[::2], "i"), accy.tensor(array[:2:-1], "i"))
    assert_tensor(found["sum"], [5, 6, 7], "i")
    assert found["rest"][0] is None
    assert float(found["rest"][1]) == 6


def test_a_numpy_scalar_and_a_tensor_with_no_axes_share_their_code():
    traces = []
    same = accy.jit(lambda x: traces.append(x) or x)
    assert float(same(same(np.float32(3)))) == 3
    assert len(traces) == 1


def test_a_returned_argument_is_a_copy():
    x = vector([1])
    assert not np.shares_memory(accy.jit(lambda x: x)(x).numpy(), x.numpy())


@pytest.mark.parametrize(
    ("advice", "mistake"),
    [
        ("accy.tensor", lambda: accy.jit(abs)(np.zeros(3))),
        ("frozen dataclass", lambda: accy.jit(abs)({1})),
        ("device=", lambda: accy.jit("cpu")),
        ("strict", lambda: accy.jit(math="quick")),
    ],
)
def test_mistakes_are_refused(advice, mistake):
    with pytest.raises(accy.AccyError, match=advice):
        mistake()
