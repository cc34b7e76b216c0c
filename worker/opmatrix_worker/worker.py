"""A worker: one device's runners, the Celery task that uses them, and its standing."""

import contextlib
import logging
import secrets
import signal
import threading
import time
import traceback
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from types import SimpleNamespace

from opmatrix_core.errors import Conflict, NotFound, OpmatrixError, Unavailable
from opmatrix_core.protocol import Heartbeat, Lease, Registration, Standing, cannot_start
from opmatrix_worker.consumer import Consumer, ShardFailed, Show
from opmatrix_worker.marker import Interrupted
from opmatrix_worker.messages import RESTART, Join, Launch, Stop, Work
from opmatrix_worker.pool import Pool, Trouble
from opmatrix_worker.service import Service
from opmatrix_worker.shards import Shard
from opmatrix_worker.supervisor import BadDevice, CannotStart, Outdated, Supervisor

log = logging.getLogger(__name__)

# Heartbeats also bring news of cancellations, and of work that no message has announced.
LONGEST_BEAT = 5.0
RETRY_SECONDS = 1.0
# The pause between Celery tasks that find no shard, so that they use up few messages.
EMPTY_SECONDS = 0.1
# A shard that is still busy this long after a halt is left behind. Its lease expires by itself.
STOP_SECONDS = 15


