"""Right results whose errors are not independent noise. Neither standard may fail them."""

import numpy as np
import pytest

import accy
import oracle
from accy import bf16, f16, f32

pytestmark = pytest.mark.parametrize("standard", ["default", "accuracy"])


def normal(*shape, format=f32):
    return np.random.default_rng([1, *shape]).standard_normal(shape).astype(format.dtype)


def findings(program, result, *inputs, standard):
    report = oracle.check(program, subject=lambda *_: result, inputs=inputs, standard=standard)
    return [finding.detail or finding.cause for finding in report.findings]


@pytest.mark.parametrize("format", [f16, bf16])
@pytest.mark.parametrize("signs", [np.abs, np.positive])
def test_tensor_cores_that_truncate(standard, format, signs):
    a, b = signs(normal(16, 2048, format=format)), signs(normal(2048, 16, format=format))
    specs = accy.spec(format, m=16, k=2048), accy.spec(format, k=2048, n=16)
    program = accy.trace(lambda a, b: a.astype(f32).contract(b.astype(f32), "k"), *specs)
    total = np.zeros((16, 16))
    for at in range(0, 2048, 16):
        total += a[:, at : at + 16].astype(float) @ b[at : at + 16].astype(float)
        total = (total.view(np.int64) & -(1 << 29)).view(float)
    assert findings(program, total.astype("f"), a, b, standard=standard) == []
    assert findings(program, (total * 1.002).astype("f"), a, b, standard=standard)


@pytest.mark.parametrize(
    ("first", "term"), [(0.1, 0.1), (0.3337, 0.3337), (1e7, 0.3), (1e7, 0.7)], ids=str
)
def test_sums_of_constants_and_sums_that_stagnate(standard, first, term):
    x = np.full((8, 4096), term, "f")
    x[:, 0] = first
    program = accy.trace(lambda x: x.sum("n"), accy.spec(f32, m=8, n=4096))
    for total in (np.cumsum(x, axis=1)[:, -1], x.sum(1)):
        assert findings(program, total, x, standard=standard) == []
    assert findings(program, x.sum(1) * np.float32(1.01), x, standard=standard)


def test_near_tie_in_a_top_1_choice(standard):
    def route(x, gate, experts):
        return experts.gather(x.contract(gate, "k").argmax("e"), "e")

    x, gate, experts = (normal(*shape, format=bf16) for shape in ((2048, 32), (32, 8), (8, 16)))
    axes = {"m": 2048, "k": 32}, {"k": 32, "e": 8}, {"e": 8, "n": 16}
    program = accy.trace(route, *(accy.spec(bf16, **each) for each in axes))
    scores = x.astype("f") @ gate.astype("f")
    exact, rounded = scores.argmax(1), scores.astype(bf16.dtype).astype("f").argmax(1)
    assert (exact != rounded).any()
    # Only the accuracy standard lets the scores stay in f32.
    for choice in (rounded, exact) if standard == "accuracy" else (rounded,):
        assert findings(program, experts[choice], x, gate, experts, standard=standard) == []
    assert findings(program, experts[scores.argmin(1)], x, gate, experts, standard=standard)
