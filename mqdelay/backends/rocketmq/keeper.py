"""Keeping dead letters past the broker's retention, which deletes by age, by storing them anew."""

import asyncio
import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple

from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unavailable
from mqdelay._runtime.holding import Moment
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rocketmq.leases import RocketDelivery
from mqdelay.backends.rocketmq.protocol import MAX_BATCH
from mqdelay.backends.rocketmq.proxy import Proxy
from mqdelay.backends.rocketmq.publisher import IN_FLIGHT
from mqdelay.backends.rocketmq.reader import Reader

# A letter is at most 9 hours old while a worker runs. The stock retention is 48.
_OLD_SECONDS = 3 * 3600
_SWEEP_EVERY_SECONDS = 6 * 3600
# Soon, since a worker may not live for long.
_FIRST_SWEEP_SECONDS = 120
# Not soon, since each failed try hides letters for a while, and may leave a second copy.
_AFTER_FAILURE_SECONDS = 600


class Keeper:
    """Every worker of a group has one. They need no lock, since a letter is hidden while one holds it."""

    def __init__(self, proxy: Proxy, inbox: Inbox, open_dead_letters: Callable[[Inbox], Reader]) -> None:
        self._proxy = proxy
        self._inbox = inbox
        self._open = open_dead_letters
        self._pause: float = _FIRST_SWEEP_SECONDS
        self._stopped = asyncio.Event()
        name = ":".join(inbox)
        self._loop = BackgroundLoop(
            f"keep dead letters of {name}",
            self._step,
            outage=f"{name} cannot renew its dead letters, which RocketMQ deletes when its retention ends",
            done=self._stopped.is_set,
        )
        self._loop.start()

    def stop(self) -> None:
        self._stopped.set()

    async def close(self, seconds: float) -> None:
        """Lets a batch finish, since one that is cut short leaves second copies."""
        self.stop()
        try:
            await self._loop.wait(seconds)
        finally:
            await self._loop.stop()

    async def _step(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pause * random.uniform(0.5, 1)):
                await self._stopped.wait()
                return
        self._pause = _AFTER_FAILURE_SECONDS
        reader, renewed, began = self._open(self._inbox), set[bytes](), Moment.now()
        try:
            for broker in await reader.join():
                while not self._stopped.is_set() and await self._renew_batch(reader, broker, renewed, began):
                    pass
        except asyncio.CancelledError:
            await reader.close(0)
            raise
        finally:
            await reader.close(self._proxy.timeout)
        self._pause = _SWEEP_EVERY_SECONDS

    async def _renew_batch(self, reader: Reader, broker: str, renewed: set[bytes], began: Moment) -> bool:
        """The oldest come first. Returns whether more may be old."""
        letters = await reader.receive(broker, MAX_BATCH, 0)
        clock, to_store, any_old = self._proxy.clock, [], False
        # From the sweep's start, so that however long it takes, the copies that it stores are never old.
        old_before_ms = clock.now_ms() - (began.age() + _OLD_SECONDS) * 1000
        for letter in letters:
            is_old = letter.stored_ms < old_before_ms
            if _digest(letter) not in renewed:
                to_store.append(letter)
                any_old |= is_old
            elif is_old and clock.known:  # So it is not the copy that this sweep stored, but a second one.
                letter.ack()
                any_old = True
            else:
                to_store.append(letter)
        await put_back(to_store)
        renewed.update(map(_digest, to_store))
        return any_old


async def put_back(letters: Sequence[RocketDelivery]) -> None:
    """Store each anew, and then ack it. A crash between the two leaves two copies, which this merges.

    After an error the rest come back by themselves, when their leases end.
    """
    by_digest: defaultdict[bytes, list[RocketDelivery]] = defaultdict(list)
    for letter in letters:
        by_digest[_digest(letter)].append(letter)
    distinct = list(by_digest.values())
    for start in range(0, len(distinct), IN_FLIGHT):
        stores = map(_store_one, distinct[start : start + IN_FLIGHT])
        for error in await asyncio.gather(*stores, return_exceptions=True):
            if error:
                raise Unavailable(f"some dead letters are hidden for a few minutes, since {error}") from error


async def _store_one(copies: list[RocketDelivery]) -> None:
    await copies[0].store_again()
    for copy in copies:
        copy.ack()


def _digest(letter: RocketDelivery) -> bytes:
    """Equal only for copies of one letter: the envelope has its id, and the millisecond of its failure."""
    return hashlib.blake2b(repr(astuple(letter.envelope)).encode(), digest_size=16).digest()
