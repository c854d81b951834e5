"""`accy profile`: the time of each kernel of a file's programs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import accy
from accy.ir import AccyError, Program
from accy.runtime.devices import device_names
from oracle.discovery.sources import select
from oracle.executors.registry import require_known
from oracle.judge.inputs.generated import generate
from oracle.judge.inputs.given import by_name
from reports.arrays import read_npz


def tables(
    path: str, on: str, math: str | None, target: str | None, inputs: Path | None, top: int | None
) -> Iterator[str]:
    require_known(on.partition(":")[0], device_names())
    loaded = {source.name: source.load() for source in select(path)}
    programs = {name: each for name, each in loaded.items() if isinstance(each, Program)}
    if not programs:
        raise AccyError("nothing_to_check", f"{path} has no program to profile")
    given = None if inputs is None else read_npz(inputs)
    for name, program in programs.items():
        executable = accy.compile(program, on, math=math, target=target)
        arrays = generate(program, "scaled", 0) if given is None else by_name(program, given)
        profile = executable.profile(*program.arguments.build(arrays))
        if len(programs) > 1:  # Their own names may be the same, as those of lambdas are.
            profile = replace(profile, title=f"{name} on {executable.device.name}")
        yield profile.table(top)
