import numpy as np
import pytest

import accy


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("chek", "'chek'"),
        ("check --seed x", "--seed"),
        ("check --budget soon", "'soon' is not a length of time"),
        ("sweep", "'OP'"),
        ("sweep exp --bogus", "--bogus"),
        ("sweep exp --on emu --target avx2", "avx2"),
    ],
)
def test_bad_usage_is_one_line(run, arguments, words):
    result = run(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert words in result.err


def test_no_arguments_give_the_help(run):
    result = run()
    assert (result.status, "Commands:\n" in result.out + result.err) == (2, True)


def test_a_sweep_runs_for_a_target(run):
    options = "--on", "emu", "--target", "sm_75", "--cases", 256, "-j", 1
    assert run("sweep", "add", "--dtype", "bf16", *options).status == 0


@pytest.mark.parametrize("format", [accy.bf16, accy.f8e4m3, accy.f8e5m2], ids=str)
def test_inputs_may_have_the_formats_that_numpy_lacks(run, tmp_path, format):
    (tmp_path / "p.accy").write_text(str(accy.trace(lambda x: x + x, accy.spec(format, n=3))))
    np.savez("in.npz", x=np.array([1, 2, 3], format.dtype))
    assert run("check", "p.accy", "--inputs", "in.npz", "--on", "interp", inline=True).status == 0
