"""Operands line up by the names of their axes, on every device."""

import numpy as np
import pytest

import accy
from tests.accy.tensor.support import assert_tensor, counting, op_names, vector

INF, NAN = np.inf, np.nan


def test_operands_align_by_name_and_the_left_leads(run):
    point, grid = counting(point=4), counting(sample=8, point=4)
    left, right = run(lambda a, b: (a + b, b + a), point, grid)
    assert_tensor(left, (point.numpy() + grid.numpy()).T, "point", "sample")
    assert_tensor(right, point.numpy() + grid.numpy(), "sample", "point")


def test_the_right_operand_is_transposed(run):
    a, b = counting(row=3, col=3), counting(col=3, row=3)
    assert_tensor(run(lambda a, b: a - b, a, b), a.numpy() - b.numpy().T, "row", "col")


def test_compare_and_select_align_by_name(run):
    row, col = counting(row=2), counting(col=3)
    picked = run(lambda r, c: accy.select(r < c, c, -1), row, col)
    assert_tensor(picked, [[-1, -1], [1, -1], [2, 2]], "col", "row")


def test_select_takes_a_scalar_predicate(run):
    picked = run(lambda p, x: accy.select(p, x, -x), np.False_, vector([1, 2]))
    assert_tensor(picked, [-1, -2], "i")


def test_contract_keeps_the_left_axes_then_the_right(run):
    q, k = counting(pos=2, head=3), counting(ctx=4, head=3)
    assert_tensor(
        run(lambda q, k: q.contract(k, "head"), q, k), q.numpy() @ k.numpy().T, "pos", "ctx"
    )


def test_axes_that_both_sides_keep_are_batch_axes(run):
    a, b = counting(m=2, walk=3, k=4), counting(k=4, walk=3, n=5)
    expected = np.einsum("mwk,kwn->wmn", a.numpy(), b.numpy())
    assert_tensor(run(lambda a, b: a.contract(b, "k"), a, b), expected, "walk", "m", "n")


def test_contract_takes_several_axes_or_none(run):
    x, v = counting(a=2, b=3), vector([1, 2])
    both, outer = run(
        lambda x, v: (x.contract(x.transpose("b", "a"), "a", "b"), v.contract(x)), x, v
    )
    assert_tensor(both, 55)
    assert_tensor(outer, np.multiply.outer([1, 2], x.numpy()), "i", "a", "b")


@pytest.mark.parametrize("name", ["sum", "max", "min", "mean"])
def test_reductions_take_one_axis_several_or_all(run, name):
    x, numpy = counting(a=2, b=3, c=4), getattr(np, name)
    one, two, every = run(lambda x: [getattr(x, name)(*axes) for axes in ("b", "ca", "")], x)
    assert_tensor(one, numpy(x.numpy(), 1), "a", "c")
    assert_tensor(two, numpy(x.numpy(), (0, 2)), "b")
    assert_tensor(every, numpy(x.numpy()))


@pytest.mark.parametrize(
    ("format", "lowest", "highest"),
    [(accy.f32, -INF, INF), (accy.f8e4m3, -448, 448), (accy.i8, -128, 127), (accy.u8, 0, 255)],
)
def test_empty_reductions_give_what_they_start_from(run, format, lowest, highest):
    found = run(lambda x: (x.sum(), x.max(), x.min()), vector([], format))
    assert [float(x) for x in found] == [0, lowest, highest]


def test_sum_starts_from_plus_zero_and_an_empty_mean_is_nan(run):
    total, mean = run(lambda x, none: (x.sum(), none.mean()), vector([-0.0]), vector([]))
    assert not np.signbit(total.numpy())
    assert np.isnan(mean.numpy())


def test_the_init_of_reduce_may_be_a_number_or_an_input(run):
    found = run(
        lambda x, init: (x.reduce("add", 5, "i"), x.reduce("mul", init)),
        vector([1, 2, 3, 4]),
        np.float32(5),
    )
    assert [float(x) for x in found] == [15, 120]


def test_narrow_floats_accumulate_in_f32_and_round_once(run):
    x, ids = vector([256] + [1] * 8, accy.bf16), vector([0] * 9, accy.i32)

    def sums(x, ids):
        into = accy.full(accy.bf16, 0, bin=1).scatter_add(ids, x, "bin")
        return x.sum(), x.cumsum("i").slice(i=-1), x.contract(x * 0 + 1, "i"), into.slice(bin=0)

    assert [(y.format, float(y)) for y in run(sums, x, ids)] == [(accy.bf16, 264)] * 4


def test_mean_divides_before_it_narrows(run):
    assert float(run(lambda x: x.mean(), vector([60000, 60000], accy.f16))) == 60000


def test_mean_divides_by_a_count_that_its_accumulator_cannot_hold(run):
    x = vector([448, *[0] * 895], accy.f8e4m3)
    assert float(run(lambda x: x.mean(accumulate=accy.f8e4m3), x)) == 0.5


def test_accumulate_chooses_the_accumulator(run):
    def sums(x):
        return x.contract(x.rename(i="j"), accumulate=accy.f16), x.sum(accumulate=accy.f16)

    products, total = run(sums, vector([40000, 40000]))
    assert (products.format, float(total)) == (accy.f32, INF)
    assert_tensor(products, np.full((2, 2), INF), "i", "j")


def test_argmax_gives_the_first_nan_or_else_the_first_extreme(run):
    x = accy.tensor([[1, 5, 5, 1], [9, NAN, 0, NAN], [-INF] * 4], "row", "col")
    most, least, flat = run(lambda x: (x.argmax("col"), x.argmin("col"), x.argmax("col", "row")), x)
    assert most.format is accy.i32
    assert_tensor(most, [1, 1, 0], "row")
    assert_tensor(least, [0, 1, 0], "row")
    assert_tensor(flat, 4)


