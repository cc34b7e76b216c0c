"""The service, over HTTP, or else the store of this process."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, TypeAdapter, ValidationError

from opmatrix_core.errors import OpmatrixError, Unavailable, explain, for_status
from opmatrix_core.settings import Settings, is_loopback

if TYPE_CHECKING:
    import httpx

    from opmatrix_service.db.store import Store

File = str | os.PathLike[str]
T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


def build(model: type[M], **fields: object) -> M:
    """A request from keyword arguments. None means not given, and one name stands for a list."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        field = model.model_fields.get(name)
        if field and isinstance(field.default, list) and not isinstance(value, list | tuple | set):
            given[name] = [str(value)]
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise OpmatrixError(explain(error.errors())) from None


def opened(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise OpmatrixError(f"Cannot read {path}: {error.strerror}.") from None


class Base:
    def __init__(
        self, url: str | None = None, token: str | None = None, settings: Settings | None = None
    ) -> None:
        settings = settings or Settings.from_env()
        self.url = (settings.url if url is None else url).rstrip("/")  # empty: in process
        self.settings = replace(settings, token=token or settings.token)

    @cached_property
    def store(self) -> "Store":
        from opmatrix_service.db.store import Store

        return Store(self.settings)

    def own_store(self, command: str) -> "Store":
        """For a command that works on the database itself, and never through the service."""
        if self.url and not self.settings.database_url:
            raise OpmatrixError(
                f"`opmatrix {command}` opens the database itself. Run it on the service's host"
                " without OPMATRIX_URL, or set OPMATRIX_DATABASE_URL."
            )
        return self.store

    def call(self, method: str, path: str, request: BaseModel | None, reply: type[T]) -> T:
        """Ask the service at `url`. `path` may hold the request's {id}."""
        fields = request.model_dump(mode="json", exclude_defaults=True) if request else {}
        if "{id}" in path:
            path = path.format(id=quote(fields.pop("id"), safe="") or "-")
        if method == "GET":
            response = self.http(method, path, params={k: v for k, v in fields.items() if v != []})
        else:
            response = self.http(method, path, json=fields)
        try:
            return TypeAdapter(reply).validate_json(response.content)
        except ValidationError:
            raise Unavailable(
                f"{self._address} gave a reply that this opmatrix cannot read."
                " Check OPMATRIX_URL, and that both are the same release."
            ) from None

    def http(self, method: str, path: str, **options: Any) -> "httpx.Response":
        """A request under /api/v1/, raising the service's refusal if there is one."""
        import httpx

        try:
            response = self._session.request(method, path, **options)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise Unavailable(
                f"Cannot reach {self._address}: {error}. Check OPMATRIX_URL, or unset it to use"
                " the embedded store."
            ) from None
        if response.is_success:
            return response
        try:
            detail = str(response.json()["detail"])
        except (ValueError, KeyError, TypeError):
            detail = f"{self._address} answered {response.status_code}. Check OPMATRIX_URL."
        raise for_status(response.status_code)(detail)

    def close(self) -> None:
        for name in ("store", "_session"):
            if name in self.__dict__:
                self.__dict__.pop(name).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @cached_property
    def _session(self) -> "httpx.Client":
        import httpx

        base = httpx.URL(f"{self.url}/api/v1/")
        if base.scheme not in ("http", "https") or not base.host or "%" in base.host:
            raise httpx.InvalidURL("it is not an address such as http://host:8470")
        token = self.settings.token_for(str(base))
        if not (token.isascii() and token.isprintable()):
            raise OpmatrixError(
                "OPMATRIX_TOKEN holds a character that no token has. Copy it again."
            )
        return httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(300, connect=10),
            trust_env=not is_loopback(base.host),  # a proxy's loopback is not ours
            verify=base.scheme == "https",  # loading certificates is slow, and plain HTTP has none
        )

    @property
    def _address(self) -> str:
        """The URL without any password in it."""
        return self.url.rpartition("@")[2]
