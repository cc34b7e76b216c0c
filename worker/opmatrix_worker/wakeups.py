"""The Celery side of a worker. A message carries no work: it says that there is some to lease."""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

from celery import Celery
from kombu import Connection, Queue
from kombu.transport.sqlalchemy import Transport

from opmatrix_core.errors import OpmatrixError
from opmatrix_core.protocol import CELERY_CONFIG, WAKE_TASK, wake_queue

log = logging.getLogger(__name__)

# The embedded broker is a table, and cannot push. This is most of a small job's wait.
POLL_SECONDS = 0.04
# A busy runner asks for its next shard unbidden, and polling would only take its core.
BUSY_POLL_SECONDS = 0.2


def check(broker_url: str) -> None:
    """Celery's own complaint is a traceback, which may show a part of the password."""
    try:
        Connection(broker_url).get_transport_cls()
    except (KeyError, ValueError, ImportError):
        raise OpmatrixError(
            "OPMATRIX_BROKER_URL should look like redis://:password@host:6379/0, with any"
            " punctuation in the password percent-encoded."
        ) from None


def listen(
    broker_url: str, wake: Mapping[str, Callable[[], None]], idle: Callable[[], bool]
) -> None:
    """For the rest of this process's life, call `wake[id]` on each message for that worker.

    `idle` says whether any runner is waiting for one.
    """
    Transport.polling_interval = property(lambda _: POLL_SECONDS if idle() else BUSY_POLL_SECONDS)
    by_queue = {wake_queue(worker): callback for worker, callback in wake.items()}
    app = Celery("opmatrix", broker=broker_url, set_as_current=False, fixups=[])
    app.conf.update(
        CELERY_CONFIG,
        broker_read_url=broker_url,  # or another program's CELERY_BROKER_URL would win
        task_queues=[Queue(name, routing_key=name) for name in by_queue],
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=0,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )

    def woken(task: Any) -> None:
        by_queue[task.request.delivery_info["routing_key"]]()

    app.task(name=WAKE_TASK, bind=True, shared=False)(woken)
    consumer = app.WorkController(
        pool="solo", concurrency=1, without_heartbeat=True, without_mingle=True, without_gossip=True
    )

    def consume() -> None:
        app.set_current()  # for this thread, where Celery looks the task up
        consumer.start()
        log.warning("Wake-ups have stopped, so new work is only noticed at each heartbeat.")

    threading.Thread(target=consume, name="wake-ups", daemon=True).start()
