"""Runs every benchmark, each in a process of its own, so that no peer's threads outlive it."""

import subprocess
import sys

_ON_ANY_MACHINE = "tensors overheads saxpy compile_time simulators counters judging tolerances"

for name in sys.argv[1:] or _ON_ANY_MACHINE.split():
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
