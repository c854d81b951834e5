"""Programs that come with a StableHLO module, as imported ones do.

The IR has no op for a convolution, a pool, a sort or negative padding. So each step here writes the
StableHLO op, and also builds what importing it would give. Another compiler gets the module, and
meets those ops as its users write them. No MLIR is needed to generate one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import accy
from accy.interop.lowerings import pooling, sorting
from accy.interop.lowerings.convolution import convolve
from accy.interop.lowerings.elementwise import in_total_order
from accy.interop.lowerings.reductions import ScalarFunction
from accy.ir import Format, Number, Program, Var, f32, f64, i8, i32, u8
from accy.ir.graph_ops import Combiner, identity
from accy.tensor import positional, windows
from accy.tensor.convolution import Layouts
from accy.tensor.positional import Node, inverse
from accy.tensor.windows import Window
from accy.tracing import apply, prune
from properties.choices import Chooser

_FORMATS = (f32, f32, f32, f32, f64, i32, i32, i8, u8)
_COMBINERS: tuple[Combiner, ...] = ("add", "add", "maximum", "maximum", "minimum")
_MOST_ELEMENTS = 600


def _type(format: Format, shape: Sequence[int] = ()) -> str:
    return f"tensor<{''.join(f'{n}x' for n in shape)}{str(format).replace('u', 'ui')}>"


def _types(xs: Iterable[Node]) -> str:
    return ", ".join(_type(x.format, x.shape) for x in xs)


def _array(numbers: Iterable[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>"


def _region(formats: Sequence[Format], op: str, result: str) -> str:
    """`op` is applied to the first two parameters."""
    params = ", ".join(f"%p{at}: {_type(format)}" for at, format in enumerate(formats))
    operands = f"({_type(formats[0])}, {_type(formats[0])})"
    return f"{{^bb0({params}): %r = {op} : {operands} -> {result} stablehlo.return %r : {result}}}"


def _combining(op: Combiner, format: Format) -> str:
    return _region([format] * 2, f"stablehlo.{op} %p0, %p1", _type(format))


def _padding(each: Sequence[Window]) -> str:
    pairs = [[window.low, window.high] for window in each]
    return f"dense<{pairs}> : tensor<{len(each)}x2xi64>"


class _Module(Chooser):
    """A program and its text. `op` is the combiner of its pools, which its pads often suit."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.builder = accy.Builder(f"module_{seed:016x}")
        self.op: Combiner = "add"
        self._names: dict[Var, str] = {}
        self._params: list[str] = []
        self._lines: list[str] = []

    def input(self, format: Format, shape: Sequence[int]) -> Node:
        x = self.builder.input(format, shape)
        self._names[x.var] = name = f"%x{len(self._params)}"
        self._params.append(f"{name}: {_types([x])}")
        return x

    def constant(self, format: Format, number: Number, shape: Sequence[int] = ()) -> Node:
        literal = f"0x{format.encode(number):0{format.bits // 4}X}" if format.is_float else number
        x = self.builder.full(format, number, shape)
        self.write("constant", [], [x], value=f"dense<{literal}> : {_types([x])}")
        return x

    def write(
        self,
        op: str,
        operands: Sequence[Node],
        results: Sequence[Node],
        *regions: str,
        **attrs: str,
    ) -> Node:
        """Add the op that computes `results`, and give the first."""
        used = ", ".join(self._names[x.var] for x in operands)
        names = [f"%v{len(self._lines)}_{at}" for at in range(len(results))]
        self._names.update(zip(positional.vars_of(results), names, strict=True))
        bodies = f" ({', '.join(regions)})" if regions else ""
        fields = ", ".join(f"{key} = {value}" for key, value in attrs.items())
        types = f"({_types(operands)}) -> ({_types(results)})"
        self._lines.append(
            f'  {", ".join(names)} = "stablehlo.{op}"({used}){bodies} {{{fields}}} : {types}'
        )
        return results[0]

    def finish(self, results: Sequence[Node]) -> Program:
        returned = ", ".join(self._names[x.var] for x in results)
        head = f"func.func @main({', '.join(self._params)}) -> ({_types(results)}) {{"
        text = "\n".join([head, *self._lines, f"  return {returned} : {_types(results)}", "}\n"])
        return prune(self.builder.finish(tuple(results))).with_original(text)

    def window(self, extent: int, margins: Sequence[int], *, is_plain: bool = False) -> Window:
        """One that fits at least once."""
        while True:
            dilation, spread = (1 if is_plain else self.pick((1, 1, 1, 1, 2)) for _ in range(2))
            size, stride = self.pick((1, 2, 2, 3, 3)), self.pick((1, 1, 2, 3))
            window = Window(size, stride, dilation, spread, self.pick(margins), self.pick(margins))
            if window.count(extent):
                return window

    def pool_windows(self, x: Node, *, is_plain: bool = False) -> list[Window]:
        along = self.shuffled(range(x.rank))[: self.between(2, 3)]
        return [
            self.window(extent, (0, 1, 1, 2), is_plain=is_plain) if axis in along else Window()
            for axis, extent in enumerate(x.shape)
        ]


