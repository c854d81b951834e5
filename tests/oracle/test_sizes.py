import pytest

import accy
import oracle
from accy import kernel as k
from oracle.judge.sizes import require_modest

LARGEST = accy.spec(accy.f32, i=2**26)


@k.define(k.buffer(accy.f32), grid=1, block=1)
def clear(x):
    x[0] = 0


TOO_LARGE = {
    "input": accy.trace(lambda x: x.slice(i=slice(1)), accy.spec(accy.f32, i=2**26 + 1)),
    "fused value": accy.trace(lambda x: x.broadcast(i=2**40).sum(), accy.spec(accy.f32)),
    "all arrays": accy.trace(lambda a, b, c, d: a + b + c + d, *[LARGEST] * 4),
    "buffer": oracle.Launch(clear, args=[accy.spec(accy.f32, i=2**40)]),
}


@pytest.mark.parametrize("function", TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_is_too_large_to_judge_is_refused(function):
    with pytest.raises(accy.AccyError, match="too large to judge") as caught:
        require_modest(function)
    assert caught.value.kind == "limit"


def test_both_limits_are_accepted():
    require_modest(accy.trace(lambda a, b, c: a + b + c, *[LARGEST] * 3))
