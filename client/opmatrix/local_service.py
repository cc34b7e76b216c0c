"""How commands find an `opmatrix up` or `serve` on this host with the same OPMATRIX_HOME."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from opmatrix_core.nouns import digest
from opmatrix_core.settings import DEFAULT_PORT, Settings

Command = Literal["up", "serve"]


@contextmanager
def advertised(settings: Settings, command: Command, url: str) -> Iterator[None]:
    """The lock goes with the process, so the address of one that was killed misleads nobody."""
    with ExitStack() as stack:
        # Of several services the first is found, and none where the home has no room or no locks.
        with suppress(OSError):
            if not running_url(settings, command):
                file = stack.enter_context(_file(settings, command).open("wb", buffering=0))
                file.write(url.encode())
                fcntl.flock(file, fcntl.LOCK_EX)
        yield


def service_url(settings: Settings) -> str:
    """Where to send a job, or empty. A `serve` may have no worker, so it is not looked for."""
    return settings.url or running_url(settings, "up")


def listening_url(settings: Settings) -> str:
    """Where a browser or a worker should go."""
    found = service_url(settings) or running_url(settings, "serve")
    return found or f"http://127.0.0.1:{DEFAULT_PORT}"


def running_url(settings: Settings, command: Command) -> str:
    """Returns the address of that command, or an empty string if it is not running."""
    with suppress(OSError), _file(settings, command).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return ""


def _file(settings: Settings, command: Command) -> Path:
    """Hosts may share a home, and one's loopback is not another's."""
    return settings.home / f"{command}-{digest(socket.gethostname())}.url"
