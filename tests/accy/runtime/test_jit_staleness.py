"""`jit` never answers with code that was compiled for values which have since changed."""

import enum
import functools
from collections import ChainMap
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

import accy
from tests.accy.tensor.support import vector

jit = functools.partial(accy.jit, device="interp")
ONE = vector([1])
SCALE = 2.0


def value(y):
    return y.numpy().item()


@dataclass(frozen=True)
class Settings:
    scale: object = field(compare=False)

    def apply(self, x):
        return x * self.scale


@dataclass(unsafe_hash=True)
class Mutable:
    scale: float


class Model:
    bias = 0.0

    def __init__(self):
        self.layers = [SimpleNamespace(w=vector([2]))]

    @property
    def weight(self):
        return self.layers[0].w

    def forward(self, x):
        return x * self.weight + self.bias

    __call__ = forward


class Labelled(float):
    pass


@pytest.mark.parametrize(
    "argument",
    [
        Model(),
        Model().forward,
        Mutable(1),
        Labelled(1),
        Settings([1]),
        Settings((1, Model())),
        Settings(ONE),
        functools.partial(max, Model()),
        [].append,
    ],
)
def test_an_argument_that_could_change_is_refused(argument):
    with pytest.raises(accy.AccyError, match=r"argument extra: .*could change.*frozen dataclass"):
        jit(lambda x, extra: x)(ONE, extra=argument)


def test_static_arguments_are_told_by_value_type_and_sign():
    Mode = enum.IntEnum("Mode", "A B")
    seen = []
    record = jit(lambda x, setting: seen.append(setting) or x)

    def settings():
        plain = [1, 1.0, True, Mode.A, 0.0, -0.0, float("nan"), "1", accy.f16, np.float32, abs]
        nested = [None, (1,), (1.0,), np.float32(1), slice(1), Settings(2).apply, accy.exp]
        return [*plain, *map(Settings, plain + nested)]

    for setting in settings() + settings():
        record(ONE, setting)
    assert repr(seen) == repr(settings())


def test_a_changed_global_is_seen(monkeypatch):
    def helper(x):
        return x * SCALE

    slope = jit(accy.grad(lambda x: helper(x).sum()))
    assert value(slope(ONE)) == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert value(slope(ONE)) == 5


@pytest.mark.parametrize("wrap", [lambda a: accy.tensor(a, "i"), lambda a: a])
def test_a_write_to_a_captured_array_is_seen(wrap):
    array = np.float32([2])
    weights = {"w": wrap(array)}
    scaled = jit(lambda x: x * accy.constant(weights["w"], "i"))
    assert value(scaled(ONE)) == 2
    array[0] = 3
    assert value(scaled(ONE)) == 3
    weights["w"] = wrap(np.float32([4]))
    assert value(scaled(ONE)) == 4


@pytest.mark.parametrize(
    "function_of", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)]
)
def test_a_changed_attribute_is_seen(function_of):
    model = Model()
    forward = jit(function_of(model))
    assert value(forward(ONE)) == 2
    model.layers[0].w = vector([9])
    assert value(forward(ONE)) == 9
    model.bias = 1.0
    assert value(forward(ONE)) == 10


def test_a_change_behind_a_function_argument_is_seen():
    scale = 2.0
    apply = jit(lambda x, function: function(x))

    def scaled(x):
        return x * scale

    assert value(apply(ONE, scaled)) == 2
    scale = 3.0
    assert value(apply(ONE, scaled)) == 3


def test_what_the_function_does_not_read_or_changes_itself_traces_nothing():
    model, count = Model(), 0

    @jit
    def forward(x):
        nonlocal count
        count += 1
        return model(x)

    for model.steps in range(3):
        model.bias = float("0.5")
        forward(ONE)
        forward(np.float32(1))
    assert count == 2


def test_a_custom_call_that_is_registered_again_is_seen():
    call = jit(lambda x: accy.custom_call("registered_twice", 1, [x], x.spec))
    for number in (2, 3):
        buffers = [accy.kernel.buffer(accy.f32, 1)] * 2
        fill = accy.kernel.define(*buffers, grid=1, block=1)(lambda x, out: out.store(0, number))  # noqa: B023
        accy.register_custom_call("registered_twice", 1, fill)
        assert value(call(ONE)) == number


@pytest.mark.parametrize("settings", [SimpleNamespace(), Model()])
def test_an_attribute_whose_name_is_computed_is_seen(settings):
    forward = jit(lambda x: x * sum(getattr(settings, f"w{at}") for at in range(2)))
    for settings.w0, settings.w1 in (1.0, 2.0), (1.0, 5.0):
        assert value(forward(ONE)) == settings.w0 + settings.w1


def test_getattr_of_a_literal_name_watches_no_other_attribute():
    settings, traces = SimpleNamespace(), []
    forward = jit(lambda x: traces.append(x) or x * getattr(settings, "scale", 2.0))
    for settings.steps in range(3):
        forward(ONE)
    assert len(traces) == 1
    settings.scale = 5.0
    assert value(forward(ONE)) == 5


def test_an_item_of_a_librarys_mapping_is_seen():
    settings = ChainMap({}, {"scale": 2.0})
    forward = jit(lambda x: x * settings["scale"])
    assert value(forward(ONE)) == 2
    settings["scale"] = 3.0
    assert value(forward(ONE)) == 3


def test_a_change_to_what_the_function_set_up_on_first_use_is_seen():
    state = SimpleNamespace(w=None)

    @jit
    def forward(x):
        state.w = state.w or 2.0
        return x * state.w

    assert value(forward(ONE)) == 2
    state.w = 7.0
    assert value(forward(ONE)) == 7


@pytest.mark.extras
def test_a_changed_parameter_of_a_pytorch_module_is_seen():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 1)
    forward = jit(lambda x: x * accy.tensor(layer.bias, "n"))
    for number in 2, 3:
        torch.nn.init.constant_(layer.bias, number)
        assert value(forward(ONE)) == number
