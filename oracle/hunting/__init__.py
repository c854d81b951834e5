"""Hunting planted faults with the ordinary suites, to measure what the harness can find."""

from oracle.hunting.hunts import Catch, Hunt, hunt
from oracle.hunting.pool import hunt_all

__all__ = ["Catch", "Hunt", "hunt", "hunt_all"]
