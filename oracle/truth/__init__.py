"""The reference: what the contract allows a program to compute. It knows only the IR."""

from oracle.truth.elementary import true_value, ulp_error
from oracle.truth.enclosure import Enclosure
from oracle.truth.evaluation import evaluate
from oracle.truth.verdicts import Judgement, is_conclusive, judge, ulp_distance, width

__all__ = [
    "Enclosure",
    "Judgement",
    "evaluate",
    "is_conclusive",
    "judge",
    "true_value",
    "ulp_distance",
    "ulp_error",
    "width",
]
