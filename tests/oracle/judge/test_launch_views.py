"""A launch of another compiler's kernel, and its saved case, keep the layouts of its arrays."""

import json

import numpy as np
import pytest

import accy
import fakegpu
import oracle
import reports
from accy.host.extras import EXTRAS
from oracle.reducer.findings import trial_of
from reports.cases import read_case

pytestmark = pytest.mark.skipif(not EXTRAS["cuda"].installed(), reason="it needs the cuda extra")

SOURCE = """__global__ void twice(float *out, float *x, int out_step, int x_step, int spoils) {
    int i = threadIdx.x;
    out[i * out_step] = 2 * x[i * x_step];
    if (spoils && i == 0) x[4 * x_step] = -1;
}"""


@pytest.fixture(scope="module")
def launch():
    kernel = fakegpu.from_cuda(SOURCE)

    def make(out, x, *steps, spoils=0):
        return oracle.Launch(
            kernel,
            grid=1,
            block=4,
            args=[out, x, *steps, spoils],
            outputs=[0],
            reference=lambda out, x, *_: 2 * x[:4],
        )

    return make


def replay(case):
    trial = trial_of(read_case(case))
    return oracle.check(trial.function, inputs=trial.inputs, on="emu").findings


def numbers():
    return np.arange(1, 13, dtype=np.float32)


def test_strided_views_pass_and_the_users_array_is_left_alone(launch):
    whole = numbers()
    assert oracle.check(launch(whole[::3], whole[:0:-3], 3, -3), on="emu").ok
    assert whole.tolist() == numbers().tolist()


def test_an_input_may_change_only_where_it_is_an_output(launch):
    whole = numbers()
    assert oracle.check(launch(whole[:4], whole[:5], 1, 1), on="emu").ok
    (finding,) = oracle.check(launch(whole[:4], whole[:5], 1, 1, spoils=1), on="emu").findings
    assert "It changes x" in finding.detail


def test_a_race_between_views_is_found_again_from_its_saved_case(launch, tmp_path):
    whole = numbers()
    oracle.check(launch(whole[8:0:-2], whole[::2], -2, 2), on="emu", out=tmp_path / "out")
    (race,) = (x for x in reports.read(tmp_path / "out").findings if x.kind == "race")
    case = tmp_path / "out" / "cases" / race.signature
    assert "race" in [each.kind for each in replay(case)]
    record = json.loads((case / "case.json").read_text())
    for damaged in ([[0, 0, -8], [], [], [], []], [["a", 0]], [[0, 32, -8]], [[0, 2**40, 4]] * 5):
        record["settings"]["layouts"] = damaged
        (case / "case.json").write_text(json.dumps(record))
        with pytest.raises(accy.AccyError, match=r"(?i)layout|no room"):
            replay(case)


@pytest.mark.extras
def test_a_launch_takes_pytorch_tensors(launch):
    torch = pytest.importorskip("torch")
    x = torch.arange(1.0, 13.0, requires_grad=True)
    assert oracle.check(launch(accy.spec(accy.f32, n=4), x[1::3], 1, 3), on="emu").ok
