"""Which part of a long list a page shows."""

from collections.abc import Sequence
from typing import TypeVar

from pydantic import Field

from opmatrix_core.requests import Names, Request

T = TypeVar("T")


class Paging(Request):
    kind: Names = []  # only entries of these kinds
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=100, ge=1, le=5000)

    def admits(self, kind: str) -> bool:
        return not self.kind or kind in self.kind

    def of(self, entries: Sequence[T]) -> Sequence[T]:
        return entries[self.offset : self.offset + self.limit]