class Worker:
    """It never restarts itself. For a new build, or after quarantine, the host starts another."""

    def __init__(self, line: Connection) -> None:
        self._line, self._telling = line, threading.Lock()
        self._launch: Launch = line.recv()
        self._closing = threading.Event()  # it takes no more shards
        self._ended = threading.Event()
        self._status = 0
        self._beat_now = threading.Event()
        self._shards: dict[str, Shard] = {}  # those that are running, by lease
        self._consumer: Consumer | None = None
        self._job = ""
        self._known = False  # to the service, as far as we can tell
        self._fault = ""
        self._quarantined = False  # by the service
        self._found_none = False
        logging.getLogger().addHandler(QueueHandler(SimpleNamespace(put_nowait=self._tell)))
        threading.excepthook = lambda hook: self._fail(hook.exc_value)
        signal.signal(signal.SIGTERM, lambda *_: _spawn(self._stop, Stop(warm=True)))
        self._pool = Pool(self._launch, self._on_trouble)

    def run(self) -> int:
        """Works until it is stopped, and returns the exit status."""
        _spawn(self._obey_host)
        _spawn(self._probe)
        self._closing.wait()
        if self._consumer:
            self._consumer.shut_down()
        patience = STOP_SECONDS * 100
        while self._shards and patience:
            time.sleep(0.01)
            patience -= self._pool.halted.is_set()
        if self._consumer:
            self._consumer.await_farewell()
        self._ended.wait()
        if self._known:
            self._service.hurry()
            with contextlib.suppress(OpmatrixError):
                self._report_fault()
                if self._status != RESTART:
                    beat = Heartbeat(boot=self._registration.boot, leaving=True)
                    self._service.heartbeat(self._registration.id, beat)
        return self._status

    def run_shard(self, show: Show) -> str:
        """The Celery task. It leases the most urgent shard that this device can take."""
        assert self._consumer
        shard = None
        try:
            with self._pool.runner() as supervisor:
                if lease := self._lease():
                    shard = self._run(lease, supervisor, show)
        except Interrupted:
            return "The worker is stopping."
        except (BadDevice, CannotStart, Outdated) as trouble:
            raise ShardFailed(str(trouble)) from None
        except Exception as error:
            self._fail(error)
            raise ShardFailed(str(error)) from None
        finally:
            if shard and self._consumer.unaided:
                self._consumer.feed(ahead=True)
        if shard and shard.state not in ("finished", "cancelled"):
            raise ShardFailed("Its lease was lost or handed back, so it runs again.")
        found_none, self._found_none = self._found_none, not shard
        if shard:
            return f"The shard is {shard.state}."
        if found_none:
            time.sleep(EMPTY_SECONDS)
        if not (self._job or self._consumer.listening):
            self._beat_now.set()
        return "No shard was waiting."

    def _lease(self) -> Lease | None:
        if self._closing.is_set() or not self._known:
            return None
        # Granting a lease may reuse results, and those must be of the build that is installed.
        if self._job:
            self._pool.check_build_for(self._job)
        else:
            self._pool.check_build()
        try:
            return self._service.lease(self._registration.id, self._job)
        except (Unavailable, NotFound):
            self._beat_now.set()
            return None

    def _run(self, lease: Lease, supervisor: Supervisor, show: Show) -> Shard:
        assert self._consumer
        target = lease.tasks[0].target
        if all(offer.target != target for offer in self._registration.offers):
            self._service.release(lease.id)
            raise Conflict(f"Another worker, which has {target}, goes by the same --name.")
        tasks = [f"{task.op} {task.dtype}" for task in lease.tasks]
        show({"job": lease.job, "target": str(target), "tasks": tasks, "attempt": lease.attempt})
        if self._consumer.unaided:
            self._consumer.feed()
        shard = self._shards[lease.id] = Shard(lease, self._service, self._pool)
        try:
            shard.run(supervisor)
        finally:
            del self._shards[lease.id]
        return shard

    def _probe(self) -> None:
        ready = self._pool.probe.result()
        self._tell(ready.model_copy(update={"watched": {}}))
        if not ready.offers:
            self._end(RESTART)

    def _tell(self, news: object) -> None:
        with self._telling:
            self._line.send(news)

    def _obey_host(self) -> None:
        while True:
            match order := self._line.recv():
                case Join():
                    self._join(order)
                case Work():
                    self._work(order.job)
                case Stop():
                    self._stop(order)

    def _join(self, order: Join) -> None:
        self._order = order
        self._service = Service(order.settings, None if order.patient else self._fail)
        self._registration = Registration(
            host=order.host,
            device=order.label,
            boot=secrets.token_hex(8),
            slots=self._launch.runners,
            offers=self._pool.probe.result().offers,
        )
        _spawn(self._stay_in_touch)

    def _work(self, job: str) -> None:
        self._job = job
        if not (self._consumer or self._closing.is_set()):
            name = f"{self._order.label.replace(' #', '-')}@{self._order.host}"
            queues = () if job else self._registration.queues  # their messages are for any job
            broker = self._order.settings.broker_url
            self._consumer = Consumer(name, self._launch.runners, broker, queues, self.run_shard)
            self._consumer.start(self._on_celery_exit)
        self._beat_now.set()

    def _on_celery_exit(self) -> None:
        if not self._closing.is_set():
            self._end(0)

    def _stop(self, order: Stop) -> None:
        self._end(0)
        if not order.warm:
            if self._known:
                self._service.hurry()
            self._pool.halt()

    def _fail(self, error: BaseException | None) -> None:
        if not isinstance(error, OpmatrixError):
            error = RuntimeError("".join(traceback.format_exception(error)))
        self._tell(error)
        self._stop(Stop(warm=False))

    def _end(self, status: int) -> None:
        if not (self._ended.is_set() and status):  # a stop outranks a restart
            self._status = status
        self._ended.set()
        self._closing.set()

    def _on_trouble(self, trouble: Trouble) -> None:
        if self._pool.halted.is_set() and not isinstance(trouble, BadDevice):
            return
        name = self._launch.device.name
        if isinstance(trouble, Outdated):
            log.warning("A library has changed, so %s starts again with the new one.", name)
        elif not self._fault:
            why = " ".join(str(trouble).split())[:500]
            self._fault = why if isinstance(trouble, BadDevice) else cannot_start(why)
            log.error("%s is quarantined, and takes no work: %s", name, self._fault)
        if not self._pool.probe.done():
            return  # the probe must get its own answer, and registering reports the fault
        self._pool.halt()
        with contextlib.suppress(OpmatrixError):  # each heartbeat tries again
            self._report_fault()
        self._closing.set()
        if not isinstance(trouble, BadDevice):
            self._end(RESTART)

    def _report_fault(self) -> None:
        if self._known and self._fault and not self._quarantined:
            self._service.quarantine(self._registration.id, self._fault)
            self._quarantined = True

    def _stay_in_touch(self) -> None:
        heard, seconds, reachable = time.monotonic(), LONGEST_BEAT, True
        while True:
            began = time.monotonic()
            self._beat_now.clear()
            try:
                standing = self._beat(seconds) if self._known else self._register()
            except NotFound:
                if not self._known:
                    raise
                self._known = False
            except Unavailable as error:
                if reachable and self._order.patient:
                    log.warning("%s %s keeps trying.", error, self._launch.device.name)
                if self._ended.is_set() and began - heard > STOP_SECONDS:
                    self._pool.halt()  # a warm shutdown has nobody to deliver to
                reachable = False
                time.sleep(RETRY_SECONDS)
            else:
                if not reachable:
                    log.warning("%s has reached the service.", self._launch.device.name)
                heard, reachable = time.monotonic(), True
                seconds = min(standing.lease_seconds / 3, LONGEST_BEAT)
                self._beat_now.wait(began + seconds - time.monotonic())

    def _register(self) -> Standing:
        registration = self._registration.model_copy(update={"fault": self._fault})
        standing = self._service.register(registration)
        self._known = True
        self._heed(standing)  # a quarantine, before the host can send it to work
        self._tell(standing)
        return standing

    def _beat(self, seconds: float) -> Standing:
        """If no broker brings it work, it has the service hold the answer until there is some."""
        self._report_fault()
        quarantined = self._quarantined
        checked, self._pool.checked = self._pool.checked and not self._fault, False
        beat = Heartbeat(boot=self._registration.boot, leases=list(self._shards), checked=checked)
        unfed = self._consumer and not self._consumer.listening and not self._job
        standing = self._service.heartbeat(self._registration.id, beat, seconds if unfed else 0)
        if quarantined and not standing.quarantine:
            self._end(RESTART)  # an operator has readmitted it
        self._heed(standing)
        return standing

    def _heed(self, standing: Standing) -> None:
        with contextlib.suppress(OSError):
            self._order.pulse.touch()
        for lease in standing.gone:
            if shard := self._shards.get(lease):
                shard.gone.set()
        if standing.quarantine:
            self._quarantined = True
            self._pool.halt()
            self._closing.set()
        if self._closing.is_set():
            return
        if standing.waiting and self._consumer:
            self._consumer.feed(ahead=not self._consumer.listening)
        else:
            with contextlib.suppress(Outdated):  # so that the next job is planned for the new build
                self._pool.check_build()


def _spawn(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()
