"""The builder, the base value and the elementwise functions that every language shares."""

# These imports are the interface of the package.
# ruff: noqa: F401
# mypy: implicit-reexport

from accy.tracing.rewrite import Rule, copy_op, inline, isolate, prune, rewrite, share
from accy.tracing.trace import Trace, active_trace, current_trace, step, user_source
from accy.tracing.value import Operand, Value, apply, as_number, common_format, natural_format
