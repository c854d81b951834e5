"""The elementary functions on f32 and f64, from ops whose bits are the same on every target.

Each is faithful because its error before the last rounding is under half a unit in the last
place. That also makes it exact wherever the format holds the true result. One algorithm serves
both formats, so a sweep over every f32 input tests the reasoning for f64 too.
"""

from __future__ import annotations

from collections.abc import Callable

from accy.expand.elementary import exponential, logarithm, power, sigmoid, trigonometric
from accy.kernel import Value

RULES: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log1p": logarithm.log1p,
    "tanh": sigmoid.tanh,
    "erf": sigmoid.erf,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "atan2": trigonometric.atan2,
    "rsqrt": power.rsqrt,
    "pow": power.pow,
}
