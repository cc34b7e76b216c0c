"""Tokens, and signing a browser in and out."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from opmatrix_core.errors import Unauthorized
from opmatrix_core.requests import Line
from opmatrix_core.tokens import SignIn, Token, TokenRef, TokenRequest
from opmatrix_service.http import tokens
from opmatrix_service.http.access import ADMIN, READ, Calling, Stored
from opmatrix_service.http.guard import COOKIE, NEEDS_TOKEN

router = APIRouter(tags=["access"])
pages = APIRouter()


@router.post("/tokens", status_code=201, dependencies=[ADMIN])
def create_token(request: TokenRequest, store: Stored) -> Token:
    """Make a token. Only this reply holds its secret."""
    return tokens.create(store, request)


@router.get("/tokens", dependencies=[ADMIN])
def list_tokens(store: Stored) -> list[Token]:
    """Every token, without its secret."""
    return tokens.listing(store)


@router.post("/tokens/revoke", dependencies=[ADMIN])
def revoke_token(ref: TokenRef, store: Stored) -> Token:
    """Stop a token, and the browser sessions that it opened."""
    return tokens.revoke(store, ref)


@router.post("/signin", dependencies=[READ])
def sign_in_link(caller: Calling, store: Stored) -> SignIn:
    """A one-time link that gives a browser this token's role."""
    # A session that could make links could prolong itself for ever.
    if caller.identity is None or caller.by_cookie:
        raise Unauthorized(NEEDS_TOKEN)
    return tokens.sign_in_link(store, caller.identity)


@pages.get("/signin")
def sign_in(code: Line, request: Request, store: Stored) -> Response:
    response = RedirectResponse("/", 303, {"Cache-Control": "no-store"})
    response.set_cookie(
        COOKIE,
        tokens.open_session(store, code),
        max_age=tokens.SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        secure="https" in (request.url.scheme, request.headers.get("x-forwarded-proto")),
    )
    return response


@pages.post("/signout")
def sign_out(caller: Calling, request: Request, store: Stored) -> Response:
    response = RedirectResponse("/", 303)
    if caller.by_cookie:
        tokens.close_session(store, request.cookies[COOKIE])
        response.delete_cookie(COOKIE)
    return response
