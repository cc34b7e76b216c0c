"""The service's background work. Each has a thread, so that a dead broker delays no other."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from opmatrix_service.db.store import Store
from opmatrix_service.queue import requeue, wakeups
from opmatrix_service.queue.broker import Broker
from opmatrix_service.queue.wakeups import Bell

log = logging.getLogger(__name__)

# How soon a job that another process wrote straight into the store is announced.
POLL_SECONDS = 0.25
SWEEP_SECONDS = 2


@contextmanager
def running(store: Store, broker: Broker, bell: Bell) -> Iterator[None]:
    stop, due = threading.Event(), threading.Event()
    work = [partial(_sweep, store, stop), partial(_announce, store, bell, due, stop)]
    if store.settings.broker_url:
        work.append(partial(_send, store, broker, due, stop))
    threads = [threading.Thread(target=each, daemon=True) for each in work if not store.read_only]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        store.woken.set()
        due.set()
        for thread in threads:
            thread.join(timeout=10)


def _sweep(store: Store, stop: threading.Event) -> None:
    after_outage = True
    while not stop.is_set():
        began = time.monotonic()
        try:
            if after_outage:
                requeue.extend_all(store)
            elif lost := requeue.sweep(store):
                log.warning("leases expired", extra={"facts": {"count": lost}})
            # While the database was frozen, nobody could renew either.
            after_outage = time.monotonic() - began > store.settings.lease_seconds / 2
        except Exception as error:
            log.warning("sweep failed", extra={"facts": {"cause": repr(error)}})
            after_outage = True
        stop.wait(min(store.settings.lease_seconds / 4, SWEEP_SECONDS))


def _announce(store: Store, bell: Bell, due: threading.Event, stop: threading.Event) -> None:
    while not stop.is_set():
        if woken := store.woken.wait(POLL_SECONDS):
            store.woken.clear()
            bell.ring()
            due.set()
        with suppress(Exception):  # the sweeper logs what is wrong with the database
            if wakeups.collect(store) and not woken:
                bell.ring()
                due.set()


def _send(store: Store, broker: Broker, due: threading.Event, stop: threading.Event) -> None:
    """Fills the broker's queues when work comes, and at each sweep, to replace lost messages."""
    while not stop.is_set():
        due.clear()
        try:
            broker.fill(wakeups.queued(store))
        except Exception as error:
            log.warning("sending failed", extra={"facts": {"cause": repr(error)}})
            stop.wait(SWEEP_SECONDS)
        due.wait(SWEEP_SECONDS)
