"""Questions about results. Filters are the fields of the query that each method names."""

from opmatrix.api.base import Base, build
from opmatrix_core.answers import Answer, Question
from opmatrix_core.cells import Cell, CellQuery, Exhibit, HistoryQuery, WitnessRef
from opmatrix_core.matrix import Matrix, MatrixQuery


class Results(Base):
    def ask(
        self, op: str, dtype: object, arch: str, direction: str = "forward", **filters: object
    ) -> Answer:
        """`Question`: also `backend`, `cuda`, `backend_version` and `policy`."""
        asked = build(Question, op=op, dtype=str(dtype), arch=arch, direction=direction, **filters)
        if self.url:
            return self.call("GET", "support", asked, Answer)
        from opmatrix_service.queries.answers import support

        return support(self.store, asked)

    def matrix(self, **filters: object) -> Matrix:
        """`MatrixQuery`."""
        query = build(MatrixQuery, **filters)
        if self.url:
            return self.call("GET", "matrix", query, Matrix)
        from opmatrix_service.queries.matrix import matrix

        return matrix(self.store, query)

    def matrix_cells(self, **filters: object) -> list[Cell]:
        """`MatrixQuery`: the whole cells behind that page."""
        query = build(MatrixQuery, **filters)
        if self.url:
            return self.call("GET", "matrix/cells", query, list[Cell])
        from opmatrix_service.queries.matrix import matrix_cells

        return matrix_cells(self.store, query)

    def cells(self, **filters: object) -> list[Cell]:
        """`CellQuery`: the current cells or, with `job`, that job's. Never shipped ones."""
        query = build(CellQuery, **filters)
        if self.url:
            return self.call("GET", "cells", query, list[Cell])
        from opmatrix_service.results.cells import list_cells

        return list_cells(self.store, query)

    def history(self, **filters: object) -> list[Cell]:
        """`HistoryQuery`: every run's cells, newest first."""
        query = build(HistoryQuery, **filters)
        if self.url:
            return self.call("GET", "history", query, list[Cell])
        from opmatrix_service.results.cells import list_history

        return list_history(self.store, query)

    def witness(self, id: str) -> Exhibit:
        """By the id in `Finding.repro`."""
        ref = build(WitnessRef, id=id)
        if self.url:
            return self.call("GET", "witnesses/{id}", ref, Exhibit)
        from opmatrix_service.results.cells import witness

        return witness(self.store, ref)
