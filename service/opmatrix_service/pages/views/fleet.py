"""Workers, their targets, the queue, and the archs that nobody covers."""

from collections import Counter

from fastapi import APIRouter, Response

from opmatrix_core import cards
from opmatrix_core.answers import in_order
from opmatrix_core.gates.releases import EMBEDDED_SMS, SMS
from opmatrix_core.jobs import OPEN_JOBS, JobQuery, by_wait
from opmatrix_core.nouns import Evidence, Target
from opmatrix_core.protocol import WorkerRef
from opmatrix_core.requests import Line
from opmatrix_service.http.access import ADMIN, READ, Stored
from opmatrix_service.pages.visit import Visiting, see
from opmatrix_service.queue import jobs, workers

router = APIRouter(prefix="/fleet", dependencies=[READ])


@router.get("")
def fleet_page(visit: Visiting, store: Stored) -> Response:
    fleet = workers.fleet(store)
    able = Counter(t for w in fleet.workers if w.online and not w.quarantine for t in w.targets)
    known = {t for worker in fleet.workers for t in worker.targets}
    backlogs = {backlog.target: backlog for backlog in fleet.queue}
    targets = sorted({*known, *backlogs}, key=lambda t: (t.evidence != Evidence.RAN, in_order(t)))
    unfinished = jobs.listing(store, JobQuery(active=True, replays=True, limit=OPEN_JOBS + 1))
    return visit.page(
        "fleet",
        fleet=fleet,
        able=able,
        backlogs=backlogs,
        targets=targets,
        busy=[t for t in targets if t.evidence is Evidence.RAN or t in backlogs],
        waiting=by_wait(unfinished),
        unseen_after=OPEN_JOBS if unfinished[OPEN_JOBS:] else 0,
        uncovered=_uncovered(list(able)),
    )


@router.post("/{id}/readmit", dependencies=[ADMIN])
def readmit(id: Line, store: Stored) -> Response:
    workers.readmit(store, WorkerRef(id=id))
    return see("/fleet")


def _uncovered(offered: list[Target]) -> list[tuple[str, list[str], list[Evidence]]]:
    """Each arch on which no worker runs natively, its cards, and the weaker evidence on offer."""
    found = []
    for sm in reversed([sm for sm in SMS if sm not in EMBEDDED_SMS]):
        kinds = {target.evidence for target in offered if target.arch == f"sm_{sm}"}
        if Evidence.RAN not in kinds:
            weaker = [kind for kind in Evidence if kind in kinds]
            found.append((f"sm_{sm}", cards.names(f"sm_{sm}"), weaker))
    return found
