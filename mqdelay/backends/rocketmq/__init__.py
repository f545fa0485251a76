"""`rocketmq://`: timer messages, through the gRPC port of a RocketMQ 5 proxy."""

from mqdelay._durations import to_ms
from mqdelay._errors import ConfigurationError
from mqdelay.backends import take_ledger
from mqdelay.backends.address import Address
from mqdelay.backends.rocketmq.backend import RocketBackend
from mqdelay.backends.rocketmq.proxy import Proxy
from mqdelay.backends.seam import Backend, Settings


def open_backend(address: Address, settings: Settings) -> Backend:
    proxy = Proxy(address, settings)
    lease_ms = address.take_duration_ms("lease", "30s")
    if not to_ms("10s") <= lease_ms <= to_ms("12h"):
        raise ConfigurationError("?lease= must be from 10s to 12h, which is what RocketMQ allows")
    return RocketBackend(proxy, settings, lease_ms / 1000, take_ledger(address, settings))
