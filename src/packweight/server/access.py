"""Who may ask. A page in a browser can reach loopback too, under its own Origin or through a name that it controls."""

import hmac
import ipaddress
import socket
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from packweight.server.protocol import ApiError


@dataclass(frozen=True)
class Access:
    address: str  # that the server is bound to
    key: str | None = None
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def check(self, path: str, method: str, headers: Headers) -> None:
        if not self._is_ours(headers.get("host", "")):
            raise ApiError(403, "the Host header does not name this server; allow a name with --allow-host")
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins:
            raise ApiError(403, "requests from web pages are refused; allow an Origin with --allow-origin")
        if self.key is not None and path != "/health" and not (origin and method == "OPTIONS"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.key.encode()):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _is_ours(self, host: str) -> bool:
        is_public = not ipaddress.ip_address(self.address).is_loopback
        names = {"localhost", *self.hosts, *([socket.gethostname()] if is_public else [])}
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in {each.lower() for each in names} or ipaddress.ip_address(name).is_loopback or is_public
        except ValueError:  # any other name
            return False


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, {"retry-after": "1"} if error.status == 429 else None)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(scope["path"], scope["method"], Headers(scope=scope))
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)
