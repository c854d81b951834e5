"""Faults in derivative and batching rules."""

from __future__ import annotations

from properties.faults.planting import Edit, Kind, PlantedFault

FAULTS = (
    PlantedFault(
        "tie-goes-to-both",
        "jvp",
        Kind.GRADIENT,
        Edit("tensor.transforms.derivatives:_chosen", "y.full(0.5)", "y.full(1)"),
    ),
    PlantedFault(
        "reduced-tie-unshared",
        "jvp",
        Kind.GRADIENT,
        Edit(
            "tensor.transforms.tangents:_among",
            "shares / maximum(ties, 1).astype(shares.format)",
            "shares",
        ),
    ),
    PlantedFault(
        "power-rule-keeps-exponent",
        "jvp",
        Kind.GRADIENT,
        Edit("tensor.transforms.derivatives:_pow_base", "exponent - 1", "exponent"),
    ),
    PlantedFault(
        "product-rule-one-sided",
        "jvp",
        Kind.GRADIENT,
        Edit("tensor.transforms.tangents:_dot", "in terms if", "in terms[: 2 - a.has_tangent] if"),
    ),
    PlantedFault(
        "gather-gradient-unclamped",
        "grad",
        Kind.GRADIENT,
        Edit("tensor.transforms.cotangents:_gather", "clamp(ids, shape[axis] - 1)", "ids"),
    ),
    PlantedFault(
        "gather-gradient-overwrites",
        "grad",
        Kind.SCATTER_DUPLICATES,
        Edit("tensor.transforms.cotangents:_gather", '"add"', '"replace"'),
    ),
    PlantedFault(
        "cumsum-gradient-forwards",
        "grad",
        Kind.GRADIENT,
        Edit("tensor.transforms.cotangents:_cumsum", '[use.op.attrs["axis"]]', "[]"),
    ),
    PlantedFault(
        "slice-gradient-unreversed",
        "grad",
        Kind.GRADIENT,
        Edit("tensor.transforms.cotangents:_slice", "pad(forwards,", "pad(ct,"),
    ),
    PlantedFault(
        "concatenate-gradient-from-start",
        "grad",
        Kind.GRADIENT,
        Edit("tensor.transforms.cotangents:_concatenate", "[: use.position]", "[:0]"),
    ),
    PlantedFault(
        "batch-axis-not-skipped",
        "vmap",
        Kind.OTHER,
        Edit("tensor.transforms.batching:_next_axis", "axis + 1", "axis"),
    ),
    PlantedFault(
        "batch-shares-first-table",
        "vmap",
        Kind.OTHER,
        Edit(
            "tensor.transforms.batching:_own_rows",
            "positions_along(spread[0].shape, 0)",
            "spread[0].full(0)",
        ),
    ),
    PlantedFault(
        "batched-branch-swapped",
        "vmap",
        Kind.OTHER,
        Edit("tensor.transforms.batching:_choose", "a, b) for", "b, a) for"),
    ),
)
