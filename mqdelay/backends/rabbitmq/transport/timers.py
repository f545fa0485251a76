"""pika's view of the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any

from pika.adapters.asyncio_connection import _AsyncioIOServicesAdapter, _TimerHandle


class IOServices(_AsyncioIOServicesAdapter):
    def call_later(self, delay: float, callback: Callable[[], None]) -> _TimerHandle:
        """pika connects through timers of 0s, and under freezegun no timer ever fires."""
        if delay:
            return super().call_later(delay, callback)
        soon: Any = asyncio.get_running_loop().call_soon(callback)
        return _TimerHandle(soon)
