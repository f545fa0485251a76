"""One running relay: from the outbox's rows to a client."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

from mqdelay._client.session import Session
from mqdelay._model.clock import to_datetime
from mqdelay._model.errors import InvalidArgument, MqdelayError, Refused, Unavailable, Unsupported
from mqdelay._model.limits import WINDOW_BYTES, fit_error
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.supervision import BackgroundLoop, Outage, any_crashed
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.outbox._doctor import find_unserved
from mqdelay.outbox._refused_moves import RefusedMoves
from mqdelay.outbox._rows import Row
from mqdelay.outbox._source import Claim, Failure, Settlement, Source
from mqdelay.outbox._table import Info
from mqdelay.outbox._weeding import weed

_log = logging.getLogger("mqdelay")

_PIPELINE_DEPTH = 512
_MOST_COMPANIONS = 128
_LONGEST_SLEEP_MS = 5000
_LONGEST_WAIT_IN_OUTAGE_MS = 2000
_LONGEST_WAIT_AFTER_REFUSAL_MS = 30_000
# In client timeouts. A send is given up well before another relay may take over its row.
_SEND_WITHIN = 1.25
_LEASE = 1.5
_STOP_WITHIN = 2
_REST_BETWEEN_SCANS = 4
"""In lengths of the last scan."""
_PREPARE_EVERY = 30
"""Seconds. A writer of an earlier release may make a table of its own at any time."""
_HELD_UP = "The relay cannot use {}, so messages wait in the outbox"

_Take = Callable[[int, int], Awaitable[list[Claim]]]
"""Claims up to so many rows, for so many milliseconds."""


class Flow:
    """Claims rows while there is room, sends each on its own, and settles them as they end."""

    def __init__(self, source: Source, session: Session) -> None:
        self._source = source
        self._session = session
        self._source_trouble = Outage(_HELD_UP.format(source.address))
        self._target_trouble = Outage(_HELD_UP.format(session.address))
        self._wrong_namespace = Outage("The relay has found no row, and may have the wrong namespace")
        self._has_claimed = False
        self._refused_moves = RefusedMoves(source, session)
        self._next_tidying = 0.0
        self._prepared_until = 0.0
        self._stopping = False
        self._wake = asyncio.Event()
        self._sending: dict[asyncio.Task[None], int] = {}
        """Each with the size of its body."""
        self._ended: list[Settlement] = []
        self._successors: dict[int, int] = {}
        """As in `Weeded`, for the claims that are not settled yet."""
        self._unblocked: list[int] = []
        """The successors of those that are."""
        self._seconds_to_keep = math.inf
        """How long the last `replace=False` row took to send, with no other of its key ahead of it."""
        self._next_scan = 0.0
        self._scan_ended_at: int | None = None
        """The last row that a scan took, if it had no room for more."""
        self._pump = BackgroundLoop("relay", self._pump_once, done=lambda: self._stopping)
        self._watcher = BackgroundLoop("relay's watch", self._watch)

    @property
    def healthy(self) -> bool:
        troubles = self._source_trouble, self._target_trouble, self._wrong_namespace
        return self._pump.running and not (any(trouble.ongoing for trouble in troubles) or any_crashed())

    async def start(self) -> None:
        try:
            await self._prepare()
        except Unavailable as error:
            self._source_trouble.begin(error)
        self._pump.start()
        self._watcher.start()

    async def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        try:
            async with deadline(self._session.timeout * _STOP_WITHIN, self._source.address):
                await self._pump.wait()
                if self._sending:
                    await asyncio.wait(self._sending)
                await self._settle()
        except MqdelayError as error:
            unsettled = len(self._ended) + len(self._sending)
            _log.warning("%d rows of the outbox may be sent again: %s", unsettled, error)
        finally:
            await self._pump.stop()
            await self._watcher.stop()
            await cancel_and_wait(*self._sending)
            await self._source.aclose()

    async def _watch(self) -> None:
        def wake() -> None:
            self._watcher.recovered()
            self._wake.set()

        try:
            await self._source.watch(wake)
        finally:
            self._wake.set()  # The pump finds out what is wrong, and says so.

    async def _pump_once(self) -> None:
        self._wake.clear()
        try:
            await self._prepare()
            await self._settle()
            await self._tidy()
            wait_ms = await self._claim()
        except MqdelayError as error:
            self._prepared_until = 0.0
            self._source_trouble.begin(error)
            raise
        self._source_trouble.end()
        self._pump.recovered()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(wait_ms, _LONGEST_SLEEP_MS) / 1000):
                await self._wake.wait()

    async def _prepare(self) -> None:
        if (now := asyncio.get_running_loop().time()) >= self._prepared_until:
            await self._source.prepare(_limits_of(self._session))
            if not self._has_claimed and (namespace := await find_unserved(self._source)):
                self._wrong_namespace.begin(f"rows wait for a relay with ?namespace={namespace}")
            else:
                self._wrong_namespace.end()
            self._prepared_until = now + _PREPARE_EVERY

    async def _tidy(self) -> None:
        if (now := asyncio.get_running_loop().time)() >= self._next_tidying:
            await self._refused_moves.drop_those_whose_message_is_gone()
            self._next_tidying = now() + _PREPARE_EVERY

    async def _settle(self) -> None:
        if settlements := list(self._ended):
            await self._source.settle(settlements + self._refused_moves.overtaken_by(settlements))
            del self._ended[: len(settlements)]
            for claim, failure in settlements:
                if (successor := self._successors.pop(claim.ordinal, None)) and not failure:
                    self._unblocked.append(successor)

    async def _claim(self) -> int:
        """Start what can be started, and say how long to sleep."""
        room = _PIPELINE_DEPTH - len(self._sending)
        if not room or sum(self._sending.values()) >= WINDOW_BYTES:
            return _LONGEST_SLEEP_MS
        # The rows of one key go one at a time. A scan for each would pass over all the rest each time.
        if (rest := self._next_scan - asyncio.get_running_loop().time()) > 0:
            if self._unblocked:
                among, self._unblocked = self._unblocked[:room], self._unblocked[room:]
                await self._start_sending(room, partial(self._source.claim, among=among))
                return 0
            if self._scan_ended_at is not None:
                await self._take_more(room, partial(self._source.claim_after, self._scan_ended_at))
                return 0
            if self._successors:
                return math.ceil(rest * 1000)
        return await self._scan(room)

    async def _scan(self, room: int) -> int:
        now = asyncio.get_running_loop().time
        began = now()
        self._unblocked.clear()
        wait_ms = await self._source.wait_ms()
        self._scan_ended_at = None
        claimed = wait_ms == 0 and await self._take_more(room, self._source.claim)
        self._next_scan = now() + min((now() - began) * _REST_BETWEEN_SCANS, _LONGEST_SLEEP_MS / 1000)
        if wait_ms is None:  # Whatever failed here, another relay has sent.
            self._target_trouble.end()
            return _LONGEST_SLEEP_MS
        return wait_ms or (0 if claimed else 10)  # With none, another relay has just taken them.

    async def _take_more(self, room: int, take: _Take) -> bool:
        claims = await self._start_sending(room, take)
        self._scan_ended_at = claims[-1].ordinal if len(claims) == room else None
        return bool(claims)

    async def _start_sending(self, room: int, take: _Take) -> list[Claim]:
        timeout = self._session.timeout
        send_by = asyncio.get_running_loop().time() + timeout * _SEND_WITHIN
        lease_ms = int(timeout * _LEASE * 1000)
        claims = await take(room, lease_ms)
        if claims:
            self._has_claimed = True
            self._wrong_namespace.end()
        # A broker takes a key's messages one at a time, and the last must be well within its timeout.
        companions = min(
            _MOST_COMPANIONS, room // max(1, len(claims)) - 1, timeout / 4 / self._seconds_to_keep
        )
        weeded = await weed(self._source, claims, int(companions), lease_ms)
        self._successors |= weeded.successors
        self._ended += weeded.unsent
        for claim, failure in weeded.unsent:
            if failure and failure.wait_ms is None:
                _report(claim, failure)
        for index, claim in enumerate([*weeded.to_send, *weeded.companions]):
            task = spawn(self._forward(claim, send_by, index < len(weeded.to_send)), "relay's send")
            self._sending[task] = len(claim.row.body or b"")
            task.add_done_callback(self._on_sent)
        return claims

    def _on_sent(self, task: asyncio.Task[None]) -> None:
        del self._sending[task]
        self._wake.set()

    async def _forward(self, claim: Claim, send_by: float, is_first: bool) -> None:
        failure, now = None, asyncio.get_running_loop().time
        began = now()
        try:
            if began >= send_by:
                raise TimeoutError
            async with asyncio.timeout_at(send_by) as limit:
                if claim.row.operation == "cancel-prefix":
                    async with aclosing(self._cancel_prefix(claim, limit)) as extended:
                        async for longer in extended:
                            claim = longer
                else:
                    await self._send(claim)
            self._target_trouble.end()
        except Exception as error:
            failure = self._failure(claim, error)
        if is_first and claim.row.operation == "keep":
            self._seconds_to_keep = math.inf if failure else max(now() - began, 1e-6)
        self._ended.append((claim, failure))

    async def _cancel_prefix(self, claim: Claim, limit: asyncio.Timeout) -> AsyncGenerator[Claim, None]:
        """On a store it takes as long as there are keys. So it extends the claim, and yields each new one."""
        now, step = asyncio.get_running_loop().time, self._session.timeout / 2
        cancel = asyncio.create_task(self._session.cancel(claim.row.topic, None, claim.row.message_key))
        try:
            while not (await asyncio.wait([cancel], timeout=(limit.when() or 0) - step - now()))[0]:
                if not (longer := await self._source.extend(claim, math.ceil(step * 1000))):
                    raise TimeoutError
                yield (claim := longer)
                limit.reschedule((limit.when() or 0) + step)
            cancel.result()
        finally:
            await cancel_and_wait(cancel)

    async def _send(self, claim: Claim) -> None:
        session, row = self._session, claim.row
        if row.operation == "cancel":
            return await session.cancel(row.topic, row.message_key or "")
        if row.operation == "reschedule":
            return await self._reschedule(row)
        envelope = row.envelope()
        try:
            session.check_supported(envelope)
            await session.send(envelope)
        except (Unsupported, Refused) as error:
            # It cannot go yet, but the message that it replaces must not run in the meantime.
            if envelope.key is not None and envelope.replace and claim.error != fit_error(str(error)):
                with suppress(Unsupported):
                    await session.cancel(envelope.topic, envelope.key)
            raise

    async def _reschedule(self, row: Row) -> None:
        assert row.message_key is not None and row.due_ms is not None
        if not await self._session.reschedule(row.topic, row.message_key, None, to_datetime(row.due_ms)):
            text = "No message waits under key %r on %s, so the outbox's reschedule moved nothing"
            _log.warning(text, row.message_key, row.topic, extra=_fields(row))

    def _failure(self, claim: Claim, error: Exception) -> Failure:
        text = fit_error("its claim ran out" if isinstance(error, TimeoutError) else str(error))
        wait_ms = 250 << min(claim.failures, 10)
        if isinstance(error, MqdelayError | TimeoutError) and not isinstance(
            error, Unsupported | Refused | InvalidArgument
        ):
            self._target_trouble.begin(text)
            return Failure(text, min(wait_ms, _LONGEST_WAIT_IN_OUTAGE_MS))
        # A move that the backend cannot make must not hold up a cancel of the message, which still waits.
        is_final = (
            claim.row.operation == "reschedule"
            and isinstance(error, Unsupported | InvalidArgument)
            and not _limits_of(self._session).keys_refusal
        )
        failure = Failure(text, None if is_final else min(wait_ms, _LONGEST_WAIT_AFTER_REFUSAL_MS), True)
        if is_final or text != claim.error:
            _report(claim, failure)
        return failure


def _limits_of(session: Session) -> Info:
    guarantees = session.backend.guarantees
    try:
        _ = session.backend.keys
        keys_refusal = guarantees.keys_refusal
    except Unsupported as error:
        keys_refusal = str(error)
    longest_ms = guarantees.max_delay_ms
    return Info(
        max_delay_ms=longest_ms,
        max_keyed_delay_ms=min(longest_ms, guarantees.max_keyed_delay_ms),
        keys_refusal=keys_refusal,
    )


def _report(claim: Claim, failure: Failure) -> None:
    fate = "has set it aside" if failure.wait_ms is None else "will try it again"
    text = "The outbox keeps %s, in row %d, and %s: %s"
    _log.error(text, claim.row, claim.ordinal, fate, failure.error, extra=_fields(claim.row))


def _fields(row: Row) -> dict[str, object]:
    return {"topic": row.topic, "message_id": row.id, "key": row.message_key}
