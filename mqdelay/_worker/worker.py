import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from datetime import timezone
from functools import partial
from typing import Any, Protocol, TypeVar
from zoneinfo import ZoneInfo

from mqdelay._client.client import Client, session_of
from mqdelay._client.session import Session
from mqdelay._contract.controls import Pause
from mqdelay._model.durations import Duration, to_ms, to_timeout
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import InvalidArgument, Unsupported
from mqdelay._model.hooks import Hook
from mqdelay._model.limits import MAX_NAME_LENGTH, check_name
from mqdelay._model.periodic import job_topic
from mqdelay._model.topic import Topic, as_topic
from mqdelay._runtime.lanes import for_each
from mqdelay._runtime.supervision import any_crashed
from mqdelay._runtime.tasks import see_through
from mqdelay._worker.consumer import Consumer
from mqdelay._worker.exits import containing_exits
from mqdelay._worker.functions import check_function, is_async
from mqdelay._worker.handler import Handler, OnDead
from mqdelay._worker.limit import Limit, as_limits, check_concurrency
from mqdelay._worker.message import Message
from mqdelay._worker.retry_waits import DEFAULT_RETRIES, Exponential, as_retry_waits
from mqdelay._worker.schedule import Recurrence, read_schedule
from mqdelay._worker.stalls import watching
from mqdelay._worker.ticker import Ticker

_log = logging.getLogger("mqdelay")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")

# Messages that run together share their round trips. A thread often holds a database connection too.
_DEFAULT_TASKS, _DEFAULT_THREADS = 64, 16
# With no dot in it, a job's topic cannot be that of another group's job.
_JOB_NAME = re.compile("[A-Za-z0-9_-]+")


class Registrar(Protocol[T_co]):
    def __call__(self, function: Callable[[Message[T_co]], R], /) -> Callable[[Message[Any]], R]: ...


