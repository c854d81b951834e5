"""Faults to plant in the compiler, to show that the suites and the judge would find them."""

from properties.faults import backends, expansions, passes, schedules, transforms
from properties.faults.planting import Edit, Kind, PlantedFault

__all__ = ["FAULTS", "Edit", "Kind", "PlantedFault"]

FAULTS = {
    fault.name: fault
    for module in (transforms, passes, schedules, expansions, backends)
    for fault in module.FAULTS
}
