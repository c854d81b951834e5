import itertools
import math

import numpy as np
import pytest

import accy
import oracle
from accy.ir import OPS, verify
from oracle.reducer import Budget, count_ops, reduce
from oracle.reducer.axes import TIES
from properties import SUITES, choose_inputs
from tests.oracle import damaged
from tests.oracle.reducer.support import UNTIMED, finding, having, names_in, ops_of


def traced(function, *shapes, format=accy.f32):
    program = accy.trace(function, *(accy.spec(format, **shape) for shape in shapes))
    rng = np.random.default_rng(0)
    arrays = (rng.random(port.shape) + 0.5 for port in program.inputs)
    return program, tuple(np.array(x, format.dtype) for x in arrays)


def only(function, name):
    (op,) = (op for op in ops_of(function) if op.name == name)
    return op


def network(x, w):
    hidden = accy.tanh(x.contract(w, "k")) * 3
    return hidden.sum("n"), accy.sqrt(abs(hidden)).transpose("n", "m"), x - 1


NETWORK = traced(network, {"m": 12, "k": 40}, {"k": 40, "n": 9})


def test_every_graph_op_ties_its_axes():
    assert set(TIES) >= {name for name, row in OPS.items() if "graph" in row.dialects}


def test_one_op_is_cut_out_of_the_middle():
    reduced = reduce(*NETWORK, having("tanh"), budget=UNTIMED)
    assert names_in(reduced.function) == ["tanh"]
    assert [x.tolist() for x in reduced.inputs] == [0.0]
    assert reduced.is_complete


def test_a_cut_value_is_the_one_that_it_really_had():
    program, _ = traced(lambda x: accy.floor(-(x * x + 1)), {"n": 4})

    def floors_minus_50(function, inputs):
        operands = [op.operands[0] for op in function.body.ops if op.name == "floor"]
        probe = accy.Program.of(
            "probe", type(function.body)(function.body.params, function.body.ops, tuple(operands))
        )
        return any((each.lo == -50).any() for each in oracle.reference(probe, *inputs))

    reduced = reduce(program, [np.float32([1, 2, 7, 3])], floors_minus_50, budget=UNTIMED)
    assert names_in(reduced.function) == ["floor"]
    assert [x.tolist() for x in reduced.inputs] == [-50.0]


def test_an_op_between_two_that_matter_is_bypassed():
    def chained(function, inputs):
        return any(op.name == "floor" for op in function.body.ops) and (
            names_in(function)[:1] == ["sqrt"] and len(function.inputs) == 1
        )

    case = traced(lambda x: accy.floor(abs(-accy.sqrt(x))), {"n": 8})
    assert names_in(reduce(*case, chained, budget=UNTIMED).function) == ["sqrt", "floor"]


def test_only_the_axis_that_matters_stays_long():
    def long_sum(function, inputs):
        return any(op.name == "dot" and op.operands[0].shape[-1] > 32 for op in ops_of(function))

    case = traced(network, {"m": 40, "k": 40}, {"k": 40, "n": 40})
    reduced = reduce(*case, long_sum, budget=UNTIMED)
    assert names_in(reduced.function) == ["dot"]
    assert [x.shape for x in reduced.inputs] == [(1, 33), (33, 1)]


def test_shapes_shrink_through_a_chain_of_views():
    def views(x):
        flat = x.pad(0.0, b=(2, 3, 1)).slice(a=slice(None, None, -2)).merge("a", "b", into="c")
        return accy.concatenate([flat, flat], "c").cumsum("c")

    program, inputs = traced(views, {"a": 30, "b": 17})

    def whole(function, inputs):
        is_chain = len(function.inputs) == len(function.outputs) == 1
        return is_chain and names_in(function) == names_in(program)

    reduced = reduce(program, inputs, whole, budget=UNTIMED)
    assert reduced.inputs[0].size == 1
    assert reduced.function.outputs[0].shape == (2,)


def scanning(x):
    def step(carry, row):
        total, spare = carry
        return (accy.floor(total) + row, spare * 2), total

    start = x.sum("time")
    return accy.scan(step, (start, start), x, axis="time")


def iterating(x):
    return accy.iterate(lambda y: (accy.floor(y) + 1, y < 9), x, max_steps=50)


@pytest.mark.parametrize("loop", [scanning, iterating])
def test_a_loop_that_does_not_matter_is_inlined(loop):
    reduced = reduce(*traced(loop, {"time": 20, "n": 6}), having("floor"), budget=UNTIMED)
    assert names_in(reduced.function) == ["floor"]


def test_a_loop_that_matters_is_shortened_and_emptied():
    def three_steps(function, inputs):
        return any(op.name == "scan" and op.attrs["length"] >= 3 for op in ops_of(function))

    reduced = reduce(*traced(scanning, {"time": 20, "n": 6}), three_steps, budget=UNTIMED)
    assert names_in(reduced.function) == ["scan"]
    scan = only(reduced.function, "scan")
    assert (scan.attrs["length"], len(scan.results)) == (3, 1)
    reduced = reduce(*traced(iterating, {"n": 6}), having("iterate"), budget=UNTIMED)
    assert only(reduced.function, "iterate").attrs["max_steps"] == 1


