"""Running `accy check` as a process of its own, and looking at what it starts."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PATIENCE = 300


def start(*arguments, **options):
    # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(
        [sys.executable, "-m", "oracle", "check", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def stored(folder):
    return json.loads(Path(folder, "report.json").read_text())


def until(condition):
    """What `condition` gives, once that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def parent(pid):
    """None once the process has ended."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else int(parent)


# A launch whose reference stalls while the file `stall` exists, and says in `stalled` who it is.
STALLING = """
import os, time
from pathlib import Path
import accy, oracle
from accy import kernel as k

@k.define(k.buffer(accy.u32))
def fill(out):
    out[k.thread_id()] = k.constant(accy.u32, 1)

def ones(out):
    if Path("stall").exists():
        Path("pid").write_text(str(os.getpid()))
        Path("pid").rename("stalled")
    while Path("stall").exists():
        time.sleep(0.05)
    return out * 0 + 1

launch = oracle.Launch(fill, grid=1, block=8, args=[accy.spec(accy.u32, n=8)], reference=ones)
"""


def stall():
    Path("stalling.py").write_text(STALLING)
    Path("stall").touch()


def stalled_worker(process):
    until(lambda: Path("stalled").exists() or process.poll() is not None)
    return int(Path("stalled").read_text())
