"""Health and metrics over HTTP."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from mqdelay._model.errors import InvalidArgument
from mqdelay._worker.worker import Worker
from mqdelay.monitoring._gauges import Gauges, Service
from mqdelay.monitoring._http import Checks, answering

__all__ = ["serving"]


@asynccontextmanager
async def serving(
    listen: str | int,
    healthy: Callable[[], bool] = lambda: True,
    *,
    watch: Iterable[Service] = (),
    metrics: Callable[[], str] | None = None,
) -> AsyncIterator[int]:
    """Answer `/health`, `/live` and `/metrics` over HTTP while the block runs, and give the port.

    `listen` is a port, which is opened on loopback only, or `HOST:PORT`. A probe from outside a container
    needs `0.0.0.0:PORT`. Port 0 picks a free one. There is no TLS and no log-in. Raises
    `ConfigurationError` if the port cannot be opened.

    `watch` lists the workers and relays that run on this event loop. `healthy` is a further check of your
    own. It is called on this loop for each request, so it must not block.

    `/health` answers 503 if any of those is unhealthy, or if the loop does not answer within 2 seconds.
    `/live` answers 503 if a worker `needs_restart`, or if the loop has been blocked for five minutes.

    `/metrics` needs the extra `mqdelay[prometheus]`, and answers 501 without it. It shows the gauges of
    what is watched, and the default registry. To show something else than that registry, pass `metrics`:
    a function that is called on a thread and returns the text to serve.
    """
    if not callable(healthy) or not isinstance(watch, Iterable):
        raise InvalidArgument("give workers and relays as a list, as in serving(9100, watch=[worker])")
    services = list(watch)
    async with Gauges(services) as gauges:
        checks = Checks(
            healthy=lambda: healthy() and all(service.healthy for service in services),
            needs_restart=lambda: any(one.needs_restart for one in services if isinstance(one, Worker)),
            gauges=gauges.read,
            metrics=metrics,
        )
        async with answering(listen, checks) as port:
            yield port
