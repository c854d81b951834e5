"""The emulator's wall time with every check on, beside an earlier commit's and other simulators'.

Measurements run one at a time in new processes, and every launch's output is checked.
"""

import argparse
import math

from benchmarks.simulators.sections import SECTIONS
from benchmarks.simulators.workloads import WORKLOADS

parser = argparse.ArgumentParser("python -m benchmarks.simulators", description=__doc__)
known = f"sections ({', '.join(SECTIONS)}) or workloads ({', '.join(WORKLOADS)})"
parser.add_argument("names", nargs="*", help=f"run only these {known}")
parser.add_argument("--scale", type=float, default=1.0, help="multiplies each workload's work")
options = parser.parse_args()
if unknown := set(options.names) - {*SECTIONS, *WORKLOADS}:
    parser.error(f"{min(unknown)!r} is not one of the {known}")
if not 0 < options.scale < math.inf:
    parser.error("--scale must be a positive number")

workloads = [name for name in WORKLOADS if name in options.names]
# These have kernels of their own, so naming a workload leaves them out.
others = ("tiny", "spin") if workloads else ()
sections = [name for name in SECTIONS if name in options.names]
for section in sections or [name for name in SECTIONS if name not in others]:
    SECTIONS[section](workloads or list(WORKLOADS), options.scale)
