"""Releasing or discarding the messages that are kept for a user's exchange.

No client can take a message out of a forwarder. So, for a few seconds, a policy gives the unroutable ones
somewhere to go: the exchange's kept queue. That is an ordinary queue, and they are dealt with from there.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from fnmatch import fnmatchcase
from typing import Any

from mqdelay._contract.admin import KeptTally
from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay.backends.rabbitmq.admin.kept import CATCH_POLICY, RETRY_POLICY, list_unforwarded
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection.management import (
    ADD_MANAGEMENT_OPTION,
    RETRY_AT_ONCE,
    NoManagement,
    exact_pattern,
)
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.last_hop import properties_of
from mqdelay.backends.rabbitmq.sending.offers import Offers
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder, kept_queue, kept_resources
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER, ResourceSet, on_header
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.scan import scan_queue

_POLL_SECONDS = 1.0
_QUIET_POLLS, _QUIET_POLLS_IF_UNCOUNTED = 2, 3
# The API's counts can be ten seconds old.
_STANDSTILL_SECONDS = 12.0


class KeptMessages:
    """Those of one exchange."""

    def __init__(self, broker: Broker, exchange: str) -> None:
        self._clock = broker.clock
        self._connector = broker.inspecting
        self._management = broker.management
        self._topology = topology = broker.router.topology
        self._exchange = exchange
        self._queue = kept_queue(topology, exchange)

    async def settle(self, keys: str, *, discard: bool) -> KeptTally:
        async with Probe(self._connector) as probe:
            if self._exchange and await probe.has_exchange(self._exchange) is False:
                raise ConfigurationError(
                    f"exchange {self._exchange!r} does not exist: check the name, or create it first"
                )
            dropping = Forwarder(self._exchange, drop_unroutable=True)
            drops = bool(await probe.has_exchange(dropping.onward(self._topology)))
            outlet = self._topology.name(Forwarder(self._exchange, bridged=True).to)
            is_bridged, note = bool(await probe.has_queue(outlet)), None
            try:
                note = await self._collect(probe, may_be_none=drops or is_bridged)
            except NoManagement as reason:
                shared = self._topology.name(Forwarder(self._exchange).to)
                if not is_bridged or await probe.has_queue(shared) is not False:
                    note = (
                        f"Messages that are still in forwarders were not reached, since {reason}. "
                        f"Use a user with the policymaker tag, and {ADD_MANAGEMENT_OPTION}"
                    )
            counts = Counter[str]()
            if await probe.has_queue(self._queue.name) is not False:
                await self._settle_set_aside(keys, discard, counts)
            if drops:  # Binding the exchange anew comes first, so that no more are parked.
                resource_sets = [self._topology.core, dropping.resources(self._topology)]
                await self._connector.retry(lambda: self._connector.declare(resource_sets, again=True))
                await self._settle_parked(keys, discard, counts)
            return KeptTally(counts["delivered"], counts["discarded"], counts["left"], note)

    async def _collect(self, probe: Probe, *, may_be_none: bool) -> str | None:
        """Empty the forwarders. Returns what stood in the way, if anything did."""
        forwarders = await (self._held() if self._exchange else self._held_with_fresh_zeros())
        if not forwarders and may_be_none:
            return None
        if not forwarders:
            raise InvalidArgument(
                f"nothing is kept for exchange {self._exchange!r}: "
                "`mqdelay stats` names the exchanges that have kept messages"
            )
        resources = kept_resources(self._topology, self._exchange)
        # Messages of version 1 lack the header that the forwarder itself goes by.
        by_name = tuple(on_header(self._queue.name, self._queue, TO_HEADER, to) for to in forwarders)
        resource_sets = [self._topology.core, ResourceSet(resources.name, resources.declarations + by_name)]
        await self._connector.retry(lambda: self._connector.declare(resource_sets, again=True))
        async with AsyncExitStack() as undo:
            await self._set_policies(undo, forwarders)
            held = await self._wait_until_empty(probe, any(forwarders.values()))
        return f"Forwarders still hold {held:,} messages: a queue of yours may be full" if held else None

    async def _set_policies(self, undo: AsyncExitStack, forwarders: Mapping[str, int | None]) -> None:
        policies = await self._management.policies()

        async def put(name: str, kind: str, pattern: str, definition: Mapping[str, Any]) -> None:
            await self._management.put_policy(name, kind, pattern, definition)
            undo.push_async_callback(self._management.delete_policy, name)

        retry = dict(RETRY_AT_ONCE)
        if self._exchange:
            name = f"{self._queue.name}{CATCH_POLICY}"
            exchanges = await self._management.get("exchanges", "name,policy", stats=False)
            current = next((e.get("policy") for e in exchanges if e["name"] == self._exchange), None)
            # Only one policy applies to an exchange, so this one carries on what the current one sets.
            definition = policies[current]["definition"] if current in policies else {}
            if "alternate-exchange" not in definition or name in policies:  # Or a killed run left it.
                catch = {"alternate-exchange": self._queue.name, **definition}
                await put(name, "exchanges", exact_pattern(self._exchange), catch)
        else:  # The default exchange takes no policy. This diverts routable messages too, so spare the rest.
            retry["dead-letter-routing-key"] = self._queue.name
            forwarders = {to: held for to, held in forwarders.items() if held != 0}
        pattern = exact_pattern(*map(self._topology.name, forwarders)) or exact_pattern("")
        await put(f"{self._queue.name}{RETRY_POLICY}", "queues", pattern, retry)

    async def _wait_until_empty(self, probe: Probe, were_counted: bool) -> int:
        """Returns how many are known to be left. New traffic may never let the kept queue come to rest."""
        depths: list[int | None] = []
        fewest, progress_at = math.inf, time.monotonic()
        while time.monotonic() - progress_at < _STANDSTILL_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            depths.append((await probe.queue(self._queue.name)).ready)
            counts = (await self._held()).values()
            if (held := sum(filter(None, counts))) < fewest:
                fewest, progress_at = held, time.monotonic()
            polls = _QUIET_POLLS_IF_UNCOUNTED if None in counts else _QUIET_POLLS
            # A zero may be older than the stall, unless it follows a count.
            if not held and ((were_counted and None not in counts) or depths[-polls:] == depths[-1:] * polls):
                break
        return int(fewest)

    async def _held(self) -> dict[str, int | None]:
        shared, outlet = Forwarder(self._exchange).to, Forwarder(self._exchange, bridged=True).to
        queues = await list_unforwarded(self._management, self._topology)
        return {to: n for to, n in queues.items() if to.partition(":")[0] == shared or (to == outlet and n)}

    async def _held_with_fresh_zeros(self) -> dict[str, int | None]:
        """The default exchange's empty forwarders are left alone, so an old zero would hide messages."""
        fresh_at = time.monotonic() + _STANDSTILL_SECONDS
        while 0 in (forwarders := await self._held()).values() and time.monotonic() < fresh_at:
            await asyncio.sleep(_POLL_SECONDS)
        return forwarders

    async def _settle_set_aside(self, keys: str, discard: bool, counts: Counter[str]) -> None:
        async with aclosing(scan_queue(self._connector, self._queue.name, exact=True)) as pages:
            async for page in pages:
                for received in page:
                    received.routing_key = self._own_key(received)
                chosen = _matching(page, keys)
                # What the default exchange could have delivered was never unroutable.
                taken, _ = await self._offer(page if not self._exchange else [] if discard else chosen)
                _settle(page, taken, {received.tag for received in chosen if discard}, counts)

    async def _settle_parked(self, keys: str, discard: bool, counts: Counter[str]) -> None:
        """Under `drop`, what fell due while the exchange was missing. What is unroutable now is dropped."""
        async with aclosing(scan_queue(self._connector, self._topology.parked, exact=True)) as pages:
            async for page in pages:
                ours = [received for received in page if self._missed_the_exchange(received)]
                chosen = _matching(ours, keys)
                taken, returned = await self._offer([] if discard else chosen)
                _settle(ours, taken, {received.tag for received in chosen} if discard else returned, counts)

    def _missed_the_exchange(self, received: Received) -> bool:
        match received.properties.headers:
            case {"mqdelay-to": str(to), wire.DUE_HEADER: int(due_ms)} if due_ms <= self._clock.now_ms():
                forwarder = Forwarder.for_parked(to)
                return bool(forwarder and forwarder.drop_unroutable and forwarder.exchange == self._exchange)
        return False

    def _own_key(self, received: Received) -> str:
        match (received.properties.headers or {}).get("x-death"):
            case [{"routing-keys": [str(key), *_]}, *_] if received.routing_key == self._queue.name:
                return key
        return received.routing_key

    async def _offer(self, messages: Sequence[Received]) -> tuple[set[int], set[int]]:
        """Publish them to the user's exchange. Returns the tags that were taken, and those with no route."""
        offers = Offers(self._connector, self._exchange)
        try:
            answers = await asyncio.gather(
                *(offers.offer(one.routing_key, one.body, properties_of(one)) for one in messages)
            )
        finally:
            offers.close()
        by_tag = {one.tag: answer for one, answer in zip(messages, answers, strict=True)}
        taken = {tag for tag in by_tag if by_tag[tag] == "taken"}
        return taken, {tag for tag in by_tag if by_tag[tag] == "unroutable"}


def _matching(messages: Sequence[Received], keys: str) -> list[Received]:
    return [received for received in messages if fnmatchcase(_text(received.routing_key), keys)]


def _settle(messages: Sequence[Received], taken: set[int], unwanted: set[int], counts: Counter[str]) -> None:
    for received in messages:
        fate = "delivered" if received.tag in taken else "discarded" if received.tag in unwanted else "left"
        counts[fate] += 1
        if fate != "left":
            received.ack()


def _text(key: str | bytes) -> str:
    return key.decode(errors="replace") if isinstance(key, bytes) else key
