"""The transformer of `examples/train.py` learns, and looks only at the past."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import accy


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))


def test_the_loss_falls_below_what_letter_counts_alone_allow(example):
    text = example["TEXT"]
    entropy = -sum(math.log(text.count(letter) / len(text)) for letter in text) / len(text)
    losses = list(example["train"](1000))
    assert losses[0] > entropy
    assert np.mean(losses[-50:]) < entropy / 3


def test_attention_is_causal(example):
    random = np.random.default_rng(0)

    def drawn(axes):
        return accy.tensor(random.standard_normal([*axes.values()], np.float32), *axes)

    def fifth(x):
        return example["attention"](params, x).slice(time=4).sum()

    params = {name: drawn(axes) for name, axes in example["WEIGHTS"].items()}
    gradient = accy.jit(accy.grad(fifth))(drawn(example["WEIGHTS"]["position"]))
    assert gradient.numpy("time", "width").any(axis=1).tolist() == [True] * 5 + [False] * 3
