import runpy
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "webhooks"


@pytest.fixture
def mqdelay_workers(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return [runpy.run_path(EXAMPLE / "webhooks.py")["worker"]]


@pytest.fixture
def deliver(mqdelay_virtual_async):
    """Sends a webhook to a receiver with these answers. Gives each attempt's outcome and second."""
    script, requests = [], []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                (self.headers["Webhook-Id"], self.rfile.read(int(self.headers["Content-Length"])))
            )
            status, retry_after = script.pop(0)
            self.send_response(status)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()

    async def deliver(*answers):
        script.extend(answers)
        mq = mqdelay_virtual_async
        receipt = await mq.publish("webhook", {"url": f"http://127.0.0.1:{server.server_port}", "event": 7})
        runs = await mq.advance("30d")
        assert requests == [(receipt.id, b"7")] * len(answers)
        return [(run.outcome, (run.due_at - receipt.due_at).total_seconds()) for run in runs]

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield deliver
        server.shutdown()


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), ("31536000", 86400), (None, 5), ("soon", 5), ("Wed, 21 Oct 2015 07:28:00 GMT", 5)],
)
async def test_the_wait_is_the_receivers_or_else_the_schedules(deliver, header, seconds):
    outcome = "retry" if seconds == 5 else "snooze"
    assert await deliver((429, header), (204, None)) == [(outcome, 0), ("done", seconds)]


async def test_retry_after_may_be_a_date(deliver):
    in_two_hours = format_datetime(datetime.now(UTC) + timedelta(hours=2), usegmt=True)
    assert await deliver((503, in_two_hours), (200, None)) == [
        ("retry", 0),
        ("done", pytest.approx(7200, abs=60)),
    ]


async def test_a_refusal_is_not_retried(deliver):
    assert await deliver((410, None)) == [("dead", 0)]


async def test_a_receiver_cannot_put_it_off_for_ever(deliver):
    assert (await deliver(*[(429, "86400")] * 10))[-1] == ("dead", 9 * 86400)


def test_its_own_test_passes():
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=EXAMPLE, check=True)
