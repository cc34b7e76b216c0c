"""Works through one lease, and delivers its results."""

import contextlib
import logging
import threading
import time

from opmatrix_core.errors import Forbidden, NotFound, OpmatrixError, Unauthorized, Unavailable
from opmatrix_core.protocol import Delivery, Finished, Lease
from opmatrix_worker.marker import Interrupted
from opmatrix_worker.pool import Pool
from opmatrix_worker.service import Service
from opmatrix_worker.supervisor import BadDevice, Outdated, Supervisor

log = logging.getLogger(__name__)

# Quick tasks share a delivery, since each is a transaction.
BATCH_SECONDS = 1.0
RETRY_SECONDS = 0.5


class Shard:
    def __init__(self, lease: Lease, service: Service, pool: Pool) -> None:
        self.id = lease.id
        self._lease, self._service, self._pool = lease, service, pool
        self._batch: list[Finished] = []
        self.gone = threading.Event()  # cancelled, expired or finished
        self.state = "held"  # as the service last had it

    def run(self, supervisor: Supervisor) -> None:
        """Whatever stops it, what is left of the lease goes back."""
        try:
            self._run_tasks(supervisor)
        except Interrupted:
            pass
        except BadDevice:
            self.state = "lost"  # the quarantine hands it back
            raise
        finally:
            if self.state == "held":
                with contextlib.suppress(OpmatrixError):
                    with contextlib.suppress(Outdated):
                        self._flush()
                    self.state = self._service.release(self.id).state

    def _unwanted(self) -> bool:
        return self.gone.is_set() or self._pool.halted.is_set()

    def _run_tasks(self, supervisor: Supervisor) -> None:
        self._pool.check_build_for(self._lease.job)
        delivered = time.monotonic()
        for task in self._lease.tasks:
            if self._unwanted():
                return
            started = time.monotonic()
            results = supervisor.run(task, self._unwanted)
            seconds = time.monotonic() - started
            self._batch.append(
                Finished(op=task.op, dtype=task.dtype, results=results, seconds=seconds)
            )
            if task is self._lease.tasks[-1] or time.monotonic() - delivered > BATCH_SECONDS:
                self._flush()
                delivered = time.monotonic()

    def _flush(self) -> None:
        """Outlasts an outage of the service: the lease may well be ours when it returns."""
        try:
            if self._batch:
                self._pool.check_build()
        except Outdated:
            self._batch.clear()  # these may come of a mix of old code and new
            raise
        while self._batch and not self.gone.is_set():
            try:
                self._deliver(self._batch)
                self._batch.clear()
            except Unavailable:
                if self._pool.halted.is_set():
                    raise
                self.gone.wait(RETRY_SECONDS)

    def _deliver(self, batch: list[Finished]) -> None:
        try:
            self.state = self._service.deliver(self.id, Delivery(tasks=batch)).state
        except (NotFound, Forbidden):
            self.state = "lost"
        except (Unavailable, Unauthorized):
            raise
        except OpmatrixError as refusal:
            # One result that is too large or malformed must not hold up the others.
            if len(batch) > 1:
                for finished in batch:
                    self._deliver([finished])
            elif batch[0].results:
                log.warning("The service refused the results of %s: %s", batch[0].op, refusal)
                error = f"The service refused its results: {refusal}"[:500]
                self._deliver([batch[0].model_copy(update={"results": [], "error": error})])
            else:
                raise
        if self.state != "held":
            self.gone.set()