class Worker:
    """A group's handlers. Each group gets its own copy of a message, its own retries and dead letters.

    `group` names the service. Processes that run the same group share its messages. The name is stored
    on the server, so a new name is a new group, and the old one goes on collecting messages.

    `lifespan` is an async context manager, or a function that returns one. It is entered before the
    first handler starts, and left after the last one ends. A handler that cannot be stopped is waited
    for until one `timeout` of the client after the grace period.

    `hooks` watch this worker's attempts, in addition to the hooks of the client that it runs on.
    """

    def __init__(
        self,
        group: str,
        *,
        lifespan: AbstractAsyncContextManager[object]
        | Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
        hooks: Iterable[Hook] = (),
    ) -> None:
        self.group = check_name("group", group)
        self.hooks = tuple(hooks)
        self._lifespan = lifespan
        self._handlers: dict[str, Handler] = {}
        self._consumers: list[Consumer] = []

    def __repr__(self) -> str:
        return f"<Worker {self.group}: {', '.join(self._handlers)}>"

    @property
    def topics(self) -> Sequence[str]:
        """The names of the topics that it handles, including those of its periodic jobs."""
        return list(self._handlers)

    @property
    def limits(self) -> Mapping[str, Sequence[Limit]]:
        """The limits of each topic that has any."""
        return {topic: handler.limits for topic, handler in self._handlers.items() if handler.limits}

    @property
    def healthy(self) -> bool:
        """Whether it is running, with every subscription up, no stall and no background task failing."""
        return bool(self._consumers) and all(one.healthy for one in self._consumers) and not any_crashed()

    @property
    def paused(self) -> set[str]:
        """The topics that a pause or a throttle holds back just now. Safe on any thread."""
        return {one.inbox.topic for one in self._consumers if one.brakes.paused}

    @property
    def needs_restart(self) -> bool:
        """Whether attempts that timed out, and never ended, have used up a plain handler's threads."""
        return any(one.out_of_threads for one in self._consumers)

    @property
    def oldest_attempts(self) -> Mapping[str, float]:
        """For each topic, the seconds that its oldest running attempt has run, or 0. Safe on any thread."""
        seconds = dict.fromkeys(self._handlers, 0.0)
        for one in self._consumers:
            seconds[one.inbox.topic] = max(seconds[one.inbox.topic], one.watch.oldest_seconds)
        return seconds

    def on(
        self,
        topic: Topic[T] | str,
        *,
        retry: Sequence[Duration] | Exponential = DEFAULT_RETRIES,
        concurrency: int | None = None,
        timeout: Duration | None = None,
        on_dead: OnDead[T] | None = None,
        limit: Limit | Sequence[Limit] | None = None,
    ) -> Registrar[T]:
        """Register the decorated function, async or plain, as this group's handler of `topic`.

        `retry` lists the waits between attempts, or is an `Exponential`. A message that fails once more
        goes to dead letters. With `retry=[]`, its first failure does.

        `concurrency` is how many run at once in each process: by default 64, or 16 for a plain `def`, which
        has a pool of that many threads.

        `timeout` cancels an attempt that runs for longer, and counts it as failed. The thread of a
        plain `def` cannot be stopped, so it is left to run on, and another thread takes over its slot.

        `on_dead` is an async or plain function of the message and its error. It is called at least once,
        just before the dead letter is stored. If the body could not be read, `message.body` is the stored
        bytes. If the function raises, or outlasts the client's `timeout`, that is logged and the dead letter
        is stored all the same. It is not called for a message that expired or was withdrawn.

        `limit` is a `Limit`, or several that all apply. Unlike `concurrency`, it holds across the group's
        processes.
        """
        if callable(topic):
            raise InvalidArgument('name the topic, as in @worker.on("order.unpaid")')
        typed: Topic[T] = as_topic(topic)
        return self._registrar(lambda _: typed, retry, concurrency, timeout, on_dead, None, as_limits(limit))

    def every(
        self,
        schedule: Duration,
        *,
        tz: str | ZoneInfo | timezone | None = None,
        name: str | None = None,
        retry: Sequence[Duration] | Exponential = DEFAULT_RETRIES,
        concurrency: int | None = None,
        timeout: Duration | None = None,
        on_dead: OnDead[None] | None = None,
    ) -> Registrar[None]:
        """Run the decorated function on a schedule: once for each tick, however many workers the group has.

        `schedule` is an interval, such as "5m", or a cron line of five fields, such as "0 9 * * MON-FRI".
        An interval counts from the Unix epoch, not from the worker's start, so "5m" ticks at :00, :05 and
        so on. `tz` is a cron line's time zone, such as "Europe/Berlin". The default is UTC, not local time.

        `name` is the function's name by default. It is part of the job's topic, `every.GROUP.NAME`, so give
        it if the function may be renamed.

        The function gets a message with no body, whose `first_due_at` is the tick. Ticks that were missed
        while no worker ran become one run, for the earliest of them. A slow or failing tick does not hold
        up the next, so two can overlap.

        `retry`, `concurrency`, `timeout` and `on_dead` are as for `on`. The server must support keys.
        """
        ticks = read_schedule(schedule, tz)

        def topic_of(function: object) -> Topic[Any]:
            return self._job_topic(getattr(function, "__name__", "") if name is None else name)

        return self._registrar(topic_of, retry, concurrency, timeout, on_dead, ticks, ())

    def _is_paused(self, topic: str) -> bool:
        return topic in self.paused

    def _job_topic(self, name: str) -> Topic[Any]:
        if not (isinstance(name, str) and _JOB_NAME.fullmatch(name)):
            raise InvalidArgument(
                f"{name!r} cannot name a periodic job: give a name= of ASCII letters, digits, '_' and '-'"
            )
        if len(topic := job_topic(self.group, name)) > MAX_NAME_LENGTH:
            raise InvalidArgument(
                f"the job's topic, {topic!r}, is over {MAX_NAME_LENGTH} characters: give a shorter name="
            )
        return Topic(topic)

    def _registrar(
        self,
        topic_of: Callable[[object], Topic[Any]],
        retry: Sequence[Duration] | Exponential,
        concurrency: int | None,
        timeout: Duration | None,
        on_dead: OnDead[Any] | None,
        schedule: Recurrence | None,
        limits: tuple[Limit, ...],
    ) -> Registrar[Any]:
        retry_waits = as_retry_waits(retry)
        if concurrency is not None:
            check_concurrency("concurrency", concurrency)
        # A limited topic runs in one process, which needs just as many slots as the limit allows.
        if caps := [limit.at_once for limit in limits if limit.at_once and not limit.per]:
            concurrency = min(*caps, concurrency or caps[0])
        seconds = None if timeout is None else to_timeout(timeout)
        if on_dead is not None:
            check_function(on_dead, "on_dead=", 2, "two arguments, the message and its error")

        def register(function: Callable[[Message[Any]], R], /) -> Callable[[Message[Any]], R]:
            check_function(function, "a handler", 1, "one argument, the message")
            topic, awaits = topic_of(function), is_async(function)
            if topic.name in self._handlers:
                fix = "give this job another name=" if schedule else "use another group"
                raise InvalidArgument(f"group {self.group!r} already handles {topic.name!r}: {fix}")
            if self._consumers:
                raise InvalidArgument("the worker is already running: register handlers before it starts")
            at_once = concurrency or (_DEFAULT_TASKS if awaits else _DEFAULT_THREADS)
            self._handlers[topic.name] = Handler(
                self.group, topic, function, awaits, retry_waits, at_once, seconds, on_dead, schedule, limits
            )
            return function

        return register

    @asynccontextmanager
    async def running(self, client: Client, *, grace: Duration = "20s") -> AsyncIterator[None]:
        """Handle messages while the block runs.

        `client` says which server to use, and is what handlers get as `message.client`.

        On exit, handlers get `grace` to finish. The rest is given back, at no cost in attempts. Keep `grace`
        shorter than the time that your platform allows between SIGTERM and SIGKILL. A cancellation that comes
        during the exit, as that of an anyio cancel scope does, ends the grace at once.
        """
        if not isinstance(client, Client):
            raise InvalidArgument(f"a worker runs on a Client, not on a {type(client).__name__}")
        if not self._handlers:
            raise InvalidArgument(
                f"group {self.group!r} has no handlers: register one with @worker.on(topic)"
            )
        grace_seconds = to_ms(grace) / 1000
        session = session_of(client)
        hooks = list(dict.fromkeys([*session.hooks, *self.hooks]))
        tickers = {
            topic: Ticker(handler, handler.schedule, session, partial(self._is_paused, topic))
            for topic, handler in self._handlers.items()
            if handler.schedule
        }
        lifespan = self._lifespan
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(
                lifespan if isinstance(lifespan, AbstractAsyncContextManager) else lifespan()
            )
            stack.enter_context(containing_exits())
            await session.use().declare([Inbox(self.group, topic) for topic in self._handlers])
            consumers = [
                Consumer(handler, client, hooks, tickers.get(topic))
                for topic, handler in self._handlers.items()
            ]
            stack.enter_context(watching([consumer.watch for consumer in consumers]))
            self._consumers += consumers
            watching_pauses = AsyncExitStack()
            try:
                with suppress(Unsupported):  # Then nobody can pause it either.
                    watch = await session.backend.controls.watch(self.group, partial(_obey, consumers))
                    watching_pauses.push_async_callback(watch.close)
                    for consumer in consumers:
                        consumer.brakes.watch = watch
                await for_each(consumers, Consumer.subscribe)
                for ticker in tickers.values():
                    stack.push_async_callback(ticker.stop)
                await for_each(tickers.values(), Ticker.start)
                _log.info(
                    "Group %s is handling %s on %s", self.group, ", ".join(self._handlers), session.address
                )
                yield
            finally:
                try:
                    drains = (consumer.drain(grace_seconds) for consumer in consumers)
                    stopping = asyncio.gather(watching_pauses.aclose(), *drains)
                    await see_through(stopping, partial(_end_grace, consumers))
                finally:
                    self._consumers = [other for other in self._consumers if other not in consumers]


def _obey(consumers: Sequence[Consumer], pauses: Sequence[Pause]) -> None:
    for consumer in consumers:
        if not consumer.stopping:
            consumer.brakes.obey(pauses)


def _end_grace(consumers: Sequence[Consumer]) -> None:
    for consumer in consumers:
        consumer.end_grace()


def waiting_for_a_turn(worker: Worker) -> int:
    """How many of the messages that it holds can start only once time has passed."""
    return sum(len(one.waiting_for_a_turn) for one in worker._consumers)


def abandoned_threads(worker: Worker) -> dict[str, int]:
    """For each topic whose plain handler has a `timeout=`. Safe on any thread."""
    return {
        one.inbox.topic: count for one in worker._consumers if (count := one.abandoned_threads) is not None
    }


def running_on(worker: Worker) -> Session | None:
    """The session of the client that it runs on, if it is running. Safe on any thread."""
    return next((one.session for one in worker._consumers), None)
