"""Runs every benchmark, each in a process of its own, so that no peer's threads outlive it."""

import subprocess
import sys

for name in sys.argv[1:] or ("tensors", "overheads", "saxpy", "simulators", "compile_time", "judging"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
