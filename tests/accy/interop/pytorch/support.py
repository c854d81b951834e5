import numpy as np
import pytest

import accy

torch = pytest.importorskip("torch")

from accy.interop.pytorch.dtypes import to_array, to_tensor  # noqa: E402
from accy.interop.pytorch.nesting import map_tensors, plain  # noqa: E402


def randn(*shape, seed=0, dtype=None, grad=False):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return x.to(dtype or x.dtype).requires_grad_(grad)


def run(program, *inputs, device="interp"):
    def as_tensor(x):
        return x if x is None else to_tensor(x, accy.ir.as_format(np.asarray(x).dtype))

    arrays = plain(inputs, lambda x: to_array(x) if isinstance(x, torch.Tensor) else None)
    return plain(accy.compile(program, device)(*arrays), as_tensor)


def assert_agrees(fn, *inputs, device="interp", **tolerances):
    """Eager PyTorch runs second, so it also sees whatever the trace left behind."""
    program = accy.from_torch(fn, *inputs)
    actual = run(program, *inputs, device=device)
    copies = map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)
    torch.testing.assert_close(actual, plain(fn(*copies)), equal_nan=True, **tolerances)
    return program


def with_gradients(fn, *weights):
    def both(*xs):
        y = fn(*xs)
        seed = (torch.arange(y.numel()) % 7 - 2.5).reshape(y.shape).to(y.dtype)
        return y, torch.autograd.grad(y, [*(x for x in xs if x.requires_grad), *weights], seed)

    return both
