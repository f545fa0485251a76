from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar

from mqdelay._client import capture
from mqdelay._client.answers import to_receipt
from mqdelay._client.blocking_calls import BlockingCalls, OnClientLoop
from mqdelay._client.session import Session
from mqdelay._contract.address import PasswordSource
from mqdelay._contract.urls import Url
from mqdelay._model.clock import system_time_ns
from mqdelay._model.durations import Duration
from mqdelay._model.hooks import Hook
from mqdelay._model.limits import HeaderValue, Key
from mqdelay._model.outgoing import Outgoing
from mqdelay._model.pending import Pending
from mqdelay._model.receipt import Receipt
from mqdelay._model.topic import Topic

T = TypeVar("T")


class Client:
    """Publishes, looks up, reschedules and cancels, on one event loop.

    `async with` connects at once and closes on exit; otherwise the first call connects. `timeout` is
    every call's deadline. `clock` returns nanoseconds since the epoch.

    `password` is for one that rotates: a plain or async function that is asked at each new connection.
    Leave the password out of the URL then. A plain function runs on a thread, so it may block.
    """

    def __init__(
        self,
        url: Url | None = None,
        *,
        password: PasswordSource | None = None,
        timeout: Duration = "10s",
        hooks: Iterable[Hook] = (),
        clock: Callable[[], int] = system_time_ns,
    ) -> None:
        self._own_session = Session.open(capture.url_or_stand_in(url), password, timeout, hooks, clock)

    @property
    def _session(self) -> Session:
        return capture.active.stand_in(self._own_session) if capture.active else self._own_session

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._session.address}>"

    async def __aenter__(self) -> Self:
        self._session.use()
        try:
            await self._session.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    if not TYPE_CHECKING:

        def __enter__(self):
            raise TypeError("a Client needs `async with`; in plain code, use BlockingClient")

        def __exit__(self, *exc_info): ...

    async def close(self) -> None:
        """Disconnect for good. Publishes that are still in progress fail."""
        await self._session.close()

    @property
    def blocking(self) -> BlockingCalls:
        """This client's methods, for plain handlers and other threads."""
        return OnClientLoop(lambda: self._session)

    async def publish(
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
        """Deliver `body` after `delay`, or `at` a time. Returns once the server has stored it.

        `delay` is text such as "30m", or a timedelta. `at` needs a time zone. With neither, or with a time
        that has passed, the message is due now. `headers` reach the handler as they are. `id` is for
        sending again after `OutcomeUnknown`: it lets a handler spot the duplicate, but removes none.

        A `key` replaces the topic's earlier message with that key, and lets you `get`, `reschedule` and
        `cancel` this one. With `replace=False`, a message that still waits under the key stays, this one
        is discarded, and you get the receipt of the one that stayed. A message that is already due,
        running or retrying does not count as waiting, and is left alone.

        With `expires`, no attempt starts later than that long after the due time. The message is then
        dropped, not dead-lettered. It counts from `at` even if that has passed, and retries do not extend it.
        """
        message = Outgoing(
            topic, body, delay=delay, at=at, key=key, headers=headers, id=id, expires=expires, replace=replace
        )
        envelope = self._session.seal(message)
        return to_receipt(envelope, await self._session.send(envelope))

    async def publish_many(self, messages: Iterable[Outgoing[Any]]) -> list[Receipt]:
        """Publish without waiting for each confirmation in turn. One bad argument sends nothing.

        The deadline is per message. Once one has missed it, those not yet started are not sent.
        """
        return await self._session.publish_many(messages)

    async def cancel(
        self, topic: Topic[Any] | str, *, key: Key | None = None, prefix: str | None = None
    ) -> None:
        """Withdraw the message with this key from every group. An unknown key is not an error.

        With `prefix` instead, withdraw every earlier message whose key starts with that text, which is never
        a pattern. Redis and SQL do so in batches, and the timeout applies to each. After an error, some of
        the messages may remain: call it again.
        """
        await self._session.cancel(topic, key, prefix)

    async def get(self, topic: Topic[T] | str, *, key: Key) -> Pending[T] | None:
        """The message that waits under `key`. None once it is due, and if it is cancelled or unknown.

        None does not mean that it was handled: it may be in a backlog, running or retrying.

        On a broker the answer comes from the key records, so it has no body. On RabbitMQ without `?keys=`,
        a client's first look at a topic reads every key that waits, so keep the client. If that outlasts the
        timeout you get `Unavailable`, and the reading goes on for the next call.
        """
        return await self._session.get(topic, key)

    async def reschedule(
        self,
        topic: Topic[Any] | str,
        *,
        key: Key,
        delay: Duration | None = None,
        at: datetime | None = None,
    ) -> Receipt | None:
        """Move the message that waits under `key`, for every group. Returns None if nothing waits.

        Give `at`, or a `delay` that counts from now. The message keeps its id, body and headers. Its
        `first_due_at` becomes the new time, and `expires=` counts from there.

        RabbitMQ and RocketMQ can only postpone, to at most 366 days after the publish. An earlier time
        raises `Unsupported`: publish under the key again instead. If two postponements race there, the
        later time holds. After `Unavailable` the message may or may not have moved, so call again.
        """
        return await self._session.reschedule(topic, key, delay, at)


def session_of(client: Client) -> Session:
    """For the layers above, which need more than a client's public methods."""
    return client._session
