"""The `accy` command. Each command imports its work when it runs, so that help comes at once."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

from oracle.cli.commands import app
from oracle.cli.options import Status

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    try:
        app(arguments, prog_name="accy")
    except Exception as error:
        from accy.ir import AccyError
        from reports.terminal import printable

        if isinstance(error, AccyError):
            print(f"accy: {printable(str(error).replace(chr(10), ' '))}", file=sys.stderr)
            sys.exit(Status.INCOMPLETE if error.kind == "no_device" else Status.BAD_INPUT)
        traceback.print_exc()
        print("accy: an internal error; the traceback above is accy's own", file=sys.stderr)
        sys.exit(Status.INTERNAL_ERROR)
