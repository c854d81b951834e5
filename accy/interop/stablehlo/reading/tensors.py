"""Rules that decode an op's attributes and regions, and pass them to a shared lowering."""

from collections.abc import Sequence
from dataclasses import replace

from accy.interop.lowerings import indexing, pooling, sorting
from accy.interop.lowerings.convolution import convolve
from accy.interop.lowerings.elementwise import convert, in_total_order
from accy.interop.lowerings.matmul import contract
from accy.interop.lowerings.reductions import ScalarFunction
from accy.interop.stablehlo.syntax import Body, Site, unsupported
from accy.ir import Format, Type, f32, other_axes
from accy.tensor import positional
from accy.tensor.convolution import Layouts
from accy.tensor.indexing import positions_along
from accy.tensor.positional import Ints, Node, cut, extents, full, reshape, transpose
from accy.tensor.windows import Window
from accy.tracing.elementwise import tf32_round


def reducer(body: Body, types: Sequence[Type]) -> ScalarFunction:
    """A reduction's region, in the results' formats. Those may be wider than the inputs'."""
    return ScalarFunction.of(body, [type.format for type in types] * 2)


def promoted(xs: Sequence[Node], types: Sequence[Type]) -> list[Node]:
    return [convert(x, type.format) for x, type in zip(xs, types, strict=True)]


def reduction(site: Site, xs: Sequence[Node]) -> tuple[ScalarFunction, list[Node], list[Node]]:
    """The region, the inputs and the inits of `reduce` or `reduce_window`."""
    both, count = promoted(xs, [*site.types] * 2), len(site.types)
    body = replace(reducer(site.bodies[0], site.types), widens=site.widens)
    return body, both[:count], both[count:]


def dot_general(site: Site, a: Node, b: Node) -> Node:
    contracting = site["lhs_contracting_dimensions"], site["rhs_contracting_dimensions"]
    batch = site["lhs_batching_dimensions"], site["rhs_batching_dimensions"]
    accumulate = site.attrs.get("accumulation_type")
    if accumulate:
        if site["num_primitive_operations"] != 1 or not isinstance(accumulate, Format):
            raise unsupported("this algorithm is not supported")
        a, b = _rounded(a, site["lhs_precision_type"]), _rounded(b, site["rhs_precision_type"])
    return contract(a, b, contracting, batch, site.type.format, accumulate)


def _rounded(x: Node, precision: Format | str) -> Node:
    if isinstance(precision, Format):
        return x.astype(precision)
    if precision != "tf32":
        raise unsupported(f"an algorithm in {precision} is not supported")
    return tf32_round(x.astype(f32))


def dot(site: Site, a: Node, b: Node) -> Node:
    return contract(a, b, ([a.rank - 1], [0]), ((), ()), site.type.format)


def sort(site: Site, *xs: Node) -> list[Node]:
    comparator = ScalarFunction.of(site.bodies[0], [x.format for x in xs for _ in range(2)])

    def precedes(a: list[Node], b: list[Node]) -> Node:
        return comparator([x for pair in zip(a, b, strict=True) for x in pair])[0]

    return sorting.sort(xs, site.attrs.get("dimension", -1) % xs[0].rank, precedes)[:-1]


def top_k(site: Site, x: Node) -> list[Node]:
    return promoted(sorting.top_k(x, in_total_order(x), site["k"]), site.types)


def _starts(
    vectors: Node, vector_axis: int, index_map: Ints, batching: tuple[Ints, Ints]
) -> tuple[tuple[int, ...], dict[int, Node]]:
    """The shape of the grid of slices, and their starts along each indexed axis."""
    if vector_axis == vectors.rank:
        vectors = reshape(vectors, (*vectors.shape, 1))
    vectors = positional.move_axis(vectors, vector_axis, 0)
    shape = vectors.shape[1:]
    starts = {
        axis: reshape(cut(vectors, {0: slice(at, at + 1)}), shape)
        for at, axis in enumerate(index_map)
    }
    for axis, own in zip(*batching, strict=True):
        starts[axis] = positions_along(shape, own - 1 if own > vector_axis else own)
    return shape, starts


def gather(site: Site, x: Node, vectors: Node) -> Node:
    if 0 in (x.type.size, site.type.size):
        return full(x.format, 0, site.type.shape)
    batching = site["operand_batching_dims"], site["start_indices_batching_dims"]
    shape, starts = _starts(vectors, site["index_vector_dim"], site["start_index_map"], batching)
    kept = other_axes(x.rank, [*site["collapsed_slice_dims"], *batching[0]])
    sizes = {axis: site["slice_sizes"][axis] for axis in kept}
    return indexing.gather_slices(x, indexing.Slices(shape, starts, sizes, site["offset_dims"]))


def scatter(site: Site, *operands: Node) -> list[Node]:
    count = len(site.types)
    xs, vectors = promoted(operands[:count], site.types), operands[count]
    updates = promoted(operands[count + 1 :], site.types)
    if 0 in (xs[0].type.size, updates[0].type.size):
        return xs
    batching = site["input_batching_dims"], site["scatter_indices_batching_dims"]
    index_map, window = site["scattered_dims_to_operand_dims"], site["update_window_dims"]
    shape, starts = _starts(vectors, site["index_vector_dim"], index_map, batching)
    kept = other_axes(xs[0].rank, [*site["inserted_window_dims"], *batching[0]])
    sizes = dict(zip(kept, extents(updates[0], window), strict=True))
    slices = indexing.Slices(shape, starts, sizes, window)
    return indexing.scatter_slices(reducer(site.bodies[0], site.types), xs, slices, updates)


def _windows(site: Site, sizes: Ints, dilations: str = "", spreads: str = "") -> list[Window]:
    steps = [
        site.attrs.get(key) or [1] * len(sizes) for key in ("window_strides", dilations, spreads)
    ]
    padding = site["padding"].array.tolist() if "padding" in site.attrs else [(0, 0)] * len(sizes)
    return [Window(*row, *pair) for *row, pair in zip(sizes, *steps, padding, strict=True)]


def reduce_window(site: Site, *operands: Node) -> list[Node]:
    windows = _windows(site, site["window_dimensions"], "window_dilations", "base_dilations")
    return pooling.reduce_window(*reduction(site, operands), windows)


def select_and_scatter(site: Site, x: Node, source: Node, init: Node) -> Node:
    prefers = ScalarFunction.of(site.bodies[0], [x.format] * 2)
    windows = _windows(site, site.attrs.get("window_dimensions", []))
    init, source = promoted([init, source], [site.type] * 2)
    body = reducer(site.bodies[1], site.types)
    return pooling.select_and_scatter(prefers, body, x, source, init, windows)


def convolution(site: Site, x: Node, kernel: Node) -> Node:
    def layout(of: str) -> list[int]:
        spatial = site[f"{of}_spatial_dimensions"]
        return [site[f"{of}_batch_dimension"], *spatial, site[f"{of}_feature_dimension"]]

    x = transpose(x, layout("input"))
    features = site["kernel_input_feature_dimension"], site["kernel_output_feature_dimension"]
    layouts = Layouts(
        layout("input"), [*site["kernel_spatial_dimensions"], *features], layout("output")
    )
    kernel = transpose(kernel, layouts.kernel)
    flipped = [axis for axis, flag in enumerate(site.attrs.get("window_reversal", [])) if flag]
    windows = _windows(site, kernel.shape[:-2], "rhs_dilation", "lhs_dilation")
    groups = site["feature_group_count"], site["batch_group_count"]
    kernel = positional.reverse(kernel, flipped)
    return convolve(x, kernel, windows, site.type.format, layouts, *groups)
