"""Finding the message that kills the process, without blaming its neighbours.

A crash interrupts every message that the process holds, so the count alone accuses them all. After two
interruptions, messages run alone and in order, which clears those ahead of the culprit. After three, the
first in line is the likely culprit: the others are given back with a clean record before it runs.
"""

import asyncio
import logging
from collections import deque
from typing import Protocol
from weakref import WeakValueDictionary

from mqdelay.backends.background import cancel_and_wait, spawn
from mqdelay.backends.seam import Delivery

_log = logging.getLogger("mqdelay")

SUSPECT_INTERRUPTIONS = 2
_PRIME_SUSPECT_INTERRUPTIONS = 3
FATAL_INTERRUPTIONS = 5
# Lets the last acks leave, and the other suspects arrive, before the process may die.
_ACK_SECONDS, _SETTLE_SECONDS = 0.005, 0.05
_GIVING_BACK_SECONDS = 1.0
# Two interruptions may be two outages, which is no reason to stop every topic for one slow handler.
_PATIENCE_SECONDS = 5.0


class Member(Protocol):
    @property
    def tasks(self) -> set[asyncio.Task[None]]: ...
    @property
    def handling(self) -> dict[Delivery, asyncio.Task[None]]: ...
    def start(self, delivery: Delivery) -> None: ...
    def give_back(self, delivery: Delivery) -> None: ...
    def dispatch(self) -> None: ...


class Quarantine:
    """Shared by all the consumers on an event loop, since they die together."""

    def __init__(self) -> None:
        self.active = False
        """While it is, members start nothing of their own."""
        self._members: set[Member] = set()
        self._suspects: deque[tuple[Member, Delivery]] = deque()
        self._task: asyncio.Task[None] | None = None

    @classmethod
    def join(cls, member: Member) -> "Quarantine":
        quarantine = _by_loop.setdefault(asyncio.get_running_loop(), cls())
        quarantine._members.add(member)
        return quarantine

    async def leave(self, member: Member) -> None:
        self._members.discard(member)
        if not self._members:
            await cancel_and_wait(self._task)

    def admit(self, member: Member, delivery: Delivery) -> None:
        self._suspects.append((member, delivery))
        if not self.active:
            _log.warning("Some messages were interrupted more than once; running them one at a time")
            self.active = True
            self._task = spawn(self._try_suspects(), "quarantine")

    def release(self, only: Member | None = None) -> None:
        """Give back the suspects that have not started: all of them, or one member's."""
        suspects, self._suspects = self._suspects, deque()
        for member, delivery in suspects:
            if only in (None, member):
                member.give_back(delivery)
            else:
                self._suspects.append((member, delivery))

    async def _try_suspects(self) -> None:
        try:
            while self._suspects:
                await self._quiet(self._suspects[0][1])
                if not self._suspects:
                    break
                member, delivery = self._suspects.popleft()
                if not delivery.held:
                    continue
                if _is_prime_suspect(delivery) and self._suspects:
                    self.release()
                    await self._quiet(delivery)
                member.start(delivery)
                if _is_prime_suspect(delivery) or not self._suspects:
                    await self._quiet(delivery)
        finally:
            self.active = False
            for member in self._members:
                member.dispatch()

    async def _quiet(self, suspect: Delivery) -> None:
        if handlers := [task for member in self._members for task in member.handling.values()]:
            await asyncio.wait(handlers, timeout=None if _is_prime_suspect(suspect) else _PATIENCE_SECONDS)
        # Giving messages back takes as long as the server blocks publishers, which draining may cure.
        if others := {task for member in self._members for task in member.tasks}.difference(handlers):
            await asyncio.wait(others, timeout=_GIVING_BACK_SECONDS)
        await asyncio.sleep(_SETTLE_SECONDS if _is_prime_suspect(suspect) else _ACK_SECONDS)


def _is_prime_suspect(delivery: Delivery) -> bool:
    return delivery.interruptions >= _PRIME_SUSPECT_INTERRUPTIONS


_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, Quarantine] = WeakValueDictionary()
