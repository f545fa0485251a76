"""The loop that claims what is due, keeps its leases alive, and sleeps until there is more."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from mqdelay._clock import Clock
from mqdelay._errors import MqdelayError, Unavailable
from mqdelay.backends.background import Backoff, cancel_and_wait, spawn
from mqdelay.backends.leases import records
from mqdelay.backends.leases.pool import deadline
from mqdelay.backends.leases.store import (
    BATCH_BYTES,
    BATCH_SIZE,
    LONGEST_SLEEP_MS,
    Copy,
    Exchange,
    Lease,
    Reply,
    Store,
    Successor,
)
from mqdelay.backends.seam import Delivery, Envelope, Inbox, Settings

_log = logging.getLogger("mqdelay")

_RENEWALS_PER_LEASE = 4


def to_successor(lease: Lease, envelope: Envelope, clock: Clock) -> Successor:
    dead = envelope.error is not None
    return Successor(lease, 0 if dead else clock.wait_until(envelope.due_ms), dead, records.encode(envelope))


class LeasedDelivery:
    __slots__ = ("_subscription", "envelope", "held", "interruptions", "lease")

    def __init__(self, copy: Copy, envelope: Envelope, subscription: "LeasedSubscription") -> None:
        self.lease = copy.lease
        self.envelope = envelope
        self.interruptions = copy.interruptions
        self.held = True
        self._subscription = subscription

    def ack(self) -> None:
        if self.held:
            self._subscription.ack(self.lease)

    async def replace(self, successor: Envelope) -> None:
        if self.held:
            await self._subscription.replace(self.lease, successor)


class LeasedSubscription:
    """Has one exchange in flight at a time, which carries all that has come up since the last."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        lease_ms: int,
        inbox: Inbox,
        capacity: int,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.inbox = inbox
        self.healthy = True
        self.closed = False
        self._store = store
        self._settings = settings
        self._lease_ms = lease_ms
        self._capacity = capacity
        self._deliver = deliver
        self._name = f"{inbox.group}:{inbox.topic}"
        self._held: dict[Lease, LeasedDelivery] = {}
        self._acks: list[Lease] = []
        self._successors: dict[Lease, Envelope] = {}
        self._replacing: dict[Lease, asyncio.Future[None]] = {}
        self._stopped = False
        self._claim_at = 0.0
        self._renew_at = math.inf
        self._unrenewed: list[Lease] = []
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._task = spawn(self._work(), f"{self._name} leases")

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed.set()

    async def stop(self) -> None:
        self._stopped = True

    async def close(self) -> None:
        self._stopped = self.closed = True
        self._changed.set()
        try:
            await asyncio.wait([self._task], timeout=self._settings.timeout)
        finally:
            await cancel_and_wait(self._task)
            for lease in list(self._held):
                self._forget(lease)

    def expect(self, wait_ms: int) -> None:
        """Something falls due after this long."""
        due = self._loop.time() + min(wait_ms, LONGEST_SLEEP_MS) / 1000
        if due < self._claim_at:
            self._claim_at = due
            self._changed.set()

    def ack(self, lease: Lease) -> None:
        self._forget(lease)
        self._acks.append(lease)
        self._changed.set()

    async def replace(self, lease: Lease, successor: Envelope) -> None:
        self._successors[lease] = successor
        self._changed.set()
        if lease not in self._replacing:
            self._replacing[lease] = self._loop.create_future()
        async with deadline(self._settings.timeout, "the store"):
            await asyncio.shield(self._replacing[lease])
        if self._successors.get(lease) is successor:
            raise Unavailable("the subscription was closed")

    async def _work(self) -> None:
        backoff = Backoff()
        while not self.closed:
            try:
                await self._exchange(self._next_request())
            except MqdelayError as error:
                if self.healthy:
                    _log.warning("%s cannot reach its store, and keeps trying: %s", self._name, error)
                self.healthy, self._claim_at = False, 0.0
                await backoff.pause()
            else:
                if not self.healthy:
                    _log.info("%s has reached its store again", self._name)
                self.healthy = True
                backoff.reset()
                await self._sleep()
        with suppress(MqdelayError):  # The leases will run out instead.
            await self._let_go()

    async def _sleep(self) -> None:
        while not (self._acks or self._successors or self._unrenewed or self.closed):
            wake_at = min(self._claim_at if self._room() else math.inf, self._renew_at)
            if wake_at <= self._loop.time():
                return
            self._changed.clear()
            timer = self._loop.call_at(min(wake_at, self._loop.time() + 3600), self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()

    def _room(self) -> int:
        return 0 if self._stopped else max(0, self._capacity - len(self._held))

    def _next_request(self) -> Exchange:
        now = self._loop.time()
        if now >= self._renew_at and not self._unrenewed:
            self._unrenewed = list(self._held)
            self._renew_at = self._next_renewal(now) if self._held else math.inf
        request = self._settlements()
        request.renewals = self._unrenewed[:BATCH_SIZE]
        request.lease_ms = self._lease_ms
        # After an outage, a claim ahead of these would take this worker's own copies a second time.
        caught_up = max(len(self._unrenewed), len(self._acks)) <= BATCH_SIZE
        if caught_up and now >= self._claim_at:
            request.claims = min(self._room(), BATCH_SIZE)
        return request

    def _next_renewal(self, now: float) -> float:
        return now + self._lease_ms / 1000 / _RENEWALS_PER_LEASE

    def _settlements(self) -> Exchange:
        successors, size = [], 0
        for lease, envelope in islice(self._successors.items(), BATCH_SIZE):
            successors.append(to_successor(lease, envelope, self._settings.clock))
            if (size := size + len(envelope.body)) >= BATCH_BYTES:
                break
        return Exchange(self.inbox, self._acks[:BATCH_SIZE], successors)

    async def _exchange(self, request: Exchange) -> None:
        sent_at = self._loop.time()
        if request.claims:
            self._claim_at = sent_at + min(LONGEST_SLEEP_MS, self._lease_ms / 2) / 1000
        elif not (request.acks or request.successors or request.renewals):
            return
        try:
            reply = await self._store.exchange(request)
        except MqdelayError:
            self._unrenewed, self._renew_at = [], 0.0
            raise
        self._note_settled(request, reply)
        if reply.wait_ms is not None:
            self._claim_at = min(self._claim_at, sent_at + max(1, reply.wait_ms) / 1000)
        if reply.claimed:
            self._renew_at = min(self._renew_at, self._next_renewal(sent_at))
        for copy in reply.claimed:
            self._accept(copy)
        if not reply.declared:
            _log.warning("%s was removed from its store; declaring it again", self._name)
            await self._store.declare([self.inbox])
            self._claim_at = 0.0

    def _note_settled(self, request: Exchange, reply: Reply) -> None:
        del self._acks[: len(request.acks)]
        del self._unrenewed[: len(request.renewals)]
        for successor in request.successors:
            self._successors.pop(successor.lease, None)
            self._forget(successor.lease)
            if not successor.dead:
                self.expect(successor.wait_ms)
        for lease in reply.lost:
            delivery = self._held.get(lease)
            if delivery and delivery.envelope.key is None:  # One with a key was more likely cancelled.
                _log.warning(
                    "%s lost its lease on message %r, which may run twice", self._name, delivery.envelope.id
                )
            self._successors.pop(lease, None)
            self._forget(lease)

    def _accept(self, copy: Copy) -> None:
        envelope = records.decode(self.inbox.topic, copy.record)
        self._held[copy.lease] = delivery = LeasedDelivery(copy, envelope, self)
        if self._stopped or envelope.error is not None:
            self._successors[copy.lease] = envelope
        else:
            self._deliver(delivery)

    def _forget(self, lease: Lease) -> None:
        if delivery := self._held.pop(lease, None):
            delivery.held = False
        if replacing := self._replacing.pop(lease, None):
            replacing.set_result(None)

    async def _let_go(self) -> None:
        while self._acks or self._successors:
            await self._exchange(self._settlements())
        held = list(self._held)
        for start in range(0, len(held), BATCH_SIZE):
            await self._store.exchange(Exchange(self.inbox, renewals=held[start : start + BATCH_SIZE]))
