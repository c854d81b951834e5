import pytest

import accy
import oracle
from accy import kernel as k
from accy.host import memory
from oracle.judge.sizes import require_within_limits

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
        oracle.check(function)
    assert caught.value.kind == "limit"


def test_both_limits_are_accepted_where_there_is_the_memory(monkeypatch):
    program = accy.trace(lambda a, b, c: a + b + c, *[LARGEST] * 3)
    monkeypatch.setattr(memory, "free_bytes", lambda: 2**33)
    require_within_limits(program)
    monkeypatch.setattr(memory, "free_bytes", lambda: 2**32)
    with pytest.raises(accy.AccyError, match="8,192 MiB, and 4,096 MiB are free"):
        require_within_limits(program)


def test_a_device_with_no_room_is_skipped_and_not_blamed(monkeypatch):
    def full(*args):
        raise accy.AccyError("out_of_memory", "there is no room")

    device = accy.device("emu")
    monkeypatch.setattr(device, "alloc", full)
    report = oracle.check(accy.trace(abs, accy.spec(accy.f32)), on=[device], inputs=[1.0])
    assert (report.findings, report.reasons) == ([], {("emu", "skipped: there is no room"): 1})
