"""Python's search for reference cycles, which takes a third of the time of opening many cells."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# New objects between searches. Cells hold no cycles, and a handful of ops is gone before this.
THRESHOLD = 100_000


@contextmanager
def collected_rarely() -> Iterator[None]:
    """Searches less often, but only within the block, since the process may be a user's own."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < THRESHOLD:  # switched off, or another thread has raised it
        yield
        return
    gc.set_threshold(THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
