"""What a client is made of. Workers, relays and the operator's tools are handed this, not the client."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from datetime import datetime
from typing import Any, Self, TypeVar

from mqdelay._client.answers import to_pending, to_receipt
from mqdelay._contract.address import Address, PasswordSource
from mqdelay._contract.backend import Backend
from mqdelay._contract.schedule import Waiting
from mqdelay._contract.urls import Url, url_text
from mqdelay._model.clock import Clock, system_time_ns, to_datetime
from mqdelay._model.durations import Duration, to_timeout
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import (
    ConfigurationError,
    InvalidArgument,
    NotSent,
    PublishError,
    PublishManyError,
    Refused,
    Unsupported,
)
from mqdelay._model.hooks import Hook
from mqdelay._model.limits import DAY_MS, WINDOW_BYTES, Key, key_or_prefix, to_key
from mqdelay._model.outgoing import Outgoing, due_time, publishing, seal, seal_all
from mqdelay._model.pending import Pending
from mqdelay._model.periodic import JOB_PREFIX, tick_id
from mqdelay._model.receipt import Receipt
from mqdelay._model.topic import Topic, as_topic
from mqdelay._runtime.timers import Timers
from mqdelay.backends.registry import open_backend

T = TypeVar("T")

_PIPELINE_DEPTH = 512


class Session:
    """One backend, on one event loop, with the clock, the deadline and the hooks of its calls."""

    def __init__(
        self, address: Address, backend: Backend, timeout: float, clock: Clock, hooks: Iterable[Hook]
    ) -> None:
        self.address = address
        self.backend = backend
        """For what needs no I/O. Everything else goes through `use`."""
        self.timeout = timeout
        """Seconds."""
        self.clock = clock
        self.hooks = tuple(hooks)
        self.loop: asyncio.AbstractEventLoop | None = None
        self.new_executor: Callable[[int, str], Executor] = ThreadPoolExecutor
        """Given a number of threads and their name, makes the place where a plain handler runs."""
        self.virtual_timers: Timers | None = None
        """What limits and pauses wait on in a test, in place of the event loop."""
        self._closed = False

    @classmethod
    def open(
        cls,
        url: Url | None,
        password: PasswordSource | None = None,
        timeout: Duration = "10s",
        hooks: Iterable[Hook] = (),
        clock: Callable[[], int] = system_time_ns,
    ) -> Self:
        """Takes a client's arguments, and checks them. Does no I/O."""
        address, seconds, own_clock = (
            Address(url_or_default(url), password),
            to_timeout(timeout),
            Clock(clock),
        )
        return cls(address, open_backend(address, seconds, own_clock), seconds, own_clock, hooks)

    def use(self) -> Backend:
        """The backend, which from the first call on belongs to the running loop."""
        loop = asyncio.get_running_loop()
        if self._closed:
            raise ConfigurationError("this client is closed: make a new one")
        if self.loop is None:
            self.loop = loop
        elif self.loop is not loop:
            raise ConfigurationError(
                "this client belongs to another event loop: make one for each loop, or use BlockingClient"
            )
        return self.backend

    async def connect(self) -> None:
        await self.use().declare([])

    async def close(self) -> None:
        if not self._closed:
            backend = self.use()
            self._closed = True
            await asyncio.shield(backend.close())  # A second call would do nothing, so this one must finish.

    async def publish_many(self, messages: Iterable[Outgoing[Any]]) -> list[Receipt]:
        def seal_one(message: Outgoing[Any]) -> Envelope:
            envelope = self.seal(message)
            if message.at:  # Its turn may come much later, and must not move it.
                envelope.delay_ms = 0
            return envelope

        outcomes = await self._send_all(seal_all(messages, seal_one))
        receipts = [outcome for outcome in outcomes if isinstance(outcome, Receipt)]
        if len(receipts) < len(outcomes):
            raise PublishManyError(outcomes)
        return receipts

    async def cancel(self, topic: Topic[Any] | str, key: Key | None, prefix: str | None = None) -> None:
        name, (text, is_prefix) = as_topic(topic).name, key_or_prefix(key, prefix)
        keys = self.use().keys
        await (keys.cancel_prefix if is_prefix else keys.cancel)(name, text)

    async def get(self, topic: Topic[T] | str, key: Key) -> Pending[T] | None:
        topic, key = as_topic(topic), to_key(key)
        waiting = await self.use().keys.get(topic.name, key)
        return waiting and to_pending(waiting, topic)

    async def reschedule(
        self, topic: Topic[Any] | str, key: Key, delay: Duration | None, at: datetime | None
    ) -> Receipt | None:
        if delay is None and at is None:
            raise InvalidArgument("give the new time as delay= or at=; delay='0s' means now")
        name, key, due_ms = as_topic(topic).name, to_key(key), due_time(delay, at, self.clock)
        # Workers publish a tick again at its own time, which would undo the move.
        if (
            name.startswith(JOB_PREFIX)
            and (tick := await self.use().keys.get(name, key))
            and tick.id == tick_id(name, key)
        ):
            raise Unsupported(
                f"{tick.id!r} is a tick of a periodic job, and keeps to its schedule: "
                f"to run the job at another time too, publish to {name!r}"
            )
        moved = await self.use().keys.reschedule(name, key, due_ms)
        return moved and Receipt(moved.id, to_datetime(moved.due_ms))

    def seal(self, message: Outgoing[Any]) -> Envelope:
        """Check a message's arguments, also against what this backend can do. Does no I/O."""
        envelope = seal(message, self.clock)
        self.check_supported(envelope)
        return envelope

    def check_supported(self, envelope: Envelope) -> None:
        guarantees = self.backend.guarantees
        kind, longest_ms = "a delay", guarantees.max_delay_ms
        if envelope.key is not None:
            _ = self.backend.keys  # Raises where there are none, before any of a batch is sent.
            if guarantees.keys_refusal:
                raise Unsupported(guarantees.keys_refusal)
            kind, longest_ms = "a delay with a key", min(longest_ms, guarantees.max_keyed_delay_ms)
        if self.clock.wait_until(envelope.due_ms) > longest_ms:
            raise Unsupported(f"with this URL, {kind} can be at most {longest_ms / DAY_MS:.4g} days")

    def send(self, envelope: Envelope) -> Awaitable[Waiting | None]:
        """Answers with the message that stays instead, if `replace=False` found one. See `to_receipt`."""
        return self._store_observed(envelope) if self.hooks else self._store(envelope)

    def _store(self, envelope: Envelope) -> Awaitable[Waiting | None]:
        backend = self.use()
        return backend.publish(envelope) if envelope.key is None else backend.keys.publish(envelope)

    async def _store_observed(self, envelope: Envelope) -> Waiting | None:
        with publishing(envelope, self.hooks):
            return await self._store(envelope)

    def _start_delay_and_send(self, envelope: Envelope) -> Awaitable[Waiting | None]:
        """A delay counts from its message's turn in a batch, as in a loop. So a round one stays round."""
        if envelope.delay_ms:
            envelope.due_ms = self.clock.due_after(envelope.delay_ms)
        return self.send(envelope)

    def _send_in_turn(self, envelope: Envelope) -> asyncio.Future[Waiting | None]:
        async def send() -> Waiting | None:
            return await self._start_delay_and_send(envelope)

        # These are sent by a task, whose turn comes only after those of the tasks before it.
        if self.hooks or envelope.key is not None:
            return asyncio.ensure_future(send())
        return asyncio.ensure_future(self._start_delay_and_send(envelope))

    async def _send_all(self, envelopes: list[Envelope]) -> list[Receipt | PublishError]:
        self.use()
        outcomes: list[Receipt | PublishError] = []
        in_flight: deque[asyncio.Future[Waiting | None]] = deque()
        in_flight_bytes = 0
        outage: str | None = None
        try:
            for index, envelope in enumerate(envelopes):
                for upcoming in range(index + len(in_flight), min(index + _PIPELINE_DEPTH, len(envelopes))):
                    if outage or self._closed or in_flight_bytes >= WINDOW_BYTES:
                        break
                    in_flight_bytes += len(envelopes[upcoming].body)
                    in_flight.append(self._send_in_turn(envelopes[upcoming]))
                if not in_flight:
                    outcomes.append(NotSent(envelope.id, outage or "the client was closed"))
                    continue
                in_flight_bytes -= len(envelope.body)
                try:
                    outcomes.append(to_receipt(envelope, await in_flight.popleft()))
                except ConfigurationError as error:  # Raised, it would hide what became of the others.
                    outcomes.append(NotSent(envelope.id, outage := str(error)))
                except InvalidArgument as error:  # From a hook, which ran after others had left.
                    outcomes.append(NotSent(envelope.id, str(error)))
                except PublishError as error:
                    outcomes.append(error)
                    if not isinstance(error, Refused):
                        outage = f"an earlier message failed: {error.reason}"
        finally:
            for future in in_flight:
                future.cancel()
        return outcomes


def url_or_default(url: Url | None) -> str:
    url = os.environ.get("MQDELAY_URL") if url is None else url_text(url)
    if not url:
        raise ConfigurationError("no URL: pass one, such as amqp://localhost, or set MQDELAY_URL")
    return url
