"""Waiting out a server that takes no connections, because it is full or is restarting."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

from mqdelay._model.errors import Unavailable
from mqdelay._runtime.backoff import Backoff

T = TypeVar("T")

# Giving up just before the caller's own deadline lets the server's reason through.
_SHARE_OF_TIMEOUT = 0.95
_LONGEST_PAUSE_SECONDS = 1.0


class NotConnected(Unavailable):
    """No connection could be opened, so nothing was sent."""


def reconnecting(target: T, timeout: float) -> T:
    """The same object, whose coroutine methods are called again for as long as they raise `NotConnected`.

    This is for calls that someone awaits. A background loop has its own pauses, and reports an outage.
    """
    return cast(T, _Reconnecting(target, timeout))


class _Reconnecting:
    def __init__(self, target: object, timeout: float) -> None:
        self._target = target
        self._seconds = timeout * _SHARE_OF_TIMEOUT

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if inspect.iscoroutinefunction(found):
            setattr(self, name, found := partial(self._call, name))
        return found

    async def _call(self, name: str, /, *args: object, **kwargs: object) -> object:
        attempt: Callable[[], Awaitable[object]] = partial(getattr(self._target, name), *args, **kwargs)
        end = asyncio.get_running_loop().time() + self._seconds
        try:
            return await attempt()
        except NotConnected as error:
            trouble = error
        backoff = Backoff(_LONGEST_PAUSE_SECONDS)
        try:
            async with asyncio.timeout_at(end):
                while True:
                    await backoff.pause()
                    try:
                        return await attempt()
                    except NotConnected as error:
                        trouble = error
        except TimeoutError:
            raise Unavailable(str(trouble)) from None
