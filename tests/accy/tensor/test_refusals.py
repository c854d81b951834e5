"""Each mistake has its own kind of error, which names the user's line and says what to write."""

import numpy as np
import pytest

import accy

X = accy.spec(accy.f32, row=2, col=3)


def from_a_finished_trace():
    kept = []
    accy.trace(lambda x: kept.append(x) or x, X)
    return kept[0]


def from_a_body(x):
    kept = []
    accy.scan(lambda c: kept.append(c + 1) or c, x, length=1)
    return kept[0]


def whole(x):
    return x.astype(accy.i32)


# Each mistake is on one line, so that the line of its lambda is the one to name.
# fmt: off
MISTAKES = [
    ("extent_mismatch", "rename", lambda x: x + x.rename(row="col", col="row")),
    ("extent_mismatch", "rename", lambda x: x.contract(x.slice(col=slice(2)), "col")),
    ("extent_mismatch", "make 4", lambda x: x.split("col", a=2, b=2)),
    ("extent_mismatch", "'row'", lambda x: accy.scan(max, x, x, axis="row", length=3)),
    ("format_mismatch", "astype", lambda x: x + x.astype(accy.f16)),
    ("format_mismatch", "astype", lambda x: x.contract(x.astype(accy.f16), "col")),
    ("format_mismatch", "astype", lambda x: x.pad(whole(x).sum(), col=(0, 0))),
    ("unknown_axis", "'row', 'col'", lambda x: x.sum("column")),
    ("unknown_axis", "'row', 'col'", lambda x: x.rename(column="c")),
    ("unknown_axis", "'n'", lambda x: x.scatter(0, accy.full("f32", 1, n=2), "row")),
    ("unknown_axis", "'batch'", lambda x: accy.vmap(abs, "batch")(x)),
    ("missing_axis", "'row'", lambda x: x.transpose("col")),
    ("bad_axis", "strings", lambda x: x.sum(0)),
    ("bad_axis", "strings", lambda x: x.sum(["row", "col"])),
    ("repeated_axis", "once", lambda x: x.sum("row", "row")),
    ("repeated_axis", "once", lambda x: x.rename(row="col")),
    ("repeated_axis", "once", lambda x: x.broadcast(row=2)),
    ("repeated_axis", "once", lambda x: x.merge("row", into="col")),
    ("repeated_axis", "rename", lambda x: accy.vmap(lambda _: x, "row")(x)),
    ("reserved_axis", "#", lambda x: x.rename(row="#0")),
    ("reserved_axis", "#", lambda x: accy.spec(accy.f32, {"#batch": 2})),
    ("non_scalar_init", "number", lambda x: x.reduce("add", x.sum("col"), "row")),
    ("non_scalar_fill", "number", lambda x: x.pad(x, row=(1, 1))),
    ("constant_size", "one name", lambda x: accy.constant(np.zeros((2, 3)), "row")),
    ("constant_size", "length", lambda x: accy.constant([[1], [2, 3]], "row", "col")),
    ("foreign_value", "argument", lambda x: x + from_a_finished_trace()),
    ("foreign_value", "argument", lambda x: from_a_finished_trace().rename(row="r")),
    ("foreign_value", "argument", lambda x: accy.trace(lambda y: x.sum(), X)),
    ("escaped_value", "carry", lambda x: from_a_body(x).sum()),
    ("negative_length", "0 or more", lambda x: accy.scan(abs, x, length=-1)),
    ("no_carry", "init", lambda x: accy.scan(abs, (), length=1)),
    ("no_carry", "init", lambda x: accy.iterate(abs, None, max_steps=1)),
    ("carry_mismatch", "return 1", lambda x: accy.scan(lambda c: (c, c), x, length=1)),
    ("carry_mismatch", "astype", lambda x: accy.scan(whole, x, length=1)),
    ("carry_mismatch", "accy.full", lambda x: accy.scan(lambda c: c + x, 0.0, length=1)),
    ("carry_mismatch", "keys", lambda x: accy.scan(lambda c: {"b": x}, {"a": x}, length=1)),
    ("branch_mismatch", "astype", lambda x: accy.cond(True, lambda: x, lambda: whole(x))),
    ("bad_structure", "(carry, y)", lambda x: accy.scan(lambda c, y: c, x, x, axis="row")),
    ("bad_arity", "length=", lambda x: accy.scan(abs, x)),
    ("bad_arity", "axis=", lambda x: accy.scan(max, x, x)),
    ("bad_type", "scalar", lambda x: accy.while_loop(lambda c: c < 1, abs, x)),
    ("not_elementwise", "reduce", lambda x: accy.iterate(lambda c: (c, c.sum() < 1), x, max_steps=2)),  # noqa: E501
    ("empty_target", "empty", lambda x: accy.custom_call("", 1, [x], X)),
    ("bad_version", "from 1", lambda x: accy.custom_call("f", 0, [x], X)),
    ("traced_bool", "select", lambda x: x if x.sum() > 0 else -x),
    ("traced_value", "Return", lambda x: x.numpy()),
    ("traced_value", "Return", lambda x: np.asarray(x)),
    ("bad_format", "astype", lambda x: whole(x).mean()),
    ("bad_format", "astype", lambda x: (x > 0).sum()),
    ("bad_format", "integers", lambda x: x.gather(x.sum(), "row")),
    ("bad_attribute", "fmin", lambda x: x.reduce("max", 0)),
    ("bad_operand", "accy.constant", lambda x: x + np.ones(3, np.float32)),
    ("bad_shape", "negative", lambda x: x.broadcast(sample=-1)),
    ("bad_shape", "int", lambda x: accy.full(accy.f32, 0, n=2.0)),
    ("bad_shape", "(low, high)", lambda x: x.pad(0, col=1)),
    ("empty_axis", "empty", lambda x: x.slice(col=slice(0)).argmax("col")),
    ("empty_axis", "empty", lambda x: x.slice(col=slice(0)).gather(0, "col")),
    ("out_of_bounds", "position 3", lambda x: x.slice(col=3)),
    ("non_scalar_loss", "y.sum()", lambda x: accy.grad(abs)(x)),
    ("non_scalar_loss", "has_aux", lambda x: accy.grad(lambda y: (y.sum(), y))(x)),
    ("not_differentiable", "astype", lambda x: accy.grad(abs)(whole(x))),
    ("bad_arity", "wrt=1", lambda x: accy.grad(abs, wrt=1)(x)),
    ("tangent_mismatch", "f32[row=2, col=3]", lambda x: accy.jvp(abs, [x], [x.sum()])),
]
# fmt: on


