"""`--ray`, on a real cluster that never leaves this machine."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.oracle import damaged
from tests.oracle.cli.processes import parent, stall, stalled_worker, start, stored, until

pytestmark = [
    pytest.mark.extras,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    "RAY_worker_niceness": "0",  # or on a busy machine the workers starve
    "RAY_AUTH_MODE": "disabled",
}
PRETENDING = """
import os, accy, oracle
def cuda(target):
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "0":
        raise accy.AccyError("no_device", "Ray gave this process no GPU")
    return oracle.DeviceExecutor("emu")
"""


@pytest.fixture(scope="module")
def address():
    pytest.importorskip("ray")
    # pytest's own folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in {**SETTINGS, "RAY_TMPDIR": folder}.items():
            patch.setenv(name, value)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        command = sys.executable, "-P", Path(__file__).with_name("ray_cluster.py")
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(command, **pipes, text=True) as cluster:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address


def test_a_run_that_loses_a_worker_midway_is_the_local_run(run, address, tmp_path, monkeypatch):
    damaged.install(tmp_path, monkeypatch)
    stall()
    arguments = "add.py", "stalling.py", "--suite", "ops", "--cases", 2, "--on", "subtracting"
    with start(*arguments, "--ray", address, "--out", "ray") as process:
        worker = stalled_worker(process)
        assert Path(f"/proc/{parent(worker)}/cmdline").read_text().startswith("ray::")
        os.kill(parent(worker), signal.SIGKILL)
        until(lambda: parent(worker) is None)
        Path("stall").unlink()
        process.communicate()
    assert process.returncode == run("check", *arguments, "-j", 1).status == 1
    assert stored("ray") == stored("accy-report")


def test_cuda_work_goes_to_the_node_with_a_gpu(run, address, tmp_path, monkeypatch):
    damaged.install(tmp_path, monkeypatch)
    points = "[accy.executors]\ncuda = pretending:cuda\n"
    Path("damaged-1.0.dist-info/entry_points.txt").write_text(points)
    Path("pretending.py").write_text(PRETENDING)
    with start("add.py", "--on", "cuda", "--cases", 6, "--ray", address) as process:
        out, _ = process.communicate()
    assert process.returncode == 0, out
    assert stored("accy-report")["executors"]["cuda"]["passed"] == 6


def test_an_address_with_no_cluster_is_refused_at_once(run):
    pytest.importorskip("ray")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run("check", "add.py", "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert result.status == 2
    assert "no Ray cluster answers at 127.0.0.1:" in result.err


@pytest.mark.parametrize("address", ["local", "", "127.0.0.1", "127.0.0.1:port", "[:1"])
def test_what_is_not_an_address_starts_no_cluster(run, address):
    pytest.importorskip("ray")
    result = run("check", "add.py", "--ray", address)
    assert result.status == 2
    assert "--ray needs HOST:PORT" in result.err
