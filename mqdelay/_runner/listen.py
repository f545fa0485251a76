"""The `--listen` option of the commands that run until they are stopped."""

import logging
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from mqdelay._model.errors import ConfigurationError
from mqdelay._worker.worker import Worker
from mqdelay.hooks import Hook

if TYPE_CHECKING:
    from mqdelay.monitoring._gauges import Service

_log = logging.getLogger("mqdelay")


def metrics_hooks(listen: str | None, *workers: Worker) -> list[Hook]:
    if listen is None:
        return []
    try:
        from mqdelay.prometheus import Metrics
    except ConfigurationError as error:
        _log.warning("Only /health and /live will answer, since %s", error)
        return []
    metrics = Metrics()
    for worker in workers:
        metrics.expect(worker)
    return [metrics]


def listening(listen: str | None, services: Sequence["Service"]) -> AbstractAsyncContextManager[object]:
    if listen is None:
        return nullcontext()
    from mqdelay.monitoring import serving

    return serving(listen, watch=services)
