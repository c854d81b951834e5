import math
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import accy
from oracle.cli import run as run_work
from oracle.reducer import Budget
from properties import INPUT_KINDS
from tests.oracle import damaged

MLP = Path(__file__).parents[3] / "examples" / "mlp.py"
CLEAN = {"passed": 1, "failed": 0, "inconclusive": 0, "skipped": 0}
# With two float inputs: three non-finite values in each, and NaNs where they are not read.
KINDS = len(INPUT_KINDS) + 2 * 3 + 1
A, B = np.full(101, 1.5, np.float32), np.full(101, 0.25, np.float32)


def check(run, *arguments, inline=True):
    return run("check", *arguments, "-j", 1, inline=inline)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    damaged.install(tmp_path, monkeypatch)


def test_the_network_passes_conclusively_on_generated_inputs(run):
    result = check(run, MLP, "--on", "interp,cpu,emu", "--cases", 1)
    assert result.status == 0
    assert result.report["ok"]
    assert result.report["executors"] == dict.fromkeys(("interp", "cpu", "emu"), CLEAN)


def test_the_network_passes_conclusively_on_a_users_inputs(run):
    rng, ports = np.random.default_rng(1), runpy.run_path(str(MLP))["mlp"].inputs
    np.savez("mine.npz", **{p.name: rng.standard_normal(p.shape, np.float32) for p in ports})
    result = check(run, MLP, "--on", "interp,cpu,emu", "--inputs", "mine.npz")
    assert result.status == 0
    assert result.report["executors"] == dict.fromkeys(("interp", "cpu", "emu"), CLEAN)
    assert "no GPU" in result.report["environment"]["executors"]["emu"]


def test_damaged_ptx_is_shown_with_its_values_and_bits_and_can_be_replayed(run, plugins):
    np.savez("in.npz", a=A, b=B)
    result = check(run, "add.py", "--inputs", "in.npz", "--on", "interp,subtracting")
    assert result.status == 1
    assert result.lines[:6] == [
        "FAIL f32 add on subtracting: wrong value 101 of 101 elements",
        "input a[0] 0x1.8p+0 (1.5) 0x3fc00000",
        "input b[0] 0x1p-2 (0.25) 0x3e800000",
        "expected result[0] 0x1.cp+0 (1.75) 0x3fe00000 interp agrees",
        "observed result[0] 0x1.4p+0 (1.25) 0x3fa00000 4,194,304 ULP away",
        "stage ptx back end (the kernel is right on the interpreter)",
    ]
    (command,) = (line for line in result.lines if line.startswith("replay accy"))
    replayed = run(*shlex.split(command)[2:], inline=True)
    assert replayed.status == 1
    assert replayed.lines[0] == "FAIL f32 add on subtracting: wrong value 1 of 1 element"
    assert "reduced to 1 op and 2 input elements, from 1 and 202" in result.lines
    assert Path("accy-report", result.report["findings"][0]["case"], "inputs.npz").exists()


def test_paths_may_have_spaces_and_any_script(run, plugins):
    folder, out = Path("мои модели::2"), "報告\N{IDEOGRAPHIC SPACE}it's $HOME"
    folder.mkdir()
    Path("add.py").rename(folder / "λ 和.py")
    result = check(run, folder, "--on", "subtracting", "--cases", 1, "--out", out)
    (command,) = (line for line in result.out.splitlines() if "accy replay" in line)
    assert (result.status, "λ 和.py::add" in result.out) == (1, True)
    assert run(*shlex.split(command)[2:], inline=True).status == 1


def test_a_dropped_tail_is_shown_with_its_values_and_bits(run, plugins):
    np.savez("in.npz", a=A, b=B)
    result = check(run, "add.py", "--inputs", "in.npz", "--on", "tailless")
    assert result.status == 1
    (finding,) = result.report["findings"]
    assert (finding["stage"], finding["cause"]) == ("cpu back end", "unwritten output")
    (first,) = finding["mismatch"]["index"]
    assert 0 < first == 101 - finding["mismatch"]["count"]
    assert result.lines[1] == f"input a[{first}] 0x1.8p+0 (1.5) 0x3fc00000"
    assert result.lines[3] == f"expected result[{first}] 0x1.cp+0 (1.75) 0x3fe00000"
    assert result.lines[4].startswith(f"observed result[{first}] -0x1.9b9b9ap+28 (-431602080) 0xcd")


@pytest.mark.parametrize(
    ("executor", "kind", "options"),
    [("crashing", "crash", []), ("hanging", "hang", ["--timeout", 3])],
)
def test_a_dead_worker_is_a_finding_and_the_run_goes_on(run, plugins, executor, kind, options):
    result = check(run, "add.py", "--on", f"{executor},interp", *options, inline=False)
    assert result.status == 1
    (finding,) = result.report["findings"]
    assert (finding["kind"], finding["executor"]) == (kind, executor)
    assert result.report["executors"][executor] == {**CLEAN, "passed": KINDS - 1, "failed": 1}
    assert result.report["executors"]["interp"] == {**CLEAN, "passed": KINDS}
    with np.load(Path("accy-report", finding["case"], "inputs.npz")) as saved:
        assert np.signbit(saved["a"]).all()


