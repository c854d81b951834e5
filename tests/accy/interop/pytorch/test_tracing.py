import copy
import dataclasses
import inspect
import types

import numpy as np
import pytest

import accy
from tests.accy.interop.pytorch.support import assert_agrees, randn, run, torch, with_gradients

pytestmark = pytest.mark.extras
nn, F = torch.nn, torch.nn.functional
LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def convnet():
    layers = nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten())


MODULES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 9), nn.LayerNorm(9), nn.GELU()), (2, 3, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), (2, 5, 8)),
    "convnet": (convnet, (2, 4, 9, 8)),
    "convnet in eval": (lambda: convnet().eval(), (2, 4, 9, 8)),
    "lstm": (lambda: nn.LSTM(4, 3, bidirectional=True), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 3), (3, 2, 4)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (2, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), (2, 4)),
    "upsample": (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), (1, 2, 4, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_and_its_gradients_run_on_the_cpu(name):
    make, shape = MODULES[name]
    module = make()
    with torch.no_grad():
        assert_agrees(module, randn(*shape), device="cpu", **LOOSE)
    fn = with_gradients(lambda x: module(x)[0], *module.parameters())
    assert_agrees(fn, randn(*shape, grad=True), **LOOSE)


def test_every_way_to_take_a_gradient():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, grad):
            return grad * 7 * context.saved_tensors[0]

    layer = nn.Linear(3, 3)

    def loss(x):
        return layer(x).tanh().square().sum()

    def by_backward(x):
        layer.zero_grad()
        (loss(x) + Cube.apply(layer.weight).sum()).backward()
        loss(x).backward()
        return x.grad, layer.weight.grad

    def twice(x):
        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    def checkpointed(x):
        return torch.autograd.grad(
            torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False), x
        )

    func = torch.func
    transforms = func.grad(loss), func.vmap(func.grad(loss)), func.jacrev(layer), func.hessian(loss)
    for fn in (by_backward, twice, checkpointed, *transforms):
        assert_agrees(fn, randn(2, 3, grad=True), **LOOSE)


def test_a_program_does_not_depend_on_its_examples_values():
    def fn(x, i):
        return x[i].relu() + x.argmax()

    program = accy.from_torch(fn, torch.zeros(1).expand(4), torch.zeros(2, dtype=torch.int64))
    inputs = randn(4), torch.tensor([3, -2])
    torch.testing.assert_close(run(program, *inputs), fn(*inputs))
    on_meta = accy.from_torch(fn, *(x.to("meta") for x in inputs))
    torch.testing.assert_close(run(on_meta, *inputs), fn(*inputs))


def test_constants_may_steer_python():
    lengths = torch.tensor([1, 3])

    def fn(x):
        parts = x.split(lengths.tolist()) if (lengths + 1).sum() > 2 else None
        return parts, x[torch.arange(4) % 2 == 0], x.repeat_interleave(torch.tensor([1, 0, 2, 1]))

    assert_agrees(fn, randn(4))


def test_autocast_and_inference_mode():
    layer, x = nn.Linear(8, 8), randn(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_agrees(layer, x).outputs[0].format is accy.bf16
    with torch.inference_mode():
        assert_agrees(lambda x: layer(x).reshape(4, 4).contiguous().add_(1).softmax(0), x.clone())


def test_nested_arguments_and_results_keep_their_form():
    @dataclasses.dataclass
    class State:
        total: torch.Tensor
        label: str

    def fn(batch, state, dim):
        state.total = state.total + batch["x"][1].sum(dim)
        return {"state": state, "top": batch["x"][0].max(dim), "nothing": None}

    batch, state = {"x": [randn(2, 3), randn(2, 3, seed=1)]}, State(randn(2), "a")
    program = assert_agrees(fn, batch, state, 1)
    assert [port.name for port in program.inputs] == ["batch.x.0", "batch.x.1", "state.total"]
    result = accy.compile(program, "interp")(batch, state, None)
    np.testing.assert_allclose(result["state"]["total"], state.total + batch["x"][1].sum(1), 1e-6)
    assert accy.parse(str(program)) == program


@pytest.mark.parametrize("fails", [False, True])
def test_tracing_leaves_no_trace(fails):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.calls, self.history = convnet(), 0, []

        def forward(self, x):
            self.calls += 1
            self.last = self.net(x)
            self.history.append(self.last)
            return self.last

    module, x, total = Remembering(), randn(2, 4, 9, 8), torch.zeros(())
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    cache, weight = types.SimpleNamespace(layers=[]), module.net[0].weight
    weight.grad = old_grad = torch.ones_like(weight)
    pending = weight.square().sum()
    before, rng = copy.deepcopy(module.state_dict()), torch.get_rng_state()

    def step(x):
        torch.manual_seed(5)
        optimizer.zero_grad()
        loss = module(x.mul_(2)).sum() + pending
        total.add_(loss)
        loss.backward()
        optimizer.step()
        module.eval().requires_grad_(False)
        cache.layers.append(loss)
        return torch.rand(1) if fails else (weight, total)

    if fails:
        with pytest.raises(accy.AccyError, match=r"aten\.rand"):
            accy.from_torch(step, x)
    else:
        accy.from_torch(step, x)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(x, randn(2, 4, 9, 8))
    assert torch.equal(torch.get_rng_state(), rng)
    assert (module.calls, module.history, cache.layers, dict(optimizer.state)) == (0, [], [], {})
    assert not hasattr(module, "last")
    assert all(each.training for each in module.modules())
    assert (total.item(), total.requires_grad, module.net[0].bias.grad) == (0, False, None)
    assert weight.grad is old_grad
    pending.backward()
    torch.testing.assert_close(weight.grad, 1 + 2 * weight)


def test_a_training_step_gives_the_new_weights_and_statistics():
    module = convnet()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)

    def step(x):
        module(x).square().sum().backward()
        optimizer.step()
        return dict(module.state_dict())

    assert_agrees(step, randn(2, 4, 9, 8), **LOOSE)


