"""The app: its options and its routes."""

from collections.abc import Iterable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mqdelay import Client, MqdelayError, Topic, Worker
from mqdelay.web import _dead, _overview, _pauses, _rendering, _waiting
from mqdelay.web._guard import Authorize, Guard
from mqdelay.web._site import Site

# Every page is at one level and every link is relative, so they work under any prefix.
_ROUTES = [
    Route("/", _overview.show),
    Route("/doctor", _overview.run_doctor, methods=["POST"]),
    Route("/confirm-pause", _pauses.confirm_pause),
    Route("/pause", _pauses.pause, methods=["POST"]),
    Route("/resume", _pauses.resume, methods=["POST"]),
    Route("/waiting", _waiting.show_list),
    Route("/message", _waiting.show_message),
    Route("/reschedule", _waiting.reschedule, methods=["POST"]),
    Route("/cancel", _waiting.cancel, methods=["POST"]),
    Route("/dead", _dead.show_errors),
    Route("/read-again", _dead.read_again, methods=["POST"]),
    Route("/letter", _dead.show_letter),
    Route("/confirm-drop", _dead.confirm_drop),
    Route("/replay", _dead.replay, methods=["POST"]),
    Route("/drop", _dead.drop, methods=["POST"]),
    Route("/static/icon.svg", _rendering.static("icon.svg", "image/svg+xml")),
    Route("/static/page.js", _rendering.static("page.js", "text/javascript")),
    Route("/static/style.css", _rendering.static("style.css", "text/css")),
    Route("/{page}/", _rendering.without_slash),
]


class WebApp:
    """An ASGI app that shows what is waiting and what has died. Mount it under any prefix.

    `client` stays yours to close. It need not be connected, and the app needs no lifespan event.

    The pages only look unless `allow_changes` is true. Then anyone who can open them can reschedule,
    cancel, replay, drop, pause and resume.

    `hosts` are the names that browsers reach the app by, such as `shop.example.com`, or `.example.com` for
    a domain with its subdomains. Django's `ALLOWED_HOSTS` can be passed as it is. `localhost` and IP
    addresses always work. Other names are refused, since a hostile site can point its own at your server.

    **There is no login unless you give one**, and a mounted app skips FastAPI's dependencies and Django's
    middleware. `authorize` gets each Starlette `Request`, in a thread unless it is async. It returns True to
    let it in, False to refuse it, or a response, such as a redirect to your login. With `password`, the
    browser asks for that, with any user name. It is sent unencrypted unless you serve over TLS.

    `group` and `topic` narrow the pages as they narrow `Admin`'s calls. They are no access control. Where a
    server cannot list its groups, give a `Worker` as `group`, or give both names.
    """

    def __init__(
        self,
        client: Client,
        *,
        allow_changes: bool = False,
        hosts: Iterable[str] = (),
        authorize: Authorize | None = None,
        password: str | None = None,
        group: str | Worker | None = None,
        topic: str | Topic[Any] | None = None,
    ) -> None:
        explained = dict.fromkeys([MqdelayError, HTTPException], _rendering.explain)
        pages = Starlette(routes=_ROUTES, exception_handlers=explained)
        pages.router.redirect_slashes = False  # Its redirects are absolute, and lose a proxy's prefix.
        self._site = pages.state.site = Site(client, group, topic, allow_changes)
        self._guard = Guard(pages, hosts, authorize, password)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._guard(scope, receive, send)

    async def close(self) -> None:
        """Stop any reading, replay or drop that is under way. Call it before you close the client.

        An interrupted replay loses nothing.
        """
        await self._site.close()
