"""Writing text and progress bars to the terminal."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from reports.wording import printable


def show(text: Text) -> None:
    console = Console()
    with console.capture() as captured:
        console.print(text, soft_wrap=True)
    write(captured.get(), sys.stdout)


def say(line: str) -> None:
    write(f"{printable(line)}\n", sys.stdout)


def write_listing(text: str) -> None:
    """Print code as UTF-8 whatever the locale, since it may be redirected to a file."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write(text.rstrip("\n") + "\n", sys.stdout)


def write(text: str, stream: TextIO) -> None:
    """A closed pipe or a full log loses the text, but must not change the exit status."""
    try:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        print(text, end="", file=stream, flush=True)
    except OSError:
        # Python flushes the stream once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """A function of the work done and the total. The bar is only drawn on a terminal."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
