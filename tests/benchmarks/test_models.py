from dataclasses import replace

import pytest

import accy
from accy.backends.ptx.assembler import assemble
from benchmarks.models.cases import cases, cut_down

pytestmark = pytest.mark.extras
pytest.importorskip("torch")

from benchmarks.models import on_torch  # noqa: E402

ODD = list(cases(sizes=["odd"]))


@pytest.mark.parametrize("case", [case for case in ODD if not case.is_training], ids=str)
def test_accy_and_jax_pass_the_check_and_a_wrong_answer_fails_it(case):
    on_jax = pytest.importorskip("benchmarks.models.on_jax")
    case = cut_down(case)
    check, (program, args) = on_torch.checker(case), on_torch.program(case)
    check("JAX", on_jax.in_torch_layout(case, on_jax.prepare(case)()))
    check("strict", answer := accy.compile(program, "interp")(*args))
    with pytest.raises(SystemExit, match="is wrong by"):
        check("strict", answer | {"output 0": answer["output 0"] * 1.0001})
    with pytest.raises(SystemExit, match="other arrays"):
        check("strict", {})


@pytest.mark.slow
@pytest.mark.parametrize("case", list(cases()), ids=str)
def test_a_model_assembles_for_sm_90_with_no_spills(case):
    """At its real sizes, with one block where the others would repeat its kernels."""
    pytest.importorskip("nvidia.cu13")
    program, _ = on_torch.program(replace(case, depth=1))
    executable = accy.compile(program, target="sm_90")
    spills = {}
    for code, launch in {each.code: each for each in executable.kernels}.items():
        (nbytes,) = assemble(code, executable.plan.target).spilled_bytes.values()
        if nbytes:
            spills[f"{launch.name} of {launch.graph.inputs}"] = nbytes
    assert not spills
