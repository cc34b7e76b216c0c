"""Which ops a search finds. `page.js` does the same in a published copy."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from opmatrix_core import spelling


def holding(text: str, names: Collection[str]) -> set[str]:
    """Returns the names that `text` spells, matches as a glob, or is a part of."""
    part = _squeezed(spelling.glob(text.strip().removesuffix("()")))
    part = re.sub(r"^nn\.(?!f)", "", part)  # a module, as in nn.LayerNorm
    # A glob may start within a name, so that relu* finds nn.functional.relu6.
    patterns = (part, f"*.{part}") if spelling.is_glob(part) else (f"*{part}*",)
    held = {name for name in names if any(fnmatchcase(_squeezed(name), p) for p in patterns)}
    return held | {name for name in names if text in name} | set(spelling.find_ops(text, names))


def _squeezed(text: str) -> str:
    return re.sub(r"[_\s]", "", text.lower())
