import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from tests.accy.programs import floats, product, softmax

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def scaled(x, by):
    return {"scaled": x * by["factor"], "total": x.sum()}


SCALED = accy.trace(scaled, floats(row=2, col=3), {"factor": floats()})


def test_results_are_fresh_arrays_nested_as_traced(device):
    result = accy.compile(SCALED, device)(X, {"factor": 2.0})
    assert list(result) == ["scaled", "total"]
    np.testing.assert_array_equal(result["scaled"], 2 * X)
    assert (type(result["total"]), result["total"].shape, result["total"]) == (np.ndarray, (), 15)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        accy.tensor(X.T, "col", "row"),
    ],
    ids=["fortran", "reversed", "byte-swapped", "unaligned and read-only", "named"],
)
def test_any_layout_gives_the_same_answer(device, x):
    np.testing.assert_array_equal(accy.compile(SCALED, device)(x, {"factor": 2.0})["scaled"], 2 * X)


@pytest.mark.parametrize(
    ("args", "kind", "words"),
    [
        ((X,), "bad_arity", "scaled takes 2 arguments (x, by), not 1"),
        ((X.T, {"factor": 2.0}), "shape_mismatch", "'x': its shape is (3, 2), but must be (2, 3)"),
        ((X.astype(float), {"factor": 2.0}), "format_mismatch", "'x': it is f64, but must be f32"),
        ((X, {"factor": "2"}), "unsupported_dtype", "argument 'by.factor'"),
        ((X.tolist(), {"factor": 2.0}), "bad_operand", "'x': it is a list"),
        ((accy.tensor(X, "col", "z"), {"factor": 2.0}), "unknown_axis", "there is no axis 'row'"),
        ((X, 2.0), "bad_structure", "must be a dict with the keys ['factor']"),
    ],
)
def test_wrong_arguments_are_refused_in_one_line(args, kind, words):
    with pytest.raises(accy.AccyError) as refusal:
        accy.compile(SCALED)(*args)
    assert refusal.value.kind == kind
    assert words in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"device": "tpu"}, "no_device"),
        ({"target": "sm_1"}, "unknown_target"),
        ({"math": "loose"}, "unknown_freedom"),
    ],
)
def test_wrong_options_are_refused(options, kind):
    with pytest.raises(accy.AccyError) as refusal:
        accy.compile(SCALED, **options)
    assert refusal.value.kind == kind


def test_an_invocation_is_prepared_once_and_launched_many_times(device, monkeypatch):
    x = X.copy()
    with accy.compile(SCALED, device).prepare(x, {"factor": 2.0}) as invocation:
        with pytest.raises(accy.AccyError, match="Call launch"):
            invocation.output(0)
        x[:] = 0
        invocation.launch()
        for name in ("upload", "download", "alloc", "load"):
            monkeypatch.setattr(device, name, None)
        invocation.launch()
        monkeypatch.undo()
        assert invocation.output("result.total") == invocation.output(1) == 15
        np.testing.assert_array_equal(invocation.result()["scaled"], 2 * X)


def test_compiling_for_a_gpu_needs_none():
    (launch,) = accy.compile(accy.trace(softmax, floats(row=64, col=1024)), target="sm_90").kernels
    assert (launch.schedule, launch.grid, launch.block) == ("row", (32, 1, 1), (256, 1, 1))
    assert ".target sm_90" in launch.code
    assert launch.name in launch.code


def test_a_capture_holds_what_each_launch_read_and_wrote(device):
    program = accy.trace(lambda a: product(a, a.rename(m="n")).sum("n"), floats(m=2, k=3))
    first, second = accy.compile(program, device).capture([X]).launches
    np.testing.assert_array_equal(first.outputs[0], X @ X.T)
    np.testing.assert_array_equal(second.inputs[0], X @ X.T)
    np.testing.assert_array_equal(second.outputs[0], [19, 64])


def test_calls_from_several_threads_do_not_share_temporaries(device):
    program = accy.trace(lambda a: product(a, a.rename(m="n")).sum("n"), floats(m=40, k=8))
    executable = accy.compile(program, device)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: executable(np.full((40, 8), i, np.float32)), range(24))
    assert [set(result) for result in results] == [{320 * i * i} for i in range(24)]


def test_first_calls_at_the_same_time_find_the_same_device(monkeypatch):
    def slowly(name, target):
        time.sleep(0.05)
        return accy.device("interp", target=target)

    monkeypatch.setattr("accy.runtime.devices.device", slowly)
    executable = accy.compile(SCALED, target="sm_90")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: executable.device, range(2))
    assert first is second


def test_importing_accy_loads_neither_llvm_nor_cuda():
    script = "import sys, accy; print(sorted({'llvmlite', 'cuda'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
