"""LLVM, through llvmlite: from text to an object file or assembly, and from an object to code."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import llvmlite
import llvmlite.binding as llvm

from accy.ir import TARGETS, AccyError, CpuTarget

VERSION = f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"

_X86_64_V3 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def targets_for(triple: str, features: frozenset[str]) -> list[CpuTarget]:
    """The targets whose code a processor can run, richest first."""
    if "windows" in triple:
        raise AccyError("no_device", "the cpu device needs POSIX threads. Use WSL, or interp.")
    if triple.startswith(("aarch64", "arm64")):
        names = ["neon"]
    else:
        levels = {
            "avx512bf16": _X86_64_V4 | {"avx512bf16"},
            "avx512": _X86_64_V4,
            "avx2": _X86_64_V3,
        }
        names = [name for name, needed in levels.items() if needed <= features]
    if not names:
        raise AccyError(
            "no_device",
            "the cpu device needs x86-64 with AVX2 and FMA, or 64-bit Arm, and this processor "
            "is neither. Use the interp device.",
        )
    known = (TARGETS[name] for name in names)
    return [replace(target, triple=triple) for target in known if isinstance(target, CpuTarget)]


@functools.cache
def host_targets() -> list[CpuTarget]:
    triple = llvm.get_process_triple()
    found = llvm.get_host_cpu_features() if triple.startswith("x86_64") else {}
    return targets_for(triple, frozenset(name for name, has in found.items() if has))


@functools.cache
def host_target() -> CpuTarget:
    """The quickest target that this machine runs."""
    # On Intel's processors `vdpbf16ps` takes twice as long as the two FMAs that it stands for.
    pairs_pay = llvm.get_host_cpu_name().startswith("znver")
    return next(target for target in host_targets() if pairs_pay or not target.has_fma_pairs)


def machine_options(target: CpuTarget) -> dict[str, str | int]:
    """All that the machine code depends on, beside the text, the triple and `VERSION`."""
    return {
        "cpu": target.cpu,
        "features": target.features,
        "opt": 2,
        "reloc": "pic",
        "codemodel": "small",
    }


def _new_machine(target: CpuTarget) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(**machine_options(target))


_machine = functools.cache(_new_machine)


@contextmanager
def _parsed(text: str) -> Iterator[llvm.ModuleRef]:
    # A context keeps every type and constant that it has seen, so each module has its own.
    with llvm.create_context() as context:
        try:
            with llvm.parse_assembly(text, context) as module:
                module.verify()
                yield module
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise AccyError("bad_code", f"LLVM refuses this code: {reason}") from None


def compile_object(text: str, target: CpuTarget, *, has_variables: bool = False) -> bytes:
    """With `has_variables`, what the text keeps on the stack is moved to registers if it can be."""
    with _parsed(text) as module:
        if has_variables:
            builder = llvm.create_pass_builder(_machine(target), llvm.PipelineTuningOptions())
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, builder)
        return bytes(_machine(target).emit_object(module))


def assembly(text: str, target: CpuTarget) -> str:
    with _parsed(text) as module:
        return str(_machine(target).emit_assembly(module))


class Library:
    """An object file, loaded into this process for as long as this lives."""

    def __init__(self, object_file: bytes) -> None:
        # The engine takes over its machine. `use_lmm` keeps the sections within reach of each
        # other, which the small code model assumes.
        empty, machine = llvm.parse_assembly(""), _new_machine(host_target())
        self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        address = int(self._engine.get_global_value_address(symbol))
        if not address:
            raise AccyError("no_kernel", f"the code does not define {symbol!r}")
        return address

    def keep_for_ever(self) -> None:
        """Leave the code in place even while Python shuts down."""
        self._engine.detach()
