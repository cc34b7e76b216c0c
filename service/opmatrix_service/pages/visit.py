"""One request for a page: what the browser sent, and the reply."""

import gzip
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, ValidationError
from starlette.datastructures import ImmutableMultiDict

from opmatrix_core import cards
from opmatrix_core.errors import OpmatrixError, explain
from opmatrix_core.nouns import digest
from opmatrix_core.requests import listed
from opmatrix_service.http.guard import from_own_page
from opmatrix_service.pages.links import Served, url
from opmatrix_service.pages.render import CONTENT_POLICY, render

M = TypeVar("M", bound=BaseModel)

HEADERS = {
    "Content-Security-Policy": CONTENT_POLICY,
    "X-Content-Type-Options": "nosniff",
    # With no referrer at all, a form's Origin would be "null", and the guard would refuse it.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
COMPRESS_FROM = 50_000  # bytes
# Lists that admit everything when they are blank, and so when they say "All". `all` is also an op.
_ALL_IF_BLANK = {"arch", "cuda", "backend_version", "target"}


class Upload(NamedTuple):
    name: str
    data: bytes


class Visit:
    def __init__(
        self, request: Request, form: Iterable[tuple[str, str]] = (), upload: Upload | None = None
    ) -> None:
        self.request, self.upload = request, upload
        # A form sends its blank fields too.
        self.form = [(name, value.strip()) for name, value in form if value.strip()]
        asked = [(k, v.strip()) for k, v in request.query_params.multi_items() if v.strip()]
        self.fields = ImmutableMultiDict(asked + self.form)

    def names(self, field: str) -> list[str]:
        """A list may be repeated, or written with commas."""
        return listed(self.fields.getlist(field))

    def read(self, model: type[M], **given: object) -> M:
        """The fields that `model` has."""
        values: dict[str, object] = {}
        for name in self.fields.keys() & model.model_fields.keys():
            values[name] = self.fields[name]
            if isinstance(model.model_fields[name].default, list):
                values[name] = _as_meant(name.removesuffix("s"), self.names(name))
        try:
            return model.model_validate(values | given)
        except ValidationError as error:
            raise OpmatrixError(explain(error.errors())) from None

    @property
    def once(self) -> str:
        """A key that repeats only if the same form arrives twice, as after a double click."""
        sent = repr((self.request.url.path, self.fields.multi_items(), self.upload))
        return f"page-{digest(sent)}" if "once" in self.fields else ""

    @property
    def unsent(self) -> list[tuple[str, str]]:
        """A refused form, to send again. Another site's would then pass for one of ours."""
        return self.form if from_own_page(self.request) and not self.upload else []

    @property
    def address(self) -> str:
        """The service's own, as this browser reaches it."""
        base = self.request.base_url
        secure = self.request.headers.get("x-forwarded-proto") == "https"
        return str(base.replace(scheme="https") if secure else base).rstrip("/")

    def here(self, /, **changes: object) -> str:
        """This page's address, with some parameters changed."""
        kept = {name: self.request.query_params.getlist(name) for name in self.fields}
        return url(self.request.url.path, **kept | changes)

    def toggled(self, field: str, name: str) -> str:
        """This page from its start, with `name` added to a list, or taken out of it."""
        changed = sorted({*self.names(field)} ^ {name})
        return self.here(offset="", **{field: ",".join(changed)})

    def page(
        self, template: str, problem: OpmatrixError | None = None, /, **shown: object
    ) -> Response:
        caller = self.request.state.caller
        frame = {"site": Served(), "visit": self, "caller": caller, "problem": problem}
        body, headers = render(template, **frame | shown).encode(), HEADERS
        if len(body) > COMPRESS_FROM and "gzip" in self.request.headers.get("accept-encoding", ""):
            body, headers = gzip.compress(body, 1), headers | {"Content-Encoding": "gzip"}
        return HTMLResponse(body, problem.status if problem else 200, headers)


def _as_meant(kind: str, names: list[str]) -> list[str]:
    if kind in _ALL_IF_BLANK and "all" in map(str.lower, names):
        return []
    if kind == "arch":  # as in "H100 A100"
        return [arch for text in names for arch in cards.archs(text) or [text]]
    return names


def see(address: str) -> Response:
    return RedirectResponse(address, 303)


async def visit_of(request: Request) -> Visit:
    """Read once, though a page that is refused asks again."""
    if not hasattr(request.state, "visit"):
        fields, upload = [], None
        async with request.form(max_files=1) as form:
            for name, value in form.multi_items():
                if isinstance(value, str):  # browsers send a text box's line ends as CR LF
                    fields.append((name, value.replace("\r\n", "\n")))
                elif value.filename:
                    upload = Upload(" ".join(value.filename.split())[:200], await value.read())
        request.state.visit = Visit(request, fields, upload)
    visit: Visit = request.state.visit
    return visit


Visiting = Annotated[Visit, Depends(visit_of)]


def takes(*models: type[BaseModel], also: Iterable[str] = ()) -> list[Any]:
    """A page's dependencies. It refuses a misspelt parameter, as the API does."""
    known = {*also, *(name for model in models for name in model.model_fields)}

    async def check(visit: Visiting) -> None:
        if unknown := [name for name in visit.fields if name not in known]:
            close = get_close_matches(unknown[0], known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(known))}."
            raise OpmatrixError(f'This page has no parameter "{unknown[0]}". {hint}')

    return [Depends(check)]
