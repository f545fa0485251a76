"""Keys for a broker that cannot take a message back: records kept beside it say which one still counts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from mqdelay._contract.backend import Settings
from mqdelay._contract.delivery import Delivery
from mqdelay._contract.keys import Keys, KeyUnverifiable, Postponed
from mqdelay._contract.ledger import HORIZON_MS, MAX_KEYED_DELAY_MS, NEVER, Entry, Ledger, Undescribed
from mqdelay._contract.schedule import Place, Waiting
from mqdelay._model.clock import to_datetime
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import (
    ConfigurationError,
    MqdelayError,
    NotSent,
    OutcomeUnknown,
    PublishError,
    Unavailable,
    Unsupported,
)
from mqdelay._model.limits import DAY_MS
from mqdelay._runtime.turns import Turn, Turns

_PAGE_SIZE = 500
_PUBLISH_AGAIN = "publish it again under the same key, which replaces it"


class LedgerKeys:
    """The `Keys` and the `Schedule` of a broker, from its `publish` and a ledger.

    `agree` is given the ledger's identity before first use, and raises if the broker's other clients
    use another. It also records the choice, so a look-up calls it only if `has_agreement`.
    `publish` is also given the wait that the message had before its record was written.
    `has_topic` asks the broker, and `trouble` says why it is not answering, if that is known.
    """

    note = (
        "Only messages with a key are listed, without bodies or retries. The rest are only counted, in stats"
    )

    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        *,
        publish: Callable[[Envelope, int], Awaitable[None]],
        has_topic: Callable[[str], Awaitable[bool]],
        agree: Callable[[str], Awaitable[None]] | None = None,
        has_agreement: Callable[[], Awaitable[bool]] | None = None,
        trouble: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._ledger = ledger
        self._publish = publish
        self._has_topic = has_topic
        self._trouble = trouble
        self._clock = settings.clock
        self._timeout = settings.timeout
        self._agree = agree
        self._has_agreement = has_agreement
        self._turns: Turns[Entry] = Turns()
        self._identity: str | None = None
        self._turnstile = asyncio.Lock()
        self._in_turnstile = 0

    async def publish(self, envelope: Envelope) -> Waiting | None:
        topic, key = envelope.topic, envelope.key
        assert key is not None
        failure: type[PublishError] = NotSent
        stored = False
        wait_ms = self._clock.wait_until(envelope.due_ms)
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._turns.take((topic, key), alone=not envelope.replace) as turn,
            ):
                identity = await self._agreed_identity()
                if not envelope.replace and (first := await self._first_under(topic, key, turn)):
                    return _to_waiting(topic, first)
                entry = Entry(key, await self._ledger.begin(topic, key), envelope.id, envelope.due_ms)
                failure = OutcomeUnknown
                envelope.key_version = f"{identity}/{entry.version}"
                await self._publish(envelope, wait_ms)
                stored = True
                if not envelope.replace:
                    return await self._offer(topic, entry)
                await self._ledger.commit(topic, entry)
                return None
        except TimeoutError:
            raise failure(envelope.id, self._timed_out("no answer")) from None
        except PublishError:
            raise
        except MqdelayError as error:
            if isinstance(error, ConfigurationError) and not stored:
                raise
            raise failure(envelope.id, str(error)) from error

    async def cancel(self, topic: str, key: str) -> None:
        async with self._deadline("the cancel was not confirmed"), self._turns.take((topic, key)):
            await self._agreed_identity()
            await self._ledger.cancel(topic, key)

    async def get(self, topic: str, key: str) -> Waiting | None:
        async with self._deadline("the key was not looked up"):
            entry = await self._look_up(topic, key)
        return entry and _to_waiting(topic, entry)

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        async with self._deadline("the new time was not confirmed"):
            if not (entry := await self._look_up(topic, key)):
                return None
            if due_ms != entry.due_ms:
                check_postponement(entry.id, entry.due_ms, due_ms, self._ledger.began_ms(entry.version))
                due_ms = await self._ledger.postpone(topic, key, entry.version, due_ms)
                if due_ms == NEVER:
                    raise Unavailable("the message was replaced while it was being postponed: try again")
                # A worker may have made its check by now. So the entry stays due, and a second try says so.
                if self._clock.now_ms() >= entry.due_ms:
                    raise Unavailable(
                        f"message {entry.id!r} fell due while it was being postponed, "
                        "so each group runs it at either the old time or the new one"
                    )
                await self._ledger.move(topic, entry := entry._replace(due_ms=due_ms))
            return _to_waiting(topic, entry)

    async def topics(self) -> Sequence[str]:
        async with self._deadline("the topics were not listed"):
            await self._check_agreement()
            return await self._ledger.topics()

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        async with self._deadline("the key records were not found"):
            await self._check_agreement()
        await self._ledger.catch_up(topic, progress)

    async def waiting(
        self, topic: str, within_ms: int | None, limit: int | None, after: Place
    ) -> list[Waiting]:
        now_ms = self._clock.now_ms()
        after = max(after, (now_ms + 1, ""))
        until_ms = now_ms + (HORIZON_MS if within_ms is None else within_ms)
        found: dict[str, Waiting] = {}  # By key, since one that is postponed meanwhile comes up twice.
        while wanted := _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(found)):
            async with self._deadline("the key records were not listed"):
                if not (page := await self._ledger.entries(topic, after, until_ms, wanted)):
                    break
            found |= {entry.key: _to_waiting(topic, entry) for entry in page}
            after = (page[-1].due_ms, page[-1].key)
        return list(found.values())

    async def knows_topic(self, topic: str, key: str) -> bool:
        return await self._has_topic(topic) or await self._ledger.may_have(topic, key)

    async def is_current(self, delivery: Delivery) -> bool:
        envelope = delivery.envelope
        assert envelope.key is not None
        ours = self._identity = self._identity or await self._ledger.identity()
        theirs, _, version = (envelope.key_version or "").partition("/")
        if theirs != ours:
            raise KeyUnverifiable(
                f"its publisher keeps keys in {theirs or 'no known place'} and this worker in {ours}: "
                "give both the same ?keys= option"
            )
        held_until_ms = await self._ledger.held_until(envelope.topic, envelope.key, version)
        if held_until_ms == NEVER:
            return False
        if held_until_ms > max(0, envelope.origin_ms) and envelope.attempt == 1 and envelope.error is None:
            raise Postponed(held_until_ms)
        return True

    async def _first_under(self, topic: str, key: str, turn: Turn[Entry]) -> Entry | None:
        """One look-up answers a whole burst of publishes under a key."""
        if turn.answer and turn.answer.due_ms > self._clock.now_ms():
            return turn.answer
        burst = self._turns.alone_in_a_row((topic, key))
        try:
            first = await self._waiting_entry(topic, key)
        except Undescribed:  # It may have run long ago, and a second message is the lesser harm.
            return None
        for other in burst:
            other.answer = first
        return first

    async def _offer(self, topic: str, entry: Entry) -> Waiting | None:
        """Racing publishers all store their message first, so that a crash leaves two, never none."""
        now_ms = self._clock.now_ms()
        # One that is due already may be running, and is no rival to one that waits.
        if entry.due_ms <= now_ms or not (first := await self._ledger.offer(topic, entry, now_ms)):
            return None
        await self._ledger.postpone(topic, entry.key, entry.version, NEVER)
        return _to_waiting(topic, first)

    async def _waiting_entry(self, topic: str, key: str) -> Entry | None:
        entry = await self._ledger.entry(topic, key)
        return entry if entry and entry.due_ms > self._clock.now_ms() else None

    async def _look_up(self, topic: str, key: str) -> Entry | None:
        await self._check_agreement()
        try:
            return await self._waiting_entry(topic, key)
        except Undescribed:
            raise Unsupported(
                f"key {key!r} was last published by an earlier release of mqdelay, which recorded no id or "
                f"due time, so its message may or may not be waiting: cancel it, or {_PUBLISH_AGAIN}"
            ) from None

    @asynccontextmanager
    async def _deadline(self, failure: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            raise Unavailable(self._timed_out(failure)) from None

    async def _check_agreement(self) -> None:
        if self._agree and self._has_agreement and await self._has_agreement():
            await self._agreed_identity()

    def _timed_out(self, what: str) -> str:
        cause = self._trouble()
        return f"{what} within {self._timeout:g}s" + (f": {cause}" if cause else "")

    async def _agreed_identity(self) -> str:
        """Calls leave here in the order they came, even while the first one waits: a lock is fair."""
        if self._identity and not (self._agree or self._in_turnstile):
            return self._identity
        self._in_turnstile += 1
        try:
            async with self._turnstile:
                self._identity = self._identity or await self._ledger.identity()
                if self._agree:
                    await self._agree(self._identity)
                    self._agree = None
                return self._identity
        finally:
            self._in_turnstile -= 1


def check_postponement(id: str, old_due_ms: int, due_ms: int, published_ms: int) -> None:
    if due_ms < old_due_ms:
        due_at = to_datetime(old_due_ms).isoformat(timespec="milliseconds")
        raise Unsupported(
            f"message {id!r} is due at {due_at}, "
            f"and a broker cannot bring it forward without its body: {_PUBLISH_AGAIN}"
        )
    if due_ms > published_ms + MAX_KEYED_DELAY_MS:
        raise Unsupported(
            f"a message can be postponed to at most {MAX_KEYED_DELAY_MS // DAY_MS} days after its "
            f"publish, since its key records do not last much longer: {_PUBLISH_AGAIN}"
        )


def _to_waiting(topic: str, entry: Entry) -> Waiting:
    return Waiting(topic, entry.key, entry.id, entry.due_ms)


class CheckOnlyKeys:
    """Refuses new keys, and still checks the messages that were published with one."""

    def __init__(self, keys: Keys, refusal: str) -> None:
        self._keys = keys
        self._refusal = refusal

    async def publish(self, envelope: Envelope) -> Waiting | None:
        raise Unsupported(self._refusal)

    async def get(self, topic: str, key: str) -> Waiting | None:
        raise Unsupported(self._refusal)

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        raise Unsupported(self._refusal)

    async def cancel(self, topic: str, key: str) -> None:
        raise Unsupported(self._refusal)

    async def knows_topic(self, topic: str, key: str) -> bool:
        raise Unsupported(self._refusal)

    async def is_current(self, delivery: Delivery) -> bool:
        return await self._keys.is_current(delivery)
