"""A `Matrix`, laid out as a table."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from markupsafe import Markup

from opmatrix_core import cards
from opmatrix_core.answers import arch_title, called, sources, word
from opmatrix_core.matrix import Mark, Matrix, Row
from opmatrix_core.nouns import DIRECTIONS, Evidence, Target, Verdict
from opmatrix_service.pages.links import Published, Served
from opmatrix_service.pages.render import SIGNS, described, strongest_first, style

ROOMY = 2  # with more columns than this, signs stand in for words
WIDE = 3  # and with more than this, the table may scroll sideways


class Column(NamedTuple):
    name: str
    lines: list[str]  # under the name
    caveats: list[str]  # on how its results are known, which no screen is too narrow for
    title: str


class Line(NamedTuple):
    op: str
    dtype: str
    cells: Markup
    worst: Mark
    where: str  # the target and direction of its worst cell, if there is anything to say of that


class Grid:
    def __init__(self, matrix: Matrix, untested: Sequence[str] = ()) -> None:
        """The archs in `untested` have no result. Each gets a column that says so."""
        self.matrix = matrix
        self.untested = untested or matrix.untested
        self.targets = strongest_first(matrix.targets)
        self.dense = len(self.targets) + len(self.untested) > ROOMY
        self.wide = len(self.targets) + len(self.untested) > WIDE
        self._namesakes: dict[str, list[list[str]]] = {}
        for target in self.targets.values():
            self._namesakes.setdefault(called(target), []).append(_details(target))
        self._marks: dict[str, list[Mark]] = {key: [] for key in self.targets}
        for mark in (mark for row in matrix.rows for mark in row.cells):
            self._marks[mark.target].append(mark)
        used = {mark.direction for marks in self._marks.values() for mark in marks}
        self.directions = [way for way in DIRECTIONS if way in used]

    @property
    def columns(self) -> list[Column]:
        found = [
            Column(arch, [", ".join(cards.names(arch))], [Verdict.UNTESTED], arch_title(arch))
            for arch in self.untested
        ]
        for key, target in self.targets.items():
            # A narrow column has room only for what tells it from its namesakes.
            lines = self._own_lines(target) if self.dense else described(target)
            weak = [line for line in described(target) if line == target.evidence]
            lines = [line for line in lines if line not in weak]
            found.append(
                Column(called(target), lines, weak + sources(self._marks[key]), str(target))
            )
        return found

    def lines(self, site: Served | Published) -> Iterator[Line]:
        """The cells are built here since a template takes several times as long over thousands."""
        columns = [
            [((key, way), escape(site.column(key, way))) for way in self.directions]
            for key in self.targets
        ]
        names = {key: self._told_apart(target) for key, target in self.targets.items()}
        blank = f'<i title="{Verdict.UNTESTED}">{self._text(Verdict.UNTESTED)}</i>'
        for row in self.matrix.rows:
            start = escape(site.row(row.op, row.dtype))
            marks = {(mark.target, mark.direction): mark for mark in row.cells}
            unknown = (
                "".join(self._question(site, row, arch, way) or blank for way in self.directions)
                for arch in self.untested
            )
            cells = (
                "".join(
                    self._link(marks[place], start + end) if place in marks else blank
                    for place, end in halves
                )
                for halves in columns
            )
            html = Markup("".join(f"<td>{cell}</td>" for cell in (*unknown, *cells)))
            worst = row.worst
            where = f"{names[worst.target]} {worst.direction}" if _doubtful(worst) else ""
            yield Line(row.op, row.dtype, html, worst, where)

    def _own_lines(self, target: Target) -> list[str]:
        alike = (set(lines) for lines in self._namesakes[called(target)])
        common = set.intersection(*alike).difference(Evidence)
        return [line for line in _details(target) if line not in common]

    def _told_apart(self, target: Target) -> str:
        own = self._own_lines(target)
        return f"{called(target)} ({', '.join(own)})" if own else called(target)

    def _link(self, mark: Mark, address: str) -> str:
        said = word(mark)
        notes = [mark.summary] if _doubtful(mark) else []
        if mark.shipped or mark.old_judge:
            notes += sources([mark])
        title = f' title="{escape(" · ".join(notes))}"' if notes else ""
        name = f'aria-label="{mark.direction}: {said}"{title}'
        return f'<a class="{style(said)}" href="{address}" {name}>{self._text(said)}</a>'

    def _question(self, site: Served | Published, row: Row, arch: str, way: str) -> str:
        """An untested cell leads to what is known elsewhere, where a service can say."""
        if isinstance(site, Published):
            return ""
        backend, said = self.targets[row.cells[0].target].backend, Verdict.UNTESTED
        asked = site.question(op=row.op, dtype=row.dtype, arch=arch, direction=way, backend=backend)
        name = f'aria-label="{way}: {said}"'
        return f'<a class="{said}" href="{escape(asked)}" {name}>{self._text(said)}</a>'

    def _text(self, said: str) -> str:
        return SIGNS[said] if self.dense else f'{SIGNS[said]}<span class="word"> {said}</span>'


def _details(target: Target) -> list[str]:
    return [*described(target), *([f"driver {target.driver}"] if target.driver else [])]


def _doubtful(mark: Mark) -> bool:
    return mark.verdict is not Verdict.VALID and not mark.no_gradient
