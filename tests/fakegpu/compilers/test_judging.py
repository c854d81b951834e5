import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import accy
import fakegpu
import oracle
from accy.ptx_kernel import PtxKernel
from tests.fakegpu.driver.support import needs_stand_in, on_stand_in
from tests.fakegpu.emulator.running import module

EXAMPLE = Path(__file__).parents[3] / "examples" / "test_foreign_kernels.py"
WORDS = accy.spec(accy.u64, i=4)
COPY = "ld.u64 %rd2, [%rd1]; st.u64 [%rd0], %rd2;"


def launch(body, **options):
    return oracle.Launch(module(body), grid=1, block=4, args=[WORDS, WORDS], outputs=[0], **options)


def python(*arguments, cwd):
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=cwd, capture_output=True, text=True
    )


def test_executors_that_cannot_run_ptx_are_skipped_with_the_reason():
    report = oracle.check(launch(COPY, reference=lambda out, x: x), on="interp,cpu,emu")
    assert report.ok
    skipped = {key for key in report.reasons if "does not run PTX" in key[1]}
    assert {executor for executor, _ in skipped} == {"interp", "cpu"}
    assert not oracle.check(launch(COPY), on="interp,cpu").ok


def test_an_instruction_that_is_not_modelled_is_never_a_pass():
    report = oracle.check(launch("brkpt;"), on="emu")
    assert not report.ok
    assert not report.findings
    assert "brkpt" in str(report)


def test_the_name_of_a_file_is_not_taken_for_its_text(tmp_path):
    path = tmp_path / "my copy.ptx"
    path.write_text(module(COPY))
    assert fakegpu.from_ptx(path) == fakegpu.from_ptx(module(COPY))
    with pytest.raises(accy.AccyError, match=r"pass Path\(.*my copy.ptx"):
        fakegpu.from_ptx(str(path))


def test_bad_ptx_is_the_callers_error():
    with pytest.raises(accy.AccyError, match="line 10") as caught:
        oracle.check(launch("add.u32 %r1;"), on="emu")
    assert caught.value.kind == "bad_ptx"


def test_a_kernel_is_stored_as_ptx_with_its_lines():
    kernel = fakegpu.from_ptx(module(COPY)).with_math("fast")
    assert PtxKernel.parse(str(kernel)) == kernel
    out, x = np.zeros(4, np.uint64), np.arange(4, dtype=np.uint64)
    accy.device("emu").run(str(kernel), grid=1, block=4, args=[out, x])
    assert out.tolist() == x.tolist()
    for damaged in (
        kernel.text,
        str(kernel)[:-5],
        str(kernel).replace('"hidden": 0', '"hidden": []'),
    ):
        with pytest.raises(accy.AccyError) as caught:
            PtxKernel.parse(damaged)
        assert caught.value.kind == "bad_file"


def test_findings_are_made_in_workers_saved_and_replayed(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"""import accy, oracle
words = accy.spec(accy.u64, i=4)
shape = dict(grid=1, block=4, args=[words, words], outputs=[0])
racing = oracle.Launch({module("st.u32 [%rd6], %r0;")!r}, **shape)
wrong = oracle.Launch({module(COPY)!r}, **shape, reference=accy.trace(lambda x: ~x, words))
"""
    )
    checked = python("oracle", "check", "mine.py", "--on=emu", "--cases=1", "-j2", cwd=tmp_path)
    assert checked.returncode == 1, checked.stderr
    findings = json.loads((tmp_path / "accy-report/report.json").read_text())["findings"]
    assert sorted(each["kind"] for each in findings) == ["race", "wrong_value"]
    (tmp_path / "mine.py").unlink()
    for each in findings:
        replayed = python("oracle", "replay", f"accy-report/{each['case']}", cwd=tmp_path)
        assert replayed.returncode == 1, replayed.stderr
        assert each["cause"] in replayed.stdout


@pytest.mark.extras
def test_the_example_passes(tmp_path):
    pytest.importorskip("triton")
    assert "4 passed" in python("pytest", str(EXAMPLE), cwd=tmp_path).stdout


@needs_stand_in
def test_the_cuda_device_runs_them_too(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""import accy, fakegpu, oracle
kernel = fakegpu.from_ptx({module(COPY)!r})
words = accy.spec(accy.u64, i=4)
for block, reference in [(4, lambda out, x: x), (4, lambda out, x: ~x), (5, None)]:
    launch = oracle.Launch(
        kernel, grid=1, block=block, args=[words, words], outputs=[0], reference=reference
    )
    report = oracle.check(launch, on="cuda")
    print(report.ok, *{{each.kind for each in report.findings}})
"""
    )
    ran = on_stand_in(script)
    assert ran.stdout.splitlines() == ["True", "False wrong_value", "False out_of_bounds"], (
        ran.stderr
    )
