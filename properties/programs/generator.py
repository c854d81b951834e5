"""The state of a program that is being generated: its builder and the tensors in scope."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import accy
from accy.ir import COMBINERS, SCALAR_OPS, Format, Freedoms, Shape, Type, Var
from accy.ir.graph_ops import Combiner
from accy.tensor.positional import Node
from properties import values
from properties.choices import Chooser

_MOST_RANK = 5
_MOST_DEPTH = 2
_MOST_CONSTANT_ELEMENTS = 256


@dataclass(frozen=True)
class Step:
    """Adds ops to one of the program's tensors, or gives None if they do not apply to it."""

    grow: Callable[[ProgramGenerator, Node], Node | None]
    weight: float
    nests: bool = False


@dataclass(frozen=True)
class Recipe:
    """What a program is made from. `seed` decides the rest."""

    formats: tuple[Format, ...]
    extents: tuple[int, ...]
    most_elements: int
    steps: tuple[Step, ...]
    math: Freedoms
    seed: int


class ProgramGenerator(Chooser):
    """Adds random steps to a program."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.seed)
        self.recipe = recipe
        self.builder = accy.Builder(f"program_{recipe.seed:016x}")
        self.tensors: list[Node] = []
        self._used: set[Var] = set()
        self._depth = 0
        self.most_elements = recipe.most_elements

    def steps(self, count: int) -> None:
        allowed = [s for s in self.recipe.steps if not s.nests or self._depth < _MOST_DEPTH]
        weights = [step.weight for step in allowed]
        while count:
            source = self.recent(self.tensors)
            made = self.weighted(allowed, weights).grow(self, source)
            if made is not None and made.var is not source.var:
                self._used.add(source.var)
                self.tensors.append(made)
                count -= 1

    def step(self, steps: Sequence[Step], x: Node) -> Node:
        """The result of one of `steps` on `x`."""
        made = None
        while made is None or made.var is x.var:
            made = self.weighted(steps, [step.weight for step in steps]).grow(self, x)
        self._use(x)
        self.tensors.append(made)
        return made

    def keep(self, x: Node) -> Node:
        """Offer a tensor from the middle of a step to later steps, and as an output."""
        self.tensors.append(self._use(x))
        return x

    def unused(self) -> list[Node]:
        return [x for x in self.tensors if x.var not in self._used]

    @contextmanager
    def body(self, params: Sequence[Node]) -> Iterator[None]:
        """The inside of a loop or branch. It sees `params`, and the tensors around it."""
        outer, self.tensors = self.tensors, [*self.tensors, *params]
        self._depth += 1
        yield
        self._depth -= 1
        self.tensors = outer

    @contextmanager
    def only(self, x: Node) -> Iterator[None]:
        """Steps in here see no other tensor. Those that they add stay."""
        others, self.tensors = self.tensors, [self._use(x)]
        yield
        others += self.tensors
        self.tensors = others

    def fits(self, shape: Shape) -> bool:
        """Whether `shape` is small enough, even with its empty axes reduced away."""
        size = math.prod(max(extent, 1) for extent in shape)
        return len(shape) <= _MOST_RANK and size <= self.most_elements

    def format(self) -> Format:
        return self.pick(self.recipe.formats)

    def combiner(self, format: Format) -> Combiner:
        choices: list[Combiner] = [*COMBINERS, "add", "add", "add", "add", "maximum"]
        return self.pick([op for op in choices if format in SCALAR_OPS[op].formats])

    def extent(self) -> int:
        return self.pick(self.recipe.extents) if self.chance(0.8) else self.between(1, 4)

    def shape(self, rank: int) -> Shape:
        shape = [self.extent() for _ in range(rank)]
        while not self.fits(tuple(shape)):
            shape[self.between(0, rank - 1)] = self.between(1, 4)
        return tuple(shape)

    def axes(self, rank: int, count: int) -> tuple[int, ...]:
        """Distinct axes, in any order."""
        return tuple(self.shuffled(range(rank))[:count])

    def partner(self, x: Node) -> Node:
        """Another operand. It is seldom `x` itself, since `x - x` hides all that came before."""
        return self.tensor(x.type, but=x if self.chance(0.75) else None)

    def tensor(self, type: Type, but: Node | None = None) -> Node:
        """A tensor of `type`: one that exists, a view of one, or a new one."""
        known = [x for x in self.tensors if but is None or x.var is not but.var]
        alike = [x for x in known if x.type == type]
        if alike and self.chance(0.55):
            return self._use(self.pick(alike))
        views = [(x, at) for x in known if (at := self._placed(x, type)) is not None]
        if views and self.chance(0.5):
            x, places = self.pick(views)
            return self.spread(self._use(x).astype(type.format), type.shape, places)
        if type.rank and self.chance(0.3):
            axes = self.axes(type.rank, self.between(0, type.rank))
            part = self.source(Type(type.format, tuple(type.shape[axis] for axis in axes)))
            return self.spread(part, type.shape, axes)
        return self.source(type)

    def spread(self, x: Node, shape: Shape, axes: Sequence[int]) -> Node:
        """`x` broadcast to `shape`, with its axes at `axes`."""
        order = sorted(range(x.rank), key=axes.__getitem__)
        return self.builder.broadcast_in_dim(self.builder.transpose(x, order), shape, sorted(axes))

    def source(self, type: Type) -> Node:
        """A new input or constant. A body can have only constants."""
        if not self._depth and self.chance(0.8):
            return self.builder.input(type.format, type.shape)
        if type.size <= _MOST_CONSTANT_ELEMENTS and self.chance(0.7):
            recipe = self.pick((values.ordinary, values.small_integers))
            return self.builder.constant(self.array(recipe, type))
        if type.rank and self.chance(0.5):
            counting = self.builder.iota(accy.i32, type.shape, self.between(0, type.rank - 1))
            return (counting if self.chance(0.3) else counting & 3).astype(type.format)
        return self.builder.full(type.format, self.between(0, 1), type.shape)

    def _placed(self, x: Node, type: Type) -> list[int] | None:
        """Axes of `type` that those of `x` can become, if there are any."""
        free, axes = self.shuffled(range(type.rank)), []
        for extent in x.shape:
            axis = next((axis for axis in free if type.shape[axis] == extent), None)
            if axis is None:
                return None
            free.remove(axis)
            axes.append(axis)
        return axes

    def _use(self, x: Node) -> Node:
        self._used.add(x.var)
        return x
