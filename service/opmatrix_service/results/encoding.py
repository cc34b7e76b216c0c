"""Cells as stored. Witness programs run to tens of kilobytes, so they are kept apart."""

from collections.abc import Mapping

from pydantic import ConfigDict, TypeAdapter

from opmatrix_core.cells import Cell
from opmatrix_core.outcomes import Outcome
from opmatrix_core.programs import Program

_STOPPED = "stopped in "
_PROGRAMS = TypeAdapter(dict[str, Program], config=ConfigDict(defer_build=True))


def as_text(cell: Cell) -> str:
    """Returns the cell as the database and an export hold it."""
    return cell.model_dump_json(exclude_defaults=True)


def from_text(body: str, programs: str | None) -> Cell:
    cell = Cell.model_validate_json(body)
    return _with(cell, _PROGRAMS.validate_json(programs)) if programs else cell


def packed(cell: Cell) -> str | None:
    found = _programs(cell)
    return _PROGRAMS.dump_json(found).decode() if found else None


def without_programs(cell: Cell) -> Cell:
    return _with(cell, {}) if _programs(cell) else cell


def _programs(cell: Cell) -> dict[str, Program]:
    found = {o.family: o.witness.program for o in cell.outcomes if o.witness and o.witness.program}
    return found | {_STOPPED + o.family: p for o in cell.outcomes if (p := o.stopped_program)}


def _with(cell: Cell, programs: Mapping[str, Program]) -> Cell:
    def changed(outcome: Outcome) -> Outcome:
        program, stopped = programs.get(outcome.family), programs.get(_STOPPED + outcome.family)
        if not (outcome.witness or outcome.stopped_program or stopped):
            return outcome
        witness = outcome.witness and outcome.witness.model_copy(update={"program": program})
        return outcome.model_copy(update={"witness": witness, "stopped_program": stopped})

    return cell.model_copy(update={"outcomes": [changed(outcome) for outcome in cell.outcomes]})
