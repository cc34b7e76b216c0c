"""Decides who is calling, and how much they may send, before any of a body is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opmatrix_core.errors import Forbidden, OpmatrixError, TooLarge, Unauthorized
from opmatrix_core.settings import is_loopback
from opmatrix_core.tokens import POWERS, Role
from opmatrix_service.db.store import Store
from opmatrix_service.http import tokens
from opmatrix_service.http.batching import Batched

COOKIE = "opmatrix_session"
BODY_LIMIT = 2**20
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
NEEDS_TOKEN = (
    "This needs a token. Set OPMATRIX_TOKEN to one from `opmatrix token create`;"
    " for a browser, run `opmatrix signin`."
)


@dataclass(frozen=True)
class Caller:
    identity: tokens.Identity | None
    powers: frozenset[Role]
    by_cookie: bool = False

    def may(self, role: Role) -> bool:
        return role in self.powers


def refusal(error: OpmatrixError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return JSONResponse({"detail": str(error)}, error.status, headers)


class Guard:
    """Leaves a `Caller` in the request's state, for `access` to check against each route."""

    def __init__(
        self, app: ASGIApp, store: Store, loopback: bool, limits: Mapping[str, int]
    ) -> None:
        self.app = app
        self.store = store
        self.loopback = loopback  # whether the service listens on loopback alone
        self.limits = limits
        self._identify = Batched(partial(tokens.identify_all, store, kind="bearer"), most=500)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = HTTPConnection(scope)
        request.state.caller = Caller(None, frozenset())
        try:
            request.state.caller = caller = await self._caller(request)
            if scope["method"] not in SAFE_METHODS:
                _check_origin(request, caller)
                receive = self._limited(request, caller, receive)
        except OpmatrixError as error:
            refuse = request.app.exception_handlers[OpmatrixError]  # as a page, for a browser
            reply = await refuse(Request(scope, _no_body), error)
            await reply(scope, receive, send)
            return None
        return await self.app(scope, receive, send)

    async def _caller(self, request: HTTPConnection) -> Caller:
        host = _host_name(request.headers.get("host", ""))
        # A proxy on this machine makes a remote caller look local, but says so.
        proxied = "x-forwarded-for" in request.headers or "forwarded" in request.headers
        local = self.loopback and is_loopback(host) and not proxied
        anyone: frozenset[Role] = frozenset()
        if local or self.store.settings.public_reads:
            anyone = POWERS["read"]

        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        # An unset variable, as in "Bearer $OPMATRIX_TOKEN", is no token.
        if scheme.lower() == "bearer" and secret.strip():
            who = await self._identify(secret.strip())
            if who is None:
                raise Unauthorized("That token is unknown or revoked. Check OPMATRIX_TOKEN.")
            return Caller(who, anyone | POWERS[who.role])

        self._check_host(host)
        if session := request.cookies.get(COOKIE):
            who = await run_in_threadpool(tokens.identify, self.store, session, "session")
            if who:
                return Caller(who, anyone | POWERS[who.role], by_cookie=True)
        return Caller(None, anyone)

    def _check_host(self, host: str) -> None:
        """A page whose name is pointed at this address (DNS rebinding) still sends that name."""
        allowed = self.store.settings.allowed_hosts
        if (self.loopback or allowed) and not (is_loopback(host) or host in allowed):
            raise Forbidden("The service does not go by that name. See OPMATRIX_ALLOWED_HOSTS.")

    def _limited(self, request: HTTPConnection, caller: Caller, receive: Receive) -> Receive:
        path = request.scope["path"]
        limit = next(
            (n for route, n in self.limits.items() if fnmatchcase(path, route)), BODY_LIMIT
        )
        declared = request.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else 0
        if caller.identity is None:
            # A page's route refuses it too, and hands back what was typed.
            if size > BODY_LIMIT or (path.startswith("/api/") and not caller.powers):
                raise Unauthorized(NEEDS_TOKEN)
            limit = min(limit, BODY_LIMIT)
        too_large = TooLarge(f"The request is over the limit of {limit / 2**20:g} MiB. Split it.")
        if size > limit:
            raise too_large
        seen = 0

        async def counting() -> Message:
            nonlocal seen
            message = await receive()
            seen += len(message.get("body", b""))
            if seen > limit:
                # FastAPI reports any other error while it reads a body as a malformed one.
                raise HTTPException(too_large.status, str(too_large))
            return message

        return counting


async def _no_body() -> Message:
    return {"type": "http.request"}


def from_own_page(request: HTTPConnection) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    return request.headers.get("origin", "").partition("://")[2] == request.headers.get("host")


def _check_origin(request: HTTPConnection, caller: Caller) -> None:
    """A browser sends its cookie with another site's request too, but says whose request it is."""
    if caller.by_cookie and not from_own_page(request):
        raise Forbidden("That request did not come from one of the service's own pages.")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
