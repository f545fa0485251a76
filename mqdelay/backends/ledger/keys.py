"""A client's calls on keys, as records in a ledger."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from mqdelay._contract.backend import Settings
from mqdelay._contract.delivery import Delivery
from mqdelay._contract.keys import Keys, KeyUnverifiable, Postponed
from mqdelay._contract.ledger import HORIZON_MS, MAX_KEYED_DELAY_MS, NEVER, Entry, Ledger, Record, Undescribed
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
from mqdelay._model.periodic import tick_id
from mqdelay._runtime.deadlines import Timeouts
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay._runtime.turns import Turn, Turns
from mqdelay.backends.ledger.rules import began_ms

_PAGE_SIZE = 500
_SECONDS_TO_FINISH = 2.0
_PUBLISH_AGAIN = "publish it again under the same key, which replaces it"


class LedgerKeys:
    """The `Keys` and the `Schedule` of a broker, from its `publish` and a ledger.

    `agree` is given the ledger's identity before first use, and raises if the broker's other clients
    use another. It also records the choice, so a look-up calls it only if `has_agreement`.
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
        publish: Callable[[Envelope], Awaitable[None]],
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
        self._timeouts = Timeouts(self._timeout)
        self._in_turnstile = 0
        self._finishing: set[asyncio.Task[None]] = set()

    async def publish(self, envelope: Envelope) -> Waiting | None:
        topic, key = envelope.topic, envelope.key
        assert key is not None
        failure: type[PublishError] = NotSent
        stored = False
        try:
            with self._timeouts.start():
                async with self._turns.take((topic, key), alone=not envelope.replace) as turn:
                    identity = await self._agreed_identity()
                    if not envelope.replace and (first := await self._first_under(topic, key, turn)):
                        return _to_waiting(topic, first)
                    version = await self._ledger.write(topic, Record("begin", key))
                    entry, failure = Entry(key, version, envelope.id, envelope.due_ms), OutcomeUnknown
                    envelope.key_version = f"{identity}/{version}"
                    sending = asyncio.ensure_future(self._publish(envelope))
                    try:
                        await _end_of(sending)
                        sending.result()
                        stored = True
                        return await self._conclude(envelope, entry)
                    except asyncio.CancelledError:
                        # It may be stored, and without its last record the one before it would run too.
                        task = spawn(self._finish(sending, envelope, entry), "keyed publish")
                        self._finishing.add(task)
                        task.add_done_callback(self._finishing.discard)
                        raise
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
            await self._ledger.write(topic, Record("cancel", key))

    async def cancel_prefix(self, topic: str, prefix: str) -> None:
        turn = self._turns.take_all(lambda name: name[0] == topic and name[1].startswith(prefix))
        async with self._deadline("the cancel was not confirmed"), turn:
            await self._agreed_identity()
            await self._ledger.write(topic, Record("cancel-prefix", prefix))

    async def starting_with(self, topic: str, prefix: str) -> set[str]:
        waiting = await self.waiting(topic, None, None, (0, ""))
        return {each.key for each in waiting if each.key and each.key.startswith(prefix)}

    async def get(self, topic: str, key: str) -> Waiting | None:
        async with self._deadline("the key was not looked up"):
            entry = await self._look_up(topic, key, to_act=False)
        return entry and _to_waiting(topic, entry)

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        async with self._deadline("the new time was not confirmed"):
            if not (entry := await self._look_up(topic, key, to_act=True)):
                return None
            if due_ms != entry.due_ms:
                check_postponement(entry.id, entry.due_ms, due_ms, began_ms(entry.version))
                await self._ledger.write(topic, Record("postpone", *entry._replace(due_ms=due_ms)))
                due_ms = await self._ledger.held_until(topic, key, entry.version) or NEVER
                if due_ms == NEVER:
                    raise Unavailable("the message was replaced while it was being postponed: try again")
                # A worker may have made its check by now. So the entry stays due, and a second try says so.
                if self._clock.now_ms() >= entry.due_ms:
                    raise Unavailable(
                        f"message {entry.id!r} fell due while it was being postponed, "
                        "so each group runs it at either the old time or the new one"
                    )
                entry = entry._replace(due_ms=due_ms)
                await self._ledger.write(topic, Record("move", *entry))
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
        # Nothing waits behind a dead letter, and a worker can put any other message off.
        topic, key, patient = envelope.topic, envelope.key, envelope.error is not None
        held_until_ms = await self._ledger.held_until(topic, key, version, patient=patient)
        if held_until_ms is None:
            if envelope.id == tick_id(topic, key):
                return await self._adopt_tick(topic, key, version)
            raise KeyUnverifiable(
                f"the key store no longer has its record; they last {HORIZON_MS // DAY_MS} days"
            )
        if held_until_ms == NEVER:
            return False
        if held_until_ms > max(0, envelope.origin_ms) and envelope.attempt == 1 and envelope.error is None:
            raise Postponed(held_until_ms)
        return True

    async def close(self) -> None:
        """Call it while the broker can still take messages."""
        if self._finishing:
            await asyncio.wait(self._finishing, timeout=min(self._timeout, _SECONDS_TO_FINISH))
        await cancel_and_wait(*self._finishing)
        await self._ledger.close()

    async def _conclude(self, envelope: Envelope, entry: Entry) -> Waiting | None:
        """Write the record that follows a stored message. Safe to repeat."""
        if not envelope.replace:
            return await self._offer(envelope.topic, entry)
        await self._ledger.write(envelope.topic, Record("commit", *entry))
        return None

    async def _finish(self, sending: Awaitable[None], envelope: Envelope, entry: Entry) -> None:
        with suppress(MqdelayError):  # The caller has gone, knowing that the outcome is unknown.
            await sending
            await self._conclude(envelope, entry)

    async def _adopt_tick(self, topic: str, key: str, version: str) -> bool:
        """A tick's records are kept briefly. Of its timers that outlast them, the first to ask counts."""
        own = await self._ledger.write(topic, Record("begin", key))
        await self._ledger.write(topic, Record("offer", key, own, id=version, due_ms=1))
        first = await self._ledger.entry(topic, key)
        return first is not None and first.id == version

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
        if entry.due_ms <= now_ms:
            return None
        await self._ledger.write(topic, Record("offer", *entry, now_ms))
        first = None
        with suppress(Undescribed):
            first = await self._ledger.entry(topic, entry.key)
        if not first or first.version == entry.version or first.due_ms <= now_ms:
            return None
        # Said outright, since a reader that starts later in the records would not know of the winner.
        await self._ledger.write(topic, Record("postpone", *entry._replace(due_ms=NEVER)))
        return _to_waiting(topic, first)

    async def _waiting_entry(self, topic: str, key: str, *, to_act: bool = True) -> Entry | None:
        entry = await self._ledger.entry(topic, key, to_act=to_act)
        return entry if entry and entry.due_ms > self._clock.now_ms() else None

    async def _look_up(self, topic: str, key: str, *, to_act: bool) -> Entry | None:
        async with self._turns.take((topic, key)):  # It comes after an earlier cancel by prefix.
            await self._check_agreement()
        try:
            return await self._waiting_entry(topic, key, to_act=to_act)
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


def _end_of(future: asyncio.Future[None]) -> asyncio.Future[None]:
    """Cancelling this leaves the future alone. It costs half as much as `asyncio.shield`."""
    end: asyncio.Future[None] = future.get_loop().create_future()
    future.add_done_callback(lambda _: None if end.done() else end.set_result(None))
    return end


def _to_waiting(topic: str, entry: Entry) -> Waiting:
    return Waiting(topic, entry.key, entry.id, entry.due_ms)


class CheckOnlyKeys:
    """Refuses new keys, and still checks the messages that were published with one."""

    def __init__(self, keys: Keys, refusal: str) -> None:
        self.is_current = keys.is_current
        self._refusal = refusal

    async def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported(self._refusal)

    publish = get = reschedule = cancel = cancel_prefix = starting_with = knows_topic = _refuse
