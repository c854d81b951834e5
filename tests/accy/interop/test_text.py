"""StableHLO that JAX does not write, with results worked out from the specification."""

import numpy as np
import pytest

import accy
from accy.interop.stablehlo.reading import for_checking

pytest.importorskip("jax")
pytestmark = pytest.mark.extras


def module(result, body, **params):
    """`body` starts on line 2, and defines %y."""
    listed = ", ".join(f"%{name}: tensor<{type}>" for name, type in params.items())
    type = f"tensor<{result}>"
    return f"func.func @main({listed}) -> {type} {{\n{body}\nreturn %y : {type}\n}}\n"


def run(text, *arguments):
    program = accy.from_stablehlo(text)
    arrays = [np.array(x, p.format.dtype) for x, p in zip(arguments, program.inputs, strict=True)]
    return accy.compile(program, "interp")(*arrays).tolist()


DOUBLE = module("2xf32", "%y = stablehlo.add %x, %x : tensor<2xf32>", x="2xf32")


@pytest.mark.parametrize(
    "text",
    [
        DOUBLE,
        "\ufeff" + DOUBLE.replace("\n", "  \r\n\t\r\n") + "// é (((",
        DOUBLE.replace("\nreturn", ' loc("Latin-1 \\E9.py":1:1)\nreturn'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    assert run(text, [1, 2]) == [2, 4]


def test_integer_powers_wrap_and_truncate():
    text = module("7xi8", "%y = stablehlo.power %a, %b : tensor<7xi8>", a="7xi8", b="7xi8")
    assert run(text, [3, -2, 0, 2, -1, -1, 1], [5, 3, 0, -1, -3, -2, -9]) == [
        -13,
        -8,
        1,
        0,
        -1,
        1,
        1,
    ]


def test_total_order_tells_zeros_and_nans_apart():
    body = """%y = stablehlo.compare LT, %a, %b, TOTALORDER
      : (tensor<4xf16>, tensor<4xf16>) -> tensor<4xi1>"""
    text = module("4xi1", body, a="4xf16", b="4xf16")
    assert run(text, [-0.0, np.inf, -np.nan, -1], [0, np.nan, -np.inf, -2]) == [1, 1, 1, 0]


def test_a_case_out_of_range_takes_the_last_branch():
    branches = ", ".join(
        f"{{ %c = stablehlo.constant dense<{n}> : tensor<i8>\n stablehlo.return %c : tensor<i8> }}"
        for n in (10, 11, 12)
    )
    text = module(
        "i8", f'%y = "stablehlo.case"(%i) ({branches}) : (tensor<i32>) -> tensor<i8>', i="i32"
    )
    assert [run(text, index) for index in (-1, 0, 1, 2, 3)] == [12, 10, 11, 12, 12]


def test_a_scatter_drops_only_the_elements_that_are_out_of_range():
    body = """%y = "stablehlo.scatter"(%x, %i, %u) ({
      ^bb0(%old: tensor<i32>, %new: tensor<i32>):
        %d = stablehlo.subtract %old, %new : tensor<i32>
        stablehlo.return %d : tensor<i32>
      }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0],
          scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
      : (tensor<4xi32>, tensor<4xi64>, tensor<2x4xi32>) -> tensor<4xi32>"""
    text = module("4xi32", body, x="4xi32", i="4xi64", u="2x4xi32")
    updates = [[1, 2, 4, 8], [16, 32, 64, 128]]
    assert run(text, [0] * 4, [-1, 3, 2, 2**32], updates) == [-16, 0, -4, -66]


def test_a_reduction_may_work_in_a_wider_format():
    body = """%z = stablehlo.constant dense<5> : tensor<i8>
      %y = "stablehlo.reduce"(%x, %z) ({
      ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %s = stablehlo.add %a, %b : tensor<i32>
        stablehlo.return %s : tensor<i32>
      }) {dimensions = array<i64: 0>} : (tensor<3xi8>, tensor<i8>) -> tensor<i32>"""
    assert run(module("i32", body, x="3xi8"), [100] * 3) == 305


def test_a_convolution_may_reverse_its_window():
    body = """%y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
      window = {reverse = [true]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x1x3xi32>, tensor<1x1x2xi32>) -> tensor<1x1x2xi32>"""
    text = module("1x1x2xi32", body, x="1x1x3xi32", w="1x1x2xi32")
    assert run(text, [[[1, 2, 3]]], [[[1, 10]]]) == [[[12, 23]]]


def test_composites_tuples_and_batch_norm():
    body = """%t = stablehlo.tuple %x, %s : tuple<tensor<2x1xf32>, tensor<1xf32>>
      %y = stablehlo.composite "my.norm" %t {decomposition = @norm}
        : (tuple<tensor<2x1xf32>, tensor<1xf32>>) -> tensor<2x1xf32>"""
    norm = """!X = tensor<2x1xf32>
    !S = tensor<1xf32>
    func.func private @norm(%t: tuple<!X, !S>) -> !X {
      %x = stablehlo.get_tuple_element %t[0] : (tuple<!X, !S>) -> !X
      %s = stablehlo.get_tuple_element %t[1] : (tuple<!X, !S>) -> !S
      %y:3 = "stablehlo.batch_norm_training"(%x, %s, %s)
        {epsilon = 3.0 : f32, feature_index = 1 : i64} : (!X, !S, !S) -> (!X, !S, !S)
      return %y#0 : tensor<2x1xf32> }"""
    assert run(module("2x1xf32", body, x="2x1xf32", s="1xf32") + norm, [[1], [3]], [4]) == [
        [2],
        [6],
    ]


def test_constants_become_inputs_only_for_checking():
    body = """%a = stablehlo.constant dense<[1.5, 0x7F80]> : tensor<2xbf16>
      %b = stablehlo.constant dense<2.0> : tensor<2xbf16>
      %y = stablehlo.multiply %a, %b : tensor<2xbf16>"""
    text = module("2xbf16", body)
    assert run(text) == [3, np.inf]
    imported = for_checking(text, "f.mlir")["main"]
    assert [x.tolist() for x in imported.recorded] == [[1.5, np.inf]]
    assert [port.name for port in imported.program.inputs] == ["arg0"]


def doubling_calls(levels):
    calls = (f"call @f{level + 1}() : () -> () " * 2 for level in range(levels))
    functions = (f"func.func @f{n}() {{ {body} return }}" for n, body in enumerate([*calls, ""]))
    return "\n" + " ".join(functions).replace("@f0", "@main")


def with_statement(statement):
    body = f"{statement} %y = stablehlo.abs %x : tensor<f32>"
    return module("f32", body, x="f32", p="i1", i="i32")


CHECK = "stablehlo.custom_call @check.expect_close(%x, %x) : (tensor<f32>, tensor<f32>) -> ()"
BRANCHES = f"({{ stablehlo.return }}, {{ {CHECK} stablehlo.return }})"


@pytest.mark.parametrize(
    "statement",
    [
        f'"stablehlo.if"(%p) {BRANCHES} : (tensor<i1>) -> ()',
        f'"stablehlo.case"(%i) {BRANCHES} : (tensor<i32>) -> ()',
        f'"stablehlo.while"() ({{ stablehlo.return %p : tensor<i1> }}, '
        f"{{ {CHECK} stablehlo.return }}) : () -> ()",
    ],
)
def test_a_check_is_not_lost_in_an_op_that_gives_nothing(statement):
    with pytest.raises(accy.AccyError, match=r"^f\.mlir:2: .*expect_close.* inside a region"):
        for_checking(with_statement(statement), "f.mlir")
    assert run(with_statement(statement.replace(CHECK, "")), -2, False, 0) == 2


HUGE = "4000000x4000000x4000000x4000000xf32"
REFUSED = {
    "stablehlo.add: quantized": (
        "unsupported",
        DOUBLE.replace("f32", "!quant.uniform<i8:f32, 0.1>"),
    ),
    "chlo.lgamma": (
        "unsupported",
        DOUBLE.replace("stablehlo.add %x, %x :", "chlo.lgamma %x : tensor<2xf32> ->"),
    ),
    "stablehlo.custom_call @mine": (
        "unsupported",
        module("f32", "%y = stablehlo.custom_call @mine() : () -> tensor<f32>"),
    ),
    "other.op": ("unsupported", module("f32", '%y = "other.op"() : () -> tensor<f32>')),
    "stablehlo.constant: i4": (
        "unsupported",
        module("i4", "%y = stablehlo.constant dense<1> : tensor<i4>"),
    ),
    "stablehlo.newer": ("unsupported", DOUBLE.replace(".add", ".newer")),
    "foreign.add": ("unsupported", DOUBLE.replace("stablehlo.", "foreign.")),
    "min_ulp_difference": (
        "unsupported",
        with_statement(CHECK.replace(" :", " {min_ulp_difference = 2} :")),
    ),
    "static shape": ("unsupported", "\n" + DOUBLE.replace("2x", "?x")),
    "recursion": ("unsupported", module("f32", "%y = call @main() : () -> tensor<f32>")),
    "undeclared": ("syntax", DOUBLE.replace("%x, %x", "%x, %z")),
    "expected": ("syntax", DOUBLE[:90]),
    "too many elements": (
        "limit",
        module(HUGE, f"%y = stablehlo.constant dense<1.0> : tensor<{HUGE}>"),
    ),
    "brackets": ("limit", module("f32", "%y = stablehlo.constant dense<" + "[" * 100_000)),
    "too many ops": ("limit", doubling_calls(30)),
    "affine_map": ("unsupported", "\n#map = affine_map<(d) -> (" + "-" * 100_000 + "d)>"),
    "custom_call @名": (
        "unsupported",
        module("f32", r'%y = stablehlo.custom_call @"\E5\90\8D\FF"() : () -> tensor<f32>'),
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_names_its_cause_and_line(words):
    kind, text = REFUSED[words]
    with pytest.raises(accy.AccyError, match=rf"^f\.mlir:2: .*{words}") as caught:
        accy.from_stablehlo(text, file="f.mlir")
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("parts", "words"), [("{0}", "257: .*levels of brackets"), ("{0}, {0}", "17: .*brackets in")]
)
def test_aliases_count_as_written_out(parts, words):
    aliases = (f"!t{n + 1} = tuple<{parts.format(f'!t{n}')}>" for n in range(1000))
    with pytest.raises(accy.AccyError, match=rf"^f\.mlir:{words}"):
        accy.from_stablehlo("\n".join(["!t0 = tensor<f32>", *aliases]), file="f.mlir")


@pytest.mark.parametrize(
    "layout",
    [
        "b, f, 1000000000000",
        "4000000000,f,b",
        "b, f, 0xFFFFFFF",
        "?, b, f, 1000000000000",
        "// batch\nb // feature\n, f, 1000000000000",
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "%y = stablehlo.convolution(%x, %x) dim_numbers = [{}]x[o, i, 0]->[b, f, 0]",
        "#c = #stablehlo.conv<[b, f, 0]x[o, i, 0]->[{}]>",
    ],
)
def test_a_huge_spatial_dimension_is_refused_before_room_is_made_for_it(form, layout):
    with pytest.raises(accy.AccyError, match=r"^f\.mlir:2: .*no spatial dimension"):
        accy.from_stablehlo("\n" + form.format(layout), file="f.mlir")


def test_a_number_in_a_comment_is_no_spatial_dimension():
    layout = "#c = #stablehlo.conv<[b, f, // 4096 samples\n0]x[o, i, 0]->[b, f, 0]>\n"
    assert run(layout + module("f32", "%y = stablehlo.abs %x : tensor<f32>", x="f32"), -2) == 2


def test_too_many_ops_are_refused_before_the_text_is_parsed(monkeypatch):
    monkeypatch.setattr("accy.limits.OPS", 2)
    with pytest.raises(accy.AccyError, match=r"^f\.mlir:3: too many ops"):
        accy.from_stablehlo("%x = no.such.op\n" * 3, file="f.mlir")


def test_a_check_counts_however_it_is_spelled_but_not_in_a_comment():
    def keeps_erf(statement):
        body = f"{statement} %y = chlo.erf %x : tensor<f32> -> tensor<f32>"
        text = module("f32", body, x="f32")
        return any(op.name == "erf" for op in for_checking(text, "f")["main"].program.body.ops)

    generic = '"stablehlo.custom_call"(%x, %x) {call_target_name = "check.expect_close"} :'
    assert keeps_erf(f"// {CHECK}\n")
    assert not keeps_erf(generic + CHECK.partition(":")[2])


def test_one_of_several_functions_must_be_chosen():
    text = DOUBLE.replace("@main", "@a") + DOUBLE.replace("@main", "@b")
    assert accy.from_stablehlo(text, entry="b").name == "b"
    with pytest.raises(accy.AccyError, match="entry="):
        accy.from_stablehlo(text)


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: None)
    with pytest.raises(accy.AccyError, match=r"pip install '\.\[jax\]'"):
        accy.from_stablehlo(DOUBLE)
