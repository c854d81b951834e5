"""Runs every benchmark, each in a process of its own, so that no peer's threads outlive it.

python -m benchmarks [NAME [ARGUMENT...]]... runs only those that are named.
"""

import pkgutil
import subprocess
import sys

import benchmarks

_ON_ANY_MACHINE = (
    "tensors models overheads saxpy compile_time simulators counters judging tolerances"
)
_NAMES = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}

commands: list[list[str]] = []
for word in sys.argv[1:] or _ON_ANY_MACHINE.split():
    if word in _NAMES or not commands:
        commands.append([sys.executable, "-m", f"benchmarks.{word}"])
    else:
        commands[-1].append(word)
for command in commands:
    if status := subprocess.run(command).returncode:
        sys.exit(status)
