"""Run a user's script as `python script.py` would."""

import itertools
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


class _Enough(BaseException):
    """Passes through the script's own `except Exception`."""


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """That of child processes and of C libraries too, which write to the descriptor."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def run_script(path: Path, arguments: Sequence[str], steps: int | None) -> bool:
    """Whether it ended well: by itself, after `steps` optimizer steps, or by Ctrl-C."""
    taken = itertools.count(1)

    def count(*_: object) -> None:
        if steps and next(taken) >= steps:
            raise _Enough

    argv, search = sys.argv, sys.path[:]
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with register_optimizer_step_post_hook(count):
            runpy.run_path(str(path.absolute()), run_name="__main__")
    except (_Enough, KeyboardInterrupt):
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
