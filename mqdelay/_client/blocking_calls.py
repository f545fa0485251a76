"""A client's methods for code that cannot await."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from mqdelay._client.answers import to_receipt
from mqdelay._client.session import Session
from mqdelay._contract.schedule import Waiting
from mqdelay._model.durations import Duration
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError
from mqdelay._model.limits import HeaderValue, Key
from mqdelay._model.outgoing import Outgoing, as_batch
from mqdelay._model.pending import Pending
from mqdelay._model.receipt import Receipt
from mqdelay._model.topic import Topic
from mqdelay._runtime.loop_thread import submit

T = TypeVar("T")


class BlockingCalls(ABC):
    """`Client`'s methods, run on its loop while the calling thread waits."""

    def publish(
        self,
        topic: Topic[T] | str,
        body: T,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        headers: Mapping[str, HeaderValue] | None = None,
        id: str | None = None,
        expires: Duration | None = None,
        replace: bool = True,
    ) -> Receipt:
        """See `Client.publish`."""
        message = Outgoing(
            topic, body, delay=delay, at=at, key=key, headers=headers, id=id, expires=expires, replace=replace
        )
        envelope: Envelope

        # Unlike `Client.publish`, it seldom needs a task.
        def send(session: Session) -> Awaitable[Waiting | None]:
            nonlocal envelope
            envelope = session.seal(message)
            return session.send(envelope)

        kept = self._call(send)
        return to_receipt(envelope, kept)

    def publish_many(self, messages: Iterable[Outgoing[Any]]) -> list[Receipt]:
        """See `Client.publish_many`."""
        batch = list(as_batch(messages))  # Here, since a generator may block, or read this thread's database.
        return self._call(lambda session: session.publish_many(batch))

    def cancel(self, topic: Topic[Any] | str, *, key: Key | None = None, prefix: str | None = None) -> None:
        """See `Client.cancel`."""
        self._call(lambda session: session.cancel(topic, key, prefix))

    def get(self, topic: Topic[T] | str, *, key: Key) -> Pending[T] | None:
        """See `Client.get`."""
        return self._call(lambda session: session.get(topic, key))

    def reschedule(
        self,
        topic: Topic[Any] | str,
        *,
        key: Key,
        delay: Duration | None = None,
        at: datetime | None = None,
    ) -> Receipt | None:
        """See `Client.reschedule`."""
        return self._call(lambda session: session.reschedule(topic, key, delay, at))

    @abstractmethod
    def _call(self, call: Callable[[Session], Awaitable[T]]) -> T: ...


class OnClientLoop(BlockingCalls):
    """What `client.blocking` returns."""

    def __init__(self, current_session: Callable[[], Session]) -> None:
        self._current_session = current_session

    def _call(self, call: Callable[[Session], Awaitable[T]]) -> T:
        session = self._current_session()
        loop = session.loop
        if loop is None or not loop.is_running():
            raise ConfigurationError("client.blocking works only inside `async with client`")
        if asyncio._get_running_loop() is loop:
            raise ConfigurationError("client.blocking would block its own event loop: await the client here")
        return submit(loop, partial(call, session)).result()


def call_through(client: BlockingCalls, call: Callable[[Session], Awaitable[T]]) -> T:
    """For the layers above: run a call on a blocking client's loop, and wait for it."""
    return client._call(call)
