"""Opening Redis as a backend, or as a broker's key records."""

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Backend, Settings
from mqdelay._contract.ledger import Ledger
from mqdelay._runtime.reconnecting import reconnecting
from mqdelay.backends.leases.backend import StoreBackend
from mqdelay.backends.leases.controls import StoreControls
from mqdelay.backends.ledger.stores import StoreLedger
from mqdelay.backends.redis.controls import RedisControls
from mqdelay.backends.redis.key_records import RedisKeyRecords
from mqdelay.backends.redis.server import Server
from mqdelay.backends.redis.store import RedisStore


def open_backend(address: Address, settings: Settings) -> Backend:
    by_expiry = address.take_choice("wake", ["timer", "expiry"]) == "expiry"
    server = Server(address, settings)
    # Out of the box, Redis keeps only snapshots.
    return StoreBackend(
        RedisStore(server, by_expiry), RedisControls(server), address, settings, durable=False
    )


def open_controls(address: Address, settings: Settings) -> StoreControls:
    return StoreControls(RedisControls(Server(address, settings)), settings.timeout)


def open_ledger(address: Address, settings: Settings) -> Ledger:
    records = RedisKeyRecords(Server(address, settings))
    return StoreLedger(reconnecting(records, settings.timeout), settings)
