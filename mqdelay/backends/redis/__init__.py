"""`redis://` and `rediss://`: a sorted set on Redis, Valkey or a cluster of either."""

from mqdelay.backends.address import Address
from mqdelay.backends.leases.backend import StoreBackend
from mqdelay.backends.leases.ledger import StoreLedger
from mqdelay.backends.ledger import Ledger
from mqdelay.backends.redis.key_records import RedisKeyRecords
from mqdelay.backends.redis.server import Server
from mqdelay.backends.redis.store import RedisStore
from mqdelay.backends.seam import Backend, Settings


def open_backend(address: Address, settings: Settings) -> Backend:
    by_expiry = address.take_choice("wake", ["timer", "expiry"]) == "expiry"
    # Out of the box, Redis keeps only snapshots.
    return StoreBackend(RedisStore(Server(address, settings), by_expiry), address, settings, durable=False)


def open_ledger(address: Address, settings: Settings) -> Ledger:
    return StoreLedger(RedisKeyRecords(Server(address, settings)), settings.timeout)
