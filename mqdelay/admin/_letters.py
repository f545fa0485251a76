"""Finding dead letters, and replaying or dropping them."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, Literal, cast

from mqdelay._client.session import Session
from mqdelay._contract.admin import LettersHidden, SkipsEmpty, Unreplayable
from mqdelay._contract.delivery import Delivery
from mqdelay._contract.keys import KeyUnverifiable
from mqdelay._model.clock import to_datetime
from mqdelay._model.errors import InvalidArgument, MqdelayError, Unavailable, Unsupported
from mqdelay._model.limits import Key, check_prefix, to_key
from mqdelay._model.periodic import tick_id
from mqdelay._runtime.tasks import cancel_and_wait
from mqdelay.admin._error_kinds import error_kind
from mqdelay.admin._scope import Scope

_log = logging.getLogger("mqdelay")

Action = Literal["list", "replay", "drop"]

_BATCH_SIZE, _BATCH_BYTES = 500, 1024 * 1024
_GRACE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A message that one group gave up on. Another group may have handled its own copy.

    This is a snapshot. To act on it, pass its `id` to `Admin.replay` or `Admin.drop`.
    """

    id: str
    """Not unique: a message that was published twice under one id can die twice."""
    group: str
    topic: str
    error: str
    """Why the last attempt failed, as in "TimeoutError: no answer"."""
    attempts: int
    """The number of the last attempt, from 1."""
    failed_at: datetime | None
    """In UTC. None if the server did not record it."""
    key: str | None
    headers: Mapping[str, Any]
    body: bytes
    """As it was stored. `Topic.decode` gives the payload."""
    replayable: bool
    """False for one whose headers could not be sent again."""
    properties: Mapping[str, str] = field(default_factory=dict)
    """The AMQP properties that another publisher set, such as `correlation_id`. A replay keeps them."""
    withdrawn: bool = False
    """True if its key is known to have been cancelled or published again. A replay leaves such a letter."""

    @property
    def error_kind(self) -> str:
        """The error with "…" for its ids, numbers and quoted values, so that like errors are equal."""
        return error_kind(self.error, self.key, self.id)


@dataclass(frozen=True, slots=True)
class Tally:
    """What `Admin.replay` or `Admin.drop` did, in numbers of dead letters."""

    done: int
    """Replayed or dropped; in a dry run, how many would be."""
    skipped: int = 0
    """Left as they were, since they cannot be replayed."""
    withdrawn: int = 0
    """Left as they were, since their key has been cancelled or published again."""


