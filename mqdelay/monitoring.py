"""Health and metrics over HTTP."""

import asyncio
import logging
import re
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from mqdelay._model.errors import ConfigurationError, InvalidArgument

__all__ = ["serving"]

_log = logging.getLogger("mqdelay")

_LISTEN = re.compile(r"(?:(?:\[(?P<ipv6>[^]]+)]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})", re.ASCII)
_LOOP_TIMEOUT_SECONDS = 2


@asynccontextmanager
async def serving(
    listen: str | int, healthy: Callable[[], bool], *, metrics: Callable[[], str] | None = None
) -> AsyncIterator[int]:
    """Answer `/health` and `/metrics` over HTTP while the block runs, and give the port.

    `listen` is a port, which is opened on loopback only, or `HOST:PORT`. A probe from outside a container
    needs `0.0.0.0:PORT`. Port 0 picks a free one. There is no TLS and no log-in. Raises
    `ConfigurationError` if the port cannot be opened.

    `healthy` is called on this event loop for each request, so it must not block. `/health` answers 503 if
    it returns false, or if the loop is too busy to call it within 2 seconds.

    `/metrics` needs the extra `mqdelay[prometheus]`, and answers 501 without it. It shows the default
    registry, unless you pass `metrics`: a function that is called on a thread and returns the text to serve.
    """
    host, port = read_address(str(listen))
    try:
        server = _Server(host, port, healthy, metrics)
    except OSError as error:
        raise ConfigurationError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    with server:
        port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.1,), name="mqdelay http", daemon=True).start()
        _log.info("Serving /health and /metrics on %s port %d", host, port)
        try:
            yield port
        finally:
            await asyncio.to_thread(server.shutdown)


def read_address(listen: str) -> tuple[str, int]:
    parts = _LISTEN.fullmatch(listen.strip())
    if not parts or int(parts["port"]) > 65535:
        raise InvalidArgument(f"cannot listen on {listen!r}: give a port, as in 9100, or 0.0.0.0:9100")
    return parts["ipv6"] or parts["host"] or "127.0.0.1", int(parts["port"])


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self, host: str, port: int, healthy: Callable[[], bool], metrics: Callable[[], str] | None
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._loop = asyncio.get_running_loop()
        self._healthy = healthy
        self.metrics = metrics
        super().__init__((host, port), _Request)

    def is_healthy(self) -> bool:
        """Asking on the loop means that a handler which has blocked it fails the check too."""
        answer: Future[bool] = Future()
        self._loop.call_soon_threadsafe(lambda: answer.set_result(self._healthy()))
        try:
            return answer.result(_LOOP_TIMEOUT_SECONDS)
        except TimeoutError:
            return False

    def handle_error(self, request: object, client_address: object) -> None:
        _log.debug("A request for health or metrics failed", exc_info=True)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0].rstrip("/"):
            case "/health" if self.server.is_healthy():
                self._answer(HTTPStatus.OK, "ok\n")
            case "/health":
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "down\n")
            case "/metrics":
                self._answer_metrics()
            case _:
                self._answer(HTTPStatus.NOT_FOUND, "try /health or /metrics\n")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds, and would drown the log."""

    def _answer_metrics(self) -> None:
        try:
            from mqdelay.prometheus import exposition
        except ConfigurationError as error:
            self._answer(HTTPStatus.NOT_IMPLEMENTED, f"{error}\n")
        else:
            self._answer(HTTPStatus.OK, (self.server.metrics or exposition)(), "text/plain; version=0.0.4")

    def _answer(self, status: HTTPStatus, text: str, content_type: str = "text/plain") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
