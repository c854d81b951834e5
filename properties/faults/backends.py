"""Faults in the LLVM IR and the PTX that the back ends write."""

from __future__ import annotations

from properties.faults.planting import Edit, Kind, PlantedFault

FAULTS = (
    PlantedFault(
        "llvm-extreme-one-sided",
        "emit",
        Kind.NAN_LOST,
        Edit(
            "backends.cpu.arithmetic:_extreme", "pick(x, y), pick(y, x)", "pick(x, y), pick(x, y)"
        ),
    ),
    PlantedFault(
        "llvm-ordered-inequality",
        "emit",
        Kind.NAN_LOST,
        Edit("backends.cpu.arithmetic:_compare", '"une"', '"one"'),
    ),
    PlantedFault(
        "llvm-negation-by-fsub",
        "emit",
        Kind.SIGNED_ZERO,
        Edit("backends.cpu.arithmetic:_neg", "fneg {x}", "fsub {x.full(0)}, {x.name}"),
    ),
    PlantedFault(
        "llvm-contract-flag",
        "emit",
        Kind.CONTRACTION,
        Edit("backends.cpu.arithmetic:_arithmetic", "f{opcode}", "f{opcode} contract"),
    ),
    PlantedFault(
        "llvm-conversion-unsaturated",
        "emit",
        Kind.FLOAT_TO_INTEGER,
        Edit("backends.cpu.arithmetic:_float_to_integer", '"oge"', '"ogt"'),
    ),
    PlantedFault(
        "llvm-shift-amount-masked",
        "emit",
        Kind.DIVISION_AND_SHIFT,
        Edit(
            "backends.cpu.arithmetic:_shift",
            'b.select(b.compare("ult", amount, width), b.binary(opcode, x, amount), x.full(0))',
            'b.binary(opcode, x, b.binary("and", amount, width - 1))',
        ),
    ),
    PlantedFault(
        "llvm-division-overflow-traps",
        "emit",
        Kind.DIVISION_AND_SHIFT,
        Edit("backends.cpu.arithmetic:_divide", 'b.binary("or", is_zero, overflows)', "is_zero"),
    ),
    PlantedFault(
        "llvm-unsigned-converted-as-signed",
        "emit",
        Kind.OTHER,
        Edit("backends.cpu.arithmetic:_convert", "{sign_of(x.format)}itofp", "sitofp"),
    ),
    PlantedFault(
        "llvm-masked-load-forgets-other",
        "emit",
        Kind.VECTOR_TAIL,
        Edit("backends.cpu.memory:load", " if other is None else other", ""),
    ),
    PlantedFault(
        "ptx-wrap-skipped",
        "emit",
        Kind.NARROW_WRAP,
        Edit("backends.ptx.scalars:_wrapping", "wrap(out, format, _typed", "(_typed"),
        device="emu",
    ),
    PlantedFault(
        "ptx-always-ftz",
        "emit",
        Kind.FLUSH,
        Edit("backends.ptx.scalars:_rounded", 'op.attrs["flush"]', '(format.name == "f32")'),
        device="emu",
    ),
    PlantedFault(
        "ptx-extreme-ignores-nan",
        "emit",
        Kind.NAN_LOST,
        Edit("backends.ptx.scalars:_extreme", ' + ".NaN" * keeps_nan', ""),
        device="emu",
    ),
    PlantedFault(
        "ptx-conversion-ignores-mode",
        "emit",
        Kind.TIE_OR_MODE,
        Edit("backends.ptx.conversions:_convert_lane", "{MODES[op.attrs['rounding']]}", "rn"),
        device="emu",
    ),
    PlantedFault(
        "ptx-nan-to-top-bit",
        "emit",
        Kind.FLOAT_TO_INTEGER,
        Edit("backends.ptx.conversions:_truncate", "format is not f64 and to.bits < 64", "True"),
        device="emu",
    ),
    PlantedFault(
        "ptx-shift-amount-truncated",
        "emit",
        Kind.DIVISION_AND_SHIFT,
        Edit("backends.ptx.scalars:_shift", 'out.compute("b64", "min.u64", amount, 64)', "amount"),
        device="emu",
    ),
    PlantedFault(
        "ptx-carries-moved-in-turn",
        "emit",
        Kind.LOOP_SWAP,
        Edit("backends.ptx.control:_Carried.assign", "source in targets", "False"),
        device="emu",
    ),
    PlantedFault(
        "ptx-assumes-lockstep",
        "emit",
        Kind.BARRIER,
        Edit(
            "backends.ptx.control:write_region",
            "in region.ops:",
            'in (op for op in region.ops if op.name != "warp_barrier"):',
        ),
        device="emu",
    ),
)