class Selection:
    """The dead letters that one call is about."""

    def __init__(
        self,
        session: Session,
        scope: Scope,
        id: str | Iterable[str] | None,
        key: Key | Iterable[Key] | None,
        limit: int | None,
        where: Callable[[DeadLetter], bool] | None = None,
        prefix: str | None = None,
    ) -> None:
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise InvalidArgument(f"a limit is a whole number from 1, not {limit!r}")
        self._session = session
        self._scope = scope
        self._ids = None if id is None else {id} if isinstance(id, str) else set(id)
        self._keys = None if key is None else _read_keys(key)
        self._prefix = None if prefix is None else check_prefix(prefix)
        self._limit = limit
        self._where = where
        self._keys_answer = True

    async def read(self) -> list[DeadLetter]:
        letters: list[DeadLetter] = []
        await self.process("list", letters.append)
        return letters

    async def process(
        self,
        action: Action,
        each: Callable[[DeadLetter], object] | None,
        dry_run: bool = False,
    ) -> Tally:
        done = skipped = withdrawn = 0
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()

        async def stop_if_cancelled() -> None:
            if task.cancelling() > cancellations:  # A driver may swallow one, and Ctrl-C must stop this.
                await asyncio.sleep(0)  # One that is still pending must land here, not in the clean-up.
                raise asyncio.CancelledError

        def report(group: str, stale: set[int], delivery: Delivery) -> None:
            nonlocal done
            done += 1
            if each:
                each(_describe(group, delivery, id(delivery) in stale))

        async with aclosing(self._matches()) as matches:
            async for group, batch in matches:
                await stop_if_cancelled()
                chosen: list[Delivery] = []
                to_check = [] if action == "drop" and not self._where else batch
                stale = await self._find_withdrawn(to_check, must_know=action == "replay")
                for delivery in batch:
                    if done + len(chosen) == self._limit:
                        break
                    if self._where and not self._where(_describe(group, delivery, id(delivery) in stale)):
                        continue
                    if action == "replay" and isinstance(delivery, Unreplayable):
                        skipped += 1
                    elif action == "replay" and id(delivery) in stale:
                        withdrawn += 1
                    else:
                        chosen.append(_still_held(delivery))
                if action == "replay" and not dry_run:
                    await self._replay_together(chosen, partial(report, group, stale))
                else:
                    for delivery in chosen:
                        await stop_if_cancelled()
                        if action == "drop" and not dry_run:
                            delivery.ack()
                        report(group, stale, delivery)
                await stop_if_cancelled()
                if done == self._limit:
                    break
        return Tally(done, skipped, withdrawn)

    async def _replay_together(self, batch: list[Delivery], report: Callable[[Delivery], None]) -> None:
        """Each letter is deleted once its own copy is confirmed, whatever becomes of the others."""
        if not batch:
            return
        replays = [asyncio.create_task(self._replay(delivery)) for delivery in batch]
        try:
            await asyncio.wait(replays)
        except asyncio.CancelledError:
            try:  # The copies are on their way, and a letter that stayed too would run twice.
                await asyncio.wait(replays, timeout=_GRACE_SECONDS)
            finally:
                await cancel_and_wait(*replays)
            raise
        finally:
            failed = {one for one in replays if not one.done() or one.cancelled() or one.exception()}
            for delivery, replay in zip(batch, replays, strict=True):
                if replay not in failed:
                    report(delivery)
        for replay in replays:
            replay.result()

    async def _replay(self, delivery: Delivery) -> None:
        letter, now_ms = delivery.envelope, self._session.clock.now_ms()
        # It keeps its first due time, if that is known.
        due_now = letter.moved_to(now_ms) if letter.origin_ms else replace(letter, due_ms=now_ms)
        due_now.attempt, due_now.error = 1, None
        await _still_held(delivery).replace(due_now)

    async def _find_withdrawn(self, batch: list[Delivery], *, must_know: bool) -> set[int]:
        """The `id()` of each whose key has been cancelled or replaced.

        Only a replay must know. Letters can be listed and dropped while their key store is down.
        """
        keyed = [one for one in batch if one.envelope.key is not None and self._keys_answer]
        answers = await asyncio.gather(*map(self._is_withdrawn, keyed), return_exceptions=True)
        for error in (answer for answer in answers if isinstance(answer, BaseException)):
            if must_know or not isinstance(error, MqdelayError):
                raise error
            if self._keys_answer:
                _log.warning("Cannot tell which dead letters' keys were cancelled or replaced: %s", error)
            self._keys_answer = False
        return {id(one) for one, answer in zip(keyed, answers, strict=True) if answer is True}

    async def _is_withdrawn(self, delivery: Delivery) -> bool:
        letter = delivery.envelope
        if letter.id == tick_id(letter.topic, letter.key or ""):  # Checking a tick can write key records.
            return False
        try:
            return not await self._session.use().keys.is_current(delivery)
        except (KeyUnverifiable, Unsupported):  # Its worker may know, and checks again in any case.
            return False

    def _is_named(self, delivery: Delivery) -> bool:
        letter = delivery.envelope
        return (
            (self._ids is None or letter.id in self._ids)
            and (self._keys is None or letter.key in self._keys)
            and (self._prefix is None or (letter.key or "").startswith(self._prefix))
        )

    async def _matches(self) -> AsyncGenerator[tuple[str, list[Delivery]], None]:
        admin, found = self._session.use().admin, False
        hidden: list[LettersHidden] = []
        inboxes = await self._scope.inboxes(admin)
        empty = await admin.without_letters(inboxes) if isinstance(admin, SkipsEmpty) and inboxes[1:] else ()
        for inbox in (one for one in inboxes if one not in empty):
            try:
                async with aclosing(admin.dead_letters(inbox)) as pages:
                    async for page in pages:
                        for batch in _in_batches(one for one in page if self._is_named(one)):
                            found = True
                            yield inbox.group, batch
            except LettersHidden as reason:
                hidden.append(reason)
        if hidden and not found:  # "None" would be a guess.
            raise Unavailable(f"no dead letter is in sight, but there may be some. {hidden[0]}")
        if hidden:
            _log.warning("There may be more dead letters than these. %s", hidden[0])


def _in_batches(deliveries: Iterable[Delivery]) -> Iterator[list[Delivery]]:
    """Each is small enough to be stored well within the client's timeout."""
    batch: list[Delivery] = []
    size = 0
    for delivery in deliveries:
        batch.append(delivery)
        size += len(delivery.envelope.body)
        if len(batch) == _BATCH_SIZE or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _still_held(delivery: Delivery) -> Delivery:
    if not delivery.held:
        raise Unavailable("the server took the dead letters back midway: none is lost, so try again")
    return delivery


def _read_keys(key: Key | Iterable[Key]) -> set[str]:
    if isinstance(key, Iterable) and not isinstance(key, str | bytes | bytearray):
        return set(map(to_key, key))
    return {to_key(cast(Key, key))}


def _describe(group: str, delivery: Delivery, withdrawn: bool) -> DeadLetter:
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
        properties=dict(envelope.properties or {}),
        withdrawn=withdrawn,
    )
