"""The ATen ops that are translated directly, by name. All others are decomposed into these."""

from accy.interop.pytorch.rules import (
    convolution,
    elementwise,
    indexing,
    matmul,
    pooling,
    reductions,
    resampling,
)
from accy.interop.pytorch.rules.table import Rule

RULES: dict[str, Rule] = {
    name: rule
    for module in (convolution, elementwise, indexing, matmul, pooling, reductions, resampling)
    for name, rule in module.RULES.items()
}
