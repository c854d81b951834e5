"""The model must never fail what accy's own back ends give for the generated programs."""

import numpy as np
import pytest

import accy
from oracle.accuracy import Model
from properties import programs


def check_batch(seed, batch, device):
    for case in programs.cases(seed, batch):
        executable = accy.compile(case.function, device)
        for inputs in case.inputs:
            outputs = [np.array(x) for x in executable.capture(inputs.arrays).outputs]
            model = Model(case.function, inputs.arrays)
            verdict = model.judge(outputs, explain=False)
            assert verdict.status != "failed", f"{inputs.kind}: {verdict}\n{case.function}"
            for right, judged in zip(outputs, verdict.outputs, strict=True):
                # Garbage: every bit but the highest two is inverted.
                bits = right.view(f"u{right.itemsize}")
                bits ^= 1 if right.dtype == bool else np.iinfo(bits.dtype).max >> 2
                if judged.passed.any() and (np.abs(judged.expected[judged.passed]) > 0.1).any():
                    assert model.judge(outputs, explain=False).status != "passed"


@pytest.mark.parametrize("batch", range(4))
def test_results_of_the_interpreter_never_fail(batch):
    check_batch(0, batch, "interp")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "emu"])
@pytest.mark.parametrize("batch", range(programs.BATCHES))
def test_results_of_compiled_code_never_fail(batch, device):
    check_batch(1, batch, device)
