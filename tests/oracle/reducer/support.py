"""Predicates for the reducer's tests."""

import math
import re
from dataclasses import replace

import accy
from oracle import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge
from oracle.reducer import Budget

UNTIMED = Budget(attempts=400, seconds=math.inf)


def ops_of(function):
    return list(getattr(function, "kernel", function).body.walk())


def names_in(function):
    return [op.name for op in ops_of(function) if op.name != "constant"]


def having(*names):
    """A predicate: the function has all of these ops."""
    return lambda function, inputs: set(names) <= set(names_in(function))


def miscompiling(name, pattern, replacement):
    """A device whose back end edits the text of every kernel, authored ones too."""
    device = accy.device(name)
    backend = device.backend

    def emit(kernels, target):
        text, entries = backend.emit(kernels, target)
        return re.sub(pattern, replacement, text), entries

    device.backend = replace(backend, emit=emit)
    return DeviceExecutor(device)


def finding(kind, executor):
    """A predicate: the judge finds a fault of this kind."""
    panel = Panel.of([executor])

    def still_fails(function, inputs):
        report = judge(Trial(function, inputs, "test", "test"), panel)
        return any(each.kind == kind for each in report.findings)

    return still_fails
