"""Gauges that are read when someone scrapes them. What is not known is left out."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, cast, runtime_checkable

from mqdelay._contract.admin import Glances, Stats
from mqdelay._model.envelope import Inbox
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay._worker.worker import Worker, abandoned_threads, running_on

if TYPE_CHECKING:
    from mqdelay.outbox import Backlog

WAIT_SECONDS = 2.0
"""The longest that a scrape waits for a new count."""
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 15.0, 120.0
_REST_AFTER_FAILURE_SECONDS = 30.0
_REST_PER_SECOND_OF_COUNTING = 30

_HELP = {
    "mqdelay_healthy": "1 if /health answers 200, and otherwise 0.",
    "mqdelay_oldest_attempt_seconds": "How long the oldest running attempt has run.",
    "mqdelay_abandoned_threads": "Threads that still run an attempt which has timed out.",
    "mqdelay_paused": "1 while a pause or a throttle holds the topic back, and otherwise 0.",
    "mqdelay_limited": "1 for a topic that has a limit.",
    "mqdelay_ready": "Messages that are due, and that no worker holds.",
    "mqdelay_dead": "Dead letters.",
    "mqdelay_waiting": "Messages that are not yet due.",
    "mqdelay_stalled": "Messages that are held up inside RabbitMQ.",
    "mqdelay_outbox_rows": "Rows in the outbox.",
    "mqdelay_outbox_oldest_seconds": "The age of the oldest row in the outbox.",
    "mqdelay_outbox_refused_rows": "Rows in the outbox that cannot be sent.",
}


class Sample(NamedTuple):
    name: str
    value: float | None
    group: str | None = None
    topic: str | None = None


class Service(Protocol):
    """Something that runs until it is stopped, such as a `Worker` or a `Relay`."""

    @property
    def healthy(self) -> bool: ...


@runtime_checkable
class _Relay(Protocol):
    async def backlog(self) -> "Backlog": ...


class Gauges:
    """Enter it on the loop that the services run on, and read it from another thread."""

    def __init__(self, services: Sequence[Service]) -> None:
        self._workers = [service for service in services if isinstance(service, Worker)]
        self._messages = _Count("messages", partial(_count_messages, self._workers))
        self._rows = [
            _Count("outbox rows", partial(_count_rows, service))
            for service in services
            if isinstance(service, _Relay)
        ]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for count in (self._messages, *self._rows):
            await count.close()

    def read(self, ask_server: bool = True) -> list[Sample]:
        counts = [self._messages, *self._rows] if any(map(running_on, self._workers)) else self._rows
        samples = [sample for count in counts for sample in count.read()] if ask_server else []
        for worker in self._workers:
            paused = worker.paused
            for topic, seconds in worker.oldest_attempts.items():
                samples.append(Sample("mqdelay_oldest_attempt_seconds", seconds, worker.group, topic))
                samples.append(Sample("mqdelay_paused", topic in paused, worker.group, topic))
            for topic, count in abandoned_threads(worker).items():
                samples.append(Sample("mqdelay_abandoned_threads", count, worker.group, topic))
            samples += (Sample("mqdelay_limited", 1, worker.group, topic) for topic in worker.limits)
        return samples


class _Count:
    """Asks a server only when the answer is wanted, and then rests. A costly count rests for longer."""

    def __init__(self, what: str, count: Callable[[], Awaitable[list[Sample]]]) -> None:
        self._count = count
        self._loop = asyncio.get_running_loop()
        self._samples: list[Sample] = []
        self._fresh_until = 0.0
        self._counted = threading.Condition()
        self._closed = False
        self._counting = BackgroundLoop(
            f"count of {what}",
            self._refresh,
            outage=f"Cannot count {what}, so their gauges are absent",
            done=self._is_fresh,
        )

    def read(self) -> list[Sample]:
        """If the new count is slow to come, the last one stands in for a while."""
        with self._counted:
            if not self._is_fresh():
                self._loop.call_soon_threadsafe(self._start)
                self._counted.wait_for(self._is_fresh, WAIT_SECONDS)
            return self._samples if time.monotonic() < self._fresh_until + _LONGEST_REST_SECONDS else []

    async def close(self) -> None:
        self._closed = True
        await self._counting.stop()

    def _is_fresh(self) -> bool:
        return time.monotonic() < self._fresh_until

    def _start(self) -> None:
        if not self._closed:
            self._counting.start()

    async def _refresh(self) -> None:
        began, samples, rest = time.monotonic(), [], _REST_AFTER_FAILURE_SECONDS
        try:
            samples = await self._count()
            earned = (time.monotonic() - began) * _REST_PER_SECOND_OF_COUNTING
            rest = min(max(earned, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS)
        finally:
            with self._counted:
                self._samples, self._fresh_until = samples, time.monotonic() + rest
                self._counted.notify_all()


async def _count_messages(workers: Sequence[Worker]) -> list[Sample]:
    samples: list[Sample] = []
    for session in filter(None, set(map(running_on, workers))):
        own = {
            Inbox(one.group, topic) for one in workers if running_on(one) is session for topic in one.topics
        }
        admin = session.use().admin
        count = admin.glance if isinstance(admin, Glances) else partial(admin.stats, estimate=True)
        samples += _samples_of(await count(sorted(own)), own)
    return samples


def _samples_of(stats: Stats, inboxes: set[Inbox]) -> Iterator[Sample]:
    for group in stats.groups or ():
        if Inbox(group.group, group.topic) in inboxes:
            yield Sample("mqdelay_ready", group.ready, group.group, group.topic)
            yield Sample("mqdelay_dead", group.dead, group.group, group.topic)
    yield Sample("mqdelay_stalled", stats.stalled)
    if stats.waiting_by_topic is None:
        yield Sample("mqdelay_waiting", stats.waiting)
    else:
        for inbox in sorted(inboxes):
            yield Sample("mqdelay_waiting", stats.waiting_by_topic.get(inbox.topic, 0), topic=inbox.topic)


async def _count_rows(relay: _Relay) -> list[Sample]:
    backlog = await relay.backlog()
    return [
        Sample("mqdelay_outbox_rows", backlog.rows),
        Sample("mqdelay_outbox_oldest_seconds", backlog.oldest_seconds),
        Sample("mqdelay_outbox_refused_rows", backlog.refused),
    ]


def to_text(samples: Iterable[Sample]) -> str:
    """Prometheus's text format. Where several workers or processes give one series, the greatest stands."""
    from prometheus_client import CollectorRegistry, Metric, generate_latest

    greatest: dict[tuple[str, str | None, str | None], float] = {}
    for name, value, group, topic in samples:
        if value is not None:
            greatest[name, group, topic] = max(value, greatest.get((name, group, topic), value))
    metrics = {name: Metric(name, _HELP[name], "gauge") for name, _, _ in greatest}
    for (name, group, topic), value in greatest.items():
        labels = {label: text for label, text in (("group", group), ("topic", topic)) if text}
        metrics[name].add_sample(name, labels, value)
    return generate_latest(cast(CollectorRegistry, SimpleNamespace(collect=metrics.values))).decode()
