"""The first architecture and the first version of PTX that have an instruction.

These are the assembler's limits on `.target` past sm_75, and on `.version` from 6.0 on. A test
compares them with the assembler.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from fakegpu.emulator.errors import at_line, malformed
from fakegpu.emulator.parsing.syntax import Instruction, Unit, Version

# Patterns for the start of an opcode whose types have been moved to its end. The first match wins.
_FIRST_SM = (
    (100, r"cvt(?=.*\.r[nz]\b)(?=.*\.satfinite).*\.tf32"),
    (90, r"(add|sub|mul|ex2|tanh|set|setp|atom|red)\..*\bbf16"),
    (90, r"wgmma|setmaxnreg|tensormap|mapa|getctarank|.*\b(bulk|cluster|tensormap|try_wait)\b"),
    (90, r"(st|red)\.async|fence.*\.async|mbarrier.*(_tx|\.relaxed)"),
    (80, r"mbarrier"),
    (90, r"elect|griddepcontrol|stmatrix|(atom|red)\..*\bv\d"),
    (90, r"(add|min|max)\..*[su]16x2|(min|max)\..*relu"),
    (90, r"cvt(?=.*\.r[nz]\b).*\.tf32|cvt.*\.ftz.*\.f32\.bf16"),
    (80, r"cvt.*\.(bf16\.f32|f32\.bf16)$"),
    (90, r"cvt.*\.bf16\b|mma.*\.m16n8.*\.f64"),
    (89, r"(cvt|mma).*\.e(4m3|5m2)"),
    (86, r"(min|max)\..*xorsign"),
    (80, r"(min|max)\..*(NaN|f16)|(abs|neg|fma)\..*bf16|(fma|cvt)\..*relu|redux"),
    (80, r"cvt.*\.(tf32|b?f16x2)"),
    (80, r"cp\.async|createpolicy|applypriority|discard|.*\.L2::(cache_hint|evict|256B)"),
    (80, r"wmma.*\.(bf16|tf32|f64|and)\b"),
    (80, r"mma.*\.(bf16|tf32|f64|and|m16n8k(16|32|64|128|256))\b"),
)
# Likewise, for those that came later than the architecture that they need.
_FIRST_VERSION = (
    ((8, 7), r"mma(?=.*\.e(4m3|5m2)).*\.(m16n8k16|f16)"),
    ((8, 6), r"mbarrier(?!\.\w+_tx).*\.relaxed|.*sync_restrict|cp.*bulk.*\.shared::cta.*\.global"),
    ((8, 4), r"wgmma.*\.(u8\.s8|s8\.u8)"),
    ((8, 3), r"tensormap|.*tensormap::"),
    ((8, 1), r"(st|red)\.async"),
    ((8, 0), r"wgmma|setmaxnreg|.*\.(bulk|tensormap|mbarrier_init)|fence.*\.async"),
    ((8, 0), r"mbarrier.*(_tx|cluster|\.cta)|barrier\.cluster.*\.(release|relaxed|acquire)"),
    ((8, 4), r"mma.*\.e(4m3|5m2)"),
    ((8, 3), r".*\.param::"),
    ((8, 2), r".*\.mmio|lop3\.(and|or)"),
    ((8, 1), r"cvt(?!.*\.e(4m3|5m2)).*\.satfinite|(atom|red)\..*\bv\d"),
    ((8, 0), r"elect|(add|min|max)\..*[su]16x2|(min|max)\..*relu"),
    ((7, 8), r"movmatrix|bar(rier)?\.cta|.*\.shared::cta"),
    ((7, 7), r"(cvta|isspacep)\..*param"),
    ((7, 6), r"szext|bmsk"),
    ((7, 4), r"createpolicy|applypriority|discard|.*\.L[12]::"),
    ((7, 2), r"(min|max)\..*xorsign"),
    ((7, 5), r"(fence|membar)\.proxy"),
    ((7, 1), r"mbarrier.*\.parity|cvt.*\.f32\.bf16|w?mma.*\.and\b"),
    ((7, 0), r"tanh|ex2.*\.f16|mma.*\.b1\b"),
    ((6, 5), r"abs.*\.f16|set\..*\.[su]\d+\.f16|cvt\.pack|ldmatrix|mma(?!.*\.m8n8k4\b)"),
    ((6, 4), r"mma"),
    ((6, 3), r"(atom|red)\..*\.[bf]16$|wmma.*\.aligned"),
    ((6, 2), r"(atom|red)\..*\.f16x2|activemask|nanosleep"),
    ((6, 0), r"barrier|bar\.warp|fence|fns|match|wmma|neg.*\.f16|(shfl|vote)\.sync"),
    ((6, 0), r".*\.(weak|relaxed|acquire|release|acq_rel)\b"),
)
_ONLY_SPECIFIC = ("wgmma.", "setmaxnreg.", "tensormap.replace.")
_VERSION_OF_SM = {75: (6, 3), 80: (7, 0), 86: (7, 1), 87: (7, 4), 89: (7, 8), 90: (7, 8)}
_TYPE = re.compile(r"pred|([bsuf]\d+|bf16|tf32|e\dm\d)(x\d)?")


def is_type(word: str) -> bool:
    return bool(_TYPE.fullmatch(word))


@functools.lru_cache(maxsize=4096)
def first_sm(opcode: str) -> int:
    """0 for an opcode that sm_75 has."""
    return next((sm for sm, pattern in _FIRST_SM if re.match(pattern, _ordered(opcode))), 0)


@functools.lru_cache(maxsize=4096)
def first_version(opcode: str, sm: int) -> Version:
    """Given that `sm` has the opcode."""
    if sm == 89 and re.match(r"cvt.*\.e(4m3|5m2)", opcode):
        return 8, 1
    found = (version for version, pattern in _FIRST_VERSION if re.match(pattern, _ordered(opcode)))
    return next(found, (1, 0))


def _ordered(opcode: str) -> str:
    return ".".join(sorted(opcode.split("."), key=is_type))


def require_target(instructions: Iterable[Instruction], unit: Unit) -> None:
    """Refuse what is newer than the module's `.target` or `.version`."""

    def require_version(what: str, first: Version, line: int) -> None:
        if first > unit.version:
            needed, given = (f"{major}.{minor}" for major, minor in (first, unit.version))
            raise at_line(line, malformed(f"{what} needs .version {needed} or later, not {given}"))

    require_version(f".target sm_{unit.sm}", _VERSION_OF_SM.get(unit.sm, (1, 0)), unit.target_line)
    # Compiling all the patterns would take longer than loading a small kernel.
    newer = [pattern for sm, pattern in _FIRST_SM if sm > unit.sm]
    newer += [pattern for version, pattern in _FIRST_VERSION if version > unit.version]
    lines: dict[str, int] = {}
    for instruction in instructions:
        lines.setdefault(instruction.opcode, instruction.line)
    for opcode, line in lines.items():
        may_be_newer = unit.sm == 89 or any(re.match(each, _ordered(opcode)) for each in newer)
        if may_be_newer and (first := first_sm(opcode)) > unit.sm:
            problem = f"{opcode} needs .target sm_{first} or later, not sm_{unit.sm}"
            raise at_line(line, malformed(problem))
        if opcode.startswith(_ONLY_SPECIFIC) and not unit.is_specific:
            raise at_line(line, malformed(f"{opcode} needs .target sm_90a, not sm_{unit.sm}"))
        if may_be_newer:
            require_version(opcode, first_version(opcode, unit.sm), line)
