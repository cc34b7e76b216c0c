"""Keeping the current cells true to this release's judge and rules, after an upgrade."""

import inspect
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, func, select, update

from opmatrix_core import (
    current,
    harm,
    judges,
    lineage,
    matrix,
    phrases,
    policy,
    reasons,
    same_case,
)
from opmatrix_core.cells import Cell
from opmatrix_core.lazy_cells import few_at_a_time
from opmatrix_core.nouns import digest
from opmatrix_service.db import engines, locks
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.results import cells, facts, results
from opmatrix_service.db.times import moment
from opmatrix_service.results import standing
from opmatrix_service.results.encoding import as_text
from opmatrix_service.results.selection import known_targets

_KEPT = select(facts.c.value).where(facts.c.name == "judge")


@contextmanager
def reading(store: Store) -> Iterator[Connection]:
    """Like `Store.read`, but first brings the current cells up to this release's rules."""
    with store.read() as db:
        if db.scalar(_KEPT) == _rules():
            yield db
            return
    refresh(store)
    with store.read() as db:
        yield db


def refresh(store: Store) -> None:
    with store.write(upkeep=True) as db:
        locks.ops(db)
        if db.scalar(_KEPT) == _rules():
            return
        standing.rebuild(db, _back_from_the_future(db))
        series = {key: lineage.series(target) for key, target in known_targets(db).items()}
        for ops in few_at_a_time(db.scalars(select(cells.c.op).distinct())):
            found = select(*cells.c[standing.PLACE], cells.c.judge).where(cells.c.op.in_(ops))
            judge_of = {(*row[:3], series[row.target]): row.judge for row in db.execute(found)}
            # Results by today's judge may have been set aside while it was not today's.
            old = {key for key, judge in judge_of.items() if judges.is_old(judge)}
            standing.rebuild(db, old, results.c.standing | (results.c.judge == judges.installed()))
            standing.rebuild(db, judge_of.keys() - old, results.c.standing)
        engines.upsert(db, facts, [{"name": "judge", "value": _rules()}])


def _back_from_the_future(db: Connection) -> set[current.Key]:
    """Such a result ran no later than the next one to be stored."""
    now, keys = time.time(), set()
    future = select(results.c.serial, results.c.body).where(results.c.at > now)
    for serial, body in db.execute(future).all():
        later = select(func.min(results.c.at)).where(results.c.serial > serial, results.c.at <= now)
        cell = Cell.model_validate_json(body)
        at = (db.scalar(later) or now) - 0.001
        cell = cell.model_copy(update={"provenance": cell.provenance.no_later_than(moment(at))})
        db.execute(update(results).filter_by(serial=serial).values(at=at, body=as_text(cell)))
        keys.add(current.key(cell))
    return keys


@cache
def _rules() -> str:
    rules = (Cell, current, harm, lineage, matrix, phrases, policy, reasons, same_case)
    sources = (Path(inspect.getfile(one)).read_text(encoding="utf-8") for one in rules)
    return digest("".join((judges.installed(), *sources)))
