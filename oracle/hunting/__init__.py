"""Mutation testing: run the ordinary suites on planted faults, to measure what they catch."""

from oracle.hunting.pool import hunt_all
from oracle.hunting.runs import Catch, MutationRun, hunt

__all__ = ["Catch", "MutationRun", "hunt", "hunt_all"]
