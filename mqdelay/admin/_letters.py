"""Finding dead letters, and replaying or dropping them."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from mqdelay._client import Client
from mqdelay._clock import to_datetime
from mqdelay._errors import InvalidArgument, Unavailable
from mqdelay.admin._scope import Scope
from mqdelay.backends.admin import Unreplayable
from mqdelay.backends.seam import Delivery


@dataclass(frozen=True, slots=True)
class DeadLetter:
    id: str
    group: str
    topic: str
    error: str
    attempts: int
    failed_at: datetime | None
    key: str | None
    headers: Mapping[str, Any]
    body: bytes
    replayable: bool
    """False for one whose headers could not be sent again."""


@dataclass(frozen=True, slots=True)
class Tally:
    done: int
    """Replayed or dropped; in a dry run, how many would be."""
    skipped: int = 0
    """Left as they were, since they cannot be replayed."""


class Selection:
    def __init__(
        self, client: Client, scope: Scope, id: str | Iterable[str] | None, limit: int | None
    ) -> None:
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise InvalidArgument(f"a limit is a whole number from 1, not {limit!r}")
        self._client = client
        self._scope = scope
        self._ids = None if id is None else {id} if isinstance(id, str) else set(id)
        self._limit = limit

    async def read(self) -> list[DeadLetter]:
        letters: list[DeadLetter] = []
        await self.go_through("look", letters.append)
        return letters

    async def go_through(
        self,
        action: Literal["look", "replay", "drop"],
        each: Callable[[DeadLetter], object] | None,
        dry_run: bool = False,
    ) -> Tally:
        done = skipped = 0
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        async with aclosing(self._matches()) as matches:
            async for letter, delivery in matches:
                if task.cancelling() > cancellations:  # A driver may swallow one, and Ctrl-C must stop this.
                    await asyncio.sleep(0)  # One that is still pending must land here, not in the clean-up.
                    raise asyncio.CancelledError
                if not delivery.held:
                    raise Unavailable(
                        "the server took the dead letters back midway: none is lost, so try again"
                    )
                if action == "replay" and not letter.replayable:
                    skipped += 1
                    continue
                if action == "replay" and not dry_run:
                    now_ms = self._client._clock.now_ms()
                    await delivery.replace(replace(delivery.envelope, attempt=1, due_ms=now_ms, error=None))
                elif action == "drop" and not dry_run:
                    delivery.ack()
                done += 1
                if each:
                    each(letter)
                if done == self._limit:
                    break
        return Tally(done, skipped)

    async def _matches(self) -> AsyncGenerator[tuple[DeadLetter, Delivery], None]:
        admin = self._client._use().admin
        for inbox in await self._scope.inboxes(admin):
            async with aclosing(admin.dead_letters(inbox)) as deliveries:
                async for delivery in deliveries:
                    if self._ids is None or delivery.envelope.id in self._ids:
                        yield _describe(inbox.group, delivery), delivery


def _describe(group: str, delivery: Delivery) -> DeadLetter:
    envelope = delivery.envelope
    return DeadLetter(
        id=envelope.id,
        group=group,
        topic=envelope.topic,
        error=envelope.error or "",
        attempts=envelope.attempt,
        failed_at=to_datetime(envelope.due_ms) if envelope.due_ms else None,
        key=envelope.key,
        headers=dict(envelope.headers),
        body=envelope.body,
        replayable=not isinstance(delivery, Unreplayable),
    )
