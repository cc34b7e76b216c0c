"""What to export, and what an export or an import moved."""

from opmatrix_core.cells import Where
from opmatrix_core.nouns import Model, Target
from opmatrix_core.requests import Names


class ExportQuery(Where):
    job: Names = []
    anonymous: bool = False  # leave out hosts, paths and labels, for a file to be published


class Exported(Model):
    results: int
    targets: list[Target]
    bytes: int


class Imported(Model):
    results: int  # in the file
    new: int  # of those, the ones that the store did not have
    targets: list[Target]
