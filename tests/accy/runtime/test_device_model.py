"""Every device against a model: a list of numbers for each buffer that is alive."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    rule,
    run_state_machine_as_test,
)

import accy
from accy import kernel as k
from fakegpu import Reference, TableDevice

SIZES = st.sampled_from([0, 1, 2, 5, 33, 64])


@k.define(k.buffer(accy.u32), k.buffer(accy.u32), k.scalar(accy.u32), k.scalar(accy.u32), block=32)
def accumulate(out, x, factor, count):
    i = k.global_id("x")
    with k.when(i < count):
        out[i] = out[i] + x[i] * factor


def accumulate_on_the_host(out, x, factor, count):
    return np.concatenate([out[:count] + x[:count] * factor, out[count:]])


class Model(RuleBasedStateMachine):
    """An element that was never written is None, and no kernel reads one."""

    live, freed = Bundle("live"), Bundle("freed")

    def __init__(self, device, module):
        super().__init__()
        self.device, self.module, self.contents = device, module, {}

    @rule(target=live, count=SIZES, seed=st.none() | st.integers(0, 9))
    def allocate(self, count, seed):
        buffer = self.device.alloc(accy.u32, count)
        self.contents[buffer] = [None] * count
        if seed is not None:
            self.upload(buffer, seed)
        return buffer

    @rule(buffer=live, seed=st.integers(0, 9))
    def upload(self, buffer, seed):
        array = np.random.default_rng(seed).integers(2**32, size=buffer.count, dtype=np.uint32)
        self.device.upload(buffer, array)
        self.contents[buffer] = array.tolist()

    @rule(to=live, source=live, count=SIZES, at=st.integers(0, 3), start=st.integers(0, 3))
    def copy(self, to, source, count, at, start):
        if at + count > to.count or start + count > source.count:
            assert (
                refusal(self.device.copy, to, source, count, at=at, start=start) == "out_of_bounds"
            )
            return
        self.device.copy(to, source, count, at=at, start=start)
        self.contents[to][at : at + count] = self.contents[source][start : start + count]

    @rule(out=live, x=live, factor=st.integers(0, 2**32 - 1))
    def launch(self, out, x, factor):
        pairs = list(zip(self.contents[out], self.contents[x], strict=False))
        count = next((i for i, pair in enumerate(pairs) if None in pair), len(pairs))
        self.device.launch(self.module, grid=count // 32 + 1, args=[out, x, factor, count])
        self.contents[out][:count] = [(a + b * factor) % 2**32 for a, b in pairs[:count]]

    @rule(target=freed, buffer=consumes(live))
    def free(self, buffer):
        self.device.free(buffer)
        del self.contents[buffer]
        return buffer

    @rule(stale=freed, other=live)
    def use_after_free(self, stale, other):
        device = self.device
        assert {
            refusal(device.free, stale),
            refusal(device.download, stale),
            refusal(device.copy, other, stale, 0),
            refusal(device.launch, self.module, grid=1, args=[other, stale, 1, 0]),
        } == {"bad_handle"}

    @invariant()
    def buffers_hold_what_the_model_does(self):
        for buffer, expected in self.contents.items():
            pairs = zip(self.device.download(buffer).tolist(), expected, strict=True)
            assert [None if known is None else found for found, known in pairs] == expected


def refusal(action, *args, **options):
    with pytest.raises(accy.AccyError) as caught:
        action(*args, **options)
    return caught.value.kind


def drive(device):
    module = device.load(accumulate)
    options = settings(
        max_examples=15, stateful_step_count=30, deadline=None, database=None, derandomize=True
    )
    run_state_machine_as_test(lambda: Model(device, module), settings=options)


def test_any_order_of_calls_leaves_what_the_model_says(device):
    drive(device)


def test_so_does_the_table_device():
    drive(TableDevice({"accumulate": Reference(accumulate_on_the_host, writes=(0,))}))
