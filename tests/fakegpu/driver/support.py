import subprocess
import sys
from pathlib import Path

import pytest

from fakegpu.driver.library import compiler, environment
from fakegpu.driver.machine import Machine

ROOT = Path(__file__).parents[3]

needs_stand_in = pytest.mark.skipif(
    sys.platform != "linux" or not compiler(), reason="the stand-in needs Linux and a C compiler"
)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)


def on_stand_in(*arguments, **machine):
    """What `accy emulate` becomes. A process has one driver, so it is only loaded in a child."""
    return python(*arguments, env=environment(Machine(**machine)))
