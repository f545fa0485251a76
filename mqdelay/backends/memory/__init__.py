"""`memory://`: messages live in this process. Its clients share them if they share a namespace and timer."""

import time

from mqdelay._errors import ConfigurationError
from mqdelay.backends.address import Address
from mqdelay.backends.memory.backend import MemoryBackend
from mqdelay.backends.memory.store import Copy, Store
from mqdelay.backends.memory.timers import Heap, Timers
from mqdelay.backends.memory.wheel import TICK_MS, Wheel
from mqdelay.backends.seam import Backend, Settings

_stores: dict[tuple[str, str], Store] = {}


def open_backend(address: Address, settings: Settings) -> Backend:
    if address.base_url.rstrip("/") != "memory:":
        raise ConfigurationError("memory:// takes no host or path: keep stores apart with ?namespace=")
    if address.has("keys"):
        raise ConfigurationError("memory:// keeps its own keys: remove ?keys= from the URL")
    timer = address.take_choice("timer", ["heap", "wheel"])
    timers: Timers[Copy] = Wheel(_monotonic_ms()) if timer == "wheel" else Heap()
    store = _stores.setdefault((settings.namespace, timer), Store(timers, _monotonic_ms))
    return MemoryBackend(store, settings.clock, precision_ms=TICK_MS if timer == "wheel" else 1)


def _monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
