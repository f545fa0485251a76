"""The server of `/health`, `/live` and `/metrics`. It has its own threads, so a blocked loop shows."""

import asyncio
import logging
import re
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay._runtime.tasks import see_through
from mqdelay._worker.stalls import STUCK_SECONDS
from mqdelay.monitoring._gauges import Sample, to_text

_log = logging.getLogger("mqdelay")

_LISTEN = re.compile(r"(?:(?:\[(?P<ipv6>[^]]+)]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})", re.ASCII)
_LOOP_TIMEOUT_SECONDS = 2
_BEAT_SECONDS = 1

BLOCKED_SECONDS = STUCK_SECONDS + 10
"""A loop that is blocked for this long is given up on. By then the handler's stack has been logged."""


@dataclass(frozen=True)
class Checks:
    """What a daemon says of itself. `healthy` is called on the event loop, and the others on a thread."""

    healthy: Callable[[], bool]
    needs_restart: Callable[[], bool] = lambda: False
    gauges: Callable[[], Iterable[Sample]] = tuple
    metrics: Callable[[], str] | None = None


@asynccontextmanager
async def answering(listen: str | int, checks: Checks) -> AsyncIterator[int]:
    host, port = read_address(str(listen))
    try:
        server = _Server(host, port, checks)
    except OSError as error:
        raise ConfigurationError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    with server:
        port = server.server_address[1]
        server.heartbeat.start()
        threading.Thread(target=server.serve_forever, args=(0.1,), name="mqdelay http", daemon=True).start()
        _log.info("Serving /health, /live and /metrics on %s port %d", host, port)
        try:
            yield port
        finally:
            await see_through(asyncio.gather(server.heartbeat.stop(), asyncio.to_thread(server.shutdown)))


def read_address(listen: str) -> tuple[str, int]:
    parts = _LISTEN.fullmatch(listen.strip())
    if not parts or int(parts["port"]) > 65535:
        raise InvalidArgument(f"cannot listen on {listen!r}: give a port, as in 9100, or 0.0.0.0:9100")
    return parts["ipv6"] or parts["host"] or "127.0.0.1", int(parts["port"])


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, checks: Checks) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.heartbeat = BackgroundLoop("heartbeat", self._beat)
        self._loop = asyncio.get_running_loop()
        self._checks = checks
        self._beaten_at = time.monotonic()
        super().__init__((host, port), _Request)

    def is_healthy(self) -> bool:
        return self._ask_loop(self._checks.healthy)

    def is_live(self) -> bool:
        # The beats also stop while the whole process is suspended, so the loop gets a last chance.
        is_turning = time.monotonic() - self._beaten_at < BLOCKED_SECONDS or self._ask_loop(lambda: True)
        return is_turning and not self._checks.needs_restart()

    def metrics(self) -> str:
        from mqdelay.prometheus import exposition

        gauges = to_text([Sample("mqdelay_healthy", self.is_healthy()), *self._checks.gauges()])
        return gauges + (self._checks.metrics or exposition)()

    async def _beat(self) -> None:
        self._beaten_at = time.monotonic()
        await asyncio.sleep(_BEAT_SECONDS)

    def _ask_loop(self, check: Callable[[], bool]) -> bool:
        """A loop that a handler has blocked fails any check."""
        answer: Future[bool] = Future()
        self._loop.call_soon_threadsafe(lambda: answer.set_result(bool(check())))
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
            case "/health":
                self._answer_check(self.server.is_healthy())
            case "/live":
                self._answer_check(self.server.is_live())
            case "/metrics":
                self._answer_metrics()
            case _:
                self._answer(HTTPStatus.NOT_FOUND, "try /health, /live or /metrics\n")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds, and would drown the log."""

    def _answer_check(self, passed: bool) -> None:
        self._answer(*(HTTPStatus.OK, "ok\n") if passed else (HTTPStatus.SERVICE_UNAVAILABLE, "down\n"))

    def _answer_metrics(self) -> None:
        try:
            text = self.server.metrics()
        except ConfigurationError as error:
            self._answer(HTTPStatus.NOT_IMPLEMENTED, f"{error}\n")
        else:
            self._answer(HTTPStatus.OK, text, "text/plain; version=0.0.4")

    def _answer(self, status: HTTPStatus, text: str, content_type: str = "text/plain") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
