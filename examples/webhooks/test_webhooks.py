"""Run `pytest` in this folder. The fixtures come from mqdelay's pytest plugin."""

import httpx
import pytest
import webhooks


@pytest.fixture
def mqdelay_workers(monkeypatch):
    answers = iter([httpx.Response(429, headers={"Retry-After": "3600"}), *[httpx.Response(204)] * 3])
    receiver = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: next(answers)))
    monkeypatch.setattr(webhooks, "http", receiver)
    return [webhooks.worker]


def test_only_the_receiver_that_says_to_wait_is_left_alone(mqdelay_virtual):
    mqdelay_virtual.publish("webhook", {"url": "http://localhost/", "event": 7})
    assert [run.outcome for run in mqdelay_virtual.advance("1m")] == ["snooze"]

    mqdelay_virtual.publish("webhook", {"url": "http://localhost/", "event": 8})
    mqdelay_virtual.publish("webhook", {"url": "http://127.0.0.1/", "event": 9})
    assert [run.body.event for run in mqdelay_virtual.advance("58m")] == [9]
    assert sorted(run.body.event for run in mqdelay_virtual.advance("1m")) == [7, 8]
