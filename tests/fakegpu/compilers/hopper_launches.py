"""Small launches of the kernels in `hopper_kernels`, each with the values that it should give."""

from typing import NamedTuple

import numpy as np

import fakegpu
from accy.ptx_kernel import PtxKernel


class Case(NamedTuple):
    kernel: PtxKernel
    grid: tuple
    args: list
    # The position of each output among `args`, and its values in f64.
    expected: dict

    def run(self, device):
        args = [each.copy() if isinstance(each, np.ndarray) else each for each in self.args]
        device.run(self.kernel, grid=self.grid, args=args)
        for at, values in self.expected.items():
            # Weights and results are rounded to f16, which has 11 bits.
            np.testing.assert_allclose(args[at], values, rtol=0, atol=abs(values).max() * 2**-9)


def compiled(name, signature, constants, **options):
    from tests.fakegpu.compilers import hopper_kernels

    function = getattr(hopper_kernels, name)
    sizes = [each for each in function.arg_names if each in ("M", "N", "K")]
    return fakegpu.from_triton(
        function, signature, constants, target="sm_90", multiples_of_16=sizes, **options
    )


def halves(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16)


def matmul(name, rows=64, constants=None, **options):
    """Five steps along k go round a pipeline of three stages. The last is half out of bounds."""
    m, n, k = 128, 128 if name == "persistent" else 64, 144
    a, b, c = halves(0, m, k), halves(1, k, n), np.zeros((m, n), np.float16)
    constants = {"BM": rows, "BN": 64, "BK": 32, **(constants or {})}
    signature, args, at = ["*fp16"] * 3 + ["i32"] * 3, [a, b, c, m, n, k], 2
    if name == "described":
        signature = [
            *(f"tensordesc<fp16[{box}]>" for box in (f"{rows},32", "32,64", f"{rows},64")),
            "i32",
        ]
        args, at = (
            [*(x for each in (a, b, c) for x in (each, *each.shape, each.shape[1], 1)), k],
            10,
        )
    grid = (1,) if name == "persistent" else (m // rows, n // 64)
    kernel = compiled(name, signature, constants, **options)
    return Case(kernel, grid, args, {at: a.astype(float) @ b.astype(float)})


def attention(is_backward, n=256):
    arrays = q, k, v, _ = [halves(seed, n, 32) / np.float16(2) for seed in range(4)]
    queries, keys, values, slopes = (each.astype(float) for each in arrays)
    scores = queries @ keys.T
    logsums = np.log(np.exp(scores).sum(axis=1))
    weights = np.exp(scores - logsums[:, None])
    out, blank, constants = weights @ values, np.zeros_like(q), {"B": 64, "D": 32}
    if not is_backward:
        kernel = compiled("attention", ["*fp16"] * 4 + ["*fp32", "i32"], constants)
        return Case(
            kernel, (n // 64,), [q, k, v, blank, np.zeros(n, "f4"), n], {3: out, 4: logsums}
        )
    deltas = (out * slopes).sum(axis=1)
    by_score = weights * (slopes @ values.T - deltas[:, None])
    signature = ["*fp16"] * 4 + ["*fp32"] * 2 + ["*fp16"] * 3 + ["i32"]
    args = [*arrays, logsums.astype("f4"), deltas.astype("f4"), blank, blank, blank, n]
    expected = {6: by_score @ keys, 7: by_score.T @ queries, 8: weights.T @ slopes}
    return Case(compiled("attention_backward", signature, constants), (n // 64,), args, expected)


CASES = {
    "plain": lambda: matmul("matmul"),
    "descriptors": lambda: matmul("described"),
    "persistent": lambda: matmul("persistent", constants={"SPLIT": False}),
    "specialised": lambda: matmul("persistent", 128, {"SPLIT": True}),
    "cluster": lambda: matmul("described", 128, num_ctas=2),
    "forward": lambda: attention(False),
    "backward": lambda: attention(True),
}
