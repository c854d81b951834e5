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
        status = app(arguments, prog_name="accy", standalone_mode=False)
    except Exception as error:
        status = _report(error)
    sys.exit(status or Status.OK)


def _report(error: Exception) -> Status:
    from accy.ir import AccyError

    if isinstance(error, AccyError):
        _say(str(error))
        return Status.INCOMPLETE if error.kind == "no_device" else Status.BAD_INPUT
    # Typer's errors are Click's, or those of its own copy of Click, according to its version.
    if hasattr(error, "format_message"):
        context, message = getattr(error, "ctx", None), error.format_message()
        if context and message == context.get_help():
            print(message, file=sys.stderr)
        else:
            _say(f"{message} (see `{context.command_path if context else 'accy'} --help`)")
        return Status.BAD_INPUT
    traceback.print_exception(error)
    _say("an internal error; the traceback above is accy's own")
    return Status.INTERNAL_ERROR


def _say(message: str) -> None:
    from oracle.cli.console import write
    from reports.wording import printable

    line = printable(message.replace("\n", " "))
    write(f"accy: {line}\n", sys.stderr)
