"""The records that give keys to a broker. `backends/ledger/` explains them, and has their rules."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from mqdelay._model.limits import DAY_MS

HORIZON_MS = 400 * DAY_MS
"""How long a key's records last."""


MAX_KEYED_DELAY_MS = 366 * DAY_MS
"""Short of the horizon, to leave room for retries and backlogs."""

NEVER = 10**15
"""The time that a withdrawn version is postponed to."""


class Record(NamedTuple):
    kind: Literal["begin", "commit", "offer", "postpone", "move", "cancel", "cancel-prefix"]
    key: str
    """For `cancel-prefix`, the prefix."""
    version: str = ""
    id: str = ""
    due_ms: int = 0
    now_ms: int = 0
    """The writer's time, by which an `offer` is judged."""


class Entry(NamedTuple):
    """What a ledger knows of a key's latest message."""

    key: str
    version: str
    id: str
    due_ms: int


class Undescribed(Exception):
    """The key's latest message came from release 0.1.0, which recorded neither its id nor its due time."""


class Ledger(Protocol):
    """Stores records, and answers from them by the rules.

    A module that can keep one has `open_ledger(address, settings) -> Ledger`. Errors are `MqdelayError`s.
    """

    async def identity(self) -> str:
        """Letters, digits and '-' that name this store, however it is reached."""

    async def write(self, topic: str, record: Record) -> str:
        """Store a record, in the order of calls. Returns its version, which for a `begin` is a new one."""

    async def held_until(self, topic: str, key: str, version: str, *, patient: bool = True) -> int | None:
        """0, or the time that it was postponed to, or `NEVER` if it was withdrawn. None if it has no record.

        Unless it is `patient`, it raises `StillReading` rather than wait for a long read.
        """

    async def entry(self, topic: str, key: str, *, to_act: bool = True) -> Entry | None:
        """None if it was withdrawn, and perhaps if it is past due. Raises `Undescribed`.

        Unless the caller is `to_act` on the answer, nothing is written, so the answer may come from a
        replica that lacks another client's last moments.
        """

    async def entries(self, topic: str, after: tuple[int, str], until_ms: int, limit: int) -> Sequence[Entry]:
        """The next page, by due time and then key, from just past `after`. Empty only at the end."""

    async def topics(self) -> Sequence[str]:
        """See `Schedule.topics`."""

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        """See `Schedule.catch_up`."""

    async def may_have(self, topic: str, key: str) -> bool:
        """False if there is surely no record of the key. Writes nothing."""

    async def close(self) -> None: ...
