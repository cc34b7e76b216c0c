"""Run a user's script as `python script.py` would."""

import os
import runpy
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error, for child processes and C libraries too."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def run_script(path: Path, arguments: Sequence[str]) -> bool:
    """Whether it ended well: by itself, by Ctrl-C, or because its launcher told it to."""
    argv, search = sys.argv, sys.path[:]
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with _on_termination(signal.default_int_handler):
            runpy.run_path(str(path.absolute()), run_name="__main__")
    except KeyboardInterrupt:
        pass
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return not stop.code
    except Exception:
        traceback.print_exc()
        return False
    finally:
        sys.argv, sys.path[:] = argv, search
    return True


def finishing() -> AbstractContextManager[None]:
    """torchrun ends every rank once one has failed, but each has a report to write first."""
    return _on_termination(signal.SIG_IGN)


@contextmanager
def _on_termination(handler: Any) -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
