"""The `programs` suite: small graphs, valid by construction, that test fusion and schedules."""

from properties.programs.suite import BATCHES, cases, functions, programs

__all__ = ["BATCHES", "cases", "functions", "programs"]
