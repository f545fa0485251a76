"""Messages that are hidden from the rest of their group while this process holds them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import MqdelayError, Unavailable
from mqdelay._model.log_fields import message_fields
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rocketmq.protocol import Code, from_time, to_time
from mqdelay.backends.rocketmq.proxy import ProxyError

_log = logging.getLogger("mqdelay")

_ACKS_AT_ONCE = 256
_RENEWALS_AT_ONCE = 64


class RocketDelivery:
    def __init__(self, renewer: "LeaseRenewer", envelope: Envelope, system: Any) -> None:
        self.envelope = envelope
        self.interruptions: int = system.delivery_attempt - 1
        self.fingerprint: str = system.message_id
        self.stored_ms = from_time(system.stored)
        self.receipt = {"message_id": system.message_id, "handle": system.handle}
        self.expires = time.monotonic() + renewer.seconds
        self._renewer = renewer

    @property
    def held(self) -> bool:
        return self in self._renewer.held and time.monotonic() < self.expires

    def ack(self) -> None:
        if self.held:
            self._renewer.ack(self)

    async def replace(self, successor: Envelope) -> None:
        if self.held:
            await self._renewer.store(successor)
            self.ack()

    async def store_again(self) -> None:
        """Whether or not it is still held, so that a return means that there is a newer copy."""
        await self._renewer.store(self.envelope)

    async def give_back(self) -> None:
        """RocketMQ has no nack, and counts each expiry against a message. So a copy goes back instead."""
        with suppress(MqdelayError):
            await self.replace(self.envelope)
        self._renewer.release(self)


class LeaseRenewer:
    """Renews and acks in one task, since a renewal replaces the handle that an ack needs."""

    def __init__(
        self,
        group: str,
        seconds: float,
        call: Callable[[str, dict[str, Any]], Awaitable[list[Any]]],
        store: Callable[[Envelope], Awaitable[None]],
    ) -> None:
        self.seconds = seconds
        self.store = store
        self.held: dict[RocketDelivery, None] = {}
        """Those that expire first come first."""
        self.on_release: Callable[[RocketDelivery], None] = lambda lease: None
        self._group = group
        self._call = call
        self._acks: dict[RocketDelivery, None] = {}
        self._lost_acks = 0
        self._wake = asyncio.Event()
        self._all_acked = asyncio.Event()
        self._all_acked.set()
        self._loop = BackgroundLoop(
            "leases", self._step, outage="Cannot ack or keep messages, so they may run again"
        )

    def hold(self, envelope: Envelope, system: Any) -> RocketDelivery:
        self._loop.start()
        lease = RocketDelivery(self, envelope, system)
        self.held[lease] = None
        return lease

    def release(self, lease: RocketDelivery) -> None:
        self.held.pop(lease, None)
        self.on_release(lease)

    def ack(self, lease: RocketDelivery) -> None:
        self.release(lease)
        self._acks[lease] = None
        self._all_acked.clear()
        self._wake.set()

    @property
    def unconfirmed_acks(self) -> int:
        return self._lost_acks + len(self._acks)

    async def close(self) -> None:
        """Send the last acks. The caller bounds the time."""
        self.held.clear()
        try:
            await self._all_acked.wait()
        finally:
            self._all_acked.set()
            await self._loop.stop()

    async def _step(self) -> None:
        if not self._acks and not self._due_for_renewal():
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.seconds / 10):
                    await self._wake.wait()
        try:
            await self._send_acks()
        except MqdelayError:
            await self._renew_the_oldest()
            raise
        await self._renew_the_oldest()

    async def _send_acks(self) -> None:
        leases = {lease.receipt["handle"]: lease for lease in islice(self._acks, _ACKS_AT_ONCE)}
        if not leases:
            return
        try:
            [reply] = await self._call("AckMessage", {"receipts": [one.receipt for one in leases.values()]})
            for receipt in reply.receipts:
                if receipt.status.code == Code.OK:
                    del self._acks[leases.pop(receipt.handle)]
            if leases:
                raise Unavailable(f"RocketMQ refused {len(leases)} acks")
        finally:
            for lease in leases.values():
                if lease.expires < time.monotonic():
                    del self._acks[lease]
                    self._lost_acks += 1
            if not self._acks:
                self._all_acked.set()

    def _due_for_renewal(self) -> list[RocketDelivery]:
        threshold = time.monotonic() + self.seconds / 2
        return list(islice(takewhile(lambda lease: lease.expires < threshold, self.held), _RENEWALS_AT_ONCE))

    async def _renew_the_oldest(self) -> None:
        for outcome in await asyncio.gather(
            *map(self._renew, self._due_for_renewal()), return_exceptions=True
        ):
            if outcome:
                raise outcome

    async def _renew(self, lease: RocketDelivery) -> None:
        expires = time.monotonic() + self.seconds
        request = {**lease.receipt, "invisible": to_time(self.seconds * 1000)}
        try:
            if lease.held:
                [reply] = await self._call("ChangeInvisibleDuration", request)
                lease.receipt["handle"], lease.expires = reply.handle, expires
        except ProxyError as error:
            if error.code != Code.INVALID_RECEIPT_HANDLE:
                raise
        if lease not in self.held:
            return
        if lease.expires == expires:
            self.held[lease] = self.held.pop(lease)
        else:
            _log.warning(
                "The lease on message %r ran out, so it will be delivered again",
                lease.envelope.id,
                extra=message_fields(self._group, lease.envelope),
            )
            self.release(lease)
