"""The accuracy standard as users meet it, and the default standard's use of the same test."""

import json
import runpy
from functools import partial

import numpy as np
import pytest

import accy
import oracle
import reports
from accy import AccyError, bf16, f32
from accy import kernel as k
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.executors.subject import Subject
from oracle.judge import judge, sizes
from oracle.judge.inputs.generated import generate
from oracle.reducer.findings import trial_of
from reports.cases import read_case


def normal(*shape, format=f32):
    return np.random.default_rng(shape).standard_normal(shape).astype(format.dtype)


def matmul(m, depth, n, format=f32):
    specs = accy.spec(format, m=m, k=depth), accy.spec(format, k=depth, n=n)
    program = accy.trace(lambda a, b: a.astype(f32).contract(b.astype(f32), "k"), *specs)
    return program, normal(m, depth, format=format), normal(depth, n, format=format)


def tf32_matmul(a, b):
    a, b = (((x.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32) for x in (a, b))
    return a @ b


def layer_norm(x):
    centred = x - x.mean("n")
    return centred / accy.sqrt((centred * centred).mean("n") + 1e-5)


def numpy_layer_norm(x):
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + np.float32(1e-5))


def softmax(x):
    weights = accy.exp(x - x.max("n"))
    return weights / weights.sum("n")


def deep(x, w):
    for _ in range(6):
        x = layer_norm(x + accy.tanh(x.contract(w, "n").rename(k="n")))
    return x


def numpy_deep(x, w):
    for _ in range(6):
        x = numpy_layer_norm(x + np.tanh(x @ w))
    return x


ROWS = accy.spec(f32, m=8, n=64)
SOFTMAX, LAYER_NORM = accy.trace(softmax, ROWS), accy.trace(layer_norm, ROWS)
DEEP = accy.trace(deep, ROWS, accy.spec(f32, n=64, k=64))
DEEP_INPUTS = normal(8, 64), normal(64, 64) / np.float32(8)
CANCELS = accy.trace(lambda x: (x + 1e9) - 1e9, ROWS)
BOTH = pytest.mark.parametrize("standard", ["default", "accuracy"])


def test_assert_accurate_passes_a_right_result_and_says_that_it_is_statistical():
    program, a, b = matmul(16, 256, 24)
    report = oracle.assert_accurate(a @ b, program, a, b)
    assert "PASS  no findings (seed 0, statistical)" in str(report)


@pytest.mark.parametrize(
    ("where", "factor", "words"),
    [
        (np.s_[:], 1.005, "times too large everywhere, by a scale factor of 1.005"),
        (np.s_[5], 1.01, "times too large in row 5"),
        (np.s_[:, 64:], 0.9, "times too large at the edge of a tile of 64"),
        (np.s_[4], np.nan, "NaN or infinite, unlike the true result, in row 4"),
    ],
)
def test_assert_accurate_says_how_wrong_a_result_is_and_where(where, factor, words):
    program, a, b = matmul(37, 64, 70)
    result = a @ b
    result[where] *= np.float32(factor)
    with pytest.raises(AssertionError, match=words):
        oracle.assert_accurate(result, program, a, b)


def test_inconclusive_result_is_no_pass_and_names_the_op():
    x = normal(8, 64)
    with pytest.raises(AssertionError, match=r"inconclusive: sub at \S*test_accuracy.py.* Try "):
        oracle.assert_accurate(x.copy(), CANCELS, x)


def test_result_of_another_dtype_fails():
    program, a, b = matmul(4, 8, 4)
    with pytest.raises(AssertionError, match="wrong format"):
        oracle.assert_accurate((a @ b).astype(float), program, a, b)


@BOTH
def test_tf32_fails_by_name_unless_it_is_allowed(standard):
    program, *inputs = matmul(32, 4096, 32)
    options = {"subject": tf32_matmul, "inputs": inputs, "standard": standard}
    (finding,) = oracle.check(program, **options).findings
    assert (finding.cause, finding.allowed_by) == ("TF32 precision", ("tf32",))
    assert oracle.check(program, allow="tf32", **options).ok
    assert oracle.check(program, **{**options, "subject": np.matmul}).ok


def test_narrow_accumulator_fails_by_name_unless_it_is_allowed():
    program, a, b = matmul(32, 512, 32, bf16)
    total = np.zeros((32, 32), "f")
    for at in range(0, 512, 16):
        total += a[:, at : at + 16].astype("f") @ b[at : at + 16].astype("f")
        total = total.astype(bf16.dtype).astype("f")
    with pytest.raises(AssertionError, match=r"(?s)narrow accumulator.*a bf16 accumulator"):
        oracle.assert_accurate(total, program, a, b)
    oracle.assert_accurate(total, program, a, b, allow=["bf16_accumulator"])


