"""Convolution and pooling, with their axes in any order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import accy
from accy.ir import Format, bf16, f16, f32, f64, i32
from accy.tensor.named import Tensor, named, plain
from accy.tensor.positional import Node
from properties.programs.generator import ProgramGenerator

# Where the axes of an image and of a kernel lie, in PyTorch and in JAX.
_LAYOUTS = (
    (("batch", "group", "in", "row", "col"), ("group", "out", "in", "row", "col")),
    (("batch", "row", "col", "group", "in"), ("row", "col", "in", "group", "out")),
)


def _input(
    gen: ProgramGenerator, format: Format, order: Sequence[str], extents: Mapping[str, int]
) -> Tensor:
    """Its axes are usually in `order`."""
    names = gen.shuffled([*extents]) if gen.chance(0.15) else sorted(extents, key=order.index)
    return named(gen.builder.input(format, [extents[name] for name in names]), names)


def _options(gen: ProgramGenerator) -> dict[str, Any]:
    return {
        "stride": {"row": gen.pick((1, 1, 2)), "col": gen.pick((1, 1, 2, 3))},
        "dilation": {gen.pick(("row", "col")): gen.pick((1, 1, 2))},
        "padding": gen.pick((0, 1, 1, (2, 0), "same")),
    }


def _finish(gen: ProgramGenerator, results: Sequence[Tensor]) -> Node:
    *others, last = map(plain, results)
    gen.tensors += others
    gen.most_elements = max(gen.most_elements, last.type.size)
    return last


def convolutions(gen: ProgramGenerator) -> Node:
    """One in each layout, with rows and filters that end inside a vector."""
    format, results = gen.pick((f32, f32, f32, f16, bf16, f64, i32)), []
    for image, kernel in gen.shuffled(_LAYOUTS):
        shared = {"in": gen.pick((1, 2, 4))} | ({"group": 2} if gen.chance(0.25) else {})
        pixels = {"batch": gen.between(1, 2), "row": 5, "col": gen.pick((5, 7, 9))}
        taps = {"out": gen.pick((2, 5, 17)), "row": gen.between(2, 3), "col": gen.between(2, 3)}
        x, w = (
            _input(gen, format, image, shared | pixels),
            _input(gen, format, kernel, shared | taps),
        )
        with x.trace:
            results.append(accy.conv(x, w, "row", "col", over="in", **_options(gen)))
    return _finish(gen, results)


def small_windows(gen: ProgramGenerator) -> Node:
    """A depthwise convolution and a pool."""
    format, (image, kernel) = gen.pick((f32, f32, f32, f16, f64)), gen.pick(_LAYOUTS)
    channels, taps = {"in": gen.pick((2, 5, 9))}, {"row": 3, "col": gen.pick((2, 3, 4))}
    x = _input(gen, format, image, {"batch": 1, "row": 6, "col": gen.pick((7, 9, 19))} | channels)
    w, pool = _input(gen, format, kernel, channels | taps), gen.pick((accy.max_pool, accy.avg_pool))
    with x.trace:
        results = [accy.conv(x, w, *taps, **_options(gen)), pool(x, taps, **_options(gen))]
    return _finish(gen, gen.shuffled(results))


def kernel_gradient(gen: ProgramGenerator) -> Node:
    """Sums over a batch's pixels, plain and depthwise, with enough terms to go in pieces."""
    image, _ = gen.pick(_LAYOUTS)
    batch, side = gen.pick(((32, 16), (30, 17), (16, 23)))
    x = _input(gen, f32, image, {"batch": batch, "row": side + 1, "col": side + 1})
    dy = _input(gen, f32, image, {"batch": batch, "in": 2, "row": side, "col": side})
    channels = {"batch": 3, "in": 3}
    wide, by = (_input(gen, f32, image, channels | {"row": n, "col": n}) for n in (15, 14))
    with x.trace:
        pairs = gen.shuffled([(x, dy), (wide, by)])
        return _finish(gen, [accy.conv(*pair, "row", "col", over="batch") for pair in pairs])
