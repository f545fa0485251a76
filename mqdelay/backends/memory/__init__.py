"""`memory://`: messages live in this process. Its clients share them if they share a namespace."""

import time

from mqdelay._errors import ConfigurationError
from mqdelay.backends.address import Address
from mqdelay.backends.memory.backend import MemoryBackend
from mqdelay.backends.memory.store import Store
from mqdelay.backends.memory.timers import Heap
from mqdelay.backends.seam import Backend, Settings

_stores: dict[str, Store] = {}


def open_backend(address: Address, settings: Settings) -> Backend:
    if address.base_url.rstrip("/") != "memory:":
        raise ConfigurationError("memory:// takes no host or path: keep stores apart with ?namespace=")
    store = _stores.setdefault(settings.namespace, Store(Heap(), _monotonic_ms))
    return MemoryBackend(store, settings.clock)


def _monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
