"""Each instruction form has the same bits on both engines, and on each processor."""

import re

import numpy as np
import pytest
from llvmlite.binding import ObjectFileRef

import accy
from accy.backends.cpu import toolchain
from accy.ir import TARGETS
from fakegpu.emulator.native import engine, handlers
from oracle.qualify.forms import all_forms, operands_for
from tests.fakegpu.emulator.native.launches import agreed, using
from tests.fakegpu.emulator.native.random_kernels import case, warpgroup_case

# The forms that run only on the reference engine.
NOT_NATIVE = re.compile(
    r"(atom|red|match|brev|mbarrier|cp|st|setmaxnreg)\.|prmt\.(?!b32)|(wg)?mma.*\.(e\dm\d|s32|f64)"
)
ELF_SYMBOL = np.dtype([("name", "u4"), ("kind", "u2"), ("section", "u2"), ("place", "u8", 2)])


def check_forms(step):
    device = accy.device("emu")
    for form in [each for each in all_forms().values() if each.exists_on(device.target)][::step]:
        print(form.opcode)
        with using("both") as finished:
            form.run(device, operands_for(form, 0))
        assert finished == [True] or NOT_NATIVE.match(form.opcode)


def check_kernels(count):
    for make in case, warpgroup_case:
        for seed in range(0, 2 * count, 2):
            text, args, options, _ = make(seed)
            assert agreed(text, args, **options) == ([], True)


def load_with(monkeypatch, load):
    monkeypatch.setattr(engine, "_addresses", {})
    monkeypatch.setattr(engine, "load", load)


@pytest.mark.parametrize("step", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_forms_have_the_same_bits(step):
    check_forms(step)


@pytest.mark.parametrize(
    ("step", "count"), [(1500, 1), pytest.param(1, 100, marks=pytest.mark.slow)]
)
def test_handlers_run_with_only_avx2(step, count, monkeypatch):
    target = next((each for each in toolchain.host_targets() if each.name == "avx2"), None)
    if target is None:
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(toolchain, "host_target", lambda: target)
    load_with(monkeypatch, handlers.load.__wrapped__)
    check_forms(step)
    check_kernels(count)


@pytest.mark.parametrize(
    ("name", "step", "count"),
    [
        ("neon", 1500, 1),
        *(pytest.param(name, 1, 100, marks=pytest.mark.slow) for name in ("neon", "avx2")),
    ],
)
def test_handlers_need_no_library(name, step, count, monkeypatch):
    def load(text):
        code = toolchain.compile_object(text, TARGETS[name], has_variables=True)
        sections = {each.name(): each.data() for each in ObjectFileRef.from_data(code).sections()}
        symbols = np.frombuffer(sections[b".symtab"], ELF_SYMBOL)[1:]
        assert symbols.size
        assert symbols["section"].all(), sections[b".strtab"]
        return handlers.load(text)

    load_with(monkeypatch, load)
    check_forms(step)
    check_kernels(count)
