"""Triton kernels, compiled ahead of time. It needs the `triton` extra."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from accy.backends.ptx.entries import read_entry
from accy.host.extras import require_extra
from accy.host.float_mode import in_default_mode
from accy.host.forks import compiling
from accy.ir import FORMATS, WARP, AccyError, Target, require
from accy.ptx_kernel import Descriptor, PtxKernel, PtxParam
from fakegpu.compilers.targets import gpu
from fakegpu.emulator.parsing.parser import OLD_TRITON_MARK

_FORMATS = {
    **{re.sub("^f", "fp", name): format for name, format in FORMATS.items()},
    "u1": FORMATS["i1"],
    "fp8e4nv": FORMATS["f8e4m3"],
    "fp8e5": FORMATS["f8e5m2"],
}
_TYPE = re.compile(r"(\*k?)?([iu]\d+|(fp|bf)\d\w*)")
_DESCRIPTOR = re.compile(r"tensordesc<(\w+)\[\d+(, ?\d+)*\]>")


@in_default_mode
def from_triton(
    function: Any,
    signature: Mapping[str, str] | Sequence[str] | str,
    constants: Mapping[str, Any] | None = None,
    *,
    target: Target | str = "sm_80",
    multiples_of_16: Sequence[str] = (),
    unaligned: Sequence[str] = (),
    **options: Any,
) -> PtxKernel:
    """Compile a `triton.jit` function. `options` are Triton's, such as `num_warps`.

    `signature` has a type such as "*fp32" or "i32" for each parameter that is not among
    `constants`, by name or in order. Every pointer but the `unaligned` ones is taken to be a
    multiple of 16; so are the integers that `multiples_of_16` names.
    """
    require_extra("triton", "from_triton")
    triton = importlib.import_module("triton")
    compiler = importlib.import_module("triton.backends.compiler")
    while isinstance(function, triton.runtime.Autotuner | triton.runtime.Heuristics):
        function = function.fn
    is_jitted = isinstance(function, triton.JITFunction)
    require(is_jitted, "no_kernel", f"a {type(function).__name__} is not a triton.jit function")
    defaults = {p.name: p.default for p in function.params if p.is_constexpr and p.has_default}
    constants = {**defaults, **(constants or {})}
    types = _types(function, signature, constants, [*multiples_of_16, *unaligned])
    hints = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, type) in enumerate(types.items())
        if (type.startswith("*") and name not in unaligned) or name in multiples_of_16
    }
    _check_options(options)
    machine = compiler.GPUTarget("cuda", gpu(target).sm, WARP)
    try:
        with compiling(), triton.knobs.compilation.scope():
            # Triton's cache ignores the file's path, so its lines may name another copy of it.
            triton.knobs.compilation.always_compile = True
            compiled = triton.compile(
                triton.compiler.ASTSource(function, types, constants, hints),
                target=machine,
                options={"ptx_version": 80 if machine.arch < 90 else 86, **options},
            )
    except Exception as error:
        raise AccyError(
            "bad_source", f"Triton cannot compile {function.__name__}: {error}"
        ) from error
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    if metadata.num_ctas > 1 and ".reqnctapercluster" not in ptx:
        # Triton 3.5 gives the cluster's size only at the launch.
        ptx = ptx.replace(".reqntid", f".reqnctapercluster {metadata.num_ctas}\n.reqntid", 1)
    kernel = read_entry(labelled(ptx))
    params, descriptors = _params(types, getattr(metadata, "tensordesc_meta", None) or ())
    return replace(
        kernel,
        params=params,
        hidden=len(kernel.params) - len(params),
        block=(metadata.num_warps * WARP, 1, 1),
        shared_bytes=metadata.shared,
        blocks_per_program=metadata.num_ctas,
        scratch_bytes=metadata.global_scratch_size,
        descriptors=descriptors,
    )


def _params(
    types: Mapping[str, str], layouts: Sequence[Mapping[str, Any]]
) -> tuple[tuple[PtxParam, ...], tuple[Descriptor, ...]]:
    """A tensor descriptor is several parameters: its array, its extents and its strides."""
    params: list[PtxParam] = []
    descriptors: list[Descriptor] = []
    for name, type in types.items():
        if described := _DESCRIPTOR.fullmatch(type):
            require(layouts, "unsupported", f'the tensor descriptor {name!r} needs target="sm_90"')
            layout = layouts[len(descriptors)]
            nvidia = importlib.import_module("triton.backends.nvidia.driver")
            code, box = nvidia.TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]], layout["block_size"]
            descriptors.append(Descriptor(len(params), code, layout["swizzle"], tuple(box)))
            params.append(param_of(name, f"*{described[1]}"))
            for what, number in ("shape", "i32"), ("strides", "i64"):
                params += [param_of(f"{name}.{what}[{i}]", number) for i in range(len(box))]
        elif type != "constexpr":
            params.append(param_of(name, type))
    return tuple(params), tuple(descriptors)


def labelled(ptx: str) -> str:
    """The installed Triton's PTX, marked if the emulator must allow for that version."""
    if "inlined_at" not in ptx:
        ptx = _with_callers(ptx)
    version = tuple(map(int, re.findall(r"\d+", importlib.import_module("triton").__version__)[:2]))
    is_affected = version < (3, 9) and ("wgmma" in ptx or "tensormap" in ptx)
    return f"{ptx}\n{OLD_TRITON_MARK}\n" if is_affected else ptx


