import copy
import os
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest

import accy
from accy.runtime.executable import Executable
from tests.accy.interop.pytorch.support import randn, torch

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("error:accy leaves")]
nn, F = torch.nn, torch.nn.functional
ROOT = Path(__file__).parents[4]
LOOSE = {"rtol": 1e-4, "atol": 1e-5}


def compiled(fn, **options):
    from accy.interop.pytorch.backend import backend

    return torch.compile(fn, backend=backend, **options)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Each call of a program: its executable, arguments and results."""
    torch.manual_seed(0)
    torch.compiler.reset()
    seen, call = [], Executable.__call__

    def recorded(executable, *args):
        seen.append((executable, args, call(executable, *args)))
        return seen[-1][2]

    monkeypatch.setattr(Executable, "__call__", recorded)
    return seen


def convnet():
    layers = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


def language_model():
    layers = nn.Embedding(11, 8), nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
    return nn.Sequential(*layers, nn.Linear(8, 11))


MODELS = {
    "convnet": (convnet, lambda: torch.randn(4, 3, 8, 8)),
    "channels last": (
        lambda: convnet().to(memory_format=torch.channels_last),
        lambda: torch.randn(4, 8, 8, 3).permute(0, 3, 1, 2),
    ),
    "language model": (language_model, lambda: torch.randint(11, (2, 5))),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_and_then_inference_agree_with_eager(name, calls):
    make, batch = MODELS[name]
    eager = make()
    ours = copy.deepcopy(eager)
    function = compiled(ours, fullgraph=True)
    for _ in range(2):
        x = batch()
        for model, call in (eager, eager), (ours, function):
            model.zero_grad()
            call(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        gradients = ([p.grad for p in model.parameters()] for model in (ours, eager))
        torch.testing.assert_close(*gradients, **LOOSE)
        torch.testing.assert_close(ours.state_dict(), eager.state_dict(), **LOOSE)
    assert [each for each, _, _ in calls] == [calls[0][0], calls[1][0]] * 2
    with torch.inference_mode():
        torch.testing.assert_close(function.eval()(x), eager.eval()(x), **LOOSE)


@pytest.mark.parametrize("mask", [None, "padding", "causal"])
def test_the_fused_ops_of_transformer_layers_in_evaluation(mask):
    options = {"batch_first": True, "norm_first": bool(mask)}
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu" if mask else "relu", **options).eval()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.5)
    hidden = torch.ones(4, 4, dtype=torch.bool).triu(1)
    causal, padding = (hidden if mask == name else None for name in ("causal", "padding"))

    def fn(x):
        attention, how = layer.self_attn, (padding, mask != "causal", causal, mask is None)
        weights = attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()
        masks = (hidden, int(mask == "padding")) if mask else (None, None)
        fused = torch._native_multi_head_attention(
            x, x, x, 8, 2, *weights, masks[0], True, how[3], masks[1]
        )
        return layer(x, causal, padding), fused, attention(x, x, x, *how)

    with torch.no_grad():
        x = randn(4, 4, 8)
        torch.testing.assert_close(compiled(fn, fullgraph=True)(x), fn(x), **LOOSE)


VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, 2:7:2],
    "expanded": lambda x: x[2].expand(3, 8),
    "overlapping": lambda x: x[1].unfold(0, 3, 2),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_go_in_and_out_with_eager_s_strides_and_no_copy(name, calls):
    def fn(x):
        y = x * 2
        return y, y.T[1:], x[:, 1], x.view(torch.int32)

    x = VIEWS[name](randn(6, 8))
    results = compiled(fn)(x)
    torch.testing.assert_close(results, fn(x), check_stride=True, rtol=0, atol=0)
    if x.numel():
        ((_, (argument,), (output, _)),) = calls
        assert argument.ctypes.data == x.data_ptr() == results[3].data_ptr()
        assert output.ctypes.data == results[0].data_ptr()
        assert results[1].untyped_storage().data_ptr() == results[0].data_ptr()


def test_gradients_that_pytorch_keeps_as_flags():
    x = randn(4, grad=True)
    function, negated = compiled(lambda x: x * 2), torch._neg_view(torch.ones(4))
    assert torch.autograd.grad(function(x), x, negated)[0].tolist() == [-2] * 4
    assert torch.autograd.grad(function(x).sgn().sum(), x)[0].tolist() == [0] * 4


def test_as_strided_sees_the_whole_storage():
    def fn(x):
        return (x * 2)[4:].as_strided((2, 2), (1, 3), 1) + x[1:].as_strided((2, 2), (1, 1))

    x = randn(9, grad=True)
    ours, theirs = ((y, torch.autograd.grad(y.sum(), x)) for y in (compiled(fn)(x), fn(x)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("part", [slice(4, None), slice(4, None, 2)], ids=str)
def test_as_strided_sees_the_whole_storage_after_a_write_to_a_part(part):
    def fn(x):
        copied = torch.slice_scatter(x, x[:1] * 2, 0, 0, 1)
        x[0].add_(1)
        return copied[1:].as_strided((3,), (1,), 0) * 2, x.as_strided((2,), (1,)) * 2

    torch.testing.assert_close(compiled(fn)(randn(12)[part]), fn(randn(12)[part]))


def test_a_view_that_negates_keeps_its_sign():
    for fn, x in [
        (lambda x: x.conj().imag * 2, torch.randn(3, dtype=torch.complex64)),
        (lambda x: torch._neg_view(x * 2)[1:], randn(3)),
    ]:
        with pytest.warns(UserWarning, match="accy leaves"):
            torch.testing.assert_close(compiled(fn)(x), fn(x))


def test_a_result_on_another_device_is_not_made_on_the_cpu():
    with pytest.warns(UserWarning, match="its result is on meta"):
        assert compiled(lambda x: (x * 2).to("meta"))(randn(3)).is_meta


def test_sparse_gradients_are_added_by_pytorch():
    def fn(table, ids):
        return F.embedding(ids, table, sparse=True) * F.embedding(ids + 1, table, sparse=True)

    table, ids = randn(4, 3, grad=True), torch.tensor([1, 2])
    losses = [f(table, ids).sum() for f in (compiled(fn), fn)]
    with pytest.warns(UserWarning, match="sparse and nested"):
        ours, theirs = (torch.autograd.grad(loss, table)[0] for loss in losses)
    assert ours.is_sparse
    torch.testing.assert_close(ours.to_dense(), theirs.to_dense())


def test_writes_reach_arguments_and_their_aliases():
    def fn(x, part):
        part.mul_(2)
        x[0] += 1
        return x.sum(0)

    ours, theirs = randn(3, 4), randn(3, 4)
    torch.testing.assert_close(compiled(fn)(ours, ours[:, 1]), fn(theirs, theirs[:, 1]))
    assert torch.equal(ours, theirs)


def test_a_result_can_be_changed_in_place_unless_the_gradient_needs_it():
    linear, x = nn.Linear(4, 3), randn(2, 5, 4, grad=True)
    ours, theirs = (torch.autograd.grad(f(x).relu_().sum(), x) for f in (compiled(linear), linear))
    torch.testing.assert_close(ours, theirs)
    loss = compiled(linear)(x).sum()
    with torch.no_grad():
        linear.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_graph_breaks_and_several_sizes(calls):
    def fn(x, w):
        y = (x @ w).reshape(-1, 2) / x.shape[0]
        return y.tanh() if y.sum() > 0 else y.sin()

    function, w = compiled(fn), randn(4, 6, grad=True)
    for rows, sign in (3, 1), (5, 1), (7, -1), (5, -1):
        x = sign * randn(rows, 4)
        ours, theirs = function(x, w), fn(x, w)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (ours, theirs)))
    known = {each for each, _, _ in calls}
    function(x, w)
    assert {each for each, _, _ in calls} == known


def test_python_numbers_that_change():
    function, x = compiled(lambda x, n, scale: x[:n] * scale + n), randn(9)
    for n, scale in (2, 0.5), (3, 1.5), (4, 2.5):
        torch.testing.assert_close(function(x, n, scale), x[:n] * scale + n)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_draws_the_numbers_that_eager_does(checkpointed):
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 4), nn.Dropout(0.25))

    def fn(x):
        if checkpointed:
            return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
        return model(x) + torch.randn(4)

    def two_steps(fn):
        torch.manual_seed(1)
        results = [fn(x), fn(x)]
        return results, torch.autograd.grad(sum(results).sum(), x), torch.rand(1)

    x = randn(5, 8, grad=True)
    torch.testing.assert_close(two_steps(compiled(fn, options={"fallback": False})), two_steps(fn))


def test_autocast():
    linear, x = nn.Linear(8, 4), randn(3, 8, grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = compiled(linear)(x), linear(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))


def test_autocast_around_one_backward_call_does_not_change_later_ones():
    linear, x = nn.Linear(8, 4), randn(3, 8, grad=True)
    function = compiled(linear)
    loss = function(x).sum()
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    ours, theirs = (torch.autograd.grad(f(x).sum(), x) for f in (function, linear))
    torch.testing.assert_close(ours, theirs)


LACKING = {
    "lgamma": lambda x: torch.lgamma(x.exp()).T * 2,
    "fft": lambda x: torch.fft.rfft(x * 2).abs() + 1,
    "slogdet": lambda x: torch.linalg.slogdet(x * 2)[1] + 1,
    "index": lambda x: (x * 2)[x > 0].sin(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
}


@pytest.mark.parametrize("name", LACKING)
def test_an_op_that_accy_lacks_runs_in_pytorch_with_a_warning(name, calls):
    x, fn = randn(3, 3, grad=True), LACKING[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = compiled(fn, fullgraph=True)(x)
        assert len(calls) >= 2
        gradient = torch.autograd.grad(ours.sum(), x)
    assert any("accy leaves" in str(x.message) and name in str(x.message) for x in caught)
    theirs = fn(x)
    torch.testing.assert_close((ours, gradient), (theirs, torch.autograd.grad(theirs.sum(), x)))


def test_without_fallback_it_names_the_op_and_the_line():
    with pytest.raises(accy.AccyError, match=r"test_backend.py:\d+: aten.lgamma"):
        compiled(LACKING["lgamma"], options={"fallback": False})(randn(3, 3))


def test_a_bad_index_and_a_failed_assertion_raise_as_in_eager():
    def fn(table, ids):
        torch._assert_async(ids[0] != 3, "not three")
        return F.embedding(ids, table) * 2

    function, table = compiled(fn), randn(5, 2)
    for ids in [0, 5], [0, -1]:
        with pytest.raises(IndexError, match="out of range"):
            function(table, torch.tensor(ids))
    with pytest.raises(RuntimeError, match="not three"):
        function(table, torch.tensor([3, 0]))
    assert torch.equal(function(table, torch.tensor([0, 4])), table[[0, 4]] * 2)


def test_options(calls):
    compiled(torch.sin, options={"math": "contract"})(randn(3))
    assert calls[0][0].program.math == {"contract"}
    bad = [
        ({"options": {"maths": "fast"}}, "no option 'maths'"),
        ({"options": {"math": "quick"}}, "not a freedom"),
        ({"options": {"fallback": "no"}}, "must be a bool"),
        ({"mode": "max-autotune"}, "no mode"),
    ]
    for options, words in bad:
        with pytest.raises(Exception, match=words):
            compiled(torch.cos, **options)(randn(3))
    with pytest.raises(accy.AccyError, match="takes dense CPU tensors, not one on meta"):
        compiled(torch.tan)(torch.empty(3, device="meta"))


TRAINING = """
import hashlib, sys, torch
from torch import nn
assert "accy" not in sys.modules
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Dropout(0.1),
    nn.Linear(8 * 30 * 30, 64), nn.LayerNorm(64),
)
loss_of = torch.compile(lambda x: model(x).square().mean() + x.sum(), backend="accy")
for _ in range(3):
    model.zero_grad()
    loss = loss_of(torch.rand(32, 3, 32, 32))
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= weight.grad / 8
tensors = loss.detach(), *model.state_dict().values()
assert all(each.isfinite().all() for each in tensors)
print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
"""


def test_the_entry_point_trains_to_the_same_bits_on_any_number_of_threads(tmp_path):
    """The checkout's own entry point is registered here, whatever was installed."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "checkout-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: checkout\nVersion: 0\n")
    target = points["torch_dynamo_backends"]["accy"]
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\naccy = {target}\n")

    def digest(threads):
        names = "ACCY_NUM_THREADS", "OMP_NUM_THREADS", "PYTHONHASHSEED"
        path = os.pathsep.join(map(str, (ROOT, tmp_path)))
        env = {**os.environ, **dict.fromkeys(names, str(threads)), "PYTHONPATH": path}
        command = sys.executable, "-c", TRAINING
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert digest(1) == digest(5) != ""
