"""A launch must write its outputs, and change no other buffer."""

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from accy.passes.lowering import lower
from oracle.executors.registry import Panel
from oracle.judge import judge
from oracle.reducer.findings import trial_of
from reports import read, write

SPEC, X = accy.spec(accy.f32, n=8), np.arange(8, dtype=np.float32)
FLOATS = k.buffer(accy.f32)


@k.define(FLOATS, FLOATS, k.scalar(accy.u32), grid=1, block=8)
def double(out, x, n):
    i = k.thread_id()
    with k.when(i < n):
        out[i] = x[i] * 2


@k.define(FLOATS, FLOATS, grid=1, block=8)
def clobber(out, x):
    i = k.thread_id()
    out[i] = x[i] * 2
    x[i] = 7


def ptx_of(kernel):
    emu = accy.device("emu")
    return lower(kernel, emu.target, emu.backend).text


@pytest.fixture(params=["kernel", "ptx"])
def form(request):
    """A kernel as it is, or as another compiler's would be given."""
    return (lambda kernel: kernel) if request.param == "kernel" else ptx_of


def causes(kernel, *args, inputs=None, **options):
    launch = oracle.Launch(kernel, grid=1, block=8, args=args, **options)
    return [each.cause for each in oracle.check(launch, on="emu", inputs=inputs).findings]


def test_a_changed_input_is_a_finding_unless_it_is_scratch(form):
    assert causes(form(clobber), X, X.copy(), outputs=[0]) == ["overwritten input"]
    assert causes(form(clobber), X, X.copy(), outputs=[0], scratch=[1]) == []
    assert causes(form(clobber), X, X.copy()) == []


@pytest.mark.parametrize("outputs", [[0], []])
@pytest.mark.parametrize("x", [X, X.copy()], ids=["in place", "apart"])
def test_an_output_that_is_never_written_is_a_finding(form, outputs, x):
    assert causes(form(double), X, x, np.uint32(0), outputs=outputs) == ["output never written"]
    assert causes(form(double), X, x, np.uint32(1), outputs=outputs) == []


def test_each_listed_output_must_be_written():
    assert causes(double, X, X, 8, outputs=[0, 1]) == ["output never written"]


def test_an_output_that_happens_to_hold_the_answer_must_still_be_written():
    twice = accy.trace(lambda x: x * 2, SPEC)
    assert causes(double, 2 * X, X, 0, outputs=[0], reference=twice) == ["output never written"]
    assert causes(double, 2 * X, X, 8, outputs=[0], reference=twice) == []


def test_a_store_that_these_inputs_do_not_reach_is_no_finding():
    @k.define(FLOATS, FLOATS)
    def flag(out, x):
        with k.when(x[k.thread_id()] < 0):
            out[k.thread_id()] = 1

    assert causes(flag, X, SPEC, outputs=[0], inputs=[X]) == []
    assert causes(flag, X, X, outputs=[0], reference=lambda out, x: np.where(x < 0, 1, out)) == []


@pytest.mark.parametrize(
    "options",
    [{"kernel": clobber, "args": [X, X]}, {"kernel": double, "args": [X, X, 0]}],
)
def test_a_saved_case_shows_the_same_finding(options, tmp_path):
    write(oracle.check(oracle.Launch(**options, outputs=[0]), on="interp"), tmp_path)
    (saved,) = read(tmp_path).findings
    (again,) = judge(trial_of(saved), Panel.of("interp")).findings
    assert again.signature == saved.signature


def test_the_report_says_when_no_values_were_compared():
    def report(**options):
        return str(oracle.check(oracle.Launch(double, args=[X, X, 8], **options), on="interp"))

    assert "no values were compared" in report(outputs=[0])
    assert "no values were compared" not in report(outputs=[0], reference=lambda out, x, n: x * 2)


@pytest.mark.parametrize("scratch", [[0], [2], 1])
def test_scratch_must_list_other_buffers(scratch):
    with pytest.raises(accy.AccyError, match="scratch="):
        oracle.Launch(double, args=[X, X, 8], outputs=[0], scratch=scratch)


def test_a_wrong_value_that_was_already_there_is_not_called_unwritten():
    @k.define(FLOATS, FLOATS)
    def negate(out, x):
        out[k.thread_id()] = 0 - x[k.thread_id()]

    @k.define(FLOATS, FLOATS)
    def relu(out, x):
        out[k.thread_id()] = accy.fmax(x[k.thread_id()], 0)

    zeros, nans = np.zeros(8, "f4"), np.full(8, np.nan, "f4")
    reference = accy.trace(lambda x: -x, SPEC)
    assert causes(negate, zeros, X, outputs=[0], reference=reference) == ["sign of zero"]
    reference = accy.trace(lambda x: accy.maximum(x, 0), SPEC)
    assert causes(relu, zeros, nans, outputs=[0], reference=reference) == ["lost NaN"]
    reference = accy.trace(lambda x: x * 2, SPEC)
    assert causes(double, zeros, X, 5, outputs=[0], reference=reference) == ["unwritten output"]
