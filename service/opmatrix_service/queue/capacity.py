"""What the workers that are online now can run."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, select

from opmatrix_core.nouns import Target
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.fleet import catalogs, offers, workers
from opmatrix_service.results.cells import described


class Edition(NamedTuple):
    """Workers that share this give results that may stand in one job."""

    build: str
    judge: str


@dataclass
class Stock:
    """What the workers of one edition have."""

    installed: float = 0  # the last time that one of them installed it
    catalogs: set[str] = field(default_factory=set)


@dataclass
class Capacity:
    """The workers that offer one target."""

    target: Target
    slots: int = 0
    workers: set[str] = field(default_factory=set)
    editions: dict[Edition, Stock] = field(default_factory=dict)


def online(store: Store) -> ColumnElement[bool]:
    return and_(~workers.c.stopped, workers.c.seen > time.time() - store.settings.lease_seconds)


def available(store: Store) -> ColumnElement[bool]:
    return and_(online(store), workers.c.quarantine == "")


def by_target(db: Connection, store: Store, host: str = "") -> dict[str, Capacity]:
    query = select(offers, workers.c.slots).join(workers).where(available(store))
    offered = db.execute(query.where(workers.c.host == host) if host else query).all()
    capacities = {key: Capacity(t) for key, t in described(db, (o.target for o in offered)).items()}
    for offer in offered:
        capacity = capacities[offer.target]
        capacity.slots += offer.slots
        capacity.workers.add(offer.worker)
        stock = capacity.editions.setdefault(Edition(offer.build, offer.judge), Stock())
        stock.installed = max(stock.installed, offer.installed)
        stock.catalogs.add(offer.catalog)
    return capacities


def ops_of(db: Connection, ids: Iterable[str]) -> dict[str, set[str]]:
    """The ops in each of these catalogs."""
    found: dict[str, set[str]] = defaultdict(set)
    for catalog, op in db.execute(select(catalogs).where(catalogs.c.id.in_(set(ids)))):
        found[catalog].add(op)
    return found
