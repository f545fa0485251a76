"""Holding something that a server takes away unless it is renewed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, Self

from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.supervision import BackgroundLoop

_RENEWALS_PER_TERM = 4
_RELEASE_SECONDS = 2.0


class Moment(NamedTuple):
    """Both clocks: one can be set back, and the other stands still while the machine is suspended."""

    monotonic: float
    wall: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.monotonic(), time.time())

    def age(self) -> float:
        return max(time.monotonic() - self.monotonic, time.time() - self.wall)


class Hold:
    """Lasts for `seconds` from when it was last asked for with success, so it ends before the server's term.

    `renew` returns False if it is lost. An `MqdelayError` only means that time goes on running out.
    """

    def __init__(
        self,
        asked: Moment,
        seconds: float,
        renew: Callable[[], Awaitable[bool]],
        let_go: Callable[[], Awaitable[object]],
    ) -> None:
        self._asked = asked
        self._seconds = seconds
        self._renew = renew
        self._let_go: Callable[[], Awaitable[object]] | None = let_go
        self._lost = False
        self._loop = BackgroundLoop("renewals", self._keep, done=lambda: not self.held)
        self._loop.start()

    @property
    def held(self) -> bool:
        self._lost = self._lost or self._asked.age() >= self._seconds
        return not self._lost

    def lose(self) -> None:
        self._lost = True

    async def release(self) -> None:
        self.lose()
        await self._loop.stop()
        let_go, self._let_go = self._let_go, None
        if let_go:
            with suppress(MqdelayError, TimeoutError):  # Then its term runs out.
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await let_go()

    async def _keep(self) -> None:
        await asyncio.sleep(self._seconds / _RENEWALS_PER_TERM - self._asked.age())
        asked = Moment.now()
        if self.held and await self._renew() and self.held:
            self._asked = asked
        else:
            self.lose()
