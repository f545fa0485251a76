"""Sending an export's messages into the ladder, each for what is left of its delay."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from mqdelay._contract.setup import Forwarding
from mqdelay._model.errors import InvalidArgument, MqdelayError, OutcomeUnknown, Refused
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS, WINDOW_BYTES
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.migration.destinations import Addressed, ToExchange, address_own
from mqdelay.backends.rabbitmq.migration.export import BadLine, Exported, Heading
from mqdelay.backends.rabbitmq.migration.journal import Journal
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.ladder import Ladder
from mqdelay.backends.rabbitmq.topology.plugin import EXCHANGE_TYPE, Plugin
from mqdelay.backends.rabbitmq.transport.declaring import exchange_type

# This many at most are in doubt after a kill.
_BATCH_SIZE = 500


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

        address: Callable[[Exported], Awaitable[Addressed]] = address_own
        if target is not None:
            exchange = ToExchange(self._broker, Forwarding(target, unroutable), self.tally.changes)
            await self._check_target(target, heading)
            await exchange.start()
            address = exchange.address
        journal = Journal(self._broker, own_exchange if target is None else target)
        async with journal.held():
            for messages in self._batches(lines, journal):
                batch = []
                for message in messages:
                    try:
                        batch.append((message, self._check_due(await address(message))))
                    except wire.Unreadable as error:
                        self._reject(message.line, str(error))
                await self._send_batch(batch, journal)

    async def _check_target(self, target: str, heading: Heading) -> None:
        """The name alone does not tell: on a new broker, an ordinary exchange may have the old one's."""
        connector = self._broker.outbound
        kind = await connector.retry(partial(exchange_type, connector, target))
        if kind == EXCHANGE_TYPE or (kind is None and target == heading.exchange):
            what = "an exchange of the plugin" if kind else "the exchange that these messages are leaving"
            raise InvalidArgument(
                f"--to {target!r} is {what}. Create an ordinary exchange with the same bindings, "
                f"such as {target + '.due'!r}, and give that to --to"
            )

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

    async def _send_batch(self, batch: list[tuple[Exported, Addressed]], journal: Journal) -> None:
        broker, messages = self._broker, [message for message, _ in batch]
        doubts = {message.id for message in messages} & journal.in_doubt
        self._warn_of_copies([message for message in messages if message.id in doubts])
        await journal.note(sending=[message.id for message in messages])

        connection = broker.outbound.connection
        sending = [
            broker.publisher.publish(
                message.routing_keys[0], message.body, properties, due_ms, partial(broker.router.route, to)
            )
            for message, (to, properties, due_ms) in batch
        ]
        outcomes = await asyncio.gather(*sending, return_exceptions=True)

        sent, not_sent, failure = [], [], None
        for message, outcome in zip(messages, outcomes, strict=True):
            if outcome is None:
                sent.append(message)
            elif isinstance(outcome, Refused):
                self._reject(message.line, str(outcome))
            else:
                failure = outcome
            if isinstance(outcome, MqdelayError) and not isinstance(outcome, OutcomeUnknown):
                not_sent.append(message.id)
        if broker.outbound.connection is not connection:  # The publisher sent some of them again.
            self._warn_of_copies([message for message in sent if message.id not in doubts])
        self.tally.imported += len(sent)
        await journal.note(sent=[m.id for m in sent], not_sent=[id for id in not_sent if id not in doubts])
        if failure:
            raise failure

    def _check_due(self, addressed: Addressed) -> Addressed:
        wait_ms = self._broker.clock.wait_until(addressed.due_ms)
        if wait_ms > MAX_DELAY_MS:
            raise wire.Unreadable(f"it is due in over {MAX_DELAY_MS // DAY_MS} days")
        self.tally.overdue += not wait_ms
        return addressed

    def _reject(self, line: int, reason: str) -> None:
        self.tally.bad += 1
        self._report(line, f"not imported: {reason}")

    def _warn_of_copies(self, messages: list[Exported]) -> None:
        self.tally.twice += len(messages)
        for message in messages:
            which = f"routing key {message.routing_keys[0]!r}, message_id {message.properties.message_id!r}"
            self._report(message.line, f"may arrive twice: {which}")
