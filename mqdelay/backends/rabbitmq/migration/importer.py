"""Sending an export's messages into the ladder, each for what is left of its delay."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial

from mqdelay._contract.setup import Forwarding
from mqdelay._model.errors import InvalidArgument, MqdelayError, OutcomeUnknown, Refused
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS, WINDOW_BYTES
from mqdelay.backends.rabbitmq.bridge.broker_clock import BrokerClock, Stamp
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.migration.export import BadLine, Exported, Heading
from mqdelay.backends.rabbitmq.migration.journal import Journal
from mqdelay.backends.rabbitmq.own_exchange import OwnExchange
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.ladder import Ladder
from mqdelay.backends.rabbitmq.topology.pass_through import DELAY_HEADER, highest_priority, read_delay, resent
from mqdelay.backends.rabbitmq.topology.plugin import Plugin
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER, ResourceSet, UsersExchange

# This many at most are in doubt after a kill.
_BATCH_SIZE = 500
# How far the broker's time, as we read it, may be behind the real one.
_CLOCK_PRECISION_MS = 3000

_Send = Callable[[Exported], asyncio.Future[None]]


@dataclass
class Tally:
    heading: Heading | None = None
    imported: int = 0
    already: int = 0
    overdue: int = 0
    twice: int = 0
    bad: int = 0
    changes: Counter[str] = field(default_factory=Counter)
    """How many messages could not be kept exactly as they were, by what changed."""


class Importer:
    """`report` is told of each line that is not imported, and of each message that may arrive twice."""

    def __init__(self, broker: Broker, report: Callable[[int, str], None]) -> None:
        if broker.forwarder or not isinstance(broker.router.strategy, Ladder):
            raise InvalidArgument("an import needs a URL with neither ?delay=plugin nor ?exchange=")
        self._broker = broker
        self._report = report
        self.tally = Tally()

    async def run(
        self, lines: Iterable[Heading | Exported | BadLine], target: str | None, unroutable: str
    ) -> None:
        lines = iter(lines)
        self.tally.heading = heading = self._find_heading(lines)
        own_exchange = Plugin(self._broker.router.topology).base.name
        if target is None and heading.exchange != own_exchange:
            raise InvalidArgument(
                f"pass --to, with the exchange that takes the place of {heading.exchange!r}"
            )
        if target is not None and heading.exchange == own_exchange:
            raise InvalidArgument("these messages are from ?delay=plugin, and know their way: leave out --to")

        async with AsyncExitStack() as stack:
            send = (
                self._send_own
                if target is None
                else await self._sender(Forwarding(target, unroutable), stack)
            )
            journal = Journal(self._broker, own_exchange if target is None else target)
            await stack.enter_async_context(journal.held())
            for batch in self._batches(lines, journal):
                await self._send_batch(batch, send, journal)

    def _find_heading(self, lines: Iterator[Heading | Exported | BadLine]) -> Heading:
        before: list[BadLine] = []
        for line in lines:
            if isinstance(line, Exported):
                break
            if isinstance(line, Heading):
                for bad in before:
                    self._reject(*bad)
                return line
            before += [line][: 10 - len(before)]
        found = f" Line {before[0].line}: {before[0].reason}" if before else ""
        raise InvalidArgument(
            f"the file lacks an export's first line: see `mqdelay plugin export-script --help`.{found}"
        )

    def _batches(
        self, lines: Iterator[Heading | Exported | BadLine], journal: Journal
    ) -> Iterator[list[Exported]]:
        tally, seen, size = self.tally, set(), 0
        batch: list[Exported] = []
        for line in lines:
            if isinstance(line, BadLine):
                self._reject(*line)
            elif isinstance(line, Heading):  # `>>` added a later export, which has all of the earlier one.
                assert tally.heading
                if (line.vhost, line.exchange) != (tally.heading.vhost, tally.heading.exchange):
                    raise InvalidArgument(
                        f"the file goes on with {line.exchange!r}: use one for each exchange"
                    )
                tally.heading = line
            elif line.id not in seen:
                seen.add(line.id)
                if line.id in journal.sent:
                    tally.already += 1
                    continue
                batch.append(line)
                size += len(line.body)
                if len(batch) == _BATCH_SIZE or size >= WINDOW_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    async def _send_batch(self, batch: list[Exported], send: _Send, journal: Journal) -> None:
        doubts = {message.id for message in batch} & journal.in_doubt
        self._warn_of_copies([message for message in batch if message.id in doubts])
        await journal.note(sending=[message.id for message in batch])

        connection, sending = self._broker.outbound.connection, []
        not_sent: list[str] = []
        for message in batch:
            try:
                sending.append((message, send(message)))
            except wire.Unreadable as error:
                self._reject(message.line, str(error))
                not_sent.append(message.id)
        outcomes = await asyncio.gather(*(future for _, future in sending), return_exceptions=True)

        sent, failure = [], None
        for (message, _), outcome in zip(sending, outcomes, strict=True):
            if outcome is None:
                sent.append(message)
            elif isinstance(outcome, Refused):
                self._reject(message.line, str(outcome))
            else:
                failure = outcome
            if isinstance(outcome, MqdelayError) and not isinstance(outcome, OutcomeUnknown):
                not_sent.append(message.id)
        if self._broker.outbound.connection is not connection:  # The publisher sent some of them again.
            self._warn_of_copies([message for message in sent if message.id not in doubts])
        self.tally.imported += len(sent)
        await journal.note(sent=[m.id for m in sent], not_sent=[id for id in not_sent if id not in doubts])
        if failure:
            raise failure

    async def _sender(self, forwarding: Forwarding, stack: AsyncExitStack) -> _Send:
        broker, connector = self._broker, self._broker.outbound
        exchange = OwnExchange(broker.forwarder_for(forwarding), broker)
        stack.push_async_callback(exchange.close)
        if forwarding.target:
            users = ResourceSet("the user's exchange", (UsersExchange(forwarding.target),))
            await connector.retry(lambda: connector.declare([users]))
        channel = await connector.retry(connector.channel)
        highest = highest_priority(channel.broker_version)
        channel.close()
        return partial(self._send, exchange, highest, await self._skew_ms())

    async def _skew_ms(self) -> int:
        """How far our clock is ahead of the broker's, which the due times were taken from."""
        broker = self._broker
        clock = BrokerClock(broker.router.topology, broker.outbound, broker.publisher)
        await clock.set()
        if not (since_epoch_ms := clock.since(Stamp(0, {}))):
            return 0
        skew_ms = broker.clock.now_ms() - since_epoch_ms
        return 0 if 0 <= skew_ms <= _CLOCK_PRECISION_MS else skew_ms

    def _send(
        self, exchange: OwnExchange, highest: int, skew_ms: int, message: Exported
    ) -> asyncio.Future[None]:
        original, changes = message.properties, self.tally.changes
        properties, (key, *more_keys) = resent(original, message.due_ms), message.routing_keys
        due_ms = self._check_due(message.due_ms + skew_ms)
        headers = properties.headers
        assert headers is not None
        if delay_ms := read_delay(headers.get(DELAY_HEADER)):
            headers[DELAY_HEADER] = -delay_ms  # As the plugin does.
        if set(more_keys) - {key, *map(str, headers.get("CC") or ())}:
            headers["CC"] = more_keys
            changes["have their BCC keys in CC"] += 1
        if (properties.priority or 0) > highest:
            properties.priority = highest
            changes[f"have their priority lowered to {highest}"] += 1
        changes.update(f"lost their {name}" for name in ("expiration", "user_id") if getattr(original, name))
        return exchange.send(key, message.body, properties, due_ms)

    def _send_own(self, message: Exported) -> asyncio.Future[None]:
        """The plugin may have held it for only the first 49.7 days, so its own header says when it is due."""
        broker, headers = self._broker, message.properties.headers or {}
        if not isinstance(to := headers.get(TO_HEADER), str):
            raise wire.Unreadable(f"it has no {TO_HEADER} header, so mqdelay did not publish it")
        properties = wire.fresh(message.properties)
        due_ms = self._check_due(wire.due_time(headers, message.due_ms))
        route_for = partial(broker.router.route, to)
        return broker.publisher.publish(message.routing_keys[0], message.body, properties, due_ms, route_for)

    def _check_due(self, due_ms: int) -> int:
        wait_ms = self._broker.clock.wait_until(due_ms)
        if wait_ms > MAX_DELAY_MS:
            raise wire.Unreadable(f"it is due in over {MAX_DELAY_MS // DAY_MS} days")
        self.tally.overdue += not wait_ms
        return due_ms

    def _reject(self, line: int, reason: str) -> None:
        self.tally.bad += 1
        self._report(line, f"not imported: {reason}")

    def _warn_of_copies(self, messages: list[Exported]) -> None:
        self.tally.twice += len(messages)
        for message in messages:
            which = f"routing key {message.routing_keys[0]!r}, message_id {message.properties.message_id!r}"
            self._report(message.line, f"may arrive twice: {which}")
