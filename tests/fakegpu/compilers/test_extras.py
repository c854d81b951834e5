import pytest

import accy
import fakegpu


@pytest.mark.parametrize(
    ("compile", "extra"), [(fakegpu.from_cuda, "cuda"), (fakegpu.from_triton, "triton")]
)
def test_a_missing_compiler_gives_the_command_that_installs_it(compile, extra, monkeypatch):
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: None)
    with pytest.raises(accy.AccyError, match=rf"pip install .*\[{extra}\]") as caught:
        compile("", "f")
    assert caught.value.kind == "missing_extra"


def test_a_library_that_cannot_be_loaded_gives_the_command_that_repairs_it(monkeypatch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def missing():
        raise pathfinder.DynamicLibNotFoundError("Failure finding libnvrtc.so.12")

    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: {"any": "13"})
    monkeypatch.setattr(nvrtc, "nvrtcVersion", missing)
    with pytest.raises(accy.AccyError, match=r"libnvrtc.*pip install --upgrade") as caught:
        fakegpu.from_cuda("__global__ void f() {}")
    assert caught.value.kind == "missing_extra"
