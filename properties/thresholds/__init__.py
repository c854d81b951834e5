"""The `thresholds` suite: fixed programs that take each side of every decision of the compiler."""

from properties.thresholds.suite import BATCHES, ROWS, cases

__all__ = ["BATCHES", "ROWS", "cases"]
