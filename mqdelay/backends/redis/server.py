"""The server that holds a namespace, whether it stands alone or is one node of a cluster.

A namespace's keys share a hash tag, so finding them in a cluster takes no more than following a redirect.
"""

import copy
import hashlib
import logging
import secrets
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any

from redis import asyncio as driver
from redis import exceptions

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Settings
from mqdelay._model.errors import ConfigurationError, Unavailable
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.pool import Pool, discard_unsent_on_close
from mqdelay._runtime.reconnecting import NotConnected
from mqdelay.backends.leases.store import Declined, check_format
from mqdelay.backends.redis.options import take_options

FORMAT_VERSION = 1

_log = logging.getLogger("mqdelay")
_Node = tuple[str, int]
_CONNECTIONS = 4
_SECONDS_PER_NODE = 2.0


class Script:
    """Its first key is the namespace's `meta`."""

    def __init__(self, name: str) -> None:
        body, guard = (
            files(__package__).joinpath(f"{part}.lua").read_bytes() for part in (name, "primary_only")
        )
        self.source = b"local function script() %bend\n%b" % (body, guard)
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()


_HELLO = Script("hello")


class _NotHere(Declined):
    """The node has done nothing, because the keys are elsewhere or on their way."""

    def __init__(self, text: str, moved_to: _Node | None) -> None:
        super().__init__(text)
        self.moved_to = moved_to


