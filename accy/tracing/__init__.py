"""The builder, the base value and the elementwise functions that every language shares."""

from accy.tracing.rewrite import Rule, copy_op, inline, isolate, prune, rewrite, share
from accy.tracing.trace import Trace, active_trace, current_trace, step, user_source
from accy.tracing.value import Operand, Value, apply, as_number, common_format, natural_format

__all__ = [
    "Operand",
    "Rule",
    "Trace",
    "Value",
    "active_trace",
    "apply",
    "as_number",
    "common_format",
    "copy_op",
    "current_trace",
    "inline",
    "isolate",
    "natural_format",
    "prune",
    "rewrite",
    "share",
    "step",
    "user_source",
]