def test_a_candidate_whose_loop_never_ends_is_not_judged():
    program = accy.parse("""accy 1 graph
        name = "countdown"
        math = ()
        inputs = (("n"))
        outputs = (("left"))
        arguments = (0)
        results = (0)
        region(%0: i32) {
          %1: i32 = while(%0)
            region(%2: i32) {
              %3: i32 = constant(value=i32(0))
              %4: i1 = gt(%2, %3)
              yield(%4)
            }
            region(%5: i32) {
              %6: i32 = constant(value=i32(1))
              %7: i32 = sub(%5, %6)
              yield(%7)
            }
          yield(%1)
        }""")

    def loops(function, inputs):
        judged.append((function, inputs))
        return having("while", "gt")(function, inputs)

    judged = []
    reduced = reduce(program, [np.array(5, np.int32)], loops, budget=UNTIMED)
    assert names_in(reduced.function) == ["while", "gt"]
    for function, inputs in judged:
        oracle.reference(function, *inputs)  # refuses an endless loop


def test_values_move_to_zeros_ones_and_short_numbers():
    program, (x,) = traced(lambda x: x + 1, {"n": 64})
    x[41] = 1234.567

    def needs_three(function, inputs):
        return inputs[0][3] != 0 and 1100 < inputs[0][41] < 1300

    reduced = reduce(program, [x], needs_three, budget=UNTIMED, only_inputs=True)
    assert reduced.function is program
    assert {i: v for i, v in enumerate(reduced.inputs[0].tolist()) if v} == {3: 1.0, 41: 1152.0}
    assert x[41] == np.float32(1234.567)


@pytest.mark.parametrize("format", [accy.f8e4m3, accy.bf16, accy.f64])
def test_a_nan_that_matters_is_found_anywhere(format):
    program, (x,) = traced(lambda x: -x, {"a": 9, "b": 31}, format=format)
    x[6, 11] = np.nan

    def has_nan(function, inputs):
        return any(np.isnan(each.astype(np.float64)).any() for each in inputs)

    assert reduce(program, [x], has_nan, budget=UNTIMED).inputs[0].shape == ()


def test_freedoms_that_do_not_matter_go():
    program, inputs = NETWORK
    reduced = reduce(program.with_math("fast"), inputs, lambda f, _: "approx" in f.math)
    assert reduced.function.math == {"approx"}


@pytest.mark.parametrize("attempts", [0, 1, 5])
def test_a_spent_budget_gives_the_best_so_far(attempts):
    asked = []

    def still_fails(function, inputs):
        asked.append(function)
        return having("tanh")(function, inputs)

    reduced = reduce(*NETWORK, still_fails, budget=Budget(attempts))
    assert len(asked) == reduced.attempts == attempts
    assert not reduced.is_complete
    failing = [each for each in asked if having("tanh")(each, ())]
    assert reduced.function is (failing[-1] if attempts else NETWORK[0])


def test_no_attempt_starts_after_the_time_is_up():
    reduced = reduce(*NETWORK, having("tanh"), budget=Budget(seconds=0))
    assert (reduced.function, reduced.attempts, reduced.is_complete) == (NETWORK[0], 0, False)


def attempts_on(program, inputs, name):
    asked = []

    def still_fails(function, inputs):
        verify(function)
        types = [(port.format.dtype, port.shape) for port in function.inputs]
        assert [(x.dtype, x.shape) for x in inputs] == types
        asked.append((function.fingerprint, *(x.tobytes() for x in inputs)))
        return having(name)(function, inputs)

    return reduce(program, inputs, still_fails, budget=UNTIMED), asked


def test_generated_programs_get_the_same_valid_candidates_every_time():
    cases = (case for batch in itertools.count() for case in SUITES["programs"].cases(0, batch))
    for case in itertools.islice(filter(lambda case: count_ops(case.function), cases), 20):
        program, inputs = case.function, case.inputs[0].arrays
        name = names_in(program)[count_ops(program) // 2]
        reduced, asked = attempts_on(program, inputs, name)
        assert len(set(asked)) == len(asked)
        # A program that came with a module is first tried without it.
        again = attempts_on(accy.parse(str(program)), inputs, name)[1]
        assert again == asked[bool(program.original) :]
        assert name in names_in(reduced.function)
        assert reduced.is_complete


def test_a_wrong_instruction_comes_down_to_its_op():
    program, inputs = traced(lambda x, w: (x * w + x).max("n") * 3, *[{"m": 5, "n": 70}] * 2)
    reduced = reduce(program, inputs, finding("wrong_value", damaged.subtracting(None)))
    assert names_in(reduced.function) == ["add"]
    assert all(x.shape == () and x in (0, 1) for x in reduced.inputs)


def test_a_lost_tail_comes_down_to_a_few_elements():
    program, _ = traced(lambda x: accy.sqrt(x * x + 2) - x, {"n": 1001})
    inputs = choose_inputs(program, seed=0, kinds=["small_integers"])[0].arrays
    still_fails = finding("wrong_value", damaged.tailless(None))
    reduced = reduce(program, inputs, still_fails, budget=UNTIMED)
    assert still_fails(reduced.function, reduced.inputs)
    assert count_ops(reduced.function) <= 1
    assert math.prod(reduced.function.outputs[0].shape) <= 33


def test_the_wrong_output_is_alone_after_one_attempt():
    name = NETWORK[0].outputs[2].name
    reduced = reduce(*NETWORK, having("sub"), budget=Budget(attempts=1), wrong_output=name)
    assert names_in(reduced.function) == ["sub"]
