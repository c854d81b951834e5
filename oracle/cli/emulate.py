"""`accy emulate`: run an unchanged program on the emulator, and report its kernels' faults."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import reports
from accy.ir import AccyError, GpuTarget, as_target, require
from fakegpu.driver.library import environment, folder_for
from fakegpu.driver.machine import Machine, injection
from fakegpu.session import journal as journals
from fakegpu.session.journal import PREFIX, VARIABLE, Journal, Settings
from oracle.cli.options import OUT, Status
from oracle.cli.report import publish
from oracle.emulation import native
from oracle.emulation.findings import EXECUTOR, add_events
from oracle.emulation.processes import children, left_running, run_to_end
from oracle.executors.registry import Panel
from oracle.running.environment import new_report
from reports import Report, files

# Its pages are committed only as they are written.
_GPU_MEMORY = 80 << 30
# How long the processes that a program leaves behind have to end.
_GRACE_SECONDS = 10
_PROGRAM = "the program"
_SITE = Path(journals.__file__).with_name("site")


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    is_module: bool
    target: str | None
    gpus: int
    faults: Sequence[str]
    sample: int | None
    known: Path | None
    out: Path


def run(request: Request) -> int:
    """A fault or a kernel that could not run decides the status, and otherwise the program does."""
    gpu = as_target(request.target or "sm_90")
    if not isinstance(gpu, GpuTarget):
        raise AccyError("bad_usage", f"--target {gpu.name} is not a GPU")
    injected = tuple(map(injection, request.faults))
    machine = Machine(gpu.sm, request.gpus, _GPU_MEMORY, gpu.max_shared_bytes, injected)
    known = {} if request.known is None else reports.read_known(request.known)
    if request.is_module and request.command[0] == "oracle":
        _become_accy(request, machine)
    with tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True) as scratch:
        command, preloads = _command(request, gpu, machine, Path(scratch))
        journal = Journal.create(Path(scratch), Settings(machine, request.sample, frozenset(known)))
        variables = _variables(machine, journal)
        if preloads:
            variables["LD_PRELOAD"] = " ".join([variables.get("LD_PRELOAD", ""), *preloads])
        with files.reserved(request.out):
            earlier = children()  # such as a `tee` that the shell started
            status = run_to_end(command, variables)
            left = left_running(earlier, _GRACE_SECONDS if status >= 0 else 0)
            report = _new_report(request, gpu)
            report.known = known
            add_events(report, journal)
            own = _judge_program(report, status)
            for name in left:
                report.unjudged[name] = "it outlived the program, which should wait for it"
            with redirect_stdout(sys.stderr):  # the standard output is the program's
                verdict = publish(report, request.out)
    return own if own and verdict == Status.INCOMPLETE else verdict


def _command(
    request: Request, gpu: GpuTarget, machine: Machine, scratch: Path
) -> tuple[list[str], list[str]]:
    """The program with its arguments, and the libraries to load before its own."""
    name, *arguments = request.command
    if request.is_module:
        return [sys.executable, "-m", *request.command], []
    advice = "Name a Python or .cu file, an executable, or a module, as in: -m pytest"
    require(os.path.exists(name), "bad_file", f"{name}: no such file. {advice}")
    if name.lower().endswith(".cu"):
        program = native.build(name, gpu, folder_for(machine), scratch)
    elif native.is_executable(name):
        program = os.path.join(os.curdir, name)
    else:
        return [sys.executable, "--", *request.command], []
    return [program, *arguments], native.preloads(program, name, folder_for(machine), scratch)


def _become_accy(request: Request, machine: Machine) -> None:
    """accy's own commands judge the stand-in as they would a GPU, and write their own reports."""
    is_plain = request.known is None and request.sample is None and request.out == OUT
    advice = "-m oracle writes its own report, so its options go after its command"
    require(is_plain, "bad_usage", advice)
    os.execve(sys.executable, [sys.executable, "-m", *request.command], environment(machine))


def _variables(machine: Machine, journal: Journal) -> dict[str, str]:
    variables = environment(machine)
    paths = str(_SITE), variables.get("PYTHONPATH")
    plugins = variables.get("PYTEST_PLUGINS"), "accy_startup.emulated_tests"
    return variables | {
        VARIABLE: str(journal.folder),
        "LD_LIBRARY_PATH": os.pathsep.join([variables["LD_LIBRARY_PATH"], str(journal.folder)]),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTEST_PLUGINS": ",".join(filter(None, plugins)),
    }


def _new_report(request: Request, gpu: GpuTarget) -> Report:
    report = new_report(Panel.of([EXECUTOR], gpu), seed=0)
    report.request = {
        "command": "emulate",
        "program": ["-m"] * request.is_module + [*request.command],
        "target": gpu.name,
        "sample_blocks": request.sample,
    }
    report.notes.append(f"no real GPU was used: kernels ran on accy's emulator, as {gpu.name}")
    report.notes += [f"the fault {each} was injected" for each in request.faults]
    return report


def _judge_program(report: Report, status: int) -> int:
    """Note how the program ended. Return its own status, unless the emulator may have caused it."""
    is_sound = not report.unjudged
    if status < 0:
        report.unjudged[_PROGRAM] = f"it was killed: {signal.strsignal(-status)}"
    elif status:
        report.unjudged[_PROGRAM] = f"it exited with status {status}"
    elif is_sound and not report.cases:
        report.unjudged[_PROGRAM] = "it launched no kernel"
    return (128 - status if status < 0 else status) if is_sound else 0
