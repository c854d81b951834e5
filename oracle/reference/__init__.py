"""The reference: what the contract allows a program to compute. It knows only the IR."""

from oracle.reference.enclosure import Enclosure
from oracle.reference.verdicts import Judgement, Verdict, is_conclusive, judge, ulp_distance, width

__all__ = ["Enclosure", "Judgement", "Verdict", "is_conclusive", "judge", "ulp_distance", "width"]
