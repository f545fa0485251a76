"""What every request must pass, and what every response tells the browser."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from inspect import isawaitable, iscoroutinefunction
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mqdelay.web._passwords import Password, same

_log = logging.getLogger("mqdelay.web")

Authorize = Callable[[Request], Awaitable[bool | Response] | bool | Response]

_COOKIE_PREFIX = "mqdelay_token_"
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
        self._app = app
        self._hosts = [".localhost", *_read_allowed_hosts([hosts] if isinstance(hosts, str) else hosts)]
        self._authorize = authorize
        self._password = None if password is None else Password(password)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        token = request.state.token = min(_tokens(request), default=secrets.token_urlsafe())

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if not _tokens(request) and "text/html" in headers.get("content-type", ""):
                    # With no Path, the browser keeps it to the pages' own prefix.
                    cookie = f"{_COOKIE_PREFIX}{token[:8]}={token}; HttpOnly; SameSite=Lax"
                    headers.append("Set-Cookie", cookie)
            await send(message)

        await (await self._refusal(request) or self._app)(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        if not self._is_known(_host_name(request.headers.get("host", ""))):
            fix = "start `mqdelay web` with --host NAME, or pass WebApp hosts=[NAME]"
            return PlainTextResponse(f"This host name is not allowed. If it is yours, {fix}.\n", 400)
        if self._password and (refusal := self._password.refusal(request)):
            return refusal
        if self._authorize and (verdict := await _ask(self._authorize, request)) is not True:
            return verdict if isinstance(verdict, Response) else PlainTextResponse("Log in first.\n", 403)
        if request.method not in ("GET", "HEAD") and (doubt := await _doubt_about_form(request)):
            return PlainTextResponse(f"{doubt}\n", 403)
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


def _tokens(request: Request) -> list[str]:
    """Tabs that open together each bring a cookie. Under one name, the last would replace the others."""
    return [token for name, token in request.cookies.items() if name.startswith(_COOKIE_PREFIX) and token]


async def _doubt_about_form(request: Request) -> str | None:
    # The token alone would not do, since another port or subdomain can set our cookie.
    headers = request.headers
    if headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return "That came from another site."
    # Browsers say that only over TLS and on loopback. It comes first because a proxy may rewrite Host.
    origin = None if "sec-fetch-site" in headers else headers.get("origin")
    if origin is not None and origin.partition("://")[2] != headers.get("host"):
        return (
            f"That came from {origin}, but its Host header is {headers.get('host')}. If a proxy rewrites "
            "Host, have it pass the browser's on (nginx: proxy_set_header Host $http_host), or serve TLS."
        )
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM_BYTES:
            return "That form is too large."
    form = request.state.form = dict(parse_qsl(body.decode(errors="replace")))
    if not any(same(form.get("token", ""), token) for token in _tokens(request)):
        return "That did not come from this page. Reload it, with cookies on."
    return None


def _host_name(host: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        if parts.netloc == host and "@" not in host:
            return (parts.hostname or "").removesuffix(".")
    return ""


def _read_allowed_hosts(hosts: Iterable[str]) -> Iterator[str]:
    """Django puts up with entries that can never match, so one of those must not stop the whole site."""
    for host in filter(None, map(str.strip, hosts)):
        if name := _host_name(host):
            yield name.removeprefix("*") or name
        else:
            _log.warning("Ignoring host %r: give a name with no scheme or path, as in shop.example.com", host)
