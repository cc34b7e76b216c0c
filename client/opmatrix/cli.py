"""The `opmatrix` command. Only the module of the command that runs is imported."""

import atexit
import contextlib
import errno
import gc
import importlib
import os
import pkgutil
import sys
from typing import Any

import click

from opmatrix import commands
from opmatrix.output import plain
from opmatrix_core.errors import OpmatrixError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class Refusal(click.ClickException):
    exit_code = 2  # 1 is a verdict


class Discovered(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        modules = _modules()
        if cmd_name in modules:
            command: click.Command = importlib.import_module(modules[cmd_name]).command
            return command
        if ctx.resilient_parsing:
            return None
        from difflib import get_close_matches

        close = get_close_matches(cmd_name, modules, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise click.UsageError(f'No command is called "{cmd_name}".{hint}', ctx)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # Imports make many objects and little garbage. Searching them for reference cycles, on
        # the way and again at the exit, would take a fifth of a short command.
        if sys.argv[1:2] != ["scan"]:  # a user's script may rely on that search to free tensors
            gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        try:
            return super().__call__(*arguments, **options)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                _explain(error)
            else:
                sys.excepthook(*sys.exc_info())
            # Python would exit 1, which a script would take for a verdict.
            sys.exit(Refusal.exit_code)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OpmatrixError as error:
            raise Refusal(plain(str(error))) from error
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=Discovered, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="opmatrix")
def main() -> None:
    """Is bf16 backward valid for op X on arch Y? Answers with evidence."""


def _explain(error: OSError) -> None:
    with contextlib.suppress(OSError):
        what = error.filename2 or error.filename or "the output"
        Refusal(plain(f"Cannot use {what}: {error.strerror}.")).show()
    for stream in (1, 2):  # or Python would try to write what is left, and fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _modules() -> dict[str, str]:
    return {
        module.name.rstrip("_").replace("_", "-"): f"{commands.__name__}.{module.name}"
        for module in pkgutil.iter_modules(commands.__path__)
    }
