"""Prometheus metrics of publishing and handling."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, get_args

from mqdelay._model.errors import ConfigurationError, InvalidArgument, NotSent, Refused
from mqdelay._worker.worker import Worker
from mqdelay.hooks import Hook, Outcome, Publication, Run

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
except ModuleNotFoundError as error:
    raise ConfigurationError(
        "metrics need prometheus-client: install mqdelay with its extra, mqdelay[prometheus]"
    ) from error

__all__ = ["Metrics"]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_PUBLISH_OUTCOMES: dict[str, type | tuple[type, ...]] = {
    "stored": type(None),
    "not_sent": (NotSent, ConfigurationError, InvalidArgument),
    "refused": Refused,
    "unknown": BaseException,
}


@dataclass(frozen=True)
class Metrics(Hook):
    """A hook that counts and times publishes and attempts. Pass it in the `hooks=` of a client or a worker.

    `registry` is where the metrics go, by default Prometheus's global one. Two `Metrics` on one registry
    are equal, so giving one to both a client and its worker counts nothing twice.
    """

    registry: CollectorRegistry = REGISTRY

    def __post_init__(self) -> None:
        _series_in(self.registry)

    def expect(self, worker: Worker) -> None:
        """Start a worker's series at zero, so that `increase()` sees even its first dead letter."""
        for topic in worker.topics:
            _series_in(self.registry).of_inbox(worker.group, topic)

    @contextmanager
    def publishing(self, publication: Publication) -> Iterator[None]:
        """Times a publish, and counts it by its outcome."""
        series, began = _series_in(self.registry).of_topic(publication.topic), time.perf_counter()
        yield
        series.duration.observe(time.perf_counter() - began)
        outcome = next(
            name for name, kind in _PUBLISH_OUTCOMES.items() if isinstance(publication.error, kind)
        )
        series.outcomes[outcome].inc()

    @contextmanager
    def handling(self, run: Run) -> Iterator[None]:
        """Records an attempt's lateness and duration, and counts it by its outcome."""
        series, began = _series_in(self.registry).of_inbox(run.group, run.topic), time.perf_counter()
        series.lateness.observe((run.started_at - run.due_at).total_seconds())
        series.running.inc()
        try:
            yield
        finally:
            series.running.dec()
        series.duration.observe(time.perf_counter() - began)
        series.outcomes[run.outcome].inc()


class _TopicSeries(NamedTuple):
    outcomes: dict[str, Counter]
    duration: Histogram


class _InboxSeries(NamedTuple):
    outcomes: dict[str, Counter]
    duration: Histogram
    lateness: Histogram
    running: Gauge


class _Series:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, [*labels, "outcome"], registry=registry)

        def histogram(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(name, help, labels, registry=registry, buckets=_SECONDS)

        inbox = ("group", "topic")
        self.publishes = counter("mqdelay_publishes", "Publishes that have ended.", "topic")
        self.publish_duration = histogram("mqdelay_publish_duration_seconds", "Time to store.", "topic")
        self.runs = counter("mqdelay_runs", "Attempts that have ended.", *inbox)
        self.run_duration = histogram("mqdelay_run_duration_seconds", "Time in the handler.", *inbox)
        self.lateness = histogram("mqdelay_lateness_seconds", "Time from due to started.", *inbox)
        self.running = Gauge(
            "mqdelay_running", "Attempts in progress.", inbox, registry=registry, multiprocess_mode="livesum"
        )
        # Looking up a label costs more than counting does, so it is done once.
        self.of_topic = cache(self._start_topic)
        self.of_inbox = cache(self._start_inbox)

    def _start_topic(self, topic: str) -> _TopicSeries:
        # `increase()` cannot see the step from no series to 1, so every outcome starts at 0 on first use.
        outcomes = {outcome: self.publishes.labels(topic, outcome) for outcome in _PUBLISH_OUTCOMES}
        return _TopicSeries(outcomes, self.publish_duration.labels(topic))

    def _start_inbox(self, *inbox: str) -> _InboxSeries:
        outcomes = {outcome: self.runs.labels(*inbox, outcome) for outcome in get_args(Outcome)}
        return _InboxSeries(
            outcomes,
            self.run_duration.labels(*inbox),
            self.lateness.labels(*inbox),
            self.running.labels(*inbox),
        )


_series_in = cache(_Series)  # A registry refuses a second metric of the same name.


def exposition() -> str:
    return generate_latest().decode()
