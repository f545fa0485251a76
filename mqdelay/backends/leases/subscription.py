"""The loop that claims what is due, keeps its leases alive, and sleeps until there is more."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from mqdelay._contract.backend import Settings
from mqdelay._contract.delivery import Delivery
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import MqdelayError, Unavailable
from mqdelay._model.log_fields import message_fields
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.leases import records
from mqdelay.backends.leases.store import (
    BATCH_BYTES,
    BATCH_SIZE,
    LONGEST_SLEEP_MS,
    Copy,
    Lease,
    Reply,
    Request,
    Store,
    Successor,
)

_log = logging.getLogger("mqdelay")

_RENEWALS_PER_LEASE = 4
_SMALLEST_HALF = 64


def to_successor(lease: Lease, envelope: Envelope, clock: Clock) -> Successor:
    dead = envelope.error is not None
    return Successor(lease, 0 if dead else clock.wait_until(envelope.due_ms), dead, records.encode(envelope))


class _Arrival(NamedTuple):
    request: Request
    copies: Sequence[Copy]
    claimed_at: float


def _attempt_of(envelope: Envelope) -> tuple[object, ...]:
    """What stays the same while a message is handed out, put back or given up, but not retried."""
    return envelope.id, envelope.origin_ms, envelope.attempt, envelope.body


class LeasedDelivery:
    __slots__ = ("_subscription", "envelope", "held", "interruptions", "lease", "renewed_at")

    def __init__(
        self, copy: Copy, envelope: Envelope, claimed_at: float, subscription: "LeasedSubscription"
    ) -> None:
        self.lease = copy.lease
        self.envelope = envelope
        self.interruptions = copy.interruptions
        self.held = True
        self.renewed_at = claimed_at
        self._subscription = subscription

    @property
    def fingerprint(self) -> tuple[int, int]:
        return self.lease.copy, self.envelope.due_ms  # A successor keeps the copy's number.

    def ack(self) -> None:
        if self.held:
            self._subscription.ack(self)

    async def replace(self, successor: Envelope) -> None:
        if self.held:
            await self._subscription.replace(self.lease, successor)


class LeasedSubscription:
    """Has one exchange in flight at a time, which carries all that has come up since the last.

    The next exchange leaves before the copies of the last are read, so the worker and the store overlap.
    """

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
        self.closed = False
        self._store = store
        self._settings = settings
        self._lease_ms = lease_ms
        self._capacity = capacity
        self._deliver = deliver
        self._name = f"{inbox.group}:{inbox.topic}"
        self._groups = frozenset([inbox.group])
        self._held: dict[Lease, LeasedDelivery] = {}
        self._arrivals: deque[_Arrival] = deque()
        self._unanswered: list[Request] = []
        """Claims that may have been made, but whose copies never got here."""
        self._started: Callable[[], Sequence[Delivery]] = list
        self._acks: list[LeasedDelivery] = []
        self._successors: dict[Lease, Envelope] = {}
        self._replacing: dict[Lease, asyncio.Future[None]] = {}
        self._stopped = False
        self._claim_at = 0.0
        self._renew_at = math.inf
        self._unrenewed: list[Lease] = []
        self._changed = asyncio.Event()
        self._loop = BackgroundLoop(
            f"{self._name} leases",
            self._step,
            outage=f"{self._name} cannot reach its store, and keeps trying",
            done=lambda: self.closed,
        )
        self._intake = BackgroundLoop(f"{self._name} claims", self._take_in, done=lambda: not self._arrivals)
        self._loop.start()

    @property
    def healthy(self) -> bool:
        return self._loop.healthy

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed.set()

    def keep_while_blocked(self, started: Callable[[], Sequence[Delivery]]) -> None:
        self._started = started

    async def regain(self, delivery: Delivery) -> None:
        """Share the lease of whoever has the copy now. The first of the two to settle it decides."""
        assert isinstance(delivery, LeasedDelivery)
        if delivery.held and time.monotonic() < delivery.renewed_at + self._lease_ms / 1000:
            return
        copy = await self._store.leased_copy(self.inbox, delivery.lease.copy)
        if not copy or copy.lease in self._held or self.closed:
            return
        if _attempt_of(records.decode(self.inbox.topic, copy.record)) == _attempt_of(delivery.envelope):
            self._forget(delivery.lease)
            delivery.lease, delivery.held, delivery.renewed_at = copy.lease, True, time.monotonic()
            self._held[copy.lease] = delivery
            self._renew_at = min(self._renew_at, self._next_renewal(delivery.renewed_at))

    async def stop(self) -> None:
        self._stopped = True

    async def close(self) -> None:
        if self.closed:
            return
        self._stopped = self.closed = True
        self._changed.set()
        try:
            with suppress(MqdelayError):  # The leases will run out instead.
                async with deadline(self._settings.timeout, "the store"):
                    await self._loop.wait()
                    await self._intake.wait()
                    await self._let_go()
        finally:
            await self._loop.stop()
            await self._intake.stop()
            self._acks.clear()
            for lease in list(self._held):
                self._forget(lease)

    def expect(self, wait_ms: int) -> None:
        """Something falls due after this long."""
        due = time.monotonic() + min(wait_ms, LONGEST_SLEEP_MS) / 1000
        if due < self._claim_at:
            self._claim_at = due
            self._changed.set()

    def ack(self, delivery: LeasedDelivery) -> None:
        self._acks.append(delivery)
        self._forget(delivery.lease)
        self._changed.set()

    async def replace(self, lease: Lease, successor: Envelope) -> None:
        self._successors[lease] = successor
        self._changed.set()
        if lease not in self._replacing:
            self._replacing[lease] = asyncio.get_running_loop().create_future()
        async with deadline(self._settings.timeout, "the store"):
            await asyncio.shield(self._replacing[lease])
        if self._successors.get(lease) is successor:
            raise Unavailable("the subscription was closed")

    def half_spent(self) -> list[LeasedDelivery]:
        """Safe on any thread. An ack that has not left needs its lease too."""
        before = time.monotonic() - self._lease_ms / 2000
        held = [one for one in list(self._held.values()) if one.held]
        return [one for one in held + self._acks if one.renewed_at < before]

    async def renew_half_spent(self, store: Store) -> None:
        """Safe on any thread, with a store of that thread's own."""
        deliveries = self.half_spent()
        for start in range(0, len(deliveries), BATCH_SIZE):
            batch, sent_at = deliveries[start : start + BATCH_SIZE], time.monotonic()
            renewals = [delivery.lease for delivery in batch]
            reply = await store.exchange(Request(self.inbox, renewals=renewals, lease_ms=self._lease_ms))
            for delivery in batch:
                if delivery.lease not in reply.lost:
                    delivery.renewed_at = sent_at

    async def release_unstarted(self, store: Store) -> None:
        """For another thread, while the event loop is blocked and can start nothing."""
        started = set(self._started())
        unstarted = [one for one in list(self._held.values()) if one.held and one not in started]
        for delivery in unstarted:
            delivery.held = False
        self._renew_at = 0.0  # The loop forgets them at its next renewal.
        clock = self._settings.clock
        for start in range(0, len(unstarted), BATCH_SIZE):
            batch = unstarted[start : start + BATCH_SIZE]
            successors = [to_successor(one.lease, one.envelope, clock) for one in batch]
            await store.exchange(Request(self.inbox, successors=successors))

    async def _step(self) -> None:
        await self._sleep()
        if self.closed:
            return
        try:
            await self._undo_unanswered()
            await self._exchange(self._next_request())
        except Exception:
            self._unrenewed, self._renew_at, self._claim_at = [], 0.0, 0.0
            raise

    async def _sleep(self) -> None:
        while not (self._acks or self._successors or self._unrenewed or self._unanswered or self.closed):
            seconds = min(self._claim_at if self._room() else math.inf, self._renew_at) - time.monotonic()
            if seconds <= 0:
                return
            self._changed.clear()
            timer = asyncio.get_running_loop().call_later(min(seconds, 3600), self._changed.set)
            try:
                await self._changed.wait()
            finally:
                timer.cancel()

    def _room(self) -> int:
        # A claim would take overdue arrivals a second time, which counts as an interruption.
        if self._stopped or (self._arrivals and self._is_overdue(self._arrivals[0].claimed_at)):
            return 0
        arriving = sum(len(arrival.copies) for arrival in self._arrivals)
        return max(0, self._capacity - len(self._held) - arriving)

    def _is_overdue(self, renewed_at: float) -> bool:
        return self._next_renewal(renewed_at) < time.monotonic()

    def _next_request(self) -> Request:
        now = time.monotonic()
        if now >= self._renew_at and not self._unrenewed:
            for lease in [lease for lease, delivery in self._held.items() if not delivery.held]:
                self._successors.pop(lease, None)
                self._forget(lease)
            self._unrenewed = list(self._held)
            self._renew_at = self._next_renewal(now) if self._held else math.inf
        request = self._settlements()
        request.renewals = self._unrenewed[:BATCH_SIZE]
        request.lease_ms = self._lease_ms
        # After an outage, a claim ahead of these would take this worker's own copies a second time.
        caught_up = max(len(self._unrenewed), len(self._acks)) <= BATCH_SIZE
        if caught_up and now >= self._claim_at:
            # Half at a time, so that the store claims one half while the handlers run the other.
            request.claims = min(self._room(), BATCH_SIZE, max(self._capacity // 2, _SMALLEST_HALF))
        return request

    def _next_renewal(self, now: float) -> float:
        return now + self._lease_ms / 1000 / _RENEWALS_PER_LEASE

    def _settlements(self) -> Request:
        successors, size = [], 0
        for lease, envelope in islice(self._successors.items(), BATCH_SIZE):
            successors.append(to_successor(lease, envelope, self._settings.clock))
            if (size := size + len(envelope.body)) >= BATCH_BYTES:
                break
        return Request(self.inbox, [delivery.lease for delivery in self._acks[:BATCH_SIZE]], successors)

    async def _exchange(self, request: Request) -> None:
        sent_at = time.monotonic()
        if request.claims:
            self._claim_at = sent_at + min(LONGEST_SLEEP_MS, self._lease_ms / 2) / 1000
        elif not (request.acks or request.successors or request.renewals):
            return
        with self._undoing_on_failure(request):
            reply = await self._store.exchange(request)
        self._note_settled(request, reply, sent_at)
        if reply.wait_ms is not None:
            # With nothing claimed, what is due is locked by another worker: asking at once would spin.
            wait_ms = max(0 if reply.claimed else 1, reply.wait_ms)
            self._claim_at = min(self._claim_at, sent_at + wait_ms / 1000)
        if reply.claimed:
            self._arrivals.append(_Arrival(request, reply.claimed, sent_at))
            self._intake.start()
        if reply.groups is not None and not self._stopped:
            await self._note_groups(reply.groups)

    @contextmanager
    def _undoing_on_failure(self, request: Request) -> Iterator[None]:
        """Or what it claimed would wait out a lease."""
        try:
            yield
        except MqdelayError:
            if request.claims:
                self._unanswered.append(request)
            raise

    async def _undo_unanswered(self) -> None:
        while self._unanswered:
            await self._store.undo_claim(self._unanswered[0])
            del self._unanswered[0]
            self._claim_at = 0.0

    async def _note_groups(self, groups: frozenset[str]) -> None:
        if self.inbox.group in groups:
            self._groups = groups
            return
        _log.warning("%s was removed from its store; declaring it again", self._name)
        # After a wipe, the first worker to notice must not take the other groups' messages for its own.
        await self._store.restore([Inbox(group, self.inbox.topic) for group in self._groups - groups])
        self._claim_at = 0.0

    def _note_settled(self, request: Request, reply: Reply, sent_at: float) -> None:
        del self._acks[: len(request.acks)]
        del self._unrenewed[: len(request.renewals)]
        for lease in request.renewals:
            if delivery := self._held.get(lease):
                delivery.renewed_at = sent_at
        for successor in request.successors:
            self._successors.pop(successor.lease, None)
            self._forget(successor.lease)
            if not successor.dead:
                self.expect(successor.wait_ms)
        for lease in reply.lost:
            delivery = self._held.get(lease)
            if delivery and delivery.envelope.key is None:  # One with a key was more likely cancelled.
                _log.warning(
                    "%s lost its lease on message %r, which may run twice",
                    self._name,
                    delivery.envelope.id,
                    extra=message_fields(self.inbox.group, delivery.envelope),
                )
            self._successors.pop(lease, None)
            self._forget(lease)

    async def _take_in(self) -> None:
        await asyncio.sleep(0)  # A driver may send from a task of its own, which must go first.
        request, copies, claimed_at = self._arrivals[0]
        try:
            with self._undoing_on_failure(request):
                await self._accept(copies, claimed_at)
        finally:
            self._arrivals.popleft()
            self._changed.set()

    async def _accept(self, copies: Sequence[Copy], claimed_at: float) -> None:
        if self._is_overdue(claimed_at):
            # The reply waited behind a blocked event loop, and another worker may have them by now.
            leases, claimed_at = [copy.lease for copy in copies], time.monotonic()
            reply = await self._store.exchange(Request(self.inbox, renewals=leases, lease_ms=self._lease_ms))
            copies = [copy for copy in copies if copy.lease not in reply.lost]
        self._renew_at = min(self._renew_at, self._next_renewal(claimed_at))
        if claimed_again := {copy.lease.copy for copy in copies if copy.interruptions}:
            for lease in [lease for lease in self._held if lease.copy in claimed_again]:
                self._successors.pop(lease, None)
                self._forget(lease)
        topic = self.inbox.topic
        deliveries = [
            LeasedDelivery(copy, records.decode(topic, copy.record), claimed_at, self) for copy in copies
        ]
        for delivery in sorted(deliveries, key=attrgetter("envelope.due_ms")):
            self._held[delivery.lease], envelope = delivery, delivery.envelope
            if envelope.error is not None:
                _log.error("%s sends a record to dead letters: %s", self._name, envelope.error)
            if self._stopped or envelope.error is not None:
                self._successors[delivery.lease] = envelope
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
        await self._undo_unanswered()
        held = list(self._held)
        for start in range(0, len(held), BATCH_SIZE):
            await self._store.exchange(Request(self.inbox, renewals=held[start : start + BATCH_SIZE]))
