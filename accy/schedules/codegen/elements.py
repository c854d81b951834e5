"""Computing one element of a fused value, or a vector of them, from the group's inputs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from accy import kernel as k
from accy.ir import Constant, CpuTarget, Format, Op, Target, Type, Var, f32, i1, i32, i64
from accy.kernel import Buffer, Value
from accy.kernel.values import emit
from accy.schedules.codegen.loops import across_lanes
from accy.schedules.group import Group
from accy.schedules.indexing.access import VIEWS, Element, pad_steps
from accy.schedules.indexing.addressing import Addressing, Mask, adjacent, both, lane_pattern
from accy.schedules.indexing.index import Index, Lane, Point, ravel
from accy.tracing import Trace, inline
from accy.tracing.elementwise import select

_LEAST_GATHERED_STRIDE = 16


class Elements:
    """Adds the ops for an element to the kernel, reusing what is still in scope.

    A schedule computes reductions, matmuls and scans itself, and `give`s their elements.
    A value that is the same in every lane stays a scalar.
    """

    def __init__(
        self,
        trace: Trace,
        group: Group,
        target: Target,
        format: Format,
        inputs: Mapping[Var, Buffer],
    ) -> None:
        self.trace = trace
        self.group = group
        self.inputs = inputs
        self.address = Addressing(trace, target, format, lambda p: self.at(p.var, p.point))
        self.given: dict[Var, Callable[[Point], Value]] = {}
        self._is_cpu = isinstance(target, CpuTarget)
        self._masks_words = isinstance(target, CpuTarget) and target.masks_natively(f32)
        self._known: dict[Element, Value] = {}

    def give(self, var: Var, value: Value | Callable[[Point], Value]) -> None:
        """Use `value` for `var` from now on, and forget what was computed from its old value."""
        self.given[var] = (lambda point: value) if isinstance(value, Value) else value
        stale = {var}
        for op in self.group.graph.body.ops:
            if not stale.isdisjoint(op.operands):
                stale.update(op.results)
        self._known = {key: known for key, known in self._known.items() if key[0] not in stale}

    def at(self, var: Var, point: Point, mask: Mask = None) -> Value:
        """The element at `point`. Nothing is read out of bounds, nor where `mask` is off.

        What was read is remembered, so a mask must hold for the rest of its scope.
        """
        pending = [(var, point)]  # a stack, as a group may be deeper than Python's
        while pending:
            element = needed, at = pending[-1]
            if self._has(element):
                pending.pop()
            elif needed in self.given:
                self._known[element] = self.given[needed](at)
            elif needed in self.inputs:
                self._known[element] = self.read(needed, ravel(at, needed.shape), mask)
            elif (padded := self._load_padded(needed, at, mask)) is not None:
                self._known[element] = padded
            else:
                op = self.group.producers[needed]
                sources = self.group.sources(needed, at)
                if missing := [source for source in sources if not self._has(source)]:
                    pending += reversed(missing)
                    continue
                with self.trace.at(op.source):
                    results = self._compute(op, at, sources, mask)
                for result, value in zip(op.results, results, strict=True):
                    self._known[result, at] = value
        return self._known[var, point]

    def origin(self, var: Var, point: Point) -> tuple[Var, Index] | None:
        """The input and the offset that an element is merely copied from, if there is one."""
        while var not in self.inputs:
            op = self.group.producers[var]
            if op.name not in VIEWS:
                return None
            ((var, point),) = self.group.sources(var, point)
        return var, ravel(point, var.shape)

    def _has(self, element: Element) -> bool:
        return element in self._known and self.trace.in_scope(self._known[element].var)

    def read(self, var: Var, offset: Index, mask: Mask = None) -> Value:
        """An input's element, or zero where that is out of bounds or `mask` is off."""
        lane, start = offset.lane, adjacent(offset)
        if lane and start is None and self._is_cpu:
            first, places = lane_pattern(offset)
            is_close = (
                places
                and max(places) < (min(lane.extent, _LEAST_GATHERED_STRIDE) - 1) * lane.extent
            )
            if is_close and (mask is None or (mask.shape and places == sorted(places))):
                return self._read_permuted(var, first + Index.of(lane), places, mask)
        mask = mask if lane or mask is None or not mask.shape else None

        def load(in_bounds: Mask) -> Value:
            return self.address.load(self.inputs[var], offset, both(mask, in_bounds))

        def guarded() -> Value:
            return load(self.address.guard(offset, var.size))

        if lane and start is not None and self._is_cpu and self._seldom_leaves(var, start, lane):
            is_inside = self.address.inside(start, var.size - lane.extent + 1)
            assert is_inside is not None
            chosen: Value = k.cond(is_inside, lambda: load(None), guarded)
            return chosen
        return guarded()

    def _seldom_leaves(self, var: Var, start: Index, lane: Lane) -> bool:
        """Under a pad or a window, only the first and last few vectors reach outside a buffer."""
        last = var.size - lane.extent
        return last > 0 and (start.low < 0 or (start.high > last and bool(self.group.windows)))

    def _read_permuted(self, var: Var, run: Index, places: list[int], mask: Mask) -> Value:
        """Read lanes that lie close together as whole vectors and permute: a gather is far slower.

        A mask is on in the first lanes, and those have the first places.
        """
        width = len(places)

        def vector(start: int) -> Value:
            if mask is None:
                return self.read(var, run + start)
            needers = [bisect_left(places, start + at) for at in range(width)]
            is_needed = k.constant(i1, [needer < width for needer in needers])
            is_on = k.permute(mask, [min(needer, width - 1) for needer in needers]) & is_needed
            return self.read(var, run + start, is_on)

        value = k.permute(vector(0), [min(place, width - 1) for place in places])
        last = max(places) + 1 - width
        for start in (*range(width, last, width), last) if last > 0 else ():
            picks = [
                width + place - start if start <= place < start + width else own
                for own, place in enumerate(places)
            ]
            value = k.permute(value, picks, vector(start))
        return value

    def _compute(self, op: Op, point: Point, sources: list[Element], mask: Mask) -> list[Value]:
        values = [self._known[source] for source in sources]
        match op.name:
            case name if name in VIEWS or name == "gather":
                return values[-1:]
            case "constant":
                scalar = Constant(Type(op.result.format), op.attrs["value"].data)
                return [emit("constant", value=scalar)]
            case "iota":
                return [self.address.value(point[op.attrs["axis"]]).astype(op.result.format)]
            case "pad":
                return [self._pad(op, point, *values)]
            case "concatenate":
                return [self._concatenate(op, sources, values)]
            case "iterate":
                exists = map(self.address.inside, point, op.results[0].shape)
                return _iterate(self.trace, op, _one_shape(values), reduce(both, exists, mask))
            case _:
                return [emit(op.name, *_one_shape(values), **op.attrs)]

    def _load_padded(self, var: Var, point: Point, mask: Mask) -> Value | None:
        """Adjacent lanes of a padded input, by one load that the pad's own mask guards."""
        op = self.group.producers[var]
        if op.name != "pad" or var.format.bits < 32 or not self._masks_words:
            return None
        inner, fill = self.group.sources(var, point)
        origin = self.origin(*inner)
        if origin is None or (start := adjacent(origin[1])) is None or not (lane := origin[1].lane):
            return None
        with self.trace.at(op.source):
            if (is_kept := self._is_kept(op, point)) is None:
                return None
            load = partial(self.inputs[origin[0]].load, mask=both(mask, is_kept), lanes=lane.extent)
            return load(self.address.value(start), other=self.at(*fill))

    def _pad(self, op: Op, point: Point, x: Value, fill: Value) -> Value:
        is_kept = self._is_kept(op, point)
        padded: Value = x if is_kept is None else select(is_kept, x, fill)
        return padded

    def _is_kept(self, op: Op, point: Point) -> Mask:
        is_kept: Mask = None
        for (position, gap), extent in zip(pad_steps(op, point), op.operands[0].shape, strict=True):
            is_kept = both(is_kept, self.address.inside(position, extent))
            is_kept = both(is_kept, self.address.inside(gap, 1))
        return is_kept

    def _concatenate(self, op: Op, sources: Sequence[Element], values: Sequence[Value]) -> Value:
        axis: int = op.attrs["axis"]
        result = values[0]
        for (_, point), value in zip(sources[1:], values[1:], strict=True):
            result = select(self.address.value(point[axis]) >= 0, value, result)
        return result


