"""What every request must pass, and what every response tells the browser."""

import asyncio
import secrets
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from inspect import isawaitable, iscoroutinefunction
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mqdelay import InvalidArgument

Authorize = Callable[[Request], Awaitable[bool | Response] | bool | Response]

_COOKIE = "mqdelay_token"
_MAX_FORM_BYTES = 4096
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """Leaves the forms' token in `request.state.token`, and a POST's fields in `request.state.form`."""

    def __init__(
        self, app: ASGIApp, hosts: Iterable[str], authorize: Authorize | None, password: str | None
    ) -> None:
        if password == "":
            raise InvalidArgument("the password is empty: give one, or leave it out")
        self._app = app
        self._hosts = [".localhost", *map(_read_allowed_host, [hosts] if isinstance(hosts, str) else hosts)]
        self._authorize = authorize
        self._password = password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        token = request.state.token = request.cookies.get(_COOKIE) or secrets.token_urlsafe()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if not request.cookies.get(_COOKIE) and "text/html" in headers.get("content-type", ""):
                    # With no Path, the browser keeps it to the pages' own prefix.
                    headers.append("Set-Cookie", f"{_COOKIE}={token}; HttpOnly; SameSite=Lax")
            await send(message)

        await (await self._refusal(request) or self._app)(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        if not self._is_known(_host_name(request.headers.get("host", ""))):
            fix = "start `mqdelay web` with --host NAME, or pass WebApp hosts=[NAME]"
            return PlainTextResponse(f"This host name is not allowed. If it is yours, {fix}.\n", 400)
        if self._password and not _same(_basic_password(request), self._password):
            challenge = {"WWW-Authenticate": 'Basic realm="mqdelay", charset="UTF-8"'}
            return PlainTextResponse("Give the password, with any user name.\n", 401, challenge)
        if self._authorize and (verdict := await _ask(self._authorize, request)) is not True:
            return verdict if isinstance(verdict, Response) else PlainTextResponse("Log in first.\n", 403)
        if request.method not in ("GET", "HEAD") and not await _is_own_form(request):
            return PlainTextResponse("That did not come from this page. Reload it, with cookies on.\n", 403)
        return None

    def _is_known(self, name: str) -> bool:
        with suppress(ValueError):  # DNS rebinding needs a name.
            return bool(ip_address(name))
        return any(
            host in ("*", name) or (host.startswith(".") and f".{name}".endswith(host))
            for host in self._hosts
        )


async def _ask(authorize: Authorize, request: Request) -> bool | Response:
    verdict = (
        authorize(request) if iscoroutinefunction(authorize) else await asyncio.to_thread(authorize, request)
    )
    return await verdict if isawaitable(verdict) else verdict


async def _is_own_form(request: Request) -> bool:
    # The token alone would not do, since another port or subdomain can set our cookie.
    headers = request.headers
    if headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return False
    # Browsers say that only over TLS and on loopback. It comes first because a proxy may rewrite Host.
    origin = None if "sec-fetch-site" in headers else headers.get("origin")
    if origin is not None and origin.partition("://")[2] != headers.get("host"):
        return False
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM_BYTES:
            return False
    form = request.state.form = dict(parse_qsl(body.decode(errors="replace")))
    return _same(form.get("token", ""), request.state.token)


def _basic_password(request: Request) -> str:
    scheme, _, login = request.headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        return b64decode(login).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    return ""


def _same(given: str, secret: str) -> bool:
    """Digests have one length, so the time taken does not give away even that."""
    first, second = (sha256(text.encode(errors="surrogateescape")).digest() for text in (given, secret))
    return secrets.compare_digest(first, second)


def _host_name(host: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and "@" not in host:
            return (parts.hostname or "").removesuffix(".")
    return ""


def _read_allowed_host(host: str) -> str:
    if not (name := _host_name(host)):
        raise InvalidArgument("a host is a name with no scheme or path, such as shop.example.com")
    return name.removeprefix("*") or name
