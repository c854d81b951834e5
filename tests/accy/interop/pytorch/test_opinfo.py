"""A sample of PyTorch's own OpInfo samples. `python -m benchmarks.opinfo` runs them all."""

import warnings
from collections import Counter

import pytest

pytestmark = pytest.mark.extras
torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def opinfo():
    pytest.importorskip("expecttest")
    from benchmarks import opinfo

    return opinfo


@pytest.mark.parametrize(
    ("dtype", "gradients", "start", "step"),
    [
        ("float32", False, 0, 5),
        ("float32", True, 1, 10),
        ("float64", False, 2, 20),
        ("float16", False, 3, 20),
        ("bfloat16", False, 4, 20),
        ("int64", False, 6, 10),
        ("uint8", False, 7, 10),
        ("bool", False, 8, 10),
    ],
)
def test_samples_agree_or_are_refused(opinfo, dtype, gradients, start, step):
    counts, faults = Counter(), []
    with warnings.catch_warnings(action="ignore"):
        for op in opinfo.op_db[start::step]:
            for sample in opinfo.samples(op, getattr(torch, dtype), gradients, most=2):
                if (expected := opinfo.eager(sample)) is not None:
                    kind, reason = opinfo.outcome(sample, expected)
                    counts[kind] += 1
                    faults += [(sample.name, sample.number, reason)] * (
                        kind in ("wrong", "crashed")
                    )
    assert not faults
    assert counts["agrees"] > counts["refused"]


def test_a_small_error_counts_as_wrong(opinfo):
    sample = opinfo.Sample("exp", 0, lambda x: [x.exp()], [torch.linspace(0, 1, 5)])
    (expected,) = opinfo.eager(sample)
    assert opinfo.outcome(sample, [expected])[0] == "agrees"

    def skewed(x):
        return [x.exp() * (1 if type(x) is torch.Tensor else 1.00002)]

    assert opinfo.outcome(opinfo.Sample("exp", 0, skewed, sample.tensors), [expected])[0] == "wrong"
