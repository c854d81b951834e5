"""How large a module of PTX may be, and a kernel in it."""

CHARACTERS = 2**25
TOKENS = 10_000_000
STATEMENTS = 1_000_000
TOKEN_LENGTH = 2**16
NESTING = 64  # of braces, parentheses, an array's dimensions, and calls
VARIABLE_BYTES = 2**28

# These are of a kernel, with a copy of each function for every call to it.
INSTRUCTIONS = 500_000
OPERANDS = 5_000_000
LOOPS = 2_000
LIVE_REGISTERS = 16_384
LIVE_REGISTERS_AT_BRANCHES = 30_000_000  # summed over them all
LOCAL_BYTES = 512 * 1024
# Variables and arguments. It is fixed, so a variable has one address in every launch.
REGIONS = 8190
