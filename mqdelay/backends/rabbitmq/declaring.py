"""Declaring parts on a connection, or checking that they exist where the user may not declare."""

from collections.abc import Iterable

from mqdelay._errors import ConfigurationError, Unavailable
from mqdelay.backends.rabbitmq.connection import ACCESS_REFUSED, NOT_FOUND, BrokerRefusal, Channel, Connection
from mqdelay.backends.rabbitmq.topology import Binding, Exchange, Part, Queue, UsersExchange


class Declarer:
    def __init__(self, connection: Connection) -> None:
        self.declared: set[str] = set()
        """The names of the parts that are believed to exist."""
        self._connection = connection
        # The broker logs each refusal, so each is provoked once.
        self._forbidden: set[str] = set()

    async def declare(self, parts: Iterable[Part]) -> None:
        for part in parts:
            try:
                await self._declare(part)
            except ConfigurationError as error:
                if isinstance(error, BrokerRefusal) and error.code == NOT_FOUND:
                    self.declared.clear()  # Something that this part builds on has been deleted.
                    raise Unavailable(str(error)) from None
                raise ConfigurationError(f"{error}. {part.hint}" if part.hint else str(error)) from None
            self.declared.add(part.name)

    async def _declare(self, part: Part) -> None:
        # A channel of its own, because a refusal closes it.
        channel = await self._connection.channel()
        try:
            for declaration in part.declarations:
                if not isinstance(declaration, UsersExchange) and repr(declaration) not in self._forbidden:
                    try:
                        await _create(channel, declaration)
                        continue
                    except BrokerRefusal as refusal:
                        if refusal.code != ACCESS_REFUSED:
                            raise
                    self._forbidden.add(repr(declaration))
                    channel = await self._connection.channel()
                if not isinstance(declaration, Binding) and not await _check(channel, declaration):
                    channel = await self._connection.channel()
        finally:
            channel.close()


async def _create(channel: Channel, declaration: Exchange | Queue | Binding) -> None:
    amqp, arguments = channel.pika, dict(declaration.arguments)
    match declaration:
        case Exchange(name, kind):
            await channel.call(amqp.exchange_declare, name, kind, durable=True, arguments=arguments)
        case Queue(name):
            await channel.call(amqp.queue_declare, name, durable=True, arguments=arguments)
        case Binding(source, destination, routing_key):
            bind = amqp.queue_bind if isinstance(destination, Queue) else amqp.exchange_bind
            await channel.call(bind, destination.name, source, routing_key, arguments=arguments)


async def _check(channel: Channel, declaration: Exchange | Queue | UsersExchange) -> bool:
    """Raises if it is missing. Returns False, with the channel closed, if the user may not even look."""
    kind = "queue" if isinstance(declaration, Queue) else "exchange"
    look = channel.pika.queue_declare if kind == "queue" else channel.pika.exchange_declare
    try:
        await channel.call(look, declaration.name, passive=True)
    except BrokerRefusal as refusal:
        if refusal.code == ACCESS_REFUSED:
            return False
        if f"no {kind}" not in str(refusal):  # It exists, on a node that is down.
            raise
        if isinstance(declaration, UsersExchange):
            fix = "create it first, since mqdelay never declares an exchange of yours"
        else:
            fix = "this user may not create it, so run `mqdelay setup` as one who may"
        raise ConfigurationError(f"{kind} {declaration.name!r} does not exist: {fix}") from None
    return True
