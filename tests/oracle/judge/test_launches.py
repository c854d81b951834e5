from dataclasses import replace

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge
from oracle.judge.inputs.generated import input_kinds
from reports import write
from reports.model import Tally

SPEC = accy.spec(accy.f32, n=64)
EVERYWHERE = ("interp", "cpu", "emu")
X = np.arange(64, dtype=np.float32)


def reversal(*, barrier=True, **options):
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32, 64), k.scalar(accy.u32))
    def reverse(out, x, n):
        i = k.thread_id("x")
        stage = k.shared(accy.f32, 64)
        stage[i] = x[i]
        if barrier:
            k.barrier()
        with k.when(i < n):
            out[i] = stage[n - 1 - i]

    options = {"args": [SPEC, SPEC, 40], "outputs": [0], **options}
    return oracle.Launch(reverse, grid=1, block=64, **options)


def test_a_launch_with_no_reference_is_judged_against_the_interpreter():
    report = oracle.check(reversal(), on=EVERYWHERE)
    assert report.ok
    assert report.executors == dict.fromkeys(EVERYWHERE, Tally(passed=len(input_kinds(reversal()))))


def test_a_race_is_a_finding_and_the_kernel_is_not_run_natively(tmp_path):
    report = oracle.check(reversal(barrier=False), on=EVERYWHERE, inputs=[X, X])
    assert [(each.kind, each.executors) for each in report.findings] == [
        ("race", ("interp", "emu"))
    ]
    assert "test_launches.py" in report.findings[0].detail
    assert report.executors["cpu"] == Tally(skipped=1)
    write(report, tmp_path)
    case = tmp_path / "cases" / report.findings[0].signature
    assert accy.load(case / "program.accy") == report.findings[0].program


@pytest.mark.parametrize("on", [["cpu"], ["cpu", "interp"]])
def test_the_sanitizer_guards_native_code_whatever_the_executors(on, monkeypatch):
    cpu = accy.device("cpu")
    monkeypatch.setattr(cpu, "run", lambda *args, **options: pytest.fail("it ran natively"))
    launch = reversal(args=[X[:8], X, 40])
    report = judge(Trial(launch, (), "tests", "tests"), Panel.of([cpu, *on[1:]]))
    assert [each.kind for each in report.findings] == ["out_of_bounds"]


def test_a_function_or_a_program_may_be_the_reference():
    def function(out, x, n):
        out[:n] = x[:n][::-1]
        return out

    program = accy.trace(lambda x: x.slice(n=slice(None, None, -1)), SPEC)
    assert oracle.check(reversal(reference=function), on="cpu").ok
    assert oracle.check(reversal(reference=program, args=[SPEC, SPEC, 64]), on="cpu").ok
    (finding,) = oracle.check(reversal(reference=program), on="cpu", inputs=[X, X]).findings
    assert (finding.kind, finding.stage) == ("wrong_value", "the kernel itself")
    assert (finding.mismatch.output, finding.mismatch.observed.decimal) == ("out", "39")


@pytest.mark.parametrize(
    "reference",
    [lambda x: x, lambda out, x, n: x[:n], accy.trace(lambda a, b, c: a, SPEC, SPEC, SPEC)],
)
def test_a_reference_that_does_not_fit_is_refused(reference):
    with pytest.raises(accy.AccyError) as caught:
        oracle.check(reversal(reference=reference), on="interp")
    assert caught.value.kind == "bad_reference"


def test_a_launch_that_leaves_out_its_outputs_is_told_to_name_them():
    launch = reversal(reference=accy.trace(lambda x: x, SPEC), outputs=[])
    with pytest.raises(accy.AccyError, match=r"beside its outputs \(out, x\).* outputs="):
        oracle.check(launch, on="interp")


def test_the_reference_of_a_kernel_that_works_in_place_takes_the_outputs_too():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), k.scalar(accy.f32), grid=1, block=64)
    def saxpy(y, x, a):
        i = k.thread_id()
        y[i] += a * x[i]

    def check(fn, *scalars):
        reference = accy.trace(fn, SPEC, SPEC, *scalars)
        launch = oracle.Launch(saxpy, args=[SPEC, SPEC, 3.0], outputs=[0], reference=reference)
        return oracle.check(launch, on="interp", inputs=[X, X[::-1]])

    assert check(lambda y, x: y + 3 * x).ok
    assert check(lambda y, x, a: y + a * x, accy.spec(accy.f32)).ok
    (finding,) = check(lambda y, x: x + 3 * y).findings
    assert [each.name for each in finding.mismatch.operands] == ["y", "x", "a"]


def test_a_back_end_that_differs_from_the_interpreter_is_a_finding():
    @k.define(k.buffer(accy.f32), grid=1, block=64)
    def increment(x):
        x[k.thread_id()] += 1

    emu = accy.device("emu")

    def emit(kernels, target, right=emu.backend.emit):
        text, entries = right(kernels, target)
        return text.replace("add.rn.f32", "sub.rn.f32"), entries

    emu.backend = replace(emu.backend, emit=emit)
    (finding,) = oracle.check(oracle.Launch(increment, args=[X]), on=[emu]).findings
    assert finding.stage == "ptx back end"
    assert [each.decimal for each in finding.mismatch.expected] == ["1", "1"]


def test_what_the_order_of_atomics_decides_needs_a_reference():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=2, block=32)
    def total(out, x):
        k.atomic("add", out, 0, x[k.global_id()])

    launch = oracle.Launch(total, args=[np.zeros(1, np.float32), X / 7], outputs=[0])
    report = oracle.check(launch, on=EVERYWHERE)
    assert report.executors == dict.fromkeys(EVERYWHERE, Tally(inconclusive=1))
    launch = replace(launch, reference=accy.trace(lambda x: x.sum(), SPEC))
    assert oracle.check(launch, on=EVERYWHERE).ok


def test_what_a_target_lacks_is_skipped_with_its_reason():
    @k.define(k.buffer(accy.f32), grid=1, block=32)
    def product(out):
        a, b, c = (k.splat(k.constant(accy.f32, 1), lanes) for lanes in (4, 2, 4))
        out.store(k.thread_id() * 4, k.mma(a, b, c))

    launch = oracle.Launch(product, args=[np.zeros(128, np.float32)])
    report = oracle.check(launch, on="cpu,emu", target="sm_75")
    assert report.executors == {"cpu": Tally(passed=1), "emu": Tally(skipped=1)}
    assert "sm_75" in str(report)


def test_arguments_and_a_references_results_may_have_either_byte_order():
    swapped = X.astype(X.dtype.newbyteorder())
    launch = reversal(args=[swapped, swapped, 64], reference=lambda out, x, n: swapped[::-1])
    assert oracle.check(launch, on=EVERYWHERE).ok
