import numpy as np
import pytest

import accy
from accy import f32, i32, u8, u32
from accy import kernel as k
from accy.arithmetic.atomics import serialize
from accy.backends.interp.flatten import FIXED
from accy.backends.interp.pure import ELEMENTARY
from accy.backends.interp.routine import STEPS
from accy.ir import OPS
from accy.runtime.interp import InterpreterDevice
from accy.sanitizer.taint import ANY_NAN, DECIDED, UNDECIDED, UNINITIALIZED


def test_every_kernel_op_has_a_row():
    ops = {name for name, row in OPS.items() if "kernel" in row.dialects and not row.regions}
    never_reach_it = {"fma_pairs", "length", "load_matrix", "prefetch", "splat"}
    assert ops - STEPS.keys() - FIXED - never_reach_it == ELEMENTARY


def test_the_default_target_is_sm_90_and_any_is_accepted():
    assert accy.device("interp").target.name == "sm_90"
    assert accy.device("interp", target="neon").target.name == "neon"


def test_batches_of_blocks_cover_a_grid_of_three_axes():
    @k.define(k.buffer(u32))
    def kernel(out):
        x, y, z = map(k.global_id, "xyz")
        out[(z * 60 + y) * 35 + x] = x + 100 * y + 10_000 * z

    out = np.zeros((22, 60, 35), np.uint32)
    accy.device("interp").run(kernel, grid=(7, 20, 11), block=(5, 3, 2), args=[out])
    z, y, x = np.indices(out.shape)
    assert (out == x + 100 * y + 10_000 * z).all()


def test_lanes_that_wait_for_each_other_keep_their_values():
    """Each thread waits for the one above it in every round, so all are at different places."""

    @k.define(k.buffer(i32), k.buffer(i32))
    def kernel(out, rounds):
        thread = k.thread_id().astype(i32)

        def trip(i, carry):
            mine = thread * 7 + i
            with k.when(thread < 5):
                k.while_loop(lambda _: k.atomic_load(rounds, thread + 1) <= i, lambda _: None)
            k.atomic("add", rounds, thread, 1)
            return carry[1], k.cond(mine % 2 == 0, lambda: carry[0] + mine, lambda: carry[0] * 3)

        out[thread] = k.for_loop(0, 3 + thread, 1, (1, 2), trip)[1]

    def expected(thread):
        a, b = 1, 2
        for mine in range(thread * 7, thread * 8 + 3):
            a, b = b, a * 3 if mine % 2 else a + mine
        return b

    out = np.zeros(6, np.int32)
    accy.device("interp").run(kernel, grid=1, block=6, args=[out, np.zeros(6, np.int32)])
    assert out.tolist() == list(map(expected, range(6)))


@pytest.mark.parametrize(
    ("kind", "dtype", "update"),
    [
        ("add", np.float16, lambda held, value, _: held + value),
        ("add", accy.bf16.dtype, lambda held, value, _: held + value),
        ("add", np.int16, lambda held, value, _: held + value),
        ("max", np.float32, lambda held, value, _: max(held, value)),
        ("xor", np.uint32, lambda held, value, _: held ^ value),
        ("cas", np.int32, lambda held, value, expected: value if held == expected else held),
    ],
)
def test_atomics_act_one_after_another(kind, dtype, update):
    rng = np.random.default_rng(0)
    cells = np.sort(rng.geometric(0.2, 500))
    values, expected = (rng.uniform(0, 5, 500).astype(dtype) for _ in range(2))
    memory, left = np.ones(cells.max() + 1, dtype), []
    observed = serialize(kind, memory[cells], values, expected, np.searchsorted(cells, cells))
    for cell, *operands in zip(cells, values, expected, strict=True):
        memory[cell] = update(memory[cell], *operands)
        left.append(memory[cell])
    assert observed.tobytes() == np.array(left).tobytes()


def exemptions(body, x, format=f32, math="strict"):
    """The marks that `body(out, x, i)` leaves in `out`, and the contents of `x` afterwards."""
    device = InterpreterDevice(tracks_exemptions=True)

    @k.define(k.buffer(format), k.buffer(x.dtype), math=math)
    def kernel(out, x):
        body(out, x, k.thread_id())

    out, given = device.alloc(format, len(x)), device.alloc(x.dtype, len(x))
    device.upload(out, np.zeros(len(x), format.dtype))
    device.upload(given, x)
    device.launch(device.load(kernel), grid=1, block=len(x), args=[out, given])
    return device.exemptions(out).tolist(), device.download(given).tolist()