@BOTH
def test_right_deep_program_passes_and_garbage_from_it_fails(standard):
    options = {"inputs": DEEP_INPUTS, "standard": standard}
    report = oracle.check(DEEP, subject=numpy_deep, **options)
    assert report.ok
    assert report.statistical == {("subject", "passed"): 1}
    for wrong in (lambda x, w: np.zeros_like(x), lambda x, w: numpy_deep(x, w)[::-1]):
        (finding,) = oracle.check(DEEP, subject=wrong, **options).findings
        assert finding.cause == "error too large"


def test_default_standard_keeps_its_exact_rules_and_points_to_the_other():
    def in_f64(x):
        return np.tanh(x.astype(float)).astype("f") * (1 + np.float32(2**-22))

    program, x = accy.trace(accy.tanh, ROWS), normal(8, 64)
    (finding,) = oracle.check(program, subject=in_f64, inputs=[x]).findings
    assert 'standard="accuracy"' in finding.detail
    assert oracle.check(program, subject=in_f64, inputs=[x], standard="accuracy").ok
    exact = oracle.check(accy.trace(lambda x: x * x, ROWS), subject=np.square)
    assert exact.ok
    assert "statistical" not in str(exact)


def test_default_standard_says_which_op_left_it_inconclusive():
    program = accy.trace(lambda x: (x + 1e9).sum("n") - 64e9, ROWS)
    report = oracle.check(program, subject=lambda x: np.zeros(8, "f"), inputs=[normal(8, 64)])
    assert (report.ok, report.findings) == (False, [])
    assert "inconclusive: sub at " in str(report)


def test_output_that_is_only_rounding_error_passes_only_the_accuracy_standard():
    program = accy.trace(lambda x: (2 * x, (x - x.mean("n")).sum("n")), ROWS)
    options = {"subject": lambda x: (2 * x, np.zeros(8, "f")), "inputs": [normal(8, 64)]}
    assert oracle.check(program, standard="accuracy", **options).ok
    report = oracle.check(program, **options)
    assert (report.ok, report.findings) == (False, [])
    assert "is zero but for rounding errors" in str(report)


@BOTH
def test_generated_inputs_show_a_variance_that_cancels(standard):
    def in_one_pass(x):
        mean = x.mean(1, keepdims=True)
        variance = (x * x).mean(1, keepdims=True) - mean * mean
        return (x - mean) / np.sqrt(variance + np.float32(1e-5))

    inputs = generate(LAYER_NORM, "large_mean", 0)
    assert oracle.check(LAYER_NORM, subject=in_one_pass, inputs=inputs, standard=standard).findings
    assert oracle.check(LAYER_NORM, subject=in_one_pass, standard=standard).findings
    assert oracle.check(LAYER_NORM, subject=numpy_layer_norm, standard=standard).ok


def test_generated_inputs_overflow_a_naive_softmax():
    def naive(x):
        return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    report = oracle.check(SOFTMAX, subject=naive, standard="accuracy")
    assert "NaN or infinity" in [finding.cause for finding in report.findings]
    stable = oracle.check(
        SOFTMAX, subject=lambda x: naive(x - x.max(1, keepdims=True)), standard="accuracy"
    )
    assert stable.ok


def test_devices_are_held_to_the_accuracy_standard():
    report = oracle.check(DEEP, on=["interp", "cpu"], inputs=DEEP_INPUTS, standard="accuracy")
    assert report.ok
    assert report.statistical == {("interp", "passed"): 1, ("cpu", "passed"): 1}


def scaling(factor):
    """A launch of `a * c - b * c`, times `factor`, whose reference is `(a - b) * c`."""

    @k.define(*[k.buffer(f32, 128)] * 4, block=128, grid=1)
    def distribute(out, a, b, c):
        at = k.thread_id()
        out[at] = (a[at] * c[at] - b[at] * c[at]) * factor

    spec = accy.spec(f32, n=128)
    reference = accy.trace(lambda a, b, c: (a - b) * c, spec, spec, spec)
    return oracle.Launch(distribute, args=[spec] * 4, outputs=[0], reference=reference)


def test_launch_may_use_another_formula_only_under_the_accuracy_standard():
    assert oracle.check(scaling(1.0), on="interp", standard="accuracy").ok
    inputs = generate(scaling(1.0), "scaled", 0)
    assert oracle.check(scaling(1.0), on="interp", inputs=inputs).findings
    (finding,) = oracle.check(scaling(1.005), on="interp", standard="accuracy").findings
    assert "scale factor of 1.005" in finding.detail
    assert finding.mismatch.output == "out"


