"""The reference: what the contract allows a program to compute. It knows only the IR."""

# These imports are the interface of the package.
# ruff: noqa: F401
# mypy: implicit-reexport

from accy.host import float_mode as _float_mode

# Modules compute constants as they are imported.
with _float_mode.default_mode():
    from oracle.truth.enclosure import Enclosure
    from oracle.truth.evaluation import evaluate
    from oracle.truth.scalar_ops.elementary import true_value, ulp_error
    from oracle.truth.verdicts import Judgement, is_conclusive, judge, ulp_distance, width
