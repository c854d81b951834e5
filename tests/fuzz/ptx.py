"""All that loading a module of PTX does: its signature, tokens, grammar, linking and decoding."""

import re
from pathlib import Path

import accy
import fakegpu

SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("ptx_samples/*.ptx"))]
# A module with several entries is not damaged, so that refusal has no place.
_CLEAR = re.compile(r"line [1-9]\d* of the PTX: |say which entry= to run")


def read(data: bytes):
    """The module, or None if it is refused with a line."""
    try:
        return fakegpu.EmulatedDevice().load(fakegpu.from_ptx(data.decode(errors="replace")))
    except accy.AccyError as error:
        if not _CLEAR.match(error.message):
            raise
        return None


if __name__ == "__main__":
    from tests.fuzz.support import fuzz

    fuzz(read, SAMPLES, "fakegpu.emulator", "accy.backends.ptx.entries")
