"""The library as a user of JAX or PyTorch calls it."""

import numpy as np
import pytest

import accy
import oracle

pytestmark = pytest.mark.extras

F32, BF16 = accy.spec("f32", n=256), accy.spec("bf16", n=256)


def mul_add(a, b, c):
    return a * b + c


@pytest.mark.parametrize("spec", [F32, BF16])
def test_jax_passes_with_the_freedoms_that_its_findings_name(spec):
    subject = pytest.importorskip("jax").jit(mul_add)
    program = accy.trace(mul_add, spec, spec, spec)
    named = {name for f in oracle.check(program, subject=subject).findings for name in f.allowed_by}
    assert "flush" in named
    assert oracle.check(program, subject=subject, allow=named).ok


def test_torch_tensors_are_taken_in_bf16_and_with_gradients():
    torch = pytest.importorskip("torch")
    a, b, c = torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    program, a = accy.trace(mul_add, BF16, BF16, BF16), a.requires_grad_()
    oracle.assert_conforms(mul_add(a, b, c), program, a, b, c)
    wide = mul_add(a.float(), b.float(), c.float()).bfloat16()
    with pytest.raises(AssertionError, match="excess precision"):
        oracle.assert_conforms(wide, program, a, b, c)


def test_generated_inputs_see_padding_lanes_in_a_maximum():
    """Inductor has let padding into (7 - x).amax(). The first call says if it does."""
    torch = pytest.importorskip("torch")
    compiled = torch.compile(lambda x: (7 - x).amax())
    is_wrong = compiled(torch.full((17,), 2, dtype=torch.uint8)) != 5
    program = accy.trace(lambda x: (7 - x).max(), accy.spec("u8", n=17))
    assert oracle.check(program, subject=lambda x: compiled(torch.from_numpy(x))).ok != is_wrong
    assert oracle.check(program, subject=lambda x: (7 - np.pad(x, (0, 15))).max()).findings
