"""Prometheus and OpenTelemetry, in publisher and worker. Every span is recorded, and none is exported."""

from opentelemetry.sdk.trace import TracerProvider

from benchmarks.contenders import record
from benchmarks.contenders.mqdelay_cases import TOPIC, sender_for
from mqdelay import Worker
from mqdelay.otel import Tracing
from mqdelay.prometheus import Metrics

HOOKS = [Metrics(), Tracing(TracerProvider())]
worker = Worker(group="bench", hooks=HOOKS)
sender = sender_for(worker, hooks=HOOKS)


@worker.on(TOPIC)
async def handle(message):
    record(message.body)