def test_rename_swaps_all_at_once(run):
    x = counting(row=2, col=3)
    assert_tensor(run(lambda x: x.rename(row="col", col="row"), x), x.numpy(), "col", "row")


def test_split_puts_the_first_name_slowest(run):
    parts = run(lambda x: x.split("pixels", row=3, col=4), counting(pixels=12, rgb=2))
    assert_tensor(parts, np.arange(24).reshape(3, 4, 2), "row", "col", "rgb")


def test_merge_transposes_first_where_it_must(run):
    x = counting(col=2, rgb=3, row=4)
    merged = run(lambda x: x.merge("row", "col", into="pixels"), x)
    assert_tensor(merged, x.numpy().transpose(2, 0, 1).reshape(8, 3), "pixels", "rgb")


def test_broadcast_puts_new_axes_last(run):
    assert_tensor(
        run(lambda x: x.broadcast(sample=2), vector([1, 2])), [[1, 1], [2, 2]], "i", "sample"
    )


def test_slices_are_pythons(run):
    cuts = [slice(1, 8, 2), slice(None, None, -3), slice(-2, 99), slice(5, 2), slice(-99, 0, -1)]
    parts = run(lambda x: [x.slice(i=cut) for cut in cuts], counting(i=9))
    for cut, found in zip(cuts, parts, strict=True):
        assert_tensor(found, np.arange(9)[cut], "i")


def test_pad_fills_before_between_and_after(run):
    padded = run(
        lambda x, fill: x.pad(fill, i=(1, 2, 1)).pad(9, i=(0, 1)), vector([1, 2]), np.float32(7)
    )
    assert_tensor(padded, [7, 1, 7, 2, 7, 7, 9], "i")


def test_concatenate_aligns_the_other_axes(run):
    joined = run(
        lambda *xs: accy.concatenate(xs, "col"), counting(row=2, col=1), counting(col=2, row=2)
    )
    assert_tensor(joined, [[0, 0, 2], [1, 1, 3]], "row", "col")


def test_sources_take_keywords_or_a_mapping(run):
    def sources():
        return (
            accy.iota(accy.i32, "format", {"row": 2}, format=3),
            accy.full("f16", 1.5, value=2),
            accy.constant([1, 2.5], "i"),
        )

    iota, full, constant = run(sources)
    assert [x.format for x in (iota, full, constant)] == [accy.i32, accy.f16, accy.f32]
    assert_tensor(iota, [[0, 1, 2]] * 2, "row", "format")
    assert_tensor(full, [1.5, 1.5], "value")
    assert_tensor(constant, [1, 2.5], "i")


def test_gather_clamps_and_scatter_add_takes_the_same_shapes_back(run):
    def there_and_back(table, ids):
        rows = table.gather(ids, "vocab")
        return rows, table.scatter_add(ids, rows, "vocab")

    ids = vector([2, -1, 2, 3], accy.i32, "token")
    rows, table = run(there_and_back, counting(vocab=3, channel=2), ids)
    assert_tensor(rows, [[4, 5], [0, 1], [4, 5], [4, 5]], "token", "channel")
    assert_tensor(table, [[0, 1], [2, 3], [12, 15]], "vocab", "channel")


def test_the_last_duplicate_wins_a_scatter(run):
    ids, updates = vector([1, 1, 9], accy.u8, "n"), vector([7, 8, 9], axis="n")
    assert_tensor(
        run(lambda x, i, u: x.scatter(i, u, "i"), counting(i=3), ids, updates), [0, 8, 2], "i"
    )


def test_axes_that_ids_share_with_the_table_are_batch_axes(run):
    def pick(x, ids):
        return x.gather(ids, "col"), x.scatter(ids, -1, "col")

    picked, struck = run(pick, counting(col=3, row=2), vector([2, 0], accy.i64, "row"))
    assert_tensor(picked, [4, 1], "row")
    assert_tensor(struck, [[0, -1], [2, 3], [-1, 5]], "col", "row")


def test_cross_entropy_removes_the_class_axis_and_is_stable(run):
    logits = accy.tensor([[1e4, -1e4], [1e4, -1e4], [-1e4, -1e4]], "token", "word")
    targets = vector([0, 1, 1], accy.i32, "token")
    loss = run(lambda x, t: accy.sparse_cross_entropy(x, t, "word"), logits, targets)
    assert loss.axes == {"token": 3}
    assert list(loss.numpy()[:2]) == [0, 2e4]
    assert abs(float(loss.numpy()[2]) - np.log(2)) < 2**-24


def test_cross_entropy_builds_no_one_hot_tensor():
    specs = accy.spec(accy.f32, token=3, word=50), accy.spec(accy.i32, token=3)
    program = accy.trace(lambda x, t: accy.sparse_cross_entropy(x, t, "word"), *specs)
    wide = [op.name for op in program.body.ops if op.result.shape == (3, 50)]
    assert wide == ["broadcast", "sub", "exp"]


def test_ops_that_would_do_nothing_are_left_out():
    def nothing(x):
        x = x.transpose("row", "col").slice(col=slice(0, 3)).pad(0, row=(0, 0)).broadcast()
        x = x.split("col", c=3).merge("c", into="col").astype(accy.f32)
        return accy.concatenate([x, x.slice(row=slice(0))], "row")

    assert op_names(accy.trace(nothing, accy.spec(accy.f32, row=2, col=3))) == []
