"""Edits to graphs and kernels alike. Values keep their identity, and nothing is verified here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from accy.ir import OPS, Array, Constant, Function, Op, Region, Type, Var
from accy.ir.nodes import Attrs

# Not pure, yet of no effect when nothing uses their results.
_HARMLESS = frozenset(
    {"if", "for", "load", "active_mask", "shared", "dynamic_shared", "scratch", "global"}
)


class Replacement(NamedTuple):
    """The `ops` that replace an op, and (old, new) pairs of values to substitute after it."""

    ops: Sequence[Op] = ()
    aliases: Sequence[tuple[Var, Var]] = ()


def edit(region: Region, replacements: Mapping[Op, Replacement]) -> Region:
    """`region` with ops replaced, at any depth. The ops of a replacement are edited too."""
    aliases: dict[Var, Var] = {}

    def resolve(var: Var) -> Var:
        return resolve(aliases[var]) if var in aliases else var

    def copy(op: Op) -> list[Op]:
        if op not in replacements:
            operands = tuple(map(resolve, op.operands))
            return [replace(op, operands=operands, regions=tuple(map(rebuild, op.regions)))]
        aliases.update((old, resolve(new)) for old, new in replacements[op].aliases)
        return [new for each in replacements[op].ops for new in copy(each)]

    def rebuild(inner: Region) -> Region:
        ops = tuple(new for op in inner.ops for new in copy(op))
        return Region(inner.params, ops, tuple(map(resolve, inner.yields)))

    return rebuild(region)


def map_ops(region: Region, change: Callable[[Op], Sequence[Op]]) -> Region:
    """`region` with each op, once its own regions are done, replaced by what `change` gives."""
    ops = (
        replace(op, regions=tuple(map_ops(inner, change) for inner in op.regions))
        for op in region.ops
    )
    return replace(region, ops=tuple(new for op in ops for new in change(op)))


def make(name: str, results: Sequence[Var], /, *operands: Var, **attrs: Any) -> Op:
    return Op(name, operands, tuple(results), Attrs({**OPS[name].defaults, **attrs}))


def with_attrs(op: Op, **attrs: Any) -> Op:
    return replace(op, attrs=Attrs({**op.attrs, **attrs}))


def constant(var: Var, value: Array | int) -> Op:
    """An op that defines `var`."""
    type = Type(var.format, var.shape)
    held = Constant.full(type, value) if isinstance(value, int) else Constant.of(value)
    return make("constant", [var], value=held)


def used_in(region: Region) -> set[Var]:
    used = set(region.yields)
    for op in region.walk():
        used.update(op.operands, *(inner.yields for inner in op.regions))
    return used


def is_statement(op: Op) -> bool:
    """Whether a kernel's op does something besides giving its results."""
    return not (OPS[op.name].pure or op.name in _HARMLESS)


def prune(body: Region, before: Function) -> Region:
    """`body` without dead code. A load that was dead `before` stays: it may be the very fault."""
    loaded = {op.result for op in before.body.walk() if op.name == "load"}
    needed = loaded - used_in(before.body)

    def is_live(op: Op) -> bool:
        has_effect = before.dialect == "kernel" and is_statement(op)
        inside = (each for region in op.regions for each in region.ops)
        return has_effect or not needed.isdisjoint(op.results) or any(map(is_live, inside))

    def live(region: Region) -> Region:
        needed.update(region.yields)
        kept = []
        for op in filter(is_live, reversed(region.ops)):
            needed.update(op.operands)
            kept.append(replace(op, regions=tuple(map(live, op.regions))))
        return replace(region, ops=tuple(reversed(kept)))

    return live(body)