def test_a_seed_gives_the_same_report_for_any_number_of_workers(run, plugins, monkeypatch):
    monkeypatch.setattr(run_work, "_REDUCTION", Budget(attempts=4, seconds=math.inf))
    arguments = "check", "add.py", "--suite", "ops", "--cases", 5, "--on=subtracting", "--seed=3"
    alone = run(*arguments, "-j", 1, inline=True).report
    assert sum(alone["groups"]["ops"]["subtracting"].values()) == 5
    assert any(not any(cell["executors"]["subtracting"].values()) for cell in alone["coverage"])
    assert run(*arguments, "-j", 2).report == alone


@pytest.mark.parametrize(("room", "jobs"), [(2.5, 2), (100, 16)])
def test_by_default_there_are_no_more_workers_than_memory_holds(run, monkeypatch, room, jobs):
    chosen = []
    monkeypatch.setattr("oracle.cli.check.cores", lambda: 16)
    monkeypatch.setattr("oracle.cli.check.free_bytes", lambda: int(room * 128 * 101))
    monkeypatch.setattr(
        "oracle.cli.check.run_work", lambda _, options: chosen.append(options.jobs) or 0
    )
    assert (run("check", "add.py").status, chosen) == (0, [jobs])


def test_an_error_outside_any_executor_is_internal_and_the_run_goes_on(run, plugins):
    result = check(run, "add.py", "--on", "faithless", "--cases", 2)
    assert result.status == 4
    assert result.report["findings"] == []
    assert ["Traceback" in error for error in result.report["errors"]] == [True, True]


def test_a_folder_has_programs_launches_and_scripts_with_nothing_to_check(run):
    Path("models/.hidden").mkdir(parents=True)
    Path("models/.hidden/broken.py").write_text("1 / 0")
    Path("models/sizes.py").write_text("N = 8\nif __name__ == '__main__': 1 / 0")
    Path("models/fill.py").write_text(
        "import accy, oracle, sizes\n"
        "from accy import kernel as k\n"
        "@k.define(k.buffer(accy.u32))\n"
        "def fill(out): out[k.thread_id()] = k.thread_id()\n"
        "args = [accy.spec(accy.u32, n=sizes.N)]\n"
        "launch = oracle.Launch(fill, grid=1, block=8, args=args, reference=lambda out: "
        "(out * 0 + 1).cumsum(dtype=out.dtype) - 1)\n"
    )
    program = accy.trace(lambda x: -x, accy.spec(accy.bf16, n=3))
    Path("models/negate.ACCY").write_text(str(program))
    result = check(run, "models", "add.py::add", "--cases", 1)
    assert result.status == 0
    names = {"add.py::add", "models/fill.py::launch", "models/negate.ACCY::lambda"}
    assert result.report["groups"].keys() == names
    assert "note: models/sizes.py was not run: it does not import accy" in result.lines


def test_each_script_imports_its_own_neighbours_and_hides_no_module_from_a_worker(run):
    for folder, extent in (("a", 3), ("b", 5)):
        Path("models", folder).mkdir(parents=True)
        Path("models", folder, "extents.py").write_text(f"N = {extent}")
        Path("models", folder, "select.py").write_text(
            f"import accy, extents\nassert extents.N == {extent}\n"
            "p = accy.trace(lambda x: -x, accy.spec(accy.i8, n=extents.N))"
        )
    result = check(run, "models", "--on", "interp", "--cases", 1, inline=False)
    assert (result.status, result.report["executors"]["interp"]["passed"]) == (0, 2)


def test_narrow_floats_are_read_as_numpy_saves_them(run):
    specs = accy.spec(accy.bf16, n=3), accy.spec(accy.f32, n=3), accy.spec(accy.f32)
    program = accy.trace(lambda x, y, s: x.astype(accy.f32) * y * s, *specs)
    Path("p.accy").write_text(str(program), newline="\r\n")
    y = np.ones(3, ">f4")
    np.savez_compressed("in.npz", x=y.astype(accy.bf16.dtype), y=y, s=np.float32(2), labels=y)
    result = check(run, "p.accy", "--inputs", "in.npz", "--on", "interp")
    assert result.status == 0
    assert "note: nothing takes 'labels' from in.npz" in result.lines


def test_an_executor_that_cannot_run_here_makes_the_run_incomplete(run):
    result = check(run, "add.py", "--on", "interp,cuda:999", "--cases", 1)
    assert result.status == 3
    assert result.report["executors"]["cuda:999"] == {**CLEAN, "passed": 0, "skipped": 1}