def _with_callers(ptx: str) -> str:
    """Before 3.8, only a comment says which of the user's lines called Triton's library."""
    files = re.findall(r'^\s*\.file\s+(\d+) "(.*)"', ptx, re.MULTILINE)
    own = {Path(path).name: number for number, path in files if "/triton/language/" not in path}

    def at_caller(loc: re.Match[str]) -> str:
        callers = [] if loc[1] in own.values() else re.findall(r"@\[ (.+?):(\d+):(\d+) ", loc[0])
        found = (f".loc {own[name]} {line} {at}" for name, line, at in callers if name in own)
        return next(found, loc[0])

    return re.sub(r"\.loc\s+(\d+) .*@\[.*", at_caller, ptx)


def param_of(name: str, type: str) -> PtxParam:
    """For a type as Triton spells it, such as "*fp32"."""
    return PtxParam(name, _FORMATS.get(type.lstrip("*k")), type.startswith("*"))


def _check_options(options: Mapping[str, Any]) -> None:
    """Triton itself drops an option that it does not know."""
    known = fields(importlib.import_module("triton.backends.nvidia.compiler").CUDAOptions)
    if unknown := options.keys() - {each.name for each in known}:
        advice = "It has num_warps, num_stages and others; a constexpr goes in the constants."
        raise AccyError("bad_operand", f"Triton has no option {min(unknown)!r}. {advice}")


def _types(
    function: Any,
    signature: Mapping[str, str] | Sequence[str] | str,
    constants: Mapping[str, Any],
    others: Sequence[str],
) -> dict[str, str]:
    """A type for every parameter, in order."""
    names = function.arg_names
    if not isinstance(signature, Mapping):
        given = signature.split(",") if isinstance(signature, str) else signature
        listed = names if len(given) == len(names) else [x for x in names if x not in constants]
        complaint = f"the signature has {len(given)} types, for the parameters {', '.join(listed)}"
        require(len(given) == len(listed), "bad_arity", complaint)
        signature = {name: type.strip() for name, type in zip(listed, given, strict=True)}
    for name in (*signature, *constants, *others):
        require(name in names, "bad_arity", f"{function.__name__} has no parameter {name!r}")
    for name in names:
        is_given = name in constants or signature.get(name, "constexpr") != "constexpr"
        require(is_given, "bad_arity", f"{name!r} needs a type in the signature, or a constant")
    for name, type in signature.items():
        is_known = isinstance(type, str) and (_TYPE.fullmatch(type) or _DESCRIPTOR.fullmatch(type))
        complaint = f"{name!r} has the type {type!r}; write one such as '*fp32', '*bf16' or 'i32'"
        require(is_known or name in constants, "bad_format", complaint)
    return {name: "constexpr" if name in constants else signature[name] for name in names}