def test_saved_launch_replays_under_the_same_standard(tmp_path):
    options = {"on": "interp", "standard": "accuracy", "allow": "f16_accumulator", "seed": 7}
    report = oracle.check(scaling(1.005), out=tmp_path, **options)
    (finding,) = report.findings
    trial = trial_of(read_case(tmp_path / report.case_folder(finding)))
    assert (trial.standard, trial.seed, trial.allow) == ("accuracy", 7, {"f16_accumulator"})
    (again,) = judge(trial, Panel.of([DeviceExecutor(accy.device("interp"))])).findings
    assert (again.signature, again.detail) == (finding.signature, finding.detail)


@BOTH
def test_report_is_stored_with_its_label_and_its_map(standard, tmp_path):
    def one_row_off(x, w):
        return numpy_deep(x, w) * np.where(np.arange(8) == 5, 1.01, 1).astype("f")[:, None]

    options = {"subject": one_row_off, "inputs": DEEP_INPUTS, "standard": standard, "seed": 3}
    report = oracle.check(DEEP, out=tmp_path, **options)
    (finding,) = report.findings
    assert [set(row) != {"."} for row in finding.mismatch.spread.map] == list(np.arange(8) == 5)
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ('class="map"', "statistical", "in row 5"))
    assert str(reports.read(tmp_path)) == str(report) == str(oracle.check(DEEP, **options))
    assert json.loads((tmp_path / "report.json").read_bytes())["statistical"]
    trial = trial_of(read_case(tmp_path / report.case_folder(finding)))
    (again,) = judge(trial, Panel.of([Subject(one_row_off)])).findings
    assert again.detail == finding.detail


def test_program_too_large_for_enclosures_is_judged_on_a_stated_sample(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_IN_ONE", 2**20)
    program, a, b = matmul(2048, 8, 2048)
    with pytest.raises(AccyError, match='standard="accuracy"'):
        oracle.assert_conforms(a @ b, program, a, b)
    result = a @ b
    assert "of its 2,048 × 2,048 elements" in str(oracle.assert_accurate(result, program, a, b))
    result[1001, 77] *= -1
    with pytest.raises(AssertionError, match=r"result\[1001, 77\]"):
        oracle.assert_accurate(result, program, a, b)


def test_bad_arguments_are_refused():
    x = normal(8, 64)
    with pytest.raises(AccyError, match="default or accuracy"):
        oracle.check(SOFTMAX, standard="accurate")
    with pytest.raises(AccyError, match='only with standard="accuracy"'):
        oracle.check(SOFTMAX, allow="bf16_accumulator")
    with pytest.raises(AccyError, match="'bf16' cannot be allowed"):
        oracle.assert_accurate(x, SOFTMAX, x, allow="bf16")
    with pytest.raises(AccyError, match="no input is a PyTorch tensor or a JAX array"):
        oracle.assert_accurate(x, np.exp, x)
    launch = scaling(1.0)
    in_numpy = oracle.Launch(launch.kernel, args=launch.args, outputs=[0], reference=np.add)
    with pytest.raises(AccyError, match="from_torch"):
        oracle.check(in_numpy, standard="accuracy")


@pytest.mark.parametrize("dtype", ["f64", "f16", "f8e4m3", "i32"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 5)])
def test_any_format_and_rank_is_judged(dtype, shape):
    spec = accy.spec(dtype, **dict(zip("abc", shape, strict=False)))
    program, x = accy.trace(lambda x: x * x, spec), np.full(shape, 3, spec.format.dtype)
    oracle.assert_accurate(np.full_like(x, 9), program, x)
    with pytest.raises(AssertionError, match="error too large"):
        oracle.assert_accurate(np.full_like(x, -9), program, x)


def test_empty_output_and_nan_in_the_inputs_are_judged():
    empty = np.zeros((0, 4), "f")
    oracle.assert_accurate(empty, accy.trace(accy.exp, accy.spec(f32, m=0, n=4)), empty)
    program, x = accy.trace(accy.exp, ROWS), normal(8, 64)
    x[2, 3] = np.nan
    oracle.assert_accurate(np.exp(x), program, x)
    with pytest.raises(AssertionError, match=r"result\[2, 3\] +nan"):
        oracle.assert_accurate(np.nan_to_num(np.exp(x)), program, x)


def test_saved_test_of_a_subject_keeps_the_standard(tmp_path):
    def in_f64(x, factor=1 + 2**-22):
        return (np.tanh(x.astype(float)) * factor).astype("f")

    program, x = accy.trace(accy.tanh, ROWS), normal(8, 64)
    wrong = partial(in_f64, factor=1.005)
    oracle.check(program, subject=wrong, inputs=[x], standard="accuracy", out=tmp_path)
    (file,) = tmp_path.glob("cases/*/test_*.py")
    saved_test = runpy.run_path(str(file))["test_the_fault_is_fixed"]
    saved_test(in_f64)
    with pytest.raises(AssertionError, match="scale factor"):
        saved_test(wrong)
