"""Lines on standard error, which must never cost the work that they tell of."""

import contextlib
import os
import sys
from typing import TextIO


def say(line: str) -> None:
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:  # its reader has gone, or its disk is full
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Send the rest to nowhere, so that no later write fails, nor Python's own at its exit."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
