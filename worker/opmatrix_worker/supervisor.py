"""Keeps one runner warm, and makes a case that crashes or hangs cost only that case."""

import logging
from collections.abc import Callable, Iterable

from opmatrix_core.nouns import DIRECTIONS, Direction
from opmatrix_core.outcomes import AHEAD, KILLED, ORDINARY, RECORDING, Case, Outcome, Result
from opmatrix_core.tasks import Casualty, Task
from opmatrix_worker.messages import Launch, Ready, Reply, Role
from opmatrix_worker.process import RunnerDied, RunnerProcess, Unwanted

log = logging.getLogger(__name__)

# Each casualty costs two fresh runners. The judge stops a family after a few.
MOST_CASUALTIES = 48


class CannotStart(Exception):
    """No runner came up on the device. That says nothing of any op."""


class Outdated(Exception):
    """A library or the driver has changed since the device was probed."""

    def __str__(self) -> str:
        return "a library or the driver has changed"


class BadDevice(Exception):
    """The device got a known answer wrong, so nothing that it computes can be trusted."""

    def __init__(self, ready: Ready) -> None:
        super().__init__("; ".join(ready.wrong_answers))
        self.ready = ready


class Supervisor:
    def __init__(self, launch: Launch, passed: Callable[[], None] = lambda: None) -> None:
        """`passed` is called each time that the device gets the known answers right."""
        self._launch, self._passed = launch, passed
        self._runner: RunnerProcess | None = None
        self._spare: RunnerProcess | None = None  # fresh, and started ahead of need
        self._blocking = False

    @property
    def warm(self) -> bool:
        return self._runner is not None and self._runner.alive

    def start(self, unwanted: Unwanted, probe: bool = False, doomed: bool = False) -> Ready:
        """Start a fresh runner. Each one tries the known answers first.

        A `doomed` one is to repeat a crash, so its successor starts beside it.
        """
        self._retire()
        self._blocking = doomed and self._launch.device.kind == "cuda"
        try:
            if self._blocking:
                self._runner = RunnerProcess(self._launch, Role.BLOCKING)
            else:
                role = Role.PROBE if probe else Role.PLAIN
                self._runner, self._spare = self._spare or RunnerProcess(self._launch, role), None
            if doomed and not (self._spare or self._launch.device.exclusive):
                self._spare = RunnerProcess(self._launch)
            ready = self._runner.ready(unwanted)
        except RunnerDied as death:
            raise CannotStart(f"the runner did not start: {death}") from None
        if ready.wrong_answers:
            self.close()
            raise BadDevice(ready)
        if not ready.offers:
            self.close()
            raise CannotStart("; ".join(ready.problems) or "no installed backend runs there")
        self._passed()
        if ready.spent and probe:
            self._retire()
        return ready

    def run(self, task: Task, unwanted: Unwanted) -> list[Result]:
        """One result for each direction, whatever the op does to its runner."""
        try:
            return self._run(task, unwanted)
        finally:
            if self._blocking or (self._runner and self._runner.spent):
                self._retire()
            if self.warm:
                self._drop_spare()

    def close(self) -> None:
        self._retire()
        self._drop_spare()

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.close()
        self._spare = None

    def _retire(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner, self._blocking = None, False

    def _run(self, task: Task, unwanted: Unwanted) -> list[Result]:
        # A death that does not repeat alone may be the work of an earlier op or of an operator,
        # so the case gets a second chance before it becomes a casualty.
        pardoned: dict[Case | None, RunnerDied] = {}
        while True:
            try:
                reply = self._attempt(task, unwanted)
            except RunnerDied as error:
                death = error
            else:
                return _noted(_complete(task, reply), pardoned.values())
            case, stage = death.place or (None, "oracle")
            name = self._launch.device.name
            log.warning("A runner on %s died in %s (%s): %s", name, task.op, case, death)
            # A CPU oracle that spoils the heap may bring the process down much later, in any stage.
            if death.signalled and task.target.device != "cpu" and not task.shuns_host:
                task = task.model_copy(update={"shuns_host": True})
                pardoned[case] = death
                continue
            blamed = None if death.killed else case
            known = [casualty.stage for casualty in task.casualties if casualty.case == case]
            # No verdict rests on these, so it is not worth running the task again to be sure. A
            # forward pass may be too slow on its own, once its backward pass is left out.
            stand_in = blamed and (blamed == AHEAD or blamed.family == RECORDING)
            sure = stand_in or known == ["backward"]
            again = self._alone(task, blamed, unwanted) if blamed and not sure else None
            if not (sure or again) and case not in pardoned and len(pardoned) < MOST_CASUALTIES:
                pardoned[case] = death
                continue
            pardoned.pop(case, None)
            if known == ["backward"]:
                known, stage = [], "forward"
            if case is None or known or len(task.casualties) >= MOST_CASUALTIES:
                return _complete(task, Reply(), f"its runner kept dying: {_cause(death)}")
            if again and again.place:
                stage = again.place[1]
            casualty = Casualty(
                case=case, stage=stage, message=_cause(again or death), reproduced=bool(again)
            )
            task = task.model_copy(update={"casualties": [*task.casualties, casualty]})

    def _attempt(self, task: Task, unwanted: Unwanted) -> Reply:
        if not self.warm:
            self.start(unwanted)
        assert self._runner
        reply = self._runner.run(task, unwanted)
        if reply.outdated:
            raise Outdated
        return reply

    def _alone(self, task: Task, case: Case, unwanted: Unwanted) -> RunnerDied | None:
        """How the case takes down a fresh process, if it does."""
        self.start(unwanted, doomed=True)
        try:
            self._attempt(task.model_copy(update={"only": case, "casualties": []}), unwanted)
        except RunnerDied as death:
            if not death.killed and death.place and death.place[0] == case:
                return death
        return None


def _cause(death: RunnerDied) -> str:
    return f"{death}, {KILLED}" if death.killed else str(death)


def _complete(task: Task, reply: Reply, reason: str = "") -> list[Result]:
    """The backend's results, and the reason for any direction that it left out."""
    if reply.error:
        log.warning("The %s backend failed on %s: %s", task.target.backend, task.op, reply.error)
        reason = f"the backend failed: {reply.error}"
    given = {result.direction: result for result in reply.results}
    return [
        given.get(direction) or _unjudged(task, direction, reason or "the backend gave no result")
        for direction in DIRECTIONS
    ]


def _unjudged(task: Task, direction: Direction, reason: str) -> Result:
    """Crashes that were reproduced before the task failed still count."""
    outcomes = {ORDINARY: Outcome(family=ORDINARY, unjudged=1, reason=reason)}
    for casualty in task.casualties:
        if casualty.reproduced and casualty.stage == direction:
            family = casualty.case.family
            outcome = outcomes.get(family, Outcome(family=family))
            outcomes[family] = outcome.model_copy(
                update={
                    "crashed": outcome.crashed + 1,
                    "crash": outcome.crash or casualty.message,
                    "stopped": outcome.stopped or casualty.case,
                }
            )
    return Result(op=task.op, dtype=task.dtype, direction=direction, outcomes=[*outcomes.values()])


def _noted(results: list[Result], deaths: Iterable[RunnerDied]) -> list[Result]:
    """Keep a record of crashes that did not happen again."""
    for death in deaths:
        if death.killed or not death.place:
            continue
        case, stage = death.place
        note = f"A runner died once on {case} ({death}), but not when it was run again."
        for result in results:
            for outcome in result.outcomes:
                if outcome.family == case.family and stage in (result.direction, "oracle"):
                    outcome.notes.append(note)
    return results
