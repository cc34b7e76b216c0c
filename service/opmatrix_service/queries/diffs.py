"""Finding the two sides of a diff."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from sqlalchemy import Connection

from opmatrix_core import spelling
from opmatrix_core.current import as_run
from opmatrix_core.diff import BASELINE, Diff, DiffQuery, compare
from opmatrix_core.errors import NotFound, OpmatrixError
from opmatrix_core.lazy_cells import LazyCells
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.results import results
from opmatrix_service.results import cells, judgements, precedence
from opmatrix_service.results.baselines import Baselines
from opmatrix_service.results.garbage import collected_rarely
from opmatrix_service.results.names import Names
from opmatrix_service.results.selection import Selection, starting

_KEYS = ("job", "commit", "target", "arch", "backend", "version", "cuda")
_HELP = (
    "A side is a job id, a commit, an arch, a version, `main` or `baseline`;"
    " or pairs such as arch=sm_90,version=2.13, from: " + ", ".join(_KEYS) + "."
)


@collected_rarely()
def diff(store: Store, query: DiffQuery) -> Diff:
    policy = spelling.policy(query.policy)
    if query.b == BASELINE:
        raise OpmatrixError("The baseline comes first: `opmatrix diff baseline JOB`.")
    with judgements.reading(store) as db:
        selection = Selection.of(db, query)
        after, b_chose = _side(db, query.b, selection, query.shipped and query.a != BASELINE)
        if query.a == BASELINE:
            after, baselines = _opened_once(after), Baselines(db)
            before = after.through(lambda found: baselines.before(found, selection))
            before, a_chose = replace(before, current=False), False
        else:
            before, a_chose = _side(db, query.a, selection, query.shipped)
        strict = query.like_for_like or query.a == BASELINE
        return compare(query.a, query.b, before, after, policy, strict, a_chose or b_chose)


def _opened_once(side: LazyCells) -> LazyCells:
    remembered = lru_cache(maxsize=1)(side.open)
    return replace(side, open=lambda ops: remembered(tuple(ops)))


def _side(
    db: Connection, text: str, selection: Selection, may_ship: bool
) -> tuple[LazyCells, bool]:
    """One cell for each op, dtype, direction and target; and whether the side chose its backend."""
    text = text.strip()
    pairs: dict[str, str] = {}
    if text in ("main", "current"):
        found = cells.own(db, selection)
        found = found.keeping(lambda cell: text == "current" or cell.provenance.labels.mainline)
    else:
        bare = not re.match(r"\w+[=:]", text)
        pairs = _guessed(db, text, selection, may_ship) if bare else _pairs(text)
        found = _described(db, pairs, selection, may_ship) if pairs else LazyCells.of()
    if not found:
        raise NotFound(f'No results for "{text}". {_HELP}')
    return found, not pairs.keys() <= {"arch", "cuda", "version"}


def _guessed(db: Connection, text: str, selection: Selection, may_ship: bool) -> dict[str, str]:
    """A bare word means whichever one thing it matches, in one's own results if it can."""
    for with_shipped in dict.fromkeys((False, may_ship)):
        readings = [key for key in _KEYS if _matches(db, {key: text}, selection, with_shipped)]
        if len(readings) > 1:
            choices = " or ".join(f"{key}={text}" for key in readings)
            raise OpmatrixError(f'"{text}" could mean several things. Write {choices}.')
        if readings:
            return {readings[0]: text}
    return {}


def _matches(db: Connection, pair: dict[str, str], selection: Selection, may_ship: bool) -> bool:
    # Short ids would match by chance, and "90" is an arch.
    if re.fullmatch(r"\d{1,3}", pair.get("job") or pair.get("commit") or ""):
        return False
    try:
        return bool(_described(db, pair, selection, may_ship))
    except OpmatrixError as error:
        if error.status not in (OpmatrixError.status, NotFound.status):
            raise
        return False


def _pairs(text: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for part in text.split(","):
        key, _, value = re.split(r"([=:]|$)", part.strip(), maxsplit=1)
        value = value.lstrip("=").strip()
        if key in spelling.BACKENDS and key != "cuda" and value:
            pairs |= {"backend": key, "version": value}
        elif key in _KEYS and value:
            pairs[key] = value
        else:
            raise OpmatrixError(f'"{part}" is not understood. {_HELP}')
    return pairs


def _described(
    db: Connection, pairs: dict[str, str], selection: Selection, may_ship: bool
) -> LazyCells:
    names = Names(db)
    fields: dict[str, tuple[str, Callable[[str], str]]] = {
        "arch": ("archs", names.arch),
        "cuda": ("cuda", spelling.cuda),
        "backend": ("backends", names.backend),
        "version": ("versions", str),
        "target": ("keys", str),
    }
    chosen = {field: [spell(pairs[key])] for key, (field, spell) in fields.items() if key in pairs}
    selection = selection.with_targets(**chosen)
    if "job" not in pairs and "commit" not in pairs:
        return precedence.standing(db, selection, None if may_ship else False)
    where = selection.condition(db, results)
    if "job" in pairs:
        where &= results.c.job == cells.job_id(db, pairs["job"])
    if "commit" in pairs:
        where &= starting(results.c.commit_id, pairs["commit"])
    return cells.of_runs(db, where).through(as_run)
