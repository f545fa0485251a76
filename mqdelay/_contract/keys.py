"""What a backend does with keys."""

from typing import Protocol

from mqdelay._contract.delivery import Delivery
from mqdelay._contract.schedule import Waiting
from mqdelay._model.envelope import Envelope


class Keys(Protocol):
    """Finding, moving, replacing and cancelling by topic and key.

    A key's message *waits* from its publish until it first falls due. A retry does not wait in this sense.
    """

    async def publish(self, envelope: Envelope) -> Waiting | None:
        """Like `Backend.publish`, and withdraws earlier ones. Calls take effect in the order they start.

        Without `envelope.replace` it withdraws nothing. If a message waits under the key, that one is
        returned, and this one is never delivered.
        """

    async def cancel(self, topic: str, key: str) -> None:
        """Withdraw the key's messages from every group, with their pending retries."""

    async def cancel_prefix(self, topic: str, prefix: str) -> None:
        """Like `cancel`, for every key that starts with this text. It spares this client's later calls."""

    async def starting_with(self, topic: str, prefix: str) -> set[str]:
        """The keys that `cancel_prefix` would act on. A broker knows only those whose message waits."""

    async def get(self, topic: str, key: str) -> Waiting | None:
        """The message that waits under the key. Creates nothing."""

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        """Give the waiting message a new first due time, and return it as it now is.

        Raises `Unsupported`, with the way out, for a time that it cannot be moved to.
        """

    async def knows_topic(self, topic: str, key: str) -> bool:
        """False if the topic has no group, and nothing that cancelling `key` could withdraw.

        It creates nothing for the topic, and is True if the server will not say.
        """

    async def is_current(self, delivery: Delivery) -> bool:
        """False if a cancel or a later publish returned before this call began. Takes dead letters too.

        Raises `KeyUnverifiable` if that can never be known, and `Postponed` if this copy has yet to be
        moved to its new time. After `StillReading` or any other error, ask again later.
        """


class KeyUnverifiable(Exception):
    """The key's records are gone, or are kept somewhere else."""


class StillReading(Exception):
    """The answer needs a long read, which goes on. Other messages can be checked meanwhile."""


class Postponed(Exception):
    """The message is current, and has to wait again. Never raised for a retry or a dead letter."""

    def __init__(self, due_ms: int) -> None:
        super().__init__(due_ms)
        self.due_ms = due_ms
