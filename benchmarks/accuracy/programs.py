"""The programs, written once against a set of layers that each implementation supplies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from accy.ir import Array

# Inputs of normalisations are as small as GPT-2's embeddings are, which is where epsilon matters.
_EMBEDDING = 0.05
_TOKENS, _WIDTH, _HEADS, _VOCABULARY = 64, 128, 4, 256

# Inputs on which rounding errors are not independent. Truncation always loses from a positive sum,
# constants all round alike, and a sum stagnates after one huge term.
HARD_KINDS = "positive", "constant", "one huge term"


@dataclass(frozen=True)
class Input:
    """Normal values, or token ids below `limit`."""

    shape: tuple[int, ...]
    spread: float = 1.0
    mean: float = 0.0
    limit: int = 0
    is_trained: bool = True

    def draw(self, random: Generator, kind: str) -> Array:
        if self.limit:
            return random.integers(self.limit, size=self.shape)
        x = random.standard_normal(self.shape)
        if kind == "positive":
            x = np.abs(x)
        elif kind == "constant":
            x = np.full(self.shape, random.uniform(0.05, 1))
        elif kind == "one huge term" and x.ndim > 1:
            x = np.abs(x) / 2**11
            x[..., 0] = x[..., 0, :] = 2
        return (self.mean + self.spread * x).astype(np.float32)


@dataclass(frozen=True)
class Network:
    """`function` takes the layers and an iterator over the inputs. `uses` names what can break."""

    name: str
    function: Callable[[Any, Iterator[Any]], Any]
    inputs: tuple[Input, ...]
    uses: str


def _take(xs: Iterator[Any], count: int) -> list[Any]:
    return [next(xs) for _ in range(count)]


def _dense(fan_in: int, fan_out: int) -> tuple[Input, ...]:
    return Input((fan_in, fan_out), fan_in**-0.5), Input((fan_out,), 0.02)


def _affine(width: int) -> tuple[Input, ...]:
    return Input((width,), 0.1, 1.0), Input((width,), 0.1)


def _filters(fan_in: int, fan_out: int, size: int) -> Input:
    return Input((fan_out, fan_in, size, size), (fan_in * size * size) ** -0.5)


def _mlp(ops: Any, x: Any, xs: Iterator[Any]) -> Any:
    return ops.linear(ops.gelu(ops.linear(x, *_take(xs, 2))), *_take(xs, 2))


def _swiglu(ops: Any, xs: Iterator[Any]) -> Any:
    x = ops.rms_norm(*_take(xs, 2))
    gate, up = ops.linear(x, *_take(xs, 2)), ops.linear(x, *_take(xs, 2))
    return ops.linear(ops.silu(gate) * up, *_take(xs, 2))


def _block(ops: Any, x: Any, xs: Iterator[Any]) -> Any:
    qkv = ops.linear(ops.layer_norm(x, *_take(xs, 2)), *_take(xs, 2))
    heads = qkv.reshape(1, _TOKENS, 3 * _HEADS, -1).swapaxes(1, 2)
    q, k, v = (heads[:, at : at + _HEADS] for at in range(0, 3 * _HEADS, _HEADS))
    mixed = ops.attention(q, k, v).swapaxes(1, 2).reshape(_TOKENS, _WIDTH)
    x = x + ops.linear(mixed, *_take(xs, 2))
    return x + _mlp(ops, ops.layer_norm(x, *_take(xs, 2)), xs)


_MLP = *_dense(_WIDTH, 4 * _WIDTH), *_dense(4 * _WIDTH, _WIDTH)
_BLOCK = (
    *(*_affine(_WIDTH), *_dense(_WIDTH, 3 * _WIDTH), *_dense(_WIDTH, _WIDTH)),
    *(*_affine(_WIDTH), *_MLP),
)


def _gpt2(ops: Any, xs: Iterator[Any]) -> Any:
    ids, table, positions = _take(xs, 3)
    x = ops.embedding(ids, table) + positions
    for _ in range(6):
        x = _block(ops, x, xs)
    return ops.linear(ops.layer_norm(x, *_take(xs, 2)), *_take(xs, 2))


_GPT2 = (
    Input((_TOKENS,), limit=_VOCABULARY, is_trained=False),
    *(Input((rows, _WIDTH), _EMBEDDING / 2**0.5) for rows in (_VOCABULARY, _TOKENS)),
    *_BLOCK * 6,
    *(*_affine(_WIDTH), *_dense(_WIDTH, _VOCABULARY)),
)

# The input channels, output channels and stride of ResNet-18's blocks, at an eighth of its width.
_STAGES = [(8, 8, 1), (8, 8, 1)] + [
    block for width in (16, 32, 64) for block in ((width // 2, width, 2), (width, width, 1))
]


def _resnet18(ops: Any, xs: Iterator[Any]) -> Any:
    def convolved(x: Any, stride: int) -> Any:
        return ops.frozen_batch_norm(ops.conv(x, next(xs), stride), *_take(xs, 4))

    x = ops.max_pool(ops.relu(convolved(next(xs), 2)))
    for _, _, stride in _STAGES:
        y = convolved(ops.relu(convolved(x, stride)), 1)
        x = ops.relu(y + (x if stride == 1 else convolved(x, stride)))
    return ops.linear(ops.average_pool(x), *_take(xs, 2))


def _resnet18_inputs() -> Iterator[Input]:
    def convolved(fan_in: int, fan_out: int, size: int) -> tuple[Input, ...]:
        mean = Input((fan_out,), 0.1, is_trained=False)
        variance = Input((fan_out,), 0.05, 0.6, is_trained=False)
        return _filters(fan_in, fan_out, size), mean, variance, *_affine(fan_out)

    yield from (Input((2, 3, 64, 64)), *convolved(3, 8, 7))
    for fan_in, fan_out, stride in _STAGES:
        yield from (*convolved(fan_in, fan_out, 3), *convolved(fan_out, fan_out, 3))
        yield from convolved(fan_in, fan_out, 1) if stride > 1 else ()
    yield from _dense(64, 100)


def _conv_block(ops: Any, xs: Iterator[Any]) -> Any:
    return ops.relu(ops.batch_norm(ops.conv(*_take(xs, 2), 1), *_take(xs, 2)))


_ROWS = Input((_TOKENS, 256), _EMBEDDING)
_STREAM = Input((_TOKENS, _WIDTH), _EMBEDDING)
_TRANSFORMER = "matmul epsilon variance gelu mask"


def _top_1(ops: Any, xs: Iterator[Any]) -> Any:
    return ops.embedding(ops.linear(*_take(xs, 3)).argmax(-1), next(xs))


# Among so many rows, some always have a near tie in 16 bits.
TOP_1 = Network("top-1", _top_1, (Input((2048, 32)), *_dense(32, 8), Input((8, 16))), "matmul")

NETWORKS = (
    Network(
        "linear", lambda ops, xs: ops.linear(*xs), (Input((32, 4096)), *_dense(4096, 64)), "matmul"
    ),
    Network(
        "layer norm",
        lambda ops, xs: ops.layer_norm(*xs),
        (_ROWS, *_affine(256)),
        "epsilon variance",
    ),
    Network("RMS norm", lambda ops, xs: ops.rms_norm(*xs), (_ROWS, _affine(256)[0]), "epsilon"),
    Network("GELU", lambda ops, xs: ops.gelu(*xs), (Input((_TOKENS, 256), 1.5),), "gelu"),
    Network("softmax", lambda ops, xs: ops.softmax(*xs), (Input((8, 8192), 3.0),), ""),
    Network(
        "attention", lambda ops, xs: ops.attention(*xs), (Input((1, 2, 64, 32)),) * 3, "matmul mask"
    ),
    Network(
        "MLP",
        lambda ops, xs: _mlp(ops, next(xs), xs),
        (Input((_TOKENS, _WIDTH)), *_MLP),
        "matmul gelu",
    ),
    Network(
        "SwiGLU",
        _swiglu,
        (_STREAM, _affine(_WIDTH)[0], *_dense(_WIDTH, 256) * 2, *_dense(256, _WIDTH)),
        "matmul epsilon",
    ),
    Network(
        "conv block",
        _conv_block,
        (Input((2, 16, 8, 8), _EMBEDDING), _filters(16, 32, 3), *_affine(32)),
        "matmul epsilon variance",
    ),
    Network("block", lambda ops, xs: _block(ops, next(xs), xs), (_STREAM, *_BLOCK), _TRANSFORMER),
    Network("GPT-2", _gpt2, _GPT2, _TRANSFORMER),
    Network("ResNet-18", _resnet18, tuple(_resnet18_inputs()), "matmul epsilon"),
)
