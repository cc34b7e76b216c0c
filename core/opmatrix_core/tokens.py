"""Who may do what."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from opmatrix_core.nouns import Model
from opmatrix_core.requests import Line, Request

Role = Literal["read", "submit", "worker", "admin"]

POWERS: dict[Role, frozenset[Role]] = {
    "read": frozenset({"read"}),
    "submit": frozenset({"read", "submit"}),
    "worker": frozenset({"worker"}),
    "admin": frozenset({"read", "submit", "worker", "admin"}),
}


class TokenRequest(Request):
    name: Line = Field(min_length=1)
    role: Role = "read"
    secret: Line = Field(default="", repr=False)  # one made elsewhere, in place of a new one


class TokenRef(Request):
    id: Line  # or its name


class Token(Model):
    id: str
    name: str
    role: Role
    created: datetime
    revoked: bool = False
    secret: str = Field(default="", repr=False)  # shown once, when it is made


class SignIn(Model):
    path: str = Field(repr=False)  # works once
    seconds: float
