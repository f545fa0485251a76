"""The connection to a proxy. Only the URL's host is contacted, whatever addresses the server advertises."""

import asyncio
import hmac
import re
import ssl
import struct
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar
from weakref import WeakSet

from google.protobuf.message import DecodeError

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Settings
from mqdelay._model.clock import elapsed
from mqdelay._model.errors import ConfigurationError, Unavailable
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.tasks import cancel_and_wait, excuse, start_task
from mqdelay.backends.rocketmq import grpc
from mqdelay.backends.rocketmq.http2 import Connection, Response, Unprocessed
from mqdelay.backends.rocketmq.protocol import (
    DOMAIN_NAME,
    PRODUCER,
    SERVICE,
    Code,
    from_time,
    types_of,
)
from mqdelay.backends.rocketmq.server_clock import ServerClock

T = TypeVar("T")

_DEFAULT_PORT = 8081
_ACCESS_KEY = re.compile(r"((?![,/])[!-~])+")
_PRINTABLE = re.compile("[!-~]+")
_NOT_ERRORS = {Code.OK, Code.MULTIPLE_RESULTS, Code.MESSAGE_NOT_FOUND}


class ProxyError(Unavailable):
    """The proxy answered with an error."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(code, text)
        self.code = code
        self.text = text

    def __str__(self) -> str:
        return f"RocketMQ answered {self.code}, {self.text!r}"


class _CredentialsRefused(ConfigurationError):
    """The proxy did nothing with the request."""


def new_client_id() -> str:
    return f"mqdelay@{uuid.uuid4().hex}"


class Proxy:
    def __init__(self, address: Address, settings: Settings) -> None:
        (host, port), *others = address.hosts
        if not host or others or address.path.strip("/"):
            raise ConfigurationError(
                "rocketmq:// takes one proxy's host and gRPC port, and no path, as in rocketmq://localhost:8081"
            )
        if bool(address.user) != address.has_password:
            raise ConfigurationError("give both keys, as in rocketmq://ACCESS_KEY:SECRET_KEY@host:8081")
        if address.user and not _ACCESS_KEY.fullmatch(address.user):
            raise ConfigurationError("an access key is printable ASCII, with no space, ',' or '/'")
        self._namespace = address.take("resource_namespace") or ""
        if self._namespace and not _PRINTABLE.fullmatch(self._namespace):
            raise ConfigurationError("?resource_namespace= is printable ASCII, with no space")
        self._address = address
        self._secret_key: str | None = None
        self._asking_for_key = asyncio.Lock()
        self._host, self._port = host, port or _DEFAULT_PORT
        self._authority = f"[{host}]:{self._port}" if ":" in host else f"{host}:{self._port}"
        self._cafile = address.take("cafile")
        self._tls = address.take_choice("tls", ["true"] if self._cafile else ["false", "true"]) == "true"
        self.timeout = settings.timeout
        self.clock = ServerClock(settings.clock)
        self._client_id = new_client_id()
        self._connection: Connection | None = None
        self._connections: WeakSet[Connection] = WeakSet()
        """An earlier one may still be finishing its requests."""
        self._opening: asyncio.Task[Connection] | None = None
        self._reading_clock = asyncio.Lock()
        self._closed = False

    def resource(self, name: str) -> dict[str, str]:
        """A topic or a group, as a request names it."""
        return {"resource_namespace": self._namespace, "name": name} if self._namespace else {"name": name}

    async def connect(self) -> None:
        """Make sure of the connection, the credentials and the server's time."""
        await self._connected()
        if self.clock.stale:
            async with self._reading_clock:
                if self.clock.stale:
                    await self.read_server_clock()

    async def read_server_clock(self) -> None:
        # Only the reply to a receive tells the time, but it does so even if the receive names no topic.
        # A server that checks permissions refuses that sooner, and tells nothing.
        client_id = new_client_id()
        await self.call("Telemetry", {"settings": {"client_type": PRODUCER, "publishing": {}}}, client_id)
        await self._rpc("ReceiveMessage", {"wait": {}}, client_id, self.timeout)
        await self._rpc("NotifyClientTermination", {}, client_id, self.timeout)
        self.clock.mark_asked()

    async def brokers_of(self, topic: str) -> set[str]:
        """Empty if the topic does not exist."""
        endpoints = {"scheme": DOMAIN_NAME, "addresses": [{"host": self._host, "port": self._port}]}
        try:
            [route] = await self.call("QueryRoute", {"topic": self.resource(topic), "endpoints": endpoints})
        except ProxyError as error:
            if error.code == Code.TOPIC_NOT_FOUND:
                return set()
            raise
        return {queue.broker.name for queue in route.queues}

    async def call(
        self, method: str, request: Mapping[str, Any], client_id: str | None = None, poll_seconds: float = 0
    ) -> list[Any]:
        """The replies to one request. `poll_seconds` adds seconds to the deadline."""
        attempt = partial(
            self._call, method, request, client_id or self._client_id, self.timeout + poll_seconds
        )
        secret_key = self._secret_key
        try:
            return await attempt()
        except _CredentialsRefused:
            # Each request is signed, so a rotation shows on a connection that is already open.
            async with deadline(self.timeout, "the source of the password"), self._asking_for_key:
                if self._secret_key == secret_key:
                    self._secret_key = await self._address.current_password()
            if self._secret_key == secret_key:
                raise
        return await attempt()

    async def _call(
        self, method: str, request: Mapping[str, Any], client_id: str, timeout: float
    ) -> list[Any]:
        replies = await self._rpc(method, request, client_id, timeout)
        statuses = [reply.status for reply in replies if reply.HasField("status")]
        if not statuses:
            raise Unavailable(f"{self._address} gave no answer to {method}")
        if statuses[0].code == Code.UNAUTHORIZED:
            raise self._refusal(statuses[0].message)
        if statuses[0].code not in _NOT_ERRORS:
            raise ProxyError(statuses[0].code, statuses[0].message)
        return replies

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until the deadline."""
        backoff, trouble = Backoff(), f"{self._address} did not answer"
        try:
            async with asyncio.timeout(self.timeout):
                while True:
                    try:
                        return await attempt()
                    except Unavailable as error:
                        if self._closed:
                            raise
                        trouble = str(error)
                    await backoff.pause()
        except TimeoutError:
            raise Unavailable(f"gave up after {self.timeout:g}s: {trouble}") from None

    async def close(self) -> None:
        self._closed = True
        for connection in list(self._connections):
            connection.abort("the client was closed")
        await cancel_and_wait(self._opening)
        await asyncio.sleep(0)  # A transport closes its socket on the loop's next turn.

    @cached_property
    def _tls_context(self) -> ssl.SSLContext | None:
        if not self._tls:
            return None
        try:
            context = ssl.create_default_context(cafile=self._cafile)
        except OSError as error:
            raise ConfigurationError(f"?cafile= cannot be read: {error}") from None
        context.set_alpn_protocols(["h2"])
        return context

    async def _connected(self) -> Connection:
        while not (self._connection and self._connection.is_usable):
            if self._closed:
                raise Unavailable("the client was closed")
            if not self._opening or self._opening.done():
                self._opening = start_task(self._open_connection(), "mqdelay connect")
                excuse(self._opening)
            await asyncio.wait([opening := self._opening])
            if not opening.cancelled() and not opening.result().is_usable:
                raise Unavailable(f"lost the connection to {self._address}: {opening.result().ended_by}")
        return self._connection

    async def _open_connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        try:
            async with deadline(self.timeout, self._address):
                self._secret_key = await self._address.current_password()
                _, connection = await loop.create_connection(
                    Connection, self._host, self._port, ssl=self._tls_context
                )
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"{self._address} is not trusted ({error.verify_message}): check the host's name and ?cafile="
            ) from None
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"cannot reach {self._address}: {error}") from None
        self._connection = connection
        self._connections.add(connection)
        return connection

    async def _rpc(
        self, method: str, request: Mapping[str, Any], client_id: str, timeout: float
    ) -> list[Any]:
        request_type, reply_type = types_of(method)
        body = grpc.request_body(request_type(**request).SerializeToString())
        try:
            response = await self._request(method, body, client_id, timeout)
            replies = [reply_type.FromString(message) for message in grpc.messages_in(response)]
        except TimeoutError:
            raise Unavailable(f"{self._address} did not answer within {timeout:g}s") from None
        except ConnectionError as error:
            raise Unavailable(f"lost the connection to {self._address}: {error}") from None
        except (grpc.CallFailed, struct.error, DecodeError) as error:
            if isinstance(error, grpc.CallFailed) and error.is_refusal:
                raise self._refusal(error.message) from None
            raise Unavailable(f"{self._address} answered with an error: {error}") from None
        if method == "ReceiveMessage" and replies and replies[-1].HasField("now"):
            self.clock.observe(from_time(replies[-1].now))
        return replies

    async def _request(self, method: str, body: bytes, client_id: str, timeout: float) -> Response:
        """A gateway may retire a connection after so many requests, and turn away those that cross that."""
        give_up_at, backoff = elapsed() + timeout, None
        while True:
            connection = await self._connected()
            headers = grpc.request_headers(self._authority, self._tls, f"/{SERVICE}/{method}", timeout)
            headers += tuple(self._metadata(client_id).items())
            try:  # Telemetry would go unanswered if it ended at once.
                return await connection.request(headers, body, timeout, stays_open=method == "Telemetry")
            except Unprocessed:
                if elapsed() > give_up_at:
                    raise
            await (backoff := backoff or Backoff()).pause()

    def _refusal(self, reason: str | None) -> ConfigurationError:
        return _CredentialsRefused(f"{self._address} refused the credentials: {reason!r}")

    def _metadata(self, client_id: str) -> dict[str, str]:
        metadata = {"x-mq-client-id": client_id, "x-mq-language": "PYTHON"}
        if self._namespace:
            metadata["x-mq-namespace"] = self._namespace
        if self._secret_key:
            now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            signature = hmac.digest(self._secret_key.encode(), now.encode(), "sha1").hex()
            metadata["x-mq-date-time"] = now
            metadata["authorization"] = (
                f"MQv2-HMAC-SHA1 Credential={self._address.user}, "
                f"SignedHeaders=x-mq-date-time, Signature={signature}"
            )
        return metadata