class Connection:
    def __init__(self, link: driver.Connection, address: Address) -> None:
        self.node = link.host, int(link.port)
        self._link = link
        self._address = address
        self._socket: socket.socket | None = None

    async def open(self) -> None:
        with self._explained():
            await self._link.connect()  # type: ignore[no-untyped-call]
            # Our own handle: on a cancellation the driver lets go of its one, which goes on sending.
            if self._link._writer and (opened := self._link._writer.get_extra_info("socket")):
                self._socket = socket.socket(fileno=socket.dup(opened.fileno()))
                self._socket.setblocking(False)
                discard_unsent_on_close(self._socket)

    async def is_alive(self) -> bool:
        """Never yields, so that a request leaves before the loop runs whatever else is ready."""
        reader, writer = self._link._reader, self._link._writer
        if not (reader and writer and self._socket) or reader.at_eof() or writer.is_closing():
            return False
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False  # To an idle connection, a server says only goodbye.

    async def send(self, *command: object) -> None:
        with self._explained():
            await self._link.send_command(*command)

    async def receive(self, seconds: float | None = None) -> Any:
        """None if nothing comes in that time."""
        with self._explained():
            return await self._link.read_response(timeout=seconds)

    async def call(self, *command: object) -> Any:
        await self.send(*command)
        return await self.receive()

    async def evaluate(self, script: Script, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        await self.send("EVALSHA", script.digest, len(keys), *keys, *arguments)
        with self._explained(), suppress(exceptions.NoScriptError):
            return await self._link.read_response()
        return await self.call("EVAL", script.source, len(keys), *keys, *arguments)

    async def close(self) -> None:
        with suppress(exceptions.RedisError):
            await self._link.disconnect(nowait=True)
        if self._socket:
            with self._socket, suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.MovedError as error:
            raise _NotHere(f"{self._address}: moved", (error.host or self.node[0], error.port)) from None
        except (
            exceptions.AskError,
            exceptions.TryAgainError,
            exceptions.ClusterDownError,
            exceptions.ReadOnlyError,
        ) as error:
            raise _NotHere(f"{self._address}: {error}", None) from None
        except (exceptions.RedisError, OSError) as error:
            text = f"{self._address}: {error}"
            if _is_wrong_setup(error):
                raise ConfigurationError(text) from None
            raise (Declined if isinstance(error, exceptions.ResponseError) else Unavailable)(text) from None


class Server:
    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.timeout = settings.timeout
        self.prefix = f"{{{settings.namespace}}}:"
        self._options = take_options(address)
        self.database: int = self._options["db"]
        self._named = [(host or "localhost", port or 6379) for host, port in address.hosts]
        self._nodes = list(self._named)
        self._knows_persistence = False
        self._pool = Pool(self.open, _CONNECTIONS)

    def clone(self) -> "Server":
        other = copy.copy(self)
        other._nodes, other._pool = list(self._nodes), Pool(other.open, _CONNECTIONS)
        return other

    async def open(self) -> Connection:
        """Connect to the first node that has the keys, or knows where they are."""
        untried = list(self._nodes)
        tried = set()
        while True:
            tried.add(node := untried.pop(0))
            try:
                async with deadline(_SECONDS_PER_NODE if untried else self.timeout, self.address):
                    connection = await self._open_node(node)
            except Unavailable as error:
                if isinstance(error, _NotHere) and error.moved_to and error.moved_to not in tried:
                    untried.insert(0, error.moved_to)
                self._try_last(node)
                if not untried and isinstance(error, _NotHere):
                    raise
                if not untried:
                    raise NotConnected(str(error)) from None
            else:
                self._nodes = list(dict.fromkeys([node, *self._nodes]))
                return connection

    async def connect(self) -> None:
        async with deadline(self.timeout, self.address), self._pool.borrow():
            pass

    async def call(self, *command: object) -> Any:
        async with deadline(self.timeout, self.address), self._pool.borrow() as connection:
            return await connection.call(*command)

    async def evaluate(self, script: Script, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        backoff = Backoff()
        async with deadline(self.timeout, self.address):
            while True:
                with suppress(_NotHere):
                    async with self._pool.borrow() as connection:
                        try:
                            return await connection.evaluate(script, keys, arguments)
                        except _NotHere:
                            self._try_last(connection.node)
                            raise
                await backoff.pause()

    async def identity(self) -> str:
        _, identity = await self.evaluate(_HELLO, *self._greeting())
        return str(identity.decode())

    async def close(self) -> None:
        await self._pool.close()

    def _greeting(self) -> tuple[list[str], list[object]]:
        return [f"{self.prefix}meta"], [FORMAT_VERSION, secrets.token_hex(8)]

    def _try_last(self, node: _Node) -> None:
        self._nodes.sort(key=lambda other: other == node)

    async def _open_node(self, node: _Node) -> Connection:
        kind = driver.SSLConnection if self.address.scheme == "rediss" else driver.Connection
        options: dict[str, Any] = {"password": await self.address.current_password(), **self._options}
        connection = Connection(kind(host=node[0], port=node[1], **options), self.address)
        try:
            await connection.open()
            version, _ = await connection.evaluate(_HELLO, *self._greeting())
            check_format(int(version), FORMAT_VERSION, self.address)
            await self._learn_nodes(connection)
            if not self._knows_persistence:
                await self._check_persistence(connection)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def _check_persistence(self, connection: Connection) -> None:
        info = b""
        with suppress(Declined, ConfigurationError):  # Not ours to ask.
            info = await connection.call("INFO", "persistence")
        if b"aof_enabled:0" in info and not self._knows_persistence:  # Connections open side by side.
            _log.warning(
                "%s has no append-only file, so a crash of Redis loses what it stored since its last "
                "snapshot. `mqdelay doctor` says what to do",
                self.address,
            )
        self._knows_persistence = True

    async def _learn_nodes(self, connection: Connection) -> None:
        """So that a cluster can still be found once the nodes in the URL are gone."""
        with suppress(Declined, ConfigurationError):  # Not a cluster, or not ours to ask.
            slots = await connection.call("CLUSTER", "SLOTS")
            found = [(host.decode(), port) for _, _, *nodes in slots for host, port, *_ in nodes if host]
            self._nodes = list(dict.fromkeys([*found, *self._named]))


def _is_wrong_setup(error: Exception) -> bool:
    cause = error.__cause__ or error.__context__
    return (
        isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError)
        or isinstance(cause, ssl.SSLCertVerificationError)
        or any(words in str(error) for words in ("DB index", "SELECT is not allowed", "CERTIFICATE_REQUIRED"))
    )
