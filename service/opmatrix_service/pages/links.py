"""Addresses, in the served dashboard and in a published copy."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

from opmatrix_core.matrix import MatrixQuery
from opmatrix_core.nouns import Target, digest
from opmatrix_core.policy import DEFAULT

ASSETS = {path.name: path for path in (Path(__file__).parent / "assets").iterdir()}


def url(path: str, /, **params: object) -> str:
    """Builds an address, and leaves out the parameters that are empty."""
    given = {name: value for name, value in params.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(given, doseq=True, safe=',*')}" if given else path


def is_web_address(text: str) -> bool:
    """Whether a user's text may become a link. `javascript:` and its like may not."""
    return bool(re.fullmatch(r"https?://\S+", text))


@cache
def version(asset: str) -> str:
    return digest(ASSETS[asset].read_text(encoding="utf-8"))


class Served:
    """A cell's address is in two parts, so that a matrix builds each once and not in every cell."""

    live = True
    home = "/"

    def __init__(
        self, job: str = "", policy: str = "", shipped: bool | None = None, back: str = ""
    ) -> None:
        """Whose results are on show, by which policy, and the list that a cell leads back to."""
        self.view = {
            "job": job,
            "policy": "" if policy == DEFAULT.name else policy,
            "shipped": "" if shipped is None else str(shipped).lower(),
            "back": "" if back == self.home else back,
        }

    @classmethod
    def of(cls, query: MatrixQuery, back: str) -> "Served":
        return cls(query.job, query.policy, query.shipped, back)

    def asset(self, name: str) -> str:
        return f"/assets/{name}?v={version(name)}"

    def row(self, op: str, dtype: str) -> str:
        return url("/cell", op=op, dtype=dtype, **self.view)

    def column(self, target: str, direction: str) -> str:
        return f"&target={target}&direction={direction}"

    def cell(self, op: str, dtype: str, target: Target, direction: str) -> str:
        return self.row(op, dtype) + self.column(target.key, direction)

    def question(self, **asked: str) -> str:
        return url("/ask", **asked, policy=self.view["policy"], back=self.view["back"])


class Published:
    """Relative, so that the copy works under any path and from a disk."""

    live = False

    def __init__(self, root: str = "") -> None:
        self.root = root
        self.home = f"{root}index.html"

    def asset(self, name: str) -> str:
        return f"{self.root}assets/{name}"

    def row(self, op: str, dtype: str) -> str:
        # The digest tells apart names that differ only in case or in what is left out.
        plain = re.sub(r"[^A-Za-z0-9]+", "_", op).strip("_")[:60] or "op"
        return f"{self.root}ops/{plain}-{dtype}-{digest(op)}.html"

    def column(self, target: str, direction: str) -> str:
        return f"#{target}-{direction}"
