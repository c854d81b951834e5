"""What a graph pass changed, as pairs of small programs that must compute the same value.

A value of the graph before the pass corresponds to one after it if the pass says so, or if both
come from the same op on corresponding operands. The first kind is a claim that must be checked.
Both graphs are cut at the nearest earlier correspondences, so a check stays small at any depth.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from accy.ir import Op, Program, Region, Var
from accy.tracing import prune

# A rule may look through a few ops that it does not keep, as when it cancels two of them.
_LOOK_THROUGH = 4


@dataclass(frozen=True, eq=False)
class Rewrite:
    """`after` replaces `before`. Both take `inputs`, which are values of the earlier graph."""

    before: Program
    after: Program
    inputs: tuple[Var, ...]


def rewrites(
    before: Program, after: Program, successors: Mapping[Var, Sequence[Var]]
) -> dict[Region, list[Rewrite]]:
    """The rewrites in each region of `before` that has any, at any depth.

    If all of them are right, the two programs compute the same. `successors` are the pass's claims.
    """
    found: dict[Region, list[Rewrite]] = {}
    match = _Match(before.body, prune(after).body, successors, found)
    match.run(range(len(before.inputs)), range(len(before.outputs)))
    return found


class _Match:
    """One region before and after the pass."""

    def __init__(
        self,
        old: Region,
        new: Region,
        successors: Mapping[Var, Sequence[Var]],
        found: dict[Region, list[Rewrite]],
    ) -> None:
        self.old, self.successors, self.found = old, successors, found
        self.new, self.merged = _without_duplicates(new)
        self.old_makers, self.new_makers = old.producers(), self.new.producers()
        self.by_operands: dict[object, list[Op]] = defaultdict(list)
        for op in self.new.ops:
            self.by_operands[op.name, op.operands].append(op)
        self.constants: set[Var] = set()
        for op in old.ops:
            if self.constants.issuperset(op.operands):
                self.constants.update(op.results)
        # The new value for each old one, and the first old value for each new one.
        self.image: dict[Var, Var] = {}
        self.origin: dict[Var, Var] = {}

    def run(self, params: Sequence[int], yields: Sequence[int]) -> None:
        """`params` and `yields` give the old position of each new one."""
        for position, param in zip(params, self.new.params, strict=True):
            self._pair(self.old.params[position], param)
        for op in self.old.ops:
            self._visit(op)
        for position, var in zip(yields, self.new.yields, strict=True):
            if self.image.get(self.old.yields[position]) is not var:
                self._require(self.old.yields[position], var)

    def _pair(self, old: Var, new: Var) -> None:
        self.image[old] = new
        self.origin.setdefault(new, old)

    def _descendants(self, var: Var) -> Iterator[Var]:
        """A stage may copy a graph several times."""
        yield var
        for successor in self.successors.get(var, ()):
            yield from self._descendants(successor)

    def _claim(self, var: Var) -> Var | None:
        claims = {self.merged[each] for each in self._descendants(var) if each in self.merged}
        claim = claims.pop() if len(claims) == 1 else None
        return claim if claim and claim.type == var.type else None

    def _visit(self, op: Op) -> None:
        claims = {var: claim for var in op.results if (claim := self._claim(var))}
        candidates = [self.new_makers[var] for var in claims.values() if var in self.new_makers]
        if not claims:
            candidates = self.by_operands.get(
                (op.name, tuple(map(self.image.get, op.operands))), []
            )
        for twin in candidates[:1] if op.regions else candidates:
            if pairs := self._same_results(op, twin):
                for old, new in pairs:
                    if claims.get(old, new) is new:
                        self._pair(old, new)
                break
        for old, new in claims.items():
            if old not in self.image:
                self._require(old, new)
                self._pair(old, new)

    def _same_results(self, op: Op, twin: Op) -> list[tuple[Var, Var]]:
        """Their results, if `twin` is the same op but for rewrites inside its regions."""
        if op.name != twin.name:
            return []
        operands, results = list(range(len(op.operands))), list(range(len(op.results)))
        attrs = dict(op.attrs)
        if op.name == "scan" and (trimmed := self._trimmed(op, twin)):
            operands, results, attrs = trimmed
        is_same = (
            attrs == twin.attrs
            and tuple(self.image.get(op.operands[at]) for at in operands) == twin.operands
            and [op.results[at].type for at in results] == [var.type for var in twin.results]
        )
        if not is_same:
            return []
        # The body of `iterate` has no values of its own to cut at: it runs on whole tensors.
        inside = {} if op.name == "iterate" else self.found
        for old, new in zip(op.regions, twin.regions, strict=True):
            match = _Match(old, new, self.successors, inside)
            if op.name == "scan":
                match.run(operands, results)
            else:
                match.run(range(len(old.params)), range(len(old.yields)))
        if op.name == "iterate" and inside:
            return []
        return [(op.results[at], new) for at, new in zip(results, twin.results, strict=True)]

    def _trimmed(self, op: Op, twin: Op) -> tuple[list[int], list[int], dict[str, object]] | None:
        """The operands and results that a `scan` has kept, and its attributes with only those."""

        def kept(old: Sequence[Var], new: Sequence[Var]) -> list[int]:
            return [
                at for at, var in enumerate(old) if not set(new).isdisjoint(self._descendants(var))
            ]

        operands = kept(op.regions[0].params, twin.regions[0].params)
        results = kept(op.results, twin.results)
        carries, sliced = op.attrs["carries"], op.attrs["sliced"]
        carried = [at for at in operands if at < carries]
        is_whole = (len(operands), len(results)) == (len(twin.operands), len(twin.results))
        if not is_whole or carried != [at for at in results if at < carries]:
            return None
        slices = sum(carries <= at < carries + sliced for at in operands)
        return operands, results, {**op.attrs, "carries": len(carried), "sliced": slices}

    def _require(self, old: Var, new: Var) -> None:
        """Add the rewrite that takes `old` to `new`."""

        def is_new_cut(var: Var, depth: int) -> bool:
            # A rule may rely on a constant's value, so that is never replaced by an input.
            is_constant = var in self.new_makers and self.new_makers[var].name == "constant"
            return var in self.origin and not is_constant

        new_ops, new_cuts = _cone(self.new, self.new_makers, new, is_new_cut)
        reach = len(new_ops) + _LOOK_THROUGH
        has_regions = any(op.regions for op in new_ops)

        def is_old_cut(var: Var, depth: int) -> bool:
            if self.image.get(var) in new_cuts or var not in self.old_makers:
                return True
            is_far = depth > reach or (depth and self.old_makers[var].regions and not has_regions)
            return bool(is_far) and var not in self.constants

        old_ops, old_cuts = _cone(self.old, self.old_makers, old, is_old_cut)
        new_inputs = {var: self.origin[var] for var in new_cuts}
        old_inputs = {var: new_inputs.get(self.image.get(var, var), var) for var in old_cuts}
        inputs = tuple(dict.fromkeys((*old_inputs.values(), *new_inputs.values())))
        sides = (
            _program(old_ops, old, old_inputs, inputs),
            _program(new_ops, new, new_inputs, inputs),
        )
        if sides[0] != sides[1]:
            self.found.setdefault(self.old, []).append(Rewrite(*sides, inputs))


def _without_duplicates(region: Region) -> tuple[Region, dict[Var, Var]]:
    """The region with equal ops merged, and what each of its values has become.

    The compiler's own `share` is among the passes in doubt, so it is not used here.
    """
    merged = {var: var for var in region.params}
    ops: dict[object, Op] = {}
    for op in region.ops:
        operands = tuple(merged[var] for var in op.operands)
        key = op if op.regions else (op.name, operands, op.attrs, op.results[0].type)
        first = ops.setdefault(key, replace(op, operands=operands))
        merged.update(zip(op.results, first.results, strict=True))
    yields = tuple(merged[var] for var in region.yields)
    return Region(region.params, tuple(ops.values()), yields), merged


def _cone(
    region: Region, makers: Mapping[Var, Op], root: Var, is_cut: Callable[[Var, int], bool]
) -> tuple[list[Op], dict[Var, None]]:
    """The ops that compute `root` from the nearest values that are cuts, and those values."""
    ops: set[Op] = set()
    cuts: dict[Var, None] = {}
    depths, pending = {root: 0}, [root]
    for var in pending:
        if is_cut(var, depths[var]):
            cuts[var] = None
            continue
        ops.add(makers[var])
        for operand in makers[var].operands:
            if operand not in depths:
                depths[operand] = depths[var] + 1
                pending.append(operand)
    return [op for op in region.ops if op in ops], cuts


def _program(
    ops: Sequence[Op], root: Var, cuts: Mapping[Var, Var], inputs: Sequence[Var]
) -> Program:
    """The program of `ops`, in which each of the `cuts` is one of the `inputs`."""
    params = {var: Var(var.type) for var in inputs}

    def renamed(var: Var) -> Var:
        return params[cuts[var]] if var in cuts else var

    body = tuple(replace(op, operands=tuple(map(renamed, op.operands))) for op in ops)
    return Program.of("rewrite", Region(tuple(params.values()), body, (renamed(root),)))
