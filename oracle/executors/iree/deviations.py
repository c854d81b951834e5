from oracle.executors import leeways
from accy.ir import FLOATS
FREEDOMS = frozenset({"flush","excess"})
ULPS = {}
OPEN_CASES = {"reduce":leeways.SUM_OF_ZEROS,"dot":leeways.SUM_OF_ZEROS,"pow":leeways.SIGNALLED_POWER}
