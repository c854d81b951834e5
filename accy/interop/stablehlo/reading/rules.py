"""The table of the ops that can be imported. A rule takes the op's site, then its operands."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from accy.interop.lowerings import elementwise, reductions
from accy.interop.lowerings.reductions import ScalarFunction
from accy.interop.stablehlo.reading import control, scalars, tensors
from accy.interop.stablehlo.syntax import FORMULA, Rule, Site, unsupported
from accy.ir import Constant, i32, other_axes
from accy.tensor import positional, windows
from accy.tensor.indexing import dynamic_slice
from accy.tensor.positional import Node, broadcast, broadcast_in_dim, emit, expand, full
from accy.tensor.reductions import mean
from accy.tracing.elementwise import maximum, minimum, sqrt
from accy.tracing.value import apply

_SAME_NAME = "abs and atan2 ceil floor log maximum minimum not or rsqrt sqrt tan tanh xor"
OUR_OPS = {
    **{name: name for name in _SAME_NAME.split()},
    "cosine": "cos",
    "count_leading_zeros": "clz",
    "divide": "div",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "negate": "neg",
    "popcnt": "popcount",
    "remainder": "rem",
    "round_nearest_afz": "round",
    "round_nearest_even": "round_even",
    "select": "select",
    "shift_left": "shl",
    "shift_right_logical": "ushr",
    "sine": "sin",
    "subtract": "sub",
}
_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{f"stablehlo.{name}": partial(apply, ours) for name, ours in OUR_OPS.items()},
    "stablehlo.add": elementwise.add,
    "stablehlo.cbrt": scalars.cbrt,
    "stablehlo.clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "stablehlo.imag": lambda x: x.full(0),
    "stablehlo.is_finite": elementwise.is_finite,
    "stablehlo.logistic": scalars.logistic,
    "stablehlo.multiply": elementwise.multiply,
    "stablehlo.power": elementwise.power,
    "stablehlo.real": lambda x: x,
    "stablehlo.shift_right_arithmetic": scalars.shift_right_arithmetic,
    "stablehlo.sign": scalars.sign,
    "chlo.erf": partial(apply, "erf"),
    "chlo.mulhi": scalars.high_product,
    "chlo.tan": partial(apply, "tan"),
}


def _without_site(function: Callable[..., Node]) -> Rule:
    return lambda site, *operands: function(*operands)


def _unchanged(site: Site, *operands: Any) -> Sequence[Any]:
    return operands


def _constant(site: Site) -> Node:
    if not isinstance(site["value"], Constant):
        raise unsupported("only dense<...> values are supported, not resources or sparse ones")
    return emit("constant", value=site["value"])


def _broadcast_in_dim(site: Site, x: Node, shape: Node | None = None) -> Node:
    return broadcast_in_dim(x, site.type.shape, site["broadcast_dimensions"])


def _iota(site: Site, shape: Node | None = None) -> Node:
    return positional.iota(site.type.format, site.type.shape, site["iota_dimension"])


def _reshape(site: Site, x: Node, shape: Node | None = None) -> Node:
    return positional.reshape(x, site.type.shape)


def _batch_norm(site: Site, x: Node, *per_feature: Node) -> Node:
    axis = site["feature_index"]
    scale, offset, center, variance = (expand(each, x.shape, [axis]) for each in per_feature)
    return scale * ((x - center) / sqrt(variance + float(site["epsilon"]))) + offset


def _batch_norm_training(site: Site, x: Node, scale: Node, offset: Node) -> list[Node]:
    axis = site["feature_index"]
    center = mean(x, other_axes(x.rank, [axis]))
    variance = mean((x - expand(center, x.shape, [axis])) ** 2, other_axes(x.rank, [axis]))
    return [_batch_norm(site, x, scale, offset, center, variance), center, variance]


_STABLEHLO: dict[str, Rule] = {
    "batch_norm_inference": _batch_norm,
    "batch_norm_training": _batch_norm_training,
    "bitcast_convert": lambda site, x: elementwise.bitcast(x, site.type),
    "broadcast": lambda site, x: broadcast(x, site.type.shape),
    "broadcast_in_dim": _broadcast_in_dim,
    "case": control.case,
    "compare": lambda site, a, b: scalars.compare(
        a, b, site["comparison_direction"], site.attrs.get("compare_type")
    ),
    "concatenate": lambda site, *parts: positional.concatenate(parts, site["dimension"]),
    "constant": _constant,
    "convert": lambda site, x: elementwise.convert(x, site.type.format),
    "convolution": tensors.convolution,
    "custom_call @Sharding": _unchanged,
    "dot": tensors.dot,
    "dot_general": tensors.dot_general,
    "dynamic_broadcast_in_dim": _broadcast_in_dim,
    "dynamic_iota": _iota,
    "dynamic_reshape": _reshape,
    "dynamic_slice": lambda site, x, *starts: dynamic_slice(x, starts, site.type.shape),
    "dynamic_update_slice": control.dynamic_update_slice,
    "gather": tensors.gather,
    "get_dimension_size": lambda site, x: full(i32, x.shape[site["dimension"]]),
    "get_tuple_element": lambda site, values: [values[site["index"]]],
    "if": control.if_,
    "iota": _iota,
    "map": lambda site, *xs: ScalarFunction.of(site.bodies[0], [x.format for x in xs])(xs),
    "optimization_barrier": _unchanged,
    "pad": lambda site, x, fill: windows.pad(
        x, fill, site["edge_padding_low"], site["edge_padding_high"], site["interior_padding"]
    ),
    "reduce": lambda site, *xs: reductions.reduce(*tensors.reduction(site, xs), site["dimensions"]),
    "reduce_precision": lambda site, x: scalars.reduce_precision(
        x, site["exponent_bits"], site["mantissa_bits"]
    ),
    "reduce_window": tensors.reduce_window,
    "reshape": _reshape,
    "reverse": lambda site, x: positional.reverse(x, site["dimensions"]),
    "scatter": tensors.scatter,
    "select_and_scatter": tensors.select_and_scatter,
    "slice": lambda site, x: positional.strided_slice(
        x, site["start_indices"], site["limit_indices"], site["strides"]
    ),
    "sort": tensors.sort,
    "transpose": lambda site, x: positional.transpose(x, site["permutation"]),
    "tuple": lambda site, *values: [values],
    "while": control.while_,
}

RULES: dict[str, Rule] = {
    **{name: _without_site(function) for name, function in _ELEMENTWISE.items()},
    **{f"stablehlo.{name}": rule for name, rule in _STABLEHLO.items()},
    FORMULA: lambda site, *operands: site.bodies[0](operands),
    "chlo.constant": _constant,
    "chlo.top_k": tensors.top_k,
    "sdy.sharding_constraint": _unchanged,
}
