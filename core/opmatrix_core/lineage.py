"""Which targets follow on from one another, and the order of their builds."""

import re
from datetime import datetime
from functools import lru_cache

from packaging.version import InvalidVersion, Version

from opmatrix_core.cells import Cell
from opmatrix_core.jobs import Labels, pull_request_spellings
from opmatrix_core.nouns import Target

# What tells two builds of one coming release apart: 2.14.0.dev20260301, 2.14.0a0+git1f2e3d4.
_BUILD_MARKS = re.compile(r"(?<=\.dev)\d+|(?<=\+)(git|g)?[0-9a-f]{4,}\b.*")


@lru_cache(maxsize=4096)
def series(target: Target) -> str:
    """The nightlies or commits of one release share this key, and so share a current cell."""
    version = _BUILD_MARKS.sub("", target.backend_version)
    return target.model_copy(update={"backend_version": version}).key


def line(target: Target) -> tuple[str, ...]:
    """Targets share this key if they differ only in their library's version or their driver."""
    return target.arch, target.card, target.cuda, target.backend, target.evidence, target.settings


def branch(labels: Labels) -> str:
    """Where the code under test lives. Empty for the main line."""
    if labels.pull_request:
        return f"pull request {pull_request_spellings(labels.pull_request)[0]}"
    return "" if labels.mainline else f"branch {labels.branch}"


def order(cell: Cell) -> tuple[Version, datetime, datetime, datetime, datetime, str]:
    """Sorts old builds first: by version, and then by when the commit or the build first ran."""
    origin = cell.provenance
    built = origin.build_since or origin.at
    return _version(cell.target.backend_version), origin.commit_since or built, built, *when(cell)


def when(cell: Cell) -> tuple[datetime, datetime, str]:
    """Sorts results as they ran."""
    origin = cell.provenance
    return origin.at, origin.stated_at or origin.at, origin.job


def same_build(one: Cell, other: Cell) -> bool:
    """Whether both are known to be of one build. Reports and old results name no build."""
    return one.provenance.build == other.provenance.build != "" and one.target == other.target


def is_older(cell: Cell, than: Cell) -> bool:
    """Whether a result is of an earlier build or commit than another, whenever each of them ran."""
    commits = cell.provenance.labels.commit, than.provenance.labels.commit
    if all(commits) and commits[0] != commits[1]:
        return order(cell) < order(than)
    if same_build(cell, than):
        return False
    if all(commits):  # one commit, built twice
        return (order(cell)[0], *order(cell)[2:]) < (order(than)[0], *order(than)[2:])
    return order(cell) < order(than)


@lru_cache(maxsize=4096)
def _version(text: str) -> Version:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        return Version("0")
