"""Joining a matmul, a row pipeline and a second matmul into one attention kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from accy.ir import Op
from accy.passes.fusion_candidates import Candidate
from accy.schedules.indexing.index import Index, ravel


def merge_attention(
    last: Candidate, earlier: Sequence[Candidate], order: Mapping[Op, int]
) -> Candidate | None:
    """Merge the candidates, if each row or each column of `last` has its own scores."""
    ops = sorted({op for group in (last, *earlier) for op in group.ops}, key=order.__getitem__)
    return _joined(last, ops, is_transposed=False) or _joined(last, ops, is_transposed=True)


def _joined(last: Candidate, ops: Sequence[Op], *, is_transposed: bool) -> Candidate | None:
    scores, mix = (op for op in ops if op.name == "dot")
    batch, row = last.anchor_point[:-2], last.anchor_point[-1 if is_transposed else -2]
    batch_shape, rows = (mix.result.shape[:-2], mix.result.shape[-1 if is_transposed else -2])
    term, terms = Index.of(last.terms), last.terms.extent
    row_axes = ravel((*batch, row), (*batch_shape, rows)).terms.keys()

    joined = Candidate(last.level, last.shape)
    joined.outputs, joined.columns = last.outputs, (last.terms,)
    joined.rows = tuple(axis for axis in joined.domain if axis in row_axes)
    joined.transposed = (mix,) if is_transposed else ()
    joined.need((var, joined.own_point()) for var in last.outputs)
    for op in reversed(ops):
        if op.name == "reduce":
            reduced = [n for a, n in enumerate(op.operands[0].shape) if a in op.attrs["axes"]]
            if {*(joined.layout(op) or ())} != row_axes or [n for n in reduced if n > 1] != [terms]:
                return None
        elif op is scores:
            found = op.result.shape, joined.points(op)
            if found == ((*batch_shape, terms, rows), [(*batch, term, row)]):
                joined.transposed += (op,)
            elif found != ((*batch_shape, rows, terms), [(*batch, row, term)]):
                return None
        joined.take(op)
    return joined
