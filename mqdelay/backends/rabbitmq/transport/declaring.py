"""Declaring resources on a connection, or checking that they exist where the user may not declare."""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from mqdelay._model.errors import ConfigurationError, Unavailable
from mqdelay._runtime.batching import SharedCall
from mqdelay.backends.rabbitmq.topology.resources import (
    Binding,
    Declaration,
    Exchange,
    Queue,
    ResourceSet,
    SourceExchange,
    UsersExchange,
)
from mqdelay.backends.rabbitmq.transport.connection import ACCESS_REFUSED, NOT_FOUND, BrokerRefusal

_OTHER_TYPE = re.compile(r"inequivalent arg 'type'.* but current is '+([^']*)'")


class DeclaringChannel(Protocol):
    async def request(self, method: str, **arguments: Any) -> Any:
        """Call an AMQP method by pika's names. Raises `BrokerRefusal` if that closes the channel."""

    async def send(self, method: str, **arguments: Any) -> Any:
        """The same, but it need not wait for an answer. The next `request` then raises any refusal."""

    async def release(self) -> None:
        """Close it, if it is open."""


class DeclaringConnection(Protocol):
    async def channel(self) -> DeclaringChannel: ...


class _ReopeningChannel:
    """Opens a channel when it is first needed, and another after each refusal, which closes one."""

    def __init__(self, connection: DeclaringConnection) -> None:
        self._connection = connection
        self._channel: DeclaringChannel | None = None

    async def request(self, method: str, **arguments: Any) -> Any:
        return await self._call(lambda channel: channel.request(method, **arguments))

    async def send(self, method: str, **arguments: Any) -> Any:
        return await self._call(lambda channel: channel.send(method, **arguments))

    async def _call(self, call: Callable[[DeclaringChannel], Awaitable[Any]]) -> Any:
        self._channel = self._channel or await self._connection.channel()
        try:
            return await call(self._channel)
        except BrokerRefusal:
            await self.release()
            raise

    async def release(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            await channel.release()


class Declarer:
    def __init__(self, connection: DeclaringConnection) -> None:
        self.declared: set[str] = set()
        """The names of the resource sets that are believed to exist."""
        self._connection = connection
        # The broker logs each refusal, so each is provoked once.
        self._forbidden: set[str] = set()
        self._was_refused = False
        self._rungs: set[str] = set()
        self._inherited: set[str] = set()
        self._newest_queue = ""
        self._make_recoverable = SharedCall(self._flush_queue_names)

    def successor(self, connection: DeclaringConnection) -> "Declarer":
        """For the next connection. It trusts the rungs, until it finds any queue missing.

        What was held up by an outage has odd waits left, and would queue for dozens of declarations.
        """
        successor = Declarer(connection)
        successor._inherited = self.declared & self._rungs
        successor._rungs |= successor._inherited
        successor.declared |= successor._inherited
        return successor

    async def declare(self, resource_sets: Iterable[ResourceSet]) -> None:
        wanted = list(resource_sets)
        channel = _ReopeningChannel(self._connection)
        try:
            created = [queue for resources in wanted if (queue := await self._declare(channel, resources))]
        finally:
            await channel.release()
        if created:
            self._newest_queue = created[-1].name
            await self._make_recoverable()
        self.declared.update(resources.name for resources in wanted)
        self._rungs.update(resources.name for resources in wanted if resources.parks)

    async def _declare(self, channel: DeclaringChannel, resources: ResourceSet) -> Queue | None:
        """Returns the first queue that was missing, if any was."""
        try:
            missing = await self._first_missing(channel, resources)
            if missing:  # This may be a new, empty broker.
                self.declared -= self._inherited
                self._inherited.clear()
            if missing or not await self._create_at_once(channel, resources):
                await self._create_or_check(channel, resources)
        except ConfigurationError as error:
            if isinstance(error, BrokerRefusal) and error.code == NOT_FOUND:
                self.declared.clear()  # Something that these build on has been deleted.
                raise Unavailable(str(error)) from None
            raise ConfigurationError(f"{error}. {resources.hint}" if resources.hint else str(error)) from None
        return missing

    async def _first_missing(self, channel: DeclaringChannel, resources: ResourceSet) -> Queue | None:
        for queue in resources.declarations:
            if isinstance(queue, Queue) and not self._is_forbidden(queue):
                try:
                    await channel.request("queue_declare", queue=queue.name, passive=True)
                except BrokerRefusal as refusal:
                    if "no queue" in str(refusal):
                        return queue
        return None

    def _is_forbidden(self, declaration: Declaration) -> bool:
        return bool(self._forbidden) and repr(declaration) in self._forbidden

    async def _flush_queue_names(self) -> None:
        """Have the broker write down a new quorum queue before anything is entrusted to it.

        RabbitMQ keeps the newest queue's name in a write cache for up to a second, and a kill meanwhile
        loses the queue's confirmed messages. Creating another quorum queue flushes that cache.
        """
        name = f"{self._newest_queue.partition('.')[0]}.scratch.{secrets.token_hex(4)}"
        arguments = {"x-queue-type": "quorum", "x-quorum-initial-group-size": 1, "x-expires": 60_000}
        channel = await self._connection.channel()
        try:
            with suppress(BrokerRefusal):  # This user may not.
                await channel.request("queue_declare", queue=name, durable=True, arguments=arguments)
                await channel.request("queue_delete", queue=name)
        finally:
            await channel.release()

    async def _create_at_once(self, channel: DeclaringChannel, resources: ResourceSet) -> bool:
        """In one round trip. It cannot tell what was refused, so after that each goes alone."""
        plain = [one for one in resources.declarations if not isinstance(one, UsersExchange | SourceExchange)]
        if self._was_refused or self._forbidden or not plain or len(plain) < len(resources.declarations):
            return False
        try:
            for declaration in plain[:-1]:
                await _create(channel.send, declaration)
            await _create(channel.request, plain[-1])
        except BrokerRefusal:
            self._was_refused = True
            return False
        return True

    async def _create_or_check(self, channel: DeclaringChannel, resources: ResourceSet) -> None:
        for declaration in resources.declarations:
            if not isinstance(declaration, UsersExchange) and not self._is_forbidden(declaration):
                try:
                    await _create(channel.request, declaration)
                    continue
                except BrokerRefusal as refusal:
                    if refusal.code != ACCESS_REFUSED and not _serves_as_it_is(declaration, refusal):
                        raise
                self._forbidden.add(repr(declaration))
            if not isinstance(declaration, Binding):
                await _check(channel, declaration)


async def _create(request: Callable[..., Awaitable[Any]], declaration: Exchange | Queue | Binding) -> None:
    fields: dict[str, Any]
    match declaration:
        case Exchange(name, kind):
            method, fields = "exchange_declare", {"exchange": name, "exchange_type": kind, "durable": True}
        case Queue(name):
            method, fields = "queue_declare", {"queue": name, "durable": True}
        case Binding(source, Queue(name), key):
            method, fields = "queue_bind", {"queue": name, "exchange": source, "routing_key": key}
        case Binding(source, destination, key):
            method = "exchange_bind"
            fields = {"destination": destination.name, "source": source, "routing_key": key}
    await request(method, **fields, arguments=dict(declaration.arguments))


def _serves_as_it_is(declaration: Exchange | Queue | Binding, refusal: BrokerRefusal) -> bool:
    if not isinstance(declaration, SourceExchange) or "inequivalent arg" not in str(refusal):
        return False
    if other := _OTHER_TYPE.search(str(refusal)):
        _check_source_type(declaration.name, other[1])
    return True


async def check_source(connection: DeclaringConnection, name: str) -> None:
    """Refuse an exchange that a bridge cannot read, before anything is declared for it."""
    if kind := await exchange_type(connection, name):
        _check_source_type(name, kind)


def _check_source_type(name: str, kind: str) -> None:
    if kind not in ("fanout", "topic", "headers"):
        raise ConfigurationError(
            f"exchange {name!r} is of type {kind}, and the bridge can take every message "
            "only from a fanout, topic or headers exchange: give --from a new name"
        )


async def exchange_type(connection: DeclaringConnection, name: str) -> str | None:
    """None if it is missing, or this user may not ask. AMQP tells a type only when it refuses another."""
    channel = _ReopeningChannel(connection)
    try:
        await channel.request("exchange_declare", exchange=name, passive=True)
        await _create(channel.request, Exchange(name, "fanout"))
    except BrokerRefusal as refusal:
        if other := _OTHER_TYPE.search(str(refusal)):
            return other[1]
        if "inequivalent arg" not in str(refusal) or "arg 'type'" in str(refusal):  # It may be cut short.
            return None
    finally:
        await channel.release()
    return "fanout"


async def _check(channel: DeclaringChannel, declaration: Exchange | Queue | UsersExchange) -> None:
    """Raises if it is missing, and passes if the user may not even look."""
    kind = "queue" if isinstance(declaration, Queue) else "exchange"
    try:
        await channel.request(f"{kind}_declare", **{kind: declaration.name}, passive=True)
    except BrokerRefusal as refusal:
        if refusal.code == ACCESS_REFUSED:
            return
        if f"no {kind}" not in str(refusal):  # It exists, on a node that is down.
            raise
        if isinstance(declaration, UsersExchange):
            fix = "create it first, since mqdelay never declares an exchange of yours"
        else:
            fix = "this user may not create it, so run `mqdelay setup` as one who may"
        raise ConfigurationError(f"{kind} {declaration.name!r} does not exist: {fix}") from None
