import sqlite3
from contextlib import closing

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from mqdelay import BlockingClient, Outgoing, Snooze, Worker
from mqdelay.otel import Tracing
from mqdelay.outbox import Outbox, Relay
from mqdelay.testing import VirtualClient
from tests.support import eventually


class Traces:
    def __init__(self):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.hooks = [Tracing(provider)]
        self.span = provider.get_tracer("app").start_as_current_span

    def named(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def traces():
    return Traces()


def linked(span):
    return [link.context.span_id for link in span.links]


@pytest.mark.targets("memory", "rabbitmq-4.3")
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "async"])
async def test_context_reaches_a_handler_and_what_it_publishes(site, traces, plain):
    def in_a_thread(message):
        with traces.span("work"):
            message.client.blocking.publish("other", 2, headers=message.headers)

    async def on_the_loop(message):
        with traces.span("work"):
            await message.client.publish("other", 2, headers=message.headers)

    worker, follow_ups = Worker("a"), await site.record("b", ["other"])
    worker.on("order")(in_a_thread if plain else on_the_loop)
    with traces.span("start-up"):
        await site.run(worker, hooks=traces.hooks)
    mq = await site.client(hooks=traces.hooks)
    with traces.span("request") as request:
        receipt = await mq.publish("order", 1, delay="50ms")

    [process] = await eventually(lambda: traces.named("process order"))
    [send], [work], [follow_up] = map(traces.named, ["send order", "work", "send other"])
    assert (send.kind, send.parent) == (trace.SpanKind.PRODUCER, request.context)
    assert (process.kind, process.parent) == (trace.SpanKind.CONSUMER, None)
    assert linked(process) == [send.context.span_id]
    assert process.attributes["messaging.message.id"] == receipt.id
    assert (work.parent, follow_up.parent) == (process.context, work.context)
    await follow_ups.wait_for(1)
    expected = f"00-{process.context.trace_id:032x}-{follow_up.context.span_id:016x}-"
    assert follow_ups.messages[0].headers["traceparent"].startswith(expected)


async def test_every_attempt_links_to_the_publish_and_only_failures_are_errors(traces):
    worker, endings = Worker("a"), [OSError("down"), Snooze("1m"), None]

    @worker.on("order")
    async def handle(message):
        if ending := endings.pop(0):
            raise ending

    async with VirtualClient(worker, hooks=traces.hooks) as mq:
        await mq.publish("order", 1, delay="90d")
        await mq.advance("91d")

    [send], attempts = traces.named("send order"), traces.named("process order")
    assert [linked(span) for span in attempts] == [[send.context.span_id]] * 3
    assert [span.attributes["mqdelay.outcome"] for span in attempts] == ["retry", "snooze", "done"]
    assert [span.status.description for span in attempts] == ["OSError: down", None, None]


def test_a_blocking_batch_is_in_its_callers_trace(traces):
    with BlockingClient("memory://?namespace=traced", hooks=traces.hooks) as mq:
        for name in ("first", "second"):
            with traces.span(name) as request:
                mq.publish_many([Outgoing(name, 1), Outgoing(name, 2)])
            assert [span.parent for span in traces.named(f"send {name}")] == [request.context] * 2


@pytest.mark.targets("memory")
@pytest.mark.parametrize("headers", [{}, {"traceparent": 7}, {"traceparent": "00-nonsense"}])
async def test_a_message_from_an_untraced_publisher_has_no_link(site, mq, traces, headers):
    worker = Worker("a", hooks=traces.hooks)
    worker.on("order")(lambda message: None)
    await site.run(worker)
    await mq.publish("order", 1, headers=headers)
    [process] = await eventually(lambda: traces.named("process order"))
    assert linked(process) == []


@pytest.mark.targets("memory")
@pytest.mark.parametrize("relay_traces", [True, False])
async def test_a_trace_crosses_the_outbox(site, traces, tmp_path, relay_traces):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db, db, traces.span("request") as request:
        Outbox(db, hooks=traces.hooks).publish("order", 1)
    seen, mq = await site.record(), await site.client(hooks=traces.hooks if relay_traces else [])
    with traces.span("start-up"):
        await site.enter_async_context(Relay(f"sqlite:///{tmp_path}/app.db").running(mq))
    await seen.wait_for(1)
    assert f"-{request.context.trace_id:032x}-" in seen.messages[0].headers["traceparent"]
