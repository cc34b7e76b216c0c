"""Tokens, one-time sign-in links and browser sessions."""

import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, or_, select, update

from opmatrix_core.errors import Conflict, NotFound, OpmatrixError, Unauthorized
from opmatrix_core.tokens import Role, SignIn, Token, TokenRef, TokenRequest
from opmatrix_service.db.store import Store
from opmatrix_service.db.tables.tokens import tokens
from opmatrix_service.db.times import moment

Kind = Literal["bearer", "link", "session"]

PREFIX = "opm_"
SHORTEST = 24
LINK_SECONDS = 600
SESSION_SECONDS = 14 * 24 * 3600

_LIVE = select(
    tokens.c.hash, func.coalesce(tokens.c.parent, tokens.c.id), tokens.c.name, tokens.c.role
).where(
    tokens.c.hash.in_(bindparam("hashes", expanding=True)),
    tokens.c.kind == bindparam("kind"),
    ~tokens.c.revoked,
    tokens.c.expires.is_(None) | (tokens.c.expires > bindparam("now")),
)


@dataclass(frozen=True)
class Identity:
    id: str  # of the bearer token, also for a session that it opened
    name: str
    role: Role


def create(store: Store, request: TokenRequest) -> Token:
    """Giving the same secret, name and role again changes nothing."""
    given = request.secret
    if given and (len(given) < SHORTEST or not given.isascii() or " " in given):
        raise OpmatrixError(
            f"A token needs at least {SHORTEST} ASCII characters and no space."
            " Make one with `openssl rand -hex 24`."
        )
    secret = given or _new_secret()
    with store.write() as db:
        row = db.execute(select(tokens).where(tokens.c.hash == _hashed(secret))).first()
        if row and (row.revoked or (row.name, row.role) != (request.name, request.role)):
            raise Conflict(
                "That secret has been used for another token, or revoked. Make a new one."
            )
        row = row or _add(db, secret, kind="bearer", name=request.name, role=request.role)
    return _described(row).model_copy(update={"secret": secret})


def listing(store: Store) -> list[Token]:
    with store.read() as db:
        found = db.execute(select(tokens).filter_by(kind="bearer").order_by(tokens.c.created))
        return [_described(row) for row in found]


def revoke(store: Store, ref: TokenRef) -> Token:
    """Revokes a token, and ends the sessions that it opened."""
    named = or_(tokens.c.id == ref.id, (tokens.c.name == ref.id) & ~tokens.c.revoked)
    with store.write() as db:
        found = db.execute(select(tokens).where(tokens.c.kind == "bearer", named)).all()
        if not found:
            raise NotFound(f'No token is called "{ref.id}". `opmatrix token list` shows them.')
        if len(found) > 1:
            raise Conflict(f'Several tokens are called "{ref.id}". Give the id of one.')
        db.execute(update(tokens).filter_by(id=found[0].id).values(revoked=True))
        db.execute(delete(tokens).filter_by(parent=found[0].id))
    return _described(found[0]).model_copy(update={"revoked": True})


def identify(store: Store, secret: str, kind: Kind) -> Identity | None:
    return identify_all(store, [secret], kind)[0]


def identify_all(store: Store, presented: Sequence[str], kind: Kind) -> list[Identity | None]:
    hashes = list(map(_hashed, presented))
    with store.read() as db:
        rows = db.execute(_LIVE, {"hashes": list(set(hashes)), "kind": kind, "now": time.time()})
        found = {hashed: Identity(*who) for hashed, *who in rows}
    return list(map(found.get, hashes))


def ensure_local(store: Store) -> str:
    """The admin token in the token file, which is made anew if it is missing or no longer works."""
    path = store.settings.token_file
    if path.exists() and identify(store, secret := path.read_text().strip(), "bearer"):
        return secret
    secret = create(store, TokenRequest(name="local", role="admin")).secret
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".token-{os.getpid()}")
    draft.touch(mode=0o600)
    draft.write_text(secret + "\n")
    draft.replace(path)
    return secret


def sign_in_link(store: Store, who: Identity | None = None) -> SignIn:
    """Makes a link for a token's holder or, with none, for whoever can open the store itself."""
    who = who or identify(store, ensure_local(store), "bearer")
    assert who
    code = _new_secret()
    with store.write() as db:
        db.execute(delete(tokens).where(tokens.c.expires < time.time()))
        terms = {"name": who.name, "role": who.role, "parent": who.id}
        _add(db, code, kind="link", expires=time.time() + LINK_SECONDS, **terms)
    return SignIn(path=f"/signin?code={code}", seconds=LINK_SECONDS)


def open_session(store: Store, code: str) -> str:
    """Spend a link, and return the secret of the session that it becomes."""
    secret, now = _new_secret(), time.time()
    with store.write() as db:
        spent = db.execute(
            update(tokens)
            .where(tokens.c.hash == _hashed(code), tokens.c.kind == "link", tokens.c.expires > now)
            .values(hash=_hashed(secret), kind="session", expires=now + SESSION_SECONDS)
        )
    if not spent.rowcount:
        raise Unauthorized("That link has been used or has expired. Run `opmatrix signin` again.")
    return secret


def close_session(store: Store, secret: str) -> None:
    with store.write() as db:
        db.execute(delete(tokens).filter_by(hash=_hashed(secret), kind="session"))


def _new_secret() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def _hashed(secret: str) -> str:
    # A random secret of this length cannot be guessed, so it needs no slow hash.
    return hashlib.sha256(secret.encode()).hexdigest()


def _add(db: Connection, secret: str, **terms: object) -> Row[Any]:
    new = {"id": secrets.token_hex(4), "hash": _hashed(secret), "created": time.time()}
    return db.execute(insert(tokens).values(revoked=False, **new, **terms).returning(tokens)).one()


def _described(row: Row[Any]) -> Token:
    return Token(
        id=row.id, name=row.name, role=row.role, created=moment(row.created), revoked=row.revoked
    )
