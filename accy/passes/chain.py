"""Joining a product, a row pipeline and a second product into one attention kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from accy.ir import Op
from accy.passes.drafts import Draft
from accy.schedules.group import extents
from accy.schedules.index import Index, ravel


def chain(last: Draft, earlier: Sequence[Draft], order: Mapping[Op, int]) -> Draft | None:
    """One draft with the ops of all, if each row of `last` needs only its own row of scores."""
    (mix,) = (op for op in last.ops if op.name == "dot")
    *batch, row, _ = last.anchor_point
    term, weights = Index.of(last.terms), mix.operands[0]
    own_row = ravel((*batch, row), weights.shape[:-1])

    joined = Draft(last.level, last.shape)
    joined.outputs, joined.columns = last.outputs, (last.terms,)
    joined.need((var, joined.own_point()) for var in last.outputs)
    for op in sorted({op for d in (last, *earlier) for op in d.ops}, key=order.__getitem__)[::-1]:
        points = joined.points(op)
        if op.name == "reduce":
            reduced = [
                n for a, n in enumerate(op.operands[0].shape) if a in op.attrs["axes"] and n > 1
            ]
            is_own_row = [ravel(point, op.result.shape) for point in points] == [own_row]
            if not (is_own_row and joined.layout(op) and (*reduced,) == extents(joined.columns)):
                return None
        elif op.name == "dot" and op is not mix:
            *batch_shape, m, terms = weights.shape
            found = op.result.shape, points
            joined.is_turned = found == ((*batch_shape, terms, m), [(*batch, term, row)])
            if not joined.is_turned and found != (weights.shape, [(*batch, row, term)]):
                return None
        joined.take(op)
    return joined
