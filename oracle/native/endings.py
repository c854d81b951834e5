"""How a process ended, in words."""

import signal


def ending(status: int) -> str:
    if -status in signal.valid_signals():
        return f"It was killed by {signal.Signals(-status).name}."
    return f"It ended with status {status}."
