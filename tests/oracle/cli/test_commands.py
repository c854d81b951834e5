import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import accy
from accy.host.extras import Extra

TWO = """
import accy
from accy.kernel import library
first = accy.trace(lambda x: x + 1, accy.spec(accy.f32, n=9))
second = accy.trace(lambda x: x + 2, accy.spec(accy.f32, n=9))
sums = library.prefix_sum()
"""
EVERY_HELP = """
import contextlib, sys
from oracle.cli import main
from oracle.cli.commands import app
for command in [], *([each.callback.__name__] for each in app.registered_commands):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(*sys.modules, file=sys.stderr)
"""


def test_no_help_loads_anything_heavy():
    command = [sys.executable, "-c", EVERY_HELP]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.count("Usage: accy") == 12
    imported = set(result.stderr.split())
    assert "typer" in imported
    heavy = {"accy", "reports", "numpy", "hypothesis", "llvmlite", "jinja2", "rich", "pytest"}
    assert not imported & heavy


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--stage plan", "'result'"),
        ("--stage kernel", "accy 1 kernel"),
        ("--stage llvm", "fadd"),
        ("--stage asm --target avx2", "vaddps"),
        ("--stage ptx --target sm_80", ".target sm_80"),
        ("--math fast", '"contract"'),
    ],
)
def test_show_prints_a_stage(run, options, words):
    result = run("show", "add.py", *options.split())
    assert result.status == 0
    assert words in result.out


def test_profile_lists_each_program_s_kernels(run):
    Path("two.py").write_text(TWO)
    result = run("profile", "two.py", "--on", "interp")
    assert result.status == 0
    rows = [line.split()[2:] for line in result.lines if line.startswith("100.0%")]
    assert rows == [["1", "0", "flat", "9", "add", f"two.py:{line}"] for line in (4, 5)]
    titles = [line.split()[0] for line in result.lines if " on interp: " in line]
    assert titles == [line.split()[0] for line in TWO.splitlines()[3:5]]


def test_profile_takes_inputs_by_name(run):
    x = np.ones(101, np.float32)
    np.savez("both.npz", a=x, b=x)
    np.savez("one.npz", a=x)
    assert "on cpu" in run("profile", "add.py", "--inputs", "both.npz").out
    assert "is given only a" in run("profile", "add.py", "--inputs", "one.npz").err


def test_a_shown_graph_can_be_read_back(run):
    program = accy.trace(lambda a, b: a + b, *[accy.spec(accy.f32, n=101)] * 2)
    assert accy.parse(run("show", "add.py", "--stage", "graph").out) == program


def test_shown_ptx_is_one_module_with_an_entry_for_each_kernel(run):
    Path("two.py").write_text(TWO)
    ptx = run("show", "two.py", "--stage", "ptx").out
    entries = [line for line in ptx.splitlines() if ".entry" in line]
    assert ptx.count(".version") == 1
    assert len(set(entries)) == len(entries) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        "show add.py --stage ptx --target avx2",
        "show missing.py",
        "profile add.py --on gpu",
        "profile add.py --top 0",
        "sweep exp --dtype i32",
        "sweep expo",
        "sweep exp --on gpu",
    ],
)
def test_bad_usage_gives_one_line(run, arguments):
    result = run(*arguments.split())
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)


@pytest.mark.parametrize(
    ("arguments", "extra", "status"),
    [
        ("check model.mlir", "jax", 2),
        ("show model.mlir", "jax", 2),
        ("check add.py --on xla --cases 1", "jax", 3),
        ("check add.py --ray auto", "ray", 2),
        ("qualify --ray auto", "ray", 2),
        ("check source.py", "cuda", 2),
        ("check imports.py", "triton", 2),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(
    run, monkeypatch, arguments, extra, status
):
    monkeypatch.setattr(Extra, "installed", lambda extra: None)
    monkeypatch.setitem(sys.modules, "triton", None)
    Path("model.mlir").write_text("")
    Path("source.py").write_text("import fakegpu\nfakegpu.from_cuda('', 'f')")
    Path("imports.py").write_text("import triton")
    result = run(*arguments.split(), inline=True)
    assert result.status == status
    assert f"pip install '.[{extra}]'" in result.out + result.err


def test_sweep_reports_the_worst_error(run):
    result = run("sweep", "exp", "--dtype", "f8e4m3", "-j", 1)
    assert result.status == 0
    assert "all 256 inputs" in result.out
    assert "ULP at" in result.out


def test_doctor_says_what_works(run):
    result = run("doctor")
    assert result.status == 0
    states = dict(line.split()[:2] for line in result.lines)
    assert [states[name] for name in ("interp", "cpu", "emu")] == ["works"] * 3
    assert states["cuda"] in ("works", "absent")
