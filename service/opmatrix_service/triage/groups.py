"""The triage of a scope, and finding one group again. Shipped results play no part."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache

from sqlalchemy import Connection, select, update

from opmatrix_core.errors import NotFound
from opmatrix_core.triage.groups import (
    Action,
    Group,
    Triage,
    group_id,
    has_recovered,
    in_force,
    make_groups,
)
from opmatrix_core.triage.requests import GroupRef, Scope
from opmatrix_core.triage.sightings import Dossier
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.triage import triage_actions
from opmatrix_service.results import judgements
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.triage import measured, mishaps, replays, runs
from opmatrix_service.triage.imported import Tests
from opmatrix_service.triage.reports import Reports

# How many recent runs are searched for a group that is not on the main line.
SEARCHED = 10


@collected_rarely()
def triage(store: Store, scope: Scope) -> Triage:
    with judgements.reading(store) as db:
        heading, dossiers = _gather(db, scope)
        return heading.model_copy(update={"groups": _groups(db, dossiers)})


def group(store: Store, ref: GroupRef) -> Group:
    found = members(store, ref)
    with store.read() as db:
        return regroup(db, found)


@collected_rarely()
def members(store: Store, ref: GroupRef) -> list[Dossier]:
    scopes: list[Scope] = [ref]
    with judgements.reading(store) as db:
        if not (ref.job or ref.commit or ref.pull_request or ref.baseline):
            scopes += [Scope(job=run.id) for run in runs.recent(db, SEARCHED)]
        for scope in scopes:
            found = [dossier for dossier in _gather(db, scope)[1] if group_id(dossier) == ref.id]
            if _groups(db, found):
                return found
    raise NotFound(
        f'No failure is called "{ref.id}". It may have been fixed: `opmatrix triage` lists them.'
    )


def regroup(db: Connection, dossiers: list[Dossier]) -> Group:
    return _groups(db, dossiers)[0]


def end_recovered(store: Store) -> None:
    """Record which links and mutes have ended, before the runs that show it are pruned."""
    with judgements.reading(store) as db:
        stored = _actions(db)
        dossiers = _gather(db, Scope())[1] if stored else []
        watched = _watched(db, dossiers, stored.values())
    ended = [action for action, dossier in watched if has_recovered(action, dossier)]
    with store.write() as db:
        for serial in (serial for serial, action in stored.items() if action in ended):
            body = stored[serial].model_copy(update={"ended": True}).model_dump_json()
            db.execute(update(triage_actions).filter_by(serial=serial).values(body=body))


def _groups(db: Connection, dossiers: list[Dossier]) -> list[Group]:
    actions = _actions(db).values()
    _watched(db, dossiers, actions)
    return make_groups(dossiers, actions, datetime.now(UTC).date())


def _actions(db: Connection) -> dict[int, Action]:
    """Oldest first."""
    stored = db.execute(select(triage_actions).order_by(triage_actions.c.serial))
    return {serial: Action.model_validate_json(body) for serial, body in stored}


def _watched(
    db: Connection, dossiers: list[Dossier], actions: Iterable[Action]
) -> list[tuple[Action, Dossier]]:
    """Pairs each link and mute with the failures that it covers, and fills in their `turns`."""
    by_group: dict[str, list[Action]] = defaultdict(list)
    for action in actions:
        by_group[action.group].append(action)
    pairs, reports = [], cache(lambda: Reports(db))
    for dossier in (dossier for dossier in dossiers if dossier.now.finding.failing):
        now, live = dossier.now, in_force(by_group[group_id(dossier)])
        if since := min((action.at for action in live if not action.ended), default=None):
            turns = (
                measured.turns(db, now, since) if now.place.result else reports().turns(now, since)
            )
            dossier.turns = list(turns)
            pairs += [(action, dossier) for action in live]
    return pairs


def _gather(db: Connection, scope: Scope) -> tuple[Triage, list[Dossier]]:
    tested = runs.under_test(db, scope)
    against = runs.compared_with(db, scope, tested)
    cells, tests = measured.Measured(db, tested, against), Tests(db, tested, against)
    dossiers = cells.dossiers()
    replays.add_to(db, dossiers)
    dossiers += [*tests.dossiers(), *mishaps.dossiers(db, tested)]
    heading = Triage(
        scope=tested.name,
        baseline=against.name,
        checked=cells.count() + tests.count(),
        unfinished=runs.unfinished(db, tested),
        groups=[],
    )
    return heading, dossiers
