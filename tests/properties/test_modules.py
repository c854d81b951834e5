"""Generated programs that come with a StableHLO module."""

import re

import pytest

import accy
from properties import SUITES, choose_inputs
from properties.programs.modules import module


def test_modules_have_each_layer_and_every_kind_of_padding():
    text = "".join(module(seed).original for seed in range(SUITES["programs"].batches))
    layers = {"pad", "reduce_window", "select_and_scatter", "convolution", "sort"}
    assert set(re.findall(r'"stablehlo\.(\w+)"', text)) >= layers
    assert re.search(r"edge_padding_low = array<[^>]*-", text)
    assert re.search(r"interior_padding = array<i64: [^>]*[12]", text)


@pytest.mark.extras
def test_a_module_means_what_its_program_does():
    pytest.importorskip("jax")
    for seed in range(24):
        program = module(seed)
        imported = accy.from_stablehlo(program.original)
        (inputs,) = choose_inputs(program, seed=seed, kinds=["small_integers"])
        found, wanted = (
            accy.compile(x).capture(inputs.arrays).outputs for x in (program, imported)
        )
        assert [x.tolist() for x in found] == [x.tolist() for x in wanted], program.original