def test_ops_carry_the_users_line_in_both_passes():
    def fn(x):
        y = x.sin()
        z = F.linear(y, y)
        return torch.autograd.grad(z.sum(), x)

    first = inspect.getsourcelines(fn)[1]
    ops = accy.from_torch(fn, randn(2, 2, grad=True)).body.ops
    assert {op.source.file for op in ops} == {__file__}
    lines = {(op.name, op.source.line - first) for op in ops if op.name in ("sin", "cos", "dot")}
    assert lines == {("sin", 1), ("cos", 1), ("dot", 2)}


def swallowing(fn):
    def guarded(x):
        try:
            return fn(x)
        except Exception:
            return x

    return guarded


SHARED = torch.zeros(4)
SHARED_PART = SHARED[:2]
REFUSED = [
    (lambda x: F.dropout(x, 0.5), r"bernoulli_.*random"),
    (lambda x: x + torch.randn(4), r"aten\.randn: random"),
    (lambda x: F.scaled_dot_product_attention(*[x[None, None, None]] * 3, dropout_p=0.1), "random"),
    (lambda x: x[x > 0], r"aten\.index: .*depend on the arguments"),
    (lambda x: x.nonzero(), r"aten\.nonzero: "),
    (lambda x: x[x.argmax()].zero_() + x, "imported as a copy"),
    (lambda x: x[x.argmax()] + x.zero_(), "imported as a copy"),
    (lambda x: x[: x.argmax()], "depend on the arguments"),
    (lambda x: x.unique(), r"aten\._unique2: "),
    (lambda x: x if x.sum() > 0 else -x, "control flow"),
    (lambda x: x * x[0].item(), "Python numbers"),
    (lambda x: torch.tensor(x.tolist()), "Python numbers"),
    (lambda x: torch.tensor([x[0], x[1]]), "Python numbers"),
    (lambda x: torch.from_numpy(x.numpy()), r"Tensor\.numpy"),
    (lambda x: torch.fft.rfft(x), r"aten\._fft_r2c: torch\.complex64"),
    (lambda x: F.interpolate(x.byte().view(1, 1, 2, 2), 3, mode="bilinear"), "torch.uint8"),
    (lambda x: x * 1j, "complex"),
    (lambda x: x.lgamma(), r"aten\.lgamma: this op is not supported$"),
    (lambda x: x.view(2, 2).inverse(), r"aten\.linalg_inv_ex: "),
    (lambda x: x.as_strided((2,), (1,), 0), "view of a larger tensor"),
    (lambda x: SHARED_PART.add_(1).sum() + SHARED, "shares memory"),
    (lambda x: SHARED.unsqueeze_(0), "shape of a captured tensor"),
]


@pytest.mark.parametrize(("fn", "reason"), REFUSED)
def test_what_cannot_be_imported_is_refused_by_name_and_line(fn, reason):
    with pytest.raises(accy.AccyError, match=reason) as caught:
        accy.from_torch(fn, randn(6)[2:])
    assert caught.value.kind == "unsupported"
    assert caught.value.source == (__file__, fn.__code__.co_firstlineno)


@pytest.mark.parametrize("fn", [lambda x: x.lgamma(), lambda x: torch.from_numpy(x.numpy()) + 1])
def test_a_refusal_counts_even_if_the_function_catches_it(fn):
    with pytest.raises(accy.AccyError, match="not supported"):
        accy.from_torch(swallowing(fn), randn(4))


def test_a_constant_that_numpy_changes_is_refused():
    array = np.zeros(4, np.float32)
    shared = torch.from_numpy(array)

    def fn(x):
        y = x + shared
        array.fill(3)
        return y + shared

    with pytest.raises(accy.AccyError, match="changed through NumPy") as caught:
        accy.from_torch(fn, randn(4))
    assert caught.value.source == (__file__, fn.__code__.co_firstlineno + 1)
    assert_agrees(lambda x: x + shared, randn(4))


def test_a_constant_is_a_copy_and_its_tensor_stays_resizable():
    weight, x = torch.ones(4), randn(4)
    program = accy.from_torch(lambda x: x * weight, x)
    weight.zero_().resize_(100)
    assert torch.equal(run(program, x), x)


def test_an_encoder_with_a_padding_mask_must_not_use_nested_tensors():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    inputs = randn(1, 3, 4), None, torch.tensor([[False, False, True]])
    with pytest.raises(accy.AccyError, match="enable_nested_tensor=False"):
        accy.from_torch(nn.TransformerEncoder(layer, 1).eval(), *inputs)
    assert_agrees(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval(), *inputs)


def test_a_faulty_function_or_example_is_explained():
    def fn(x):
        return x @ x

    with pytest.raises(accy.AccyError, match="PyTorch cannot trace") as caught:
        accy.from_torch(fn, randn(2, 3))
    assert caught.value.source == (__file__, fn.__code__.co_firstlineno + 1)
    for arguments, reason in [
        ((fn, np.ones((2, 2))), "torch.from_numpy"),
        ((fn, torch.eye(2).to_sparse()), "sparse"),
        ((fn, randn(2), randn(2)), "2 arguments do not fit"),
        ((3, randn(2)), "not a function"),
        ((lambda x: None, randn(2)), "returns no tensor"),
        ((nn.LazyLinear(2), randn(2)), "Call it once"),
    ]:
        with pytest.raises(accy.AccyError, match=reason):
            accy.from_torch(*arguments)
