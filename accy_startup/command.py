"""The entry point of `accy` and `python -m oracle`."""

import sys

from accy_startup.imports import why_hidden

_BAD_INPUT = 2


def main() -> None:
    if message := why_hidden():
        print(f"accy: {message}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
    from oracle.cli import main as run

    run()
