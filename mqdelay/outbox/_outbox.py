from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import copy_context
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from mqdelay._client import capture
from mqdelay._client.capture import Cancel, Change, OutboxWrite, Reschedule
from mqdelay._model.clock import Clock, system_time_ns
from mqdelay._model.durations import Duration
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import HeaderValue, Key, check_namespace, key_or_prefix, to_key
from mqdelay._model.outgoing import Outgoing, due_time, publishing, receipt_for, seal, seal_all
from mqdelay._model.receipt import Receipt
from mqdelay._model.topic import Topic, as_topic
from mqdelay._runtime.coroutines import run_inline
from mqdelay.hooks import Hook
from mqdelay.outbox._capture import watch_for_commit
from mqdelay.outbox._drivers import DatabaseDriver, SQLAlchemy, driver_for
from mqdelay.outbox._rows import Row
from mqdelay.outbox._writing import check_supported, create, insert, prepare

T = TypeVar("T")


class _BaseOutbox:
    _is_async: bool

    def __init__(
        self,
        connection: object,
        *,
        beside: object = None,
        namespace: str = "mqdelay",
        hooks: Iterable[Hook] = (),
        clock: Callable[[], int] = system_time_ns,
    ) -> None:
        self._connection = connection
        self._beside = beside
        self._namespace = check_namespace(namespace)
        self._hooks = tuple(hooks)
        self._own_clock = Clock(clock)
        self._driver()  # Refuses a wrong connection here, not at the first write.

    @property
    def _clock(self) -> Clock:
        return capture.active.clock if capture.active else self._own_clock

    def _driver(self) -> DatabaseDriver:
        return driver_for(self._connection, is_async=self._is_async, beside=self._beside)

    def _seal(self, message: Outgoing[Any]) -> Envelope:
        return seal(message, self._clock)

    def _move(
        self, topic: Topic[Any] | str, key: Key, delay: Duration | None, at: datetime | None
    ) -> Reschedule:
        if delay is None and at is None:
            raise InvalidArgument("give the new time as delay= or at=; delay='0s' means now")
        return Reschedule(as_topic(topic).name, to_key(key), due_time(delay, at, self._clock))

    async def _create_with(self, driver: DatabaseDriver) -> None:
        await create(driver, self._namespace)

    async def _write_with(self, changes: Sequence[Change], driver: DatabaseDriver) -> list[Receipt]:
        table, info = await prepare(driver, self._namespace)
        for change in changes:
            if capture.active:
                capture.active.check(change)
            else:
                check_supported(change, info, self._clock)
        envelopes = [change for change in changes if isinstance(change, Envelope)]
        # Every hook runs before the first insert, so that a bad header from one writes nothing.
        with ExitStack() as observed:
            for envelope in envelopes if self._hooks else ():
                _enter_apart(observed, publishing(envelope, self._hooks))
            if changes and capture.active:
                await watch_for_commit(capture.active, driver, table, OutboxWrite(changes))
            elif changes:
                now_ms = self._clock.now_ms()
                await insert(driver, table, [Row.of(change, now_ms) for change in changes])
        return [receipt_for(envelope) for envelope in envelopes]


