"""Checking the password, at a rate that makes guessing it hopeless."""

import math
import secrets
import time
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_network

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from mqdelay import InvalidArgument

_MOST_GUESSES, _WINDOW_SECONDS = 10, 60
_MOST_REMEMBERED = 10_000


class Password:
    def __init__(self, password: str) -> None:
        if not password.strip():
            raise InvalidArgument("the password is empty: give one, or leave it out")
        self._password = password
        self._guesses: dict[str, list[float]] = {}
        self._browsers: dict[bytes, None] = {}
        """Those that have given the password. A guesser behind the same proxy must not shut them out."""

    def refusal(self, request: Request) -> Response | None:
        if "authorization" in request.headers:
            now, source, browser = time.monotonic(), _source(request), _digest(request.state.token)
            guesses = [at for at in self._guesses.get(source, ()) if at > now - _WINDOW_SECONDS]
            if len(guesses) >= _MOST_GUESSES and browser not in self._browsers:
                seconds = math.ceil(guesses[0] + _WINDOW_SECONDS - now)
                text = f"Too many wrong passwords. Try again in {seconds} seconds.\n"
                return PlainTextResponse(text, 429, {"Retry-After": str(seconds)})
            is_right = same(_basic_password(request), self._password)
            self._browsers.pop(browser, None)
            if is_right:
                self._browsers[browser] = None
            else:
                self._guesses[source] = [*guesses[1 - _MOST_GUESSES :], now]
            for remembered in (self._browsers, self._guesses):
                if len(remembered) > _MOST_REMEMBERED:
                    del remembered[next(iter(remembered))]  # type: ignore[arg-type]
            if is_right:
                return None
        challenge = {"WWW-Authenticate": 'Basic realm="mqdelay", charset="UTF-8"'}
        return PlainTextResponse("Give the password, with any user name.\n", 401, challenge)


def same(given: str, secret: str) -> bool:
    """Digests have one length, so the time taken does not give away even that."""
    return secrets.compare_digest(_digest(given), _digest(secret))


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogateescape")).digest()


def _source(request: Request) -> str:
    host = request.client.host if request.client else ""
    with suppress(ValueError):  # One machine usually has a whole /64 of IPv6 addresses.
        if ":" in host and "." not in host:
            return str(ip_network(f"{host}/64", strict=False))
    return host


def _basic_password(request: Request) -> str:
    scheme, _, login = request.headers["authorization"].partition(" ")
    with suppress(ValueError):
        return b64decode(login).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    return ""
