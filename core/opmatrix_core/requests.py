"""What every request from a user has in common: its strictness, and its kinds of text."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import ConfigDict, Field

from opmatrix_core.nouns import Model

# One line of text. Postgres cannot store NUL, and a terminal obeys escape codes.
Line = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f\x7f]*$")]
Names = Annotated[list[Line], Field(max_length=2000)]


def listed(texts: Iterable[str]) -> list[str]:
    """The names in these, which may each hold several, with commas or one to a line."""
    parts = (part.strip() for text in texts for part in re.split(r"[,\n]", text))
    return [part for part in parts if part]


class Request(Model):
    """What a user sends. A misspelt field is refused, since ignoring it would change the sense."""

    model_config = ConfigDict(extra="forbid")
