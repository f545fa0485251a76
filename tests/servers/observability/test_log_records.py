"""What a log record says about its message, and what Sentry makes of it."""

import logging
from datetime import timedelta

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import EventHandler
from sentry_sdk.transport import Transport

from mqdelay import Outgoing, Reject, Retry, Snooze, Topic, Worker
from mqdelay.hooks import Hook
from mqdelay.testing import VirtualClient


async def test_each_record_about_a_message_has_its_fields(caplog):
    class Broken(Hook):
        def handling(self, run):
            raise RuntimeError

    worker, endings = Worker("a", hooks=[Broken()]), [Snooze("1s"), OSError(), Reject()]

    @worker.on("order", on_dead=lambda message, error: 1 / 0)
    async def handle(message):
        raise endings.pop(0)

    async with VirtualClient(worker) as mq:
        caplog.set_level(logging.DEBUG, "mqdelay")
        caplog.clear()
        await mq.publish("order", 1, id="7")
        await mq.advance("1m")
        await mq.publish("order", 1, id="7", at=mq.now - timedelta(days=1), expires="1h")
        await mq.advance("0s")
    assert {(one.group, one.topic, one.message_id) for one in caplog.records} == {("a", "order", "7")}
    outcomes = [(one.attempt, one.outcome) for one in caplog.records if hasattr(one, "outcome")]
    assert outcomes == [(1, "snooze"), (1, "retry"), (2, "dead"), (1, "expired")]
    assert "on_dead failed" in caplog.text and "A hook failed" in caplog.text


@pytest.fixture
def sentry_events():
    events = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            events.append(envelope.get_event())

    handler, logger = EventHandler(logging.ERROR), logging.getLogger("mqdelay")
    client = sentry_sdk.Client(transport=InMemory(), default_integrations=False)
    logger.addHandler(handler)
    sentry_sdk.get_global_scope().set_client(client)
    yield events
    sentry_sdk.get_global_scope().set_client(None)
    logger.removeHandler(handler)
    client.close()


def grouped_by(event):
    """Sentry's server groups by the stack trace if there is one, and otherwise by the template."""
    if "exception" not in event:
        return event["logentry"]["message"]
    return tuple(
        (error["type"], frame["module"], frame["function"], frame["context_line"])
        for error in event["exception"]["values"]
        for frame in error["stacktrace"]["frames"]
    )


async def test_sentry_gets_one_issue_for_each_cause(sentry_events):
    async def handle(message):
        match message.body:
            case 0:
                raise Reject(f"no card for {message.id}")
            case 1:
                raise Reject(f"no address for {message.id}")
            case 2:
                raise Retry
            case 3:
                return Reject(message.id)
        raise KeyError(message.id)

    worker = Worker("a")
    for topic in ("order", "other"):
        worker.on(Topic(topic, int), retry=[])(handle)
    causes = [*(("order", body) for body in (0, 1, 2, 3, 4, "text")), ("other", 3), ("other", "text")]
    async with VirtualClient(worker) as mq:
        await mq.publish_many(Outgoing(*cause, id=f"{n} {cause}") for cause in causes for n in range(2))
        await mq.advance("0s")

    issues = {(event["extra"]["message_id"][2:], grouped_by(event)) for event in sentry_events}
    assert len(sentry_events) == 2 * len(causes)
    assert len(issues) == len({issue for _, issue in issues}) == len(causes)
