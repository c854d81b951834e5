"""What cannot fit is refused with an error, before the system can kill the process for it."""

import numpy as np
import pytest

import accy
from accy.host import memory

MIB = 2**20


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine with 100 MiB."""
    (tmp_path / "memory.max").write_text(f"{100 * MIB}\n")
    monkeypatch.setattr(memory, "_CAPS", [tmp_path / "memory.max", tmp_path / "absent"])


def refusal(function, *args):
    with pytest.raises(accy.AccyError) as caught:
        function(*args)
    assert caught.value.kind == "out_of_memory"
    return caught.value.message


@pytest.mark.parametrize(("name", "needed"), [("cpu", 120), ("interp", 240), ("emu", 240)])
def test_buffers_that_fit_only_one_by_one_are_refused(container, name, needed):
    def spread(x):
        return [(x + offset).broadcast(n=10 * MIB) for offset in (1, 2, 3)]

    executable = accy.compile(accy.trace(spread, accy.spec(accy.f32)), name)
    for use in executable, executable.prepare:
        assert f"spread on {name}: it needs {needed} MiB, and 100 MiB are free" in refusal(use, 1.0)
    assert "31,457,280 elements of f32" in refusal(executable.device.alloc, accy.f32, 30 * MIB)


def test_a_broadcast_array_is_not_spelled_out_past_the_room(container):
    x = np.broadcast_to(np.float32(1), 30 * MIB)
    total = accy.compile(accy.trace(lambda x: x.sum(), accy.spec(accy.f32, n=x.size)))
    assert "a contiguous copy of an array: it needs 120 MiB" in refusal(total, x)
    assert "it needs 120 MiB" in refusal(accy.tensor(x, "n").numpy, "n")


def test_a_launch_that_runs_out_of_memory_is_an_error(monkeypatch):
    monkeypatch.setattr("accy.runtime.interp.run", lambda *_: np.empty(2**62, np.uint8))
    executable = accy.compile(accy.trace(abs, accy.spec(accy.f32)), "interp")
    assert "no room for a launch of" in refusal(executable, 1.0)