def _one_shape(values: Sequence[Value]) -> list[Value]:
    shape = max(value.shape for value in values)
    return [value if value.shape == shape else k.splat(value, shape[0]) for value in values]


def _iterate(trace: Trace, op: Op, operands: list[Value], exists: Mask) -> list[Value]:
    """Steps all lanes until none is going. A lane that has stopped keeps its values.

    One whose element will be discarded never starts: what it holds might never end the loop.
    """
    count, shape = op.attrs["carries"], operands[0].shape
    most = op.attrs["max_steps"]

    def on_lanes(trace: Trace, inner: Op) -> Sequence[Var] | None:
        if inner.name != "constant":
            return None
        constant = Constant(Type(inner.result.format, shape), inner.attrs["value"].data)
        return trace.emit("constant", value=constant)

    def test(state: list[Value]) -> Value:
        steps, going = state[:2]
        goes_on: Value = (steps < most) & across_lanes("or", going)
        return goes_on

    def body(state: list[Value]) -> list[Value]:
        steps, going, *carries = state
        arguments = [value.var for value in (*carries, *operands[count:])]
        *news, go_on = (Value(trace, v) for v in inline(trace, op.regions[0], arguments, on_lanes))
        kept = [select(going, new, old) for new, old in zip(news, carries, strict=True)]
        return [steps + 1, going & go_on, *kept]

    first = k.constant(i32 if most <= i32.max else i64, 0)
    going = operands[0].full(True, i1)
    if exists is not None:
        going &= exists if shape else across_lanes("or", exists)
    state = k.while_loop(test, body, [first, going, *operands[:count]])
    return list(state[2:])
