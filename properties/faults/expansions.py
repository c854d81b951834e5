"""Faults in the expansions of the ops that a target lacks."""

from __future__ import annotations

from properties.faults.planting import Edit, Kind, PlantedFault

FAULTS = (
    PlantedFault(
        "round-adds-a-half",
        "expand",
        Kind.TIE_OR_MODE,
        Edit("expand.exact:round_half_away", "copysign(almost_half,", "copysign(0.5,"),
    ),
    PlantedFault(
        "narrowing-ties-away",
        "expand",
        Kind.TIE_OR_MODE,
        Edit("expand.conversions:_narrow", "((magnitude >> dropped) & 1)", "magnitude.full(1)"),
    ),
    PlantedFault(
        "narrowed-through-f32",
        "expand",
        Kind.DOUBLE_ROUNDING,
        Edit("expand.conversions:convert", "nearest_in(x, f32).to_odd()", "x.astype(f32)"),
    ),
    PlantedFault(
        "narrow-fma-through-f32",
        "expand",
        Kind.DOUBLE_ROUNDING,
        Edit("expand.narrow:compute", 'name == "fma"', "False"),
    ),
    PlantedFault(
        "narrow-subnormals-flushed",
        "expand",
        Kind.FLUSH,
        Edit("expand.conversions:_narrow", "_subnormal_code(x, to, rounding)", "0"),
    ),
    PlantedFault(
        "negation-subtracts-from-zero",
        "expand",
        Kind.SIGNED_ZERO,
        Edit("expand.exact:neg", "(bits(x) ^ sign_mask(x.format)).bitcast(x.format)", "0 - x"),
    ),
    PlantedFault(
        "remainder-by-one-division",
        "expand",
        Kind.DIVISION_AND_SHIFT,
        Edit(
            "expand.exact:rem",
            "k.while_loop(lambda rest: any_lane(rest >= divisor), shorten, start)",
            "select(start < divisor, start, ops.fma(-ops.trunc(start / divisor), divisor, start))",
        ),
    ),
    PlantedFault(
        "huge-angles-subtracted",
        "expand",
        Kind.LARGE_ARGUMENTS,
        Edit(
            "expand.elementary.range_reduction:quarter_turns",
            "any_lane(is_huge)",
            "any_lane(is_huge.full(False))",
        ),
    ),
    PlantedFault(
        "odd-power-loses-sign",
        "expand",
        Kind.POW,
        Edit("expand.elementary.power:pow", "-size, size", "size, size"),
    ),
    PlantedFault(
        "root-of-minus-infinity",
        "expand",
        Kind.POW,
        Edit("expand.elementary.power:pow", " & (x > -math.inf)", ""),
    ),
)
