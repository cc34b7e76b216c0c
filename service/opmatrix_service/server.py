"""The service as a process, or as a thread of one."""

import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

import uvicorn

from opmatrix_core.errors import Unavailable
from opmatrix_core.settings import DEFAULT_PORT, Settings, is_loopback
from opmatrix_service.app import create_app
from opmatrix_service.db.store import Store
from opmatrix_service.http import tokens
from opmatrix_service.queue import background
from opmatrix_service.queue.broker import Broker
from opmatrix_service.queue.wakeups import Bell
from opmatrix_service.results import judgements

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, bell: Bell) -> None:
        super().__init__(config)
        self._bell = bell

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._bell.close()  # or it would wait for the heartbeats that are being held
        await super().shutdown(sockets)


@contextmanager
def running(settings: Settings, host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    """Serve from a thread, and yield the address. Port 0 takes a free one."""
    with _prepared(settings, host, port) as (server, listener, url):
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def serve(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    meanwhile: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Serves until SIGTERM or Ctrl-C. `meanwhile` is entered with the address."""
    with _prepared(settings, host, port) as (server, listener, url), meanwhile(url):
        # Uvicorn raises the signal again once it has stopped, which would skip the clean-up.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        gc.freeze()  # or each full collection would walk every module again
        log.info("listening", extra={"facts": {"url": url}})
        server.run([listener])


@contextmanager
def _prepared(
    settings: Settings, host: str, port: int
) -> Iterator[tuple[uvicorn.Server, socket.socket, str]]:
    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(settings)))
        broker = stack.enter_context(closing(Broker(settings)))
        tokens.ensure_local(store)
        judgements.refresh(store)
        app = create_app(store, loopback=is_loopback(host), broker=broker)
        listener = stack.enter_context(_listen(host, port))
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        stack.enter_context(background.running(store, broker, app.state.bell))
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"
        yield _Server(config, app.state.bell), listener, url


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error
    # Connections inherit this. Without it each reply waits some 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