@pytest.mark.parametrize(
    ("compute", "marks"),
    [
        (lambda x: -x, [DECIDED, DECIDED, DECIDED]),
        (lambda x: x * 0, [DECIDED, ANY_NAN, ANY_NAN]),
        (lambda x: abs(x * 0), [DECIDED, ANY_NAN, ANY_NAN]),
        (lambda x: accy.copysign(1, x * 0), [DECIDED, UNDECIDED, UNDECIDED]),
        (lambda x: (x * 0).bitcast(u32).astype(f32), [DECIDED, UNDECIDED, UNDECIDED]),
        (lambda x: accy.select(accy.isnan(x * 0), x, x * 0), [DECIDED, DECIDED, DECIDED]),
        (lambda x: accy.fmin(x * 0, 1), [DECIDED, DECIDED, DECIDED]),
        (lambda x: k.shuffle("down", x * 0, 2), [ANY_NAN, ANY_NAN, ANY_NAN]),
        (
            lambda x: k.cond((x * 0).bitcast(i32) < 0, lambda: x, lambda: -x),
            [DECIDED, UNDECIDED, UNDECIDED],
        ),
        (accy.exp, [DECIDED, DECIDED, ANY_NAN]),
    ],
)
def test_only_a_computed_nan_has_free_bits(compute, marks):
    x = np.float32([1, np.inf, np.nan])
    assert exemptions(lambda out, x, i: out.store(i, compute(x[i])), x)[0] == marks


def test_an_estimate_is_exempt_with_what_it_passes_through_memory():
    def body(out, x, i):
        stage = k.shared(f32, 2)
        stage[i] = accy.select(i == 0, accy.exp2(x[i]), x[i])
        k.barrier()
        out[i] = stage[1 - i] + 1

    x = np.float32([1.5, 2.5])
    assert exemptions(body, x, math={"approx"})[0] == [DECIDED, UNDECIDED]
    assert exemptions(body, x)[0] == [DECIDED, DECIDED]


@pytest.mark.parametrize(
    ("kind", "format", "mark"),
    [
        ("add", i32, DECIDED),
        ("max", f32, DECIDED),
        ("add", f32, UNDECIDED),
        ("exchange", i32, UNDECIDED),
    ],
)
def test_contended_atomics_are_exempt_unless_they_commute(kind, format, mark):
    x = np.arange(3).astype(format.dtype)
    assert exemptions(lambda out, x, i: k.atomic(kind, out, 0, x[i]), x, format)[0][0] == mark
    assert exemptions(lambda out, x, i: k.atomic(kind, out, i, x[i]), x, format)[0][0] == DECIDED


@pytest.mark.parametrize(("between", "mark"), [(lambda: None, UNDECIDED), (k.barrier, DECIDED)])
def test_what_an_atomic_finds_is_exempt_if_another_could_have_come_first(between, mark):
    def body(out, x, i):
        for thread in range(2):
            with k.when(i == thread):
                out[i] = k.atomic("add", x, 0, 1)
            between()

    assert exemptions(body, np.int32([0, 0]), i32) == ([mark, mark], [2, 0])


def test_a_store_to_an_undecided_place_exempts_its_whole_buffer():
    def body(out, x, i):
        ticket = k.atomic("add", x, 0, 1)
        with k.when(ticket == 0):
            out[i] = 1

    assert exemptions(body, np.int32([0, 0, 0]), u8)[0] == [UNDECIDED] * 3


def test_what_was_never_written_is_marked_so():
    device = InterpreterDevice(tracks_exemptions=True)
    assert device.exemptions(device.alloc(f32, 2)).tolist() == [UNINITIALIZED] * 2


def test_too_much_memory_is_refused():
    with pytest.raises(accy.AccyError) as caught:
        accy.device("interp").alloc(f32, 2**60)
    assert caught.value.kind == "out_of_memory"
