"""The reference: what the contract allows a program to compute. It knows only the IR."""

from oracle.reference.duals import differentiate, gradient
from oracle.reference.elementary import true_value, ulp_error
from oracle.reference.enclosure import Enclosure
from oracle.reference.evaluation import evaluate
from oracle.reference.verdicts import Judgement, Verdict, is_conclusive, judge, ulp_distance, width

__all__ = [
    "Enclosure",
    "Judgement",
    "Verdict",
    "differentiate",
    "evaluate",
    "gradient",
    "is_conclusive",
    "judge",
    "true_value",
    "ulp_distance",
    "ulp_error",
    "width",
]
