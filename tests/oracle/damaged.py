"""Executors with a fault. Each is a function of a target, as an entry point's must be."""

import os
import re
import signal
import time
from dataclasses import replace

import accy
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Launch, map_steps
from oracle import DeviceExecutor, Executor


def with_code_changed(device, pattern, replacement):
    """`device`, behind an emit stage that edits each kernel's text."""

    def damage(step):
        if not isinstance(step, Launch):
            return step
        text = re.sub(pattern, replacement, step.lowered.text)
        return replace(step, lowered=replace(step.lowered, text=text))

    def emit(plan, context):
        plan = DEFAULT["emit"](plan, context)
        return replace(plan, steps=map_steps(plan.steps, damage))

    return DeviceExecutor(device, pipeline=DEFAULT.replace("emit", emit))


def subtracting(target):
    return with_code_changed("emu", r"\badd\.rn\.f32", "sub.rn.f32")


def tailless(target):
    return with_code_changed("cpu", r"call void @llvm\.masked\.store.*", "")


class Doomed(Executor):
    """Right, but on inputs that are all negative zeros it does something fatal."""

    def __init__(self, fatal):
        self.fatal = fatal

    def run(self, program, inputs):
        if not any(x.any() for x in inputs):
            self.fatal()
        return accy.compile(program, "interp").capture(inputs).outputs


def crashing(target):
    return Doomed(lambda: os.kill(os.getpid(), signal.SIGKILL))


def hanging(target):
    return Doomed(lambda: time.sleep(3600))


class Faithless(Executor):
    """It breaks the harness's side of the bargain."""

    freedoms = None

    def run(self, program, inputs):
        return inputs


def faithless(target):
    return Faithless()


def install(folder, monkeypatch):
    """Offer these executors as an installed package would, to this process and its workers."""
    package = folder / "damaged-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: damaged\nVersion: 1.0\n")
    names = ("subtracting", "tailless", "crashing", "hanging", "faithless")
    points = "".join(f"{name} = tests.oracle.damaged:{name}\n" for name in names)
    (package / "entry_points.txt").write_text(f"[accy.executors]\n{points}")
    monkeypatch.syspath_prepend(folder)