def test_a_run_with_nothing_conclusive_is_incomplete(run):
    Path("p.accy").write_text(str(accy.trace(lambda x: x.sum(), accy.spec(accy.f32, n=3))))
    np.savez("in.npz", x=np.array([1e30, 1, -1e30], np.float32))
    result = check(run, "p.accy", "--inputs", "in.npz", "--on", "interp")
    assert result.status == 3
    assert result.report["executors"]["interp"] == {**CLEAN, "passed": 0, "inconclusive": 1}


def test_a_budget_ends_the_run_and_what_it_missed_is_named(run):
    result = check(run, "add.py", "--budget", "0.001s")
    assert result.status == 3
    assert "note: add.py::add was not checked" in result.lines
    Path("many.py").write_text(
        "import accy\nfor n in range(9):\n"
        "    globals()[f'p{n}'] = accy.trace(lambda x: x, accy.spec(accy.i8, n=n))"
    )
    result = check(run, "many.py", "--budget", "0.001s")
    assert "note: many.py::p0, many.py::p1, many.py::p2 and 6 more were not checked" in result.lines


FILES = {
    "empty.py": "x = 1",
    "raises.py": "\nraise ValueError('one\\ntwo')",
    "syntax.py": "def (",
    "exits.py": "import sys; sys.exit(0)",
    "mixed.py": "import accy\naccy.trace(lambda x: x + x.astype('i8'), accy.spec('f32', n=1))",
    "cut.accy": "accy 1 graph\nname =",
    "huge.py": "import accy\np = accy.trace(lambda x: -x, accy.spec('f32', n=2**30))",
    "notes.txt": "",
    "sums.cu": "",
    "text.npz": "1,2,3",
    "theirs/report.json": "{}",
}
MISTAKES = {
    "missing.py": "missing.py: there is no such file",
    "empty.py": "empty.py has nothing to check",
    "theirs": "theirs has nothing to check",
    "raises.py": "raises.py:2: ValueError: one two",
    "syntax.py": "syntax.py:1: SyntaxError",
    "exits.py": "exits.py:1: the script exits",
    "mixed.py": "mixed.py:2: add: the operands are f32 and i8",
    "cut.accy": "cut.accy:2",
    "huge.py": "huge.py:2: f32[1073741824] is too large to judge",
    "notes.txt": "notes.txt is not a .py, .accy or .mlir file",
    "sums.cu": "put fakegpu.from_cuda(Path(...)) in an oracle.Launch",
    "add.py::sub": "no program or launch 'sub'; it has add",
    "add.py --inputs missing.npz": "missing.npz is missing",
    "add.py --inputs text.npz": "text.npz: it is not a whole .npz file",
    "add.py --inputs cut.npz": "cut.npz: it is not a whole .npz file",
    "add.py --inputs damaged.npz": "damaged.npz: it is damaged",
    "add.py --inputs pickled.npz": "pickled.npz: array 'b': it holds Python objects",
    "add.py --inputs shape.npz": "argument 'b': its shape is (100,), but must be (101,)",
    "add.py --inputs format.npz": "argument 'b': it is f64, but must be f32",
    "add.py --inputs count.npz": "needs b: f32[n=101], but is given only a",
    "--inputs count.npz": "--inputs needs a program's PATH",
    "add.py --on gpu": "'gpu' is not one of",
    "add.py --math quick": "'quick' is not a freedom",
    "add.py --target sm_1": "'sm_1' is not a target",
    "--suite all": "'all' is not a suite",
    "add.py --out add.py": "cannot write a report to add.py",
    "add.py --out theirs": "report.json is not accy's",
}


@pytest.mark.parametrize(("arguments", "words"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_gives_one_line_and_no_traceback(run, arguments, words):
    Path("theirs").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    np.savez("shape.npz", a=A, b=B[1:])
    np.savez("format.npz", a=A, b=B.astype(float))
    np.savez("pickled.npz", a=A, b=B.astype(object))
    np.savez("count.npz", a=A)
    whole = Path("shape.npz").read_bytes()
    Path("cut.npz").write_bytes(whole[:-40])
    Path("damaged.npz").write_bytes(whole[:300] + b"x" + whole[301:])
    result = check(run, *arguments.split())
    assert (result.status, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert words in line
    assert not Path("accy-report").exists()


def test_a_mistake_that_only_a_worker_meets_gives_one_line_too(run):
    spec = accy.spec(accy.f32, n=3)
    Path("p.accy").write_text(str(accy.trace(lambda x: accy.custom_call("f", 1, [x], spec), spec)))
    result = check(run, "p.accy", "--on", "interp")
    assert result.status == 2
    (line,) = result.err.splitlines()
    assert "nothing is registered for 'f'" in line
