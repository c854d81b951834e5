"""A module's text: its header and declarations, and an entry for each kernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from accy.backends.ptx.atomics import find_reductions
from accy.backends.ptx.control import write_region
from accy.backends.ptx.scalars import as_predicate
from accy.backends.ptx.symbols import identifier, quoted
from accy.backends.ptx.warps import NEEDS_LANES, find_lanes
from accy.backends.ptx.workarounds import avoid_miscompiles
from accy.backends.ptx.writer import PREFIXES, ModuleScope, Writer, bank, memory_type
from accy.ir import AccyError, BufferType, GpuTarget, Kernel, Target, Var, i1
from accy.ir.launches import MAX_THREADS

_REGISTERS_PER_BLOCK = 65_536
_REGISTERS_PER_THREAD = 255


def emit(kernels: Sequence[Kernel], target: Target) -> tuple[str, list[str]]:
    """One module with all of `kernels`, which are expanded, and the name of each one's entry."""
    if not isinstance(target, GpuTarget):
        raise AccyError("unsupported", f"PTX is for GPUs, and {target.name} is not one")
    module = ModuleScope(target)
    entries, seen = [], Counter[str]()
    for kernel in kernels:
        seen[kernel.name] += 1
        count = seen[kernel.name]
        entries.append(identifier(kernel.name, str(count) if count > 1 else ""))
    bodies = [_entry(module, *each) for each in zip(kernels, entries, strict=True)]
    header = [f".version {target.ptx_version}", f".target {target.name}", ".address_size 64"]
    files = [f'.file {number} "{quoted(path)}"' for path, number in module.files.items()]
    sections = (header, files, module.declarations, *bodies)
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n", entries


def _entry(module: ModuleScope, kernel: Kernel, entry: str) -> list[str]:
    out = Writer(module, kernel.name, entry)
    params = [
        _parameter(out, identifier(name, f"param{i}"), var)
        for i, (name, var) in enumerate(zip(kernel.param_names, kernel.body.params, strict=True))
    ]
    tuning = _register_limit(kernel)
    if any(op.name in NEEDS_LANES for op in kernel.body.walk()):
        find_lanes(out, block := kernel.required_block)
        if block:
            # The driver then refuses a launch for which the mask would be wrong.
            tuning.append(f".reqntid {', '.join(map(str, block))}")
    out.reductions = find_reductions(kernel.body)
    write_region(out, kernel.body)
    out.emit("ret")
    avoid_miscompiles(out)
    registers = [f".reg .{each} {PREFIXES[each]}<{n}>;" for each, n in out.registers.items()]
    return [
        f".visible .entry {entry}(" + ",".join(f"\n\t{param}" for param in params) + ")",
        *tuning,
        "{",
        *(f"\t{declaration}" for declaration in (*registers, *out.declarations)),
        *map(str, out.lines),
        "}",
    ]


def _parameter(out: Writer, symbol: str, var: Var) -> str:
    """Read a parameter into its register, and give its declaration."""
    if isinstance(var.type, BufferType):
        generic = out.compute("b64", "ld.param.u64", f"[{symbol}]")
        out.values[var] = [out.compute("b64", "cvta.to.global.u64", generic)]
        return f".param .u64 {symbol}"
    type, is_flag = memory_type(var.format), var.format is i1
    value = out.compute("b32" if is_flag else bank(var.format), f"ld.param.{type}", f"[{symbol}]")
    out.values[var] = [as_predicate(out, value) if is_flag else value]
    return f".param .{type} {symbol}"


def _register_limit(kernel: Kernel) -> list[str]:
    """Few enough registers for the kernel's own block to launch, or any block if it names none."""
    threads = math.prod(kernel.block) if kernel.block else MAX_THREADS
    # Registers are handed out 8 at a time to each thread of 4 warps.
    most = _REGISTERS_PER_BLOCK // (threads + -threads % 128) // 8 * 8
    return [f".maxnreg {most}"] if most < _REGISTERS_PER_THREAD else []
