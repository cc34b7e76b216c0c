"""What the form above the matrix, and above the faults, offers."""

from opmatrix_core import spelling
from opmatrix_core.answers import in_order
from opmatrix_core.matrix import MatrixQuery
from opmatrix_core.nouns import Target
from opmatrix_service.db.store import Store
from opmatrix_service.results import cells, shipped
from opmatrix_service.results.selection import Selection


class Filters:
    def __init__(self, store: Store, query: MatrixQuery) -> None:
        with store.read() as db:
            self.targets = sorted({*cells.targets(db), *shipped.targets()}, key=in_order)
            self._selector = Selection.of(db, query).selector
        self.has_shipped = bool(shipped.targets())
        self.arch = ",".join(self._selector.archs)  # in its usual spelling
        known = dict.fromkeys(t.arch for t in self.targets if self._in_backend(t))
        others = [arch for arch in reversed(spelling.ARCHS) if arch not in known]
        self.archs = {"With results": list(known), "Untested": others}
        if self.arch not in ("", *known, *others):
            self.archs = {"Chosen": [self.arch]} | self.archs

    @property
    def columns(self) -> int:
        """About how many targets the query admits."""
        return sum(self._selector.admits(t) and self._in_backend(t) for t in self.targets)

    def _in_backend(self, target: Target) -> bool:
        return target.backend in (self._selector.backends or [spelling.DEFAULT_BACKEND])