class Outbox(_BaseOutbox):
    """A client's methods, as writes in your transaction. A `Relay` sends them once you commit.

    `connection` is what your transaction runs on: SQLAlchemy's `Session` or `Connection`, Django's
    `connection`, or a connection of sqlite3, psycopg, psycopg2, PyMySQL or mysqlclient. The database is
    PostgreSQL, MySQL, MariaDB or SQLite. In autocommit mode a transaction must be open, as inside Django's
    `transaction.atomic()`. For a session with several databases, `beside` is a model in the one to use.

    `namespace` chooses the table, and the relay needs the same one in its URL. `hooks` see each publish
    as it is written, not as it is relayed. `clock` returns nanoseconds since the epoch.

    An outbox is cheap to make, and never commits or rolls back. The database's own errors pass through.
    """

    _is_async = False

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
        """Deliver `body` after `delay`, or `at` a time, if the transaction commits.

        The arguments are those of `Client.publish`. A delay counts from this call, not from the commit.

        With `replace=False`, the relay finds out later whether an earlier message has the key. So the
        receipt is always this message's own, even if the earlier one turns out to stay.
        """
        message = Outgoing(
            topic, body, delay=delay, at=at, key=key, headers=headers, id=id, expires=expires, replace=replace
        )
        return self._write([self._seal(message)])[0]

    def publish_many(self, messages: Iterable[Outgoing[Any]]) -> list[Receipt]:
        """Publish each of `messages`, and return their receipts in order. One bad argument writes nothing."""
        return self._write(seal_all(messages, self._seal))

    def cancel(self, topic: Topic[Any] | str, *, key: Key | None = None, prefix: str | None = None) -> None:
        """Withdraw the topic's message with this key, if the transaction commits.

        With `prefix` instead, withdraw every earlier message whose key starts with that text.
        It takes effect when the relay sends it, so a handler should still check your own state.
        """
        self._write([_cancel(topic, key, prefix)])

    def reschedule(
        self, topic: Topic[Any] | str, *, key: Key, delay: Duration | None = None, at: datetime | None = None
    ) -> None:
        """Move the message that waits under `key`, if the transaction commits. See `Client.reschedule`.

        It takes effect when the relay sends it, so it cannot say whether a message was waiting. RabbitMQ and
        RocketMQ can only postpone: the relay reports an earlier time as a refused row.
        """
        self._write([self._move(topic, key, delay, at)])

    def create_table(self) -> None:
        """Create the table, or upgrade an earlier release's. Call it in a migration, which must then commit.

        Otherwise the first relay does so, or the first write, except on MySQL. There, creating a table
        commits whatever transaction is open.
        """
        run_inline(self._create_with(self._driver()))

    def _write(self, changes: Sequence[Change]) -> list[Receipt]:
        return run_inline(self._write_with(changes, self._driver()))


class AsyncOutbox(_BaseOutbox):
    """An `Outbox` for async code: writes in your transaction, which a `Relay` sends once you commit.

    `connection` is SQLAlchemy's `AsyncSession` or `AsyncConnection`, or a connection of asyncpg or async
    psycopg. With asyncpg, write inside `async with connection.transaction()`. A pool or an engine will
    not do, since it has no transaction. The other arguments are those of `Outbox`.
    """

    _is_async = True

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
        """Deliver `body` after `delay`, or `at` a time, if the transaction commits. See `Outbox.publish`."""
        message = Outgoing(
            topic, body, delay=delay, at=at, key=key, headers=headers, id=id, expires=expires, replace=replace
        )
        return (await self._write([self._seal(message)]))[0]

    async def publish_many(self, messages: Iterable[Outgoing[Any]]) -> list[Receipt]:
        """Publish each of `messages`, and return their receipts in order. One bad argument writes nothing."""
        return await self._write(seal_all(messages, self._seal))

    async def cancel(
        self, topic: Topic[Any] | str, *, key: Key | None = None, prefix: str | None = None
    ) -> None:
        """Withdraw the topic's message with this key, if the transaction commits. See `Outbox.cancel`."""
        await self._write([_cancel(topic, key, prefix)])

    async def reschedule(
        self, topic: Topic[Any] | str, *, key: Key, delay: Duration | None = None, at: datetime | None = None
    ) -> None:
        """Move the message that waits under `key`, if the transaction commits. See `Outbox.reschedule`."""
        await self._write([self._move(topic, key, delay, at)])

    async def create_table(self) -> None:
        """Create the table, or upgrade an earlier release's. See `Outbox.create_table`."""
        await self._run(self._create_with)

    async def _write(self, changes: Sequence[Change]) -> list[Receipt]:
        return await self._run(partial(self._write_with, changes))

    async def _run(self, work: Callable[[DatabaseDriver], Coroutine[Any, Any, T]]) -> T:
        driver = self._driver()
        if not isinstance(driver, SQLAlchemy):
            return await work(driver)
        # SQLAlchemy's async objects wrap plain ones, and `run_sync` turns their waits into awaits.
        result: T = await driver.connection.run_sync(
            lambda plain: run_inline(work(SQLAlchemy(plain, self._beside)))
        )
        return result


def _cancel(topic: Topic[Any] | str, key: Key | None, prefix: str | None) -> Cancel:
    return Cancel(as_topic(topic).name, *key_or_prefix(key, prefix))


def _enter_apart(stack: ExitStack, block: AbstractContextManager[None]) -> None:
    """Use a context of its own, or one message's span would be the parent of the next one's."""
    context = copy_context()
    context.run(block.__enter__)
    stack.push(lambda kind, error, trace: context.run(block.__exit__, kind, error, trace))