@pytest.mark.parametrize(("kind", "advice", "mistake"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_is_refused_at_its_line(kind, advice, mistake):
    with pytest.raises(accy.AccyError) as caught:
        accy.trace(mistake, X)
    assert caught.value.kind == kind
    assert str(caught.value).startswith(f"test_refusals.py:{mistake.__code__.co_firstlineno}: ")
    assert advice.lower() in str(caught.value).lower()


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("no_result", lambda: accy.trace(lambda x: None, X)),
        ("bad_arity", lambda: accy.trace(lambda x, y: x, X)),
        ("bad_spec", lambda: accy.trace(abs, np.zeros(3))),
        ("no_trace", lambda: accy.full(accy.f32, 0)),
        ("no_trace", lambda: accy.tensor([1.0], "i") + 1),
        ("foreign_value", lambda: from_a_finished_trace().sum()),
        ("foreign_value", lambda: accy.trace(lambda: from_a_finished_trace())),
    ],
)
def test_a_mistake_outside_a_trace_is_refused(kind, mistake):
    with pytest.raises(accy.AccyError) as caught:
        mistake()
    assert (caught.value.kind, caught.value.source.file) == (kind, __file__)


def test_a_loop_that_mixes_elements_by_renaming_is_refused():
    def body(x):
        return x + x.rename(row="col", col="row"), True

    with pytest.raises(accy.AccyError, match="transpose"):
        accy.trace(lambda x: accy.iterate(body, x, max_steps=2), accy.spec("f32", row=2, col=2))
