"""Spelling against what this store knows: its workers' names, OpInfo's and the shipped ones."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from sqlalchemy import Connection, select

from opmatrix_core import spelling
from opmatrix_core.cells import Where
from opmatrix_core.errors import OpmatrixError
from opmatrix_core.nouns import Target
from opmatrix_core.opinfo_names import NAMES
from opmatrix_core.requests import listed
from opmatrix_core.selectors import Selector
from opmatrix_service.db.tables.results import ops as known_ops
from opmatrix_service.db.tables.results import targets
from opmatrix_service.results import shipped


class Names:
    """Looks nothing up for a name that is already spelt in a usual way."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    def arch(self, text: str) -> str:
        if text in spelling.ARCHS:
            return text
        return spelling.arch(text, self._distinct("arch"), self._probed())

    def backend(self, text: str) -> str:
        if text in spelling.BACKENDS:
            return text
        return spelling.backend(text, self._distinct("backend"))

    def ops(self, text: str, backends: Sequence[str] = ()) -> list[str]:
        """The ops that `text` selects."""
        if text in NAMES:
            return [text]
        if "," in text and text not in self._all and (parts := listed([text])):
            return [op for part in parts for op in self.ops(part, backends)]
        if backends or not spelling.is_glob(text):
            return spelling.ops(text, self._scope(text, backends))
        return spelling.ops(text, self._all)

    def op_and_backend(self, op: str, backend: str = "") -> tuple[str, str]:
        """What a question about one op is about."""
        backends = [self.backend(backend)] if backend else []
        name = self.op(op, backends)
        backends = backends or self.home_of([name])
        if len(backends) > 1:
            raise OpmatrixError(f"{' and '.join(backends)} each have {name}. Pick one: --backend.")
        return name, backends[0]

    def op(self, text: str, backends: Sequence[str] = ()) -> str:
        return text if text in NAMES else spelling.op(text, self._scope(text, backends))

    def home_of(self, ops: Collection[str]) -> list[str]:
        """Picks the backends for these ops: eager torch if it has any, or else those that do."""
        default = spelling.DEFAULT_BACKEND
        if not (NAMES.isdisjoint(ops) and self._by_backend[default].isdisjoint(ops)):
            return [default]
        return sorted(name for name, known in self._by_backend.items() if not known.isdisjoint(ops))

    def selector(self, where: Where) -> Selector:
        return Selector(
            archs=[self.arch(text) for text in where.arch],
            cuda=[spelling.cuda(text) for text in where.cuda],
            backends=[self.backend(text) for text in where.backend],
            versions=[text.strip() for text in where.backend_version],
            keys=where.target,
        )

    def _scope(self, text: str, backends: Sequence[str]) -> set[str]:
        """One spelling can mean different ops in two backends, so the chosen ones come first."""
        chosen = backends or [spelling.DEFAULT_BACKEND]
        own = set().union(*(self._by_backend[backend] for backend in chosen))
        if not backends and text in self._all:
            return self._all
        return own if spelling.find_ops(text, own) else self._all

    @cached_property
    def _all(self) -> set[str]:
        return set().union(*self._by_backend.values())

    @cached_property
    def _by_backend(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = defaultdict(set, {spelling.DEFAULT_BACKEND: set(NAMES)})
        for name, backend in self._db.execute(select(known_ops)):
            names[backend].add(name)
        for backend in {target.backend for target in shipped.targets()}:
            names[backend].update(shipped.ops(backend))
        return names

    def _probed(self) -> Iterator[Target]:
        """Read only for a card that is not in our table."""
        yield from map(Target.model_validate_json, self._distinct("body"))

    def _distinct(self, column: str) -> list[str]:
        return list(self._db.scalars(select(targets.c[column]).distinct()))
