"""Running a kernel beside the interpreter, or in a process of its own."""

import os
import subprocess
import sys
import textwrap

import numpy as np

import accy
from accy.ir import as_format


def assert_same_bits(found, expected, what=""):
    """A NaN may stand for any other."""
    bits = as_format(expected.dtype).unsigned.dtype
    with np.errstate(invalid="ignore"):
        wrong = (found.view(bits) != expected.view(bits)) & (
            (found == found) | (expected == expected)
        )
    assert not wrong.any(), (what, np.argwhere(wrong)[:4], found[wrong][:4], expected[wrong][:4])


def assert_matches_interpreter(cpu, kernel, args, **launch):
    results = []
    for device in (cpu, accy.device("interp", target=cpu.target)):
        copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
        device.run(kernel, args=copies, **launch)
        results.append([arg for arg in copies if isinstance(arg, np.ndarray)])
    for position, (found, expected) in enumerate(zip(*results, strict=True)):
        assert_same_bits(found, expected, f"array {position}")


def run_script(script, **environment):
    """What a fresh Python prints. It must end by itself, and cleanly."""
    prelude = "import os, time, numpy as np, accy\nfrom accy import kernel as k\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(script)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
