"""Look into a backend and repair it: what `mqdelay stats`, `dead`, `unsubscribe` and `doctor` do."""

from mqdelay._contract.admin import BridgeStats, Finding, GroupPause, GroupStats, KeptStats, KeptTally, Stats
from mqdelay.admin._admin import Admin, BlockingAdmin
from mqdelay.admin._letters import DeadLetter, Tally
from mqdelay.admin._waiting import PendingList

__all__ = [
    "Admin",
    "BlockingAdmin",
    "BridgeStats",
    "DeadLetter",
    "Finding",
    "GroupPause",
    "GroupStats",
    "KeptStats",
    "KeptTally",
    "PendingList",
    "Stats",
    "Tally",
]