def _pad(gen: _Module, x: Node) -> Node:
    low, high = ([gen.pick((0, 1, 2, -1, -1, -(n // 3))) * (n > 2) for n in x.shape] for _ in "lh")
    has_gaps = gen.chance(0.2)
    interior = [gen.pick((0, 1, 2)) * has_gaps for _ in x.shape]
    other = 5 if gen.op == "add" else 0
    fill = gen.constant(x.format, identity(gen.op, x.format) if gen.chance(0.85) else other)
    return gen.write(
        "pad",
        [x, fill],
        [windows.pad(x, fill, low, high, interior)],
        edge_padding_low=_array(low),
        edge_padding_high=_array(high),
        interior_padding=_array(interior),
    )


def _combiner(op: Combiner, format: Format) -> ScalarFunction:
    return ScalarFunction.of(lambda pair: [apply(op, *pair)], [format] * 2)


def _pool(gen: _Module, x: Node) -> Node:
    each, init = gen.pool_windows(x), gen.constant(x.format, identity(gen.op, x.format))
    return gen.write(
        "reduce_window",
        [x, init],
        pooling.reduce_window(_combiner(gen.op, x.format), [x], [init], each),
        _combining(gen.op, x.format),
        window_dimensions=_array(window.size for window in each),
        window_strides=_array(window.stride for window in each),
        window_dilations=_array(window.dilation for window in each),
        base_dilations=_array(window.spread for window in each),
        padding=_padding(each),
    )


def _pool_gradient(gen: _Module, x: Node) -> Node:
    """Of integers, since which element a window selects depends on the order if one is a NaN."""
    if x.format.is_float:
        return _pool(gen, x)
    # StableHLO does not say what a window of nothing but padding selects.
    each = [
        replace(window, low=window.low % window.size, high=window.high % window.size)
        for window in gen.pool_windows(x, is_plain=True)
    ]
    if not all(map(Window.count, each, x.shape)):
        return x
    source = gen.input(x.format, list(map(Window.count, each, x.shape)))
    zero, add = gen.constant(x.format, 0), _combiner("add", x.format)
    return gen.write(
        "select_and_scatter",
        [x, source, zero],
        [pooling.select_and_scatter(lambda pair: [pair[0] >= pair[1]], add, x, source, zero, each)],
        _region([x.format] * 2, "stablehlo.compare GE, %p0, %p1", "tensor<i1>"),
        _combining("add", x.format),
        window_dimensions=_array(window.size for window in each),
        window_strides=_array(window.stride for window in each),
        padding=_padding(each),
    )


def _convolution(gen: _Module, x: Node) -> Node:
    """Its axes are usually in PyTorch's order or in JAX's."""
    last, space = x.rank - 1, list(range(x.rank - 2))
    usual = (0, *range(2, x.rank), 1), tuple(range(x.rank))
    image = gen.pick(usual) if gen.chance(0.8) else gen.shuffled(range(x.rank))
    kernel = gen.pick(((*range(2, x.rank), 1, 0), usual[1], gen.shuffled(range(x.rank))))
    layouts = Layouts(image, kernel, image if gen.chance(0.8) else gen.pick(usual))
    arranged = positional.transpose(x, image)
    each = [gen.window(n, (0, 0, 0, 1, 1, 2, -1)) for n in arranged.shape[1:last]]
    features = arranged.shape[last]
    groups = gen.pick([1, *(n for n in range(1, 5) if features % n == 0)])
    sizes = *(window.size for window in each), features // groups, groups * gen.pick((1, 2, 3, 5))
    w = gen.input(x.format, [sizes[at] for at in inverse(kernel)])

    def labels(names: Sequence[object], layout: Sequence[int]) -> str:
        return f"[{', '.join(str(names[at]) for at in inverse(layout))}]"

    of_image, of_kernel = ["b", *space, "f"], [*space, "i", "o"]
    numbers = labels(of_image, image), labels(of_kernel, kernel), labels(of_image, layouts.result)
    return gen.write(
        "convolution",
        [x, w],
        [convolve(arranged, positional.transpose(w, kernel), each, x.format, layouts, groups)],
        dimension_numbers="#stablehlo.conv<{}x{}->{}>".format(*numbers),
        window_strides=_array(window.stride for window in each),
        rhs_dilation=_array(window.dilation for window in each),
        lhs_dilation=_array(window.spread for window in each),
        padding=_padding(each),
        feature_group_count=f"{groups} : i64",
        batch_group_count="1 : i64",
    )


def _sort(gen: _Module, x: Node) -> Node:
    """The keys, or other values in the keys' order. It is stable, so equal keys decide too."""
    axis, direction = gen.between(0, x.rank - 1), gen.pick(("LT", "GT"))
    xs = [x, gen.input(x.format, x.shape)][: gen.between(1, 2)]

    def precedes(a: list[Node], b: list[Node]) -> Node:
        keys = (in_total_order(each[0]) for each in (a, b))
        result: Node = apply(direction.lower(), *keys)
        return result

    results = sorting.sort(xs, axis, precedes)[:-1]
    compare = f"stablehlo.compare {direction}, %p0, %p1{', TOTALORDER' * x.format.is_float}"
    region = _region([x.format] * 2 * len(xs), compare, "tensor<i1>")
    gen.write("sort", xs, results, region, dimension=f"{axis} : i64", is_stable="true")
    return results[-1]


def _with_constant(gen: _Module, x: Node) -> Node:
    name, op = gen.pick((("add", "add"), ("multiply", "mul"), ("maximum", "maximum")))
    constant = gen.constant(x.format, gen.pick((2, 3)), x.shape)
    return gen.write(name, [x, constant], [apply(op, x, constant)])


_Step = Callable[[_Module, Node], Node]
# A compiler folds these into the op that follows.
_PRODUCERS: tuple[_Step, ...] = (_pad, _pad, _pad, _with_constant)
_LAYERS: tuple[_Step, ...] = (*[_pool] * 4, *[_convolution] * 3, _pool_gradient, _sort, _sort)


def module(seed: int) -> Program:
    """Two chains of one or two layers, and a pool of a padded matrix."""
    gen, results = _Module(seed), []
    for _ in range(2):
        space = [gen.pick((3, 4, 5, 7, 8, 9)) for _ in range(gen.between(1, 2))]
        shape = gen.between(1, 2), *gen.shuffled([*space, gen.between(1, 4)])
        x, gen.op = gen.input(gen.pick(_FORMATS), shape), gen.pick(_COMBINERS)
        with x.trace:
            for _ in range(gen.pick((1, 1, 2))):
                if x.type.size <= _MOST_ELEMENTS:
                    x = gen.pick(_PRODUCERS)(gen, x) if gen.chance(0.7) else x
                    x = gen.pick(_LAYERS)(gen, x)
        results.append(x)
    x, gen.op = gen.input(gen.pick(_FORMATS), [gen.between(3, 9), 5]), gen.pick(_COMBINERS)
    with x.trace:
        results.append(_pool(gen, _pad(gen, x)))
    return gen.finish(results)
