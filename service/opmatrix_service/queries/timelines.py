"""The history of some cells, run by run."""

from collections import defaultdict

from sqlalchemy import select

from opmatrix_core import spelling
from opmatrix_core.errors import TooLarge
from opmatrix_core.timeline import Timeline, TimelineQuery, timelines
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.results import results, targets
from opmatrix_service.results import cells, judgements
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.results.selection import Selection

MAX_HISTORY = 20_000


@collected_rarely()
def history(store: Store, query: TimelineQuery) -> list[Timeline]:
    policy = spelling.policy(query.policy)
    with judgements.reading(store) as db:
        listed = select(*results.c["serial", "op", "dtype"], targets.c.arch, results.c.direction)
        where = Selection.of(db, query).condition(db, results)
        runs = db.execute(listed.join(targets).where(where).limit(MAX_HISTORY + 1)).all()
        if len(runs) > MAX_HISTORY:
            raise TooLarge(f"That is over {MAX_HISTORY:,} runs. Narrow it by op, dtype or arch.")
        serials: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for serial, *key in runs:
            serials[tuple(key)].append(serial)
        opened = (cells.by_serial(db, serials[key]) for key in sorted(serials))
        return [line for found in opened for line in timelines(found, policy)]
