"""The op table's typing rules, the verifier, and nested values."""

from dataclasses import replace

import pytest

from accy import limits
from accy.ir import OPS, Op, Program, Region, Type, Var, f16, f32, flatten, i1, i32, infer, verify
from tests.accy.kernel.running import refused

SCALAR, MATRIX, IDS = Type(f32), Type(f32, (2, 3)), Type(i32, (5,))
PADDING = {"low": (1, 0), "high": (0, 2), "interior": (0, 1)}


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "shape"),
    [
        ("broadcast", [MATRIX], {"shape": (3, 4, 2), "axes": (2, 0)}, (3, 4, 2)),
        ("transpose", [Type(f32, (2, 3, 4))], {"order": (2, 0, 1)}, (4, 2, 3)),
        ("slice", [MATRIX], {"starts": (1, 2), "steps": (1, -2), "shape": (1, 2)}, (1, 2)),
        ("pad", [MATRIX, SCALAR], PADDING, (3, 7)),
        ("pad", [Type(f32, (0, 0)), SCALAR], PADDING, (1, 2)),
        ("concatenate", [MATRIX, Type(f32, (2, 0)), MATRIX], {"axis": 1}, (2, 6)),
        ("gather", [MATRIX, IDS], {"axes": (1,)}, (5, 2)),
        ("scatter", [MATRIX, Type(f32, (5,)), IDS, IDS], {"axes": (0, 1)}, (2, 3)),
        ("reduce", [MATRIX, SCALAR], {"op": "add", "axes": (0,)}, (3,)),
        ("dot", [Type(f16, (7, 2, 3)), Type(f16, (7, 3, 4))], {"to": f32}, (7, 2, 4)),
    ],
)
def test_a_rule_gives_the_results_type(name, operands, attrs, shape):
    assert infer(name, "graph", operands, attrs)[0] == (Type(f32, shape),)


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "kind"),
    [
        ("add", [MATRIX], {}, "bad_arity"),
        ("add", [MATRIX, SCALAR], {}, "shape_mismatch"),
        ("add", [IDS, IDS], {"rounding": "up"}, "bad_attribute"),
        ("add", [SCALAR, SCALAR], {"rounding": "away"}, "bad_attribute"),
        ("exp", [SCALAR], {"rounding": "up"}, "bad_attribute"),
        ("exp", [IDS], {}, "bad_format"),
        ("ult", [IDS, IDS], {}, "unknown_op"),
        ("convert", [SCALAR], {"to": i32, "saturate": True}, "bad_attribute"),
        ("convert", [SCALAR], {}, "bad_attribute"),
        ("bitcast", [SCALAR], {"to": f16}, "bad_format"),
        ("select", [SCALAR] * 3, {}, "bad_format"),
        ("reshape", [MATRIX], {"shape": (5,)}, "shape_mismatch"),
        ("reshape", [MATRIX], {"shape": (-2, -3)}, "bad_shape"),
        ("reshape", [SCALAR], {"shape": (1,) * (limits.RANK + 1)}, "limit"),
        ("transpose", [MATRIX], {"order": (0, 0)}, "repeated_axis"),
        ("slice", [IDS], {"starts": (1,), "steps": (2,), "shape": (3,)}, "shape_mismatch"),
        ("gather", [Type(f32, (0,)), IDS], {"axes": (0,)}, "empty_axis"),
        ("reduce", [MATRIX, MATRIX], {"op": "add", "axes": (0,)}, "non_scalar_init"),
        ("reduce", [MATRIX, SCALAR], {"op": "add", "axes": (2,)}, "unknown_axis"),
        ("cumsum", [Type(i1, (2,))], {"axis": 0}, "bad_format"),
        ("dot", [MATRIX, MATRIX], {"to": f32}, "shape_mismatch"),
    ],
)
def test_a_broken_rule_names_the_op(name, operands, attrs, kind):
    with refused(kind, name):
        infer(name, "graph", operands, attrs)


def test_attributes_are_complete_and_cannot_be_changed():
    _, attrs = infer("convert", "graph", [SCALAR], {"to": f16})
    assert attrs == {"to": f16, "rounding": "nearest_even", "saturate": False}
    with pytest.raises(TypeError):
        attrs["saturate"] = True


def test_no_kernel_op_without_a_result_can_be_dropped():
    silent = ("store", "barrier", "warp_barrier", "fence", "assert", "print", "copy_async")
    assert not any(OPS[name].pure for name in silent)


def test_the_verifier_refuses_what_no_builder_would_make():
    x, y, flag = Var(SCALAR), Var(SCALAR), Var(Type(i1))
    negate = Op("neg", (x,), (y,), {})
    captures = (Region((), (), (x,)),) * 2
    for kind, ops in {
        "bad_ssa": (negate, negate),
        "bad_type": (negate, replace(negate, results=(Var(IDS),))),
        "escaped_value": (Op("if", (flag,), (y,), {}, captures),),
    }.items():
        with refused(kind):
            verify(Program.of("broken", Region((x, flag), ops, (y,))))


def test_a_nested_value_comes_apart_and_back_together():
    value = {"b": (1, [2, None]), "a": 3}
    leaves, tree = flatten(value)
    assert leaves == tree.leaves({"a": 3, "b": (1, [2, None])}) == [1, 2, 3]
    assert tree.build(leaves) == value
    with refused("bad_structure", r"\['b'\] must be a tuple of 2"):
        tree.leaves({"a": 3, "b": (1,)})
