"""`accy show`: a file's programs and kernels at one stage of compiling."""

from __future__ import annotations

from collections.abc import Sequence

import accy
from accy.backends import Code, cpu, ptx
from accy.backends.cpu import toolchain
from accy.ir import AccyError, CpuTarget, GpuTarget, Kernel, Program, Target, as_target
from accy.passes.lowering import lower
from accy.passes.plan import Plan
from accy.ptx_kernel import PtxKernel
from accy.tile.definition import is_tile
from oracle.discovery.sources import select
from properties import Launch

_DEFAULT_GPU = "sm_90"
_FAMILIES = {"llvm": CpuTarget, "asm": CpuTarget, "ptx": GpuTarget}


def text(path: str, stage: str, math: str | None, target_name: str | None) -> str:
    found = _functions(path, math)
    functions = [each for each in found if not isinstance(each, PtxKernel)]
    if not functions:
        if stage != "ptx":
            raise AccyError("bad_usage", f"{path} has only other compilers' PTX. Try --stage ptx.")
        return "\n".join(dict.fromkeys(x.text for x in found if isinstance(x, PtxKernel)))
    target = _target(stage, target_name)
    if stage in ("graph", "plan"):
        programs = [each for each in functions if isinstance(each, Program)]
        if not programs:
            raise AccyError("bad_usage", f"{path} has only kernels. Try --stage kernel.")
        shown = programs if stage == "graph" else [_plan(each, target) for each in programs]
        return "\n".join(map(str, shown))
    if stage == "tile":
        tiles = [each for each in functions if is_tile(each)]
        if not tiles:
            raise AccyError("bad_usage", f"{path} has no tile kernel. Try --stage kernel.")
        return "\n".join(each.text() for each in tiles)
    if stage == "kernel":
        return "\n".join(str(kernel) for each in functions for kernel in _kernels(each, target))
    backend = ptx.BACKEND if stage == "ptx" else cpu.BACKEND
    codes: list[Code] = []
    for function in functions:
        if isinstance(function, Kernel):
            codes.append(lower(function, target, backend))
        else:
            codes += [each.lowered for each in _plan(function, target).launches if each.lowered]
    module, _ = backend.emit(list(dict.fromkeys(code.kernel for code in codes)), target)
    if stage == "asm":
        assert isinstance(target, CpuTarget)
        return toolchain.assembly(module, target)
    return module


def _functions(path: str, math: str | None) -> list[Program | Kernel | PtxKernel]:
    loaded = (source.load() for source in select(path))
    found = dict.fromkeys(each.kernel if isinstance(each, Launch) else each for each in loaded)
    if not found:
        raise AccyError("nothing_to_check", f"{path} has no program or kernel to show")
    return [each if math is None else each.with_math(math) for each in found]


def _target(stage: str, name: str | None) -> Target:
    if name is None:
        return as_target(_DEFAULT_GPU) if stage == "ptx" else toolchain.host_target()
    target = as_target(name)
    if not isinstance(target, _FAMILIES.get(stage, object)):
        kind = "a GPU" if stage == "ptx" else "a CPU"
        raise AccyError("bad_usage", f"--stage {stage} needs {kind} target, which {name} is not")
    return target


def _plan(program: Program, target: Target) -> Plan:
    return accy.compile(program, target=target).plan


def _kernels(function: Program | Kernel, target: Target) -> Sequence[Kernel]:
    if isinstance(function, Kernel):
        return [function.lowered if is_tile(function) else function]
    return [launch.kernel for launch in _plan(function, target).launches]
