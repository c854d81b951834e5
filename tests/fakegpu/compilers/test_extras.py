import pytest

import accy
import fakegpu


@pytest.mark.parametrize(
    ("compile", "extra"), [(fakegpu.from_cuda, "cuda"), (fakegpu.from_triton, "triton")]
)
def test_a_missing_compiler_gives_the_command_that_installs_it(compile, extra, monkeypatch):
    monkeypatch.setattr("accy.ir.extras.Extra.installed", lambda self: None)
    with pytest.raises(accy.AccyError, match=rf"pip install .*\[{extra}\]") as caught:
        compile("", "f")
    assert caught.value.kind == "missing_extra"
