"""What tests drive the product with."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from harness import NoEngine
from mqdelay import Client, InvalidArgument, PublishError, Unavailable, Worker
from mqdelay._client.client import session_of
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin

ROOT = Path(__file__).parent.parent
SERVERS_ALLOWED = True


def enter_server(stack, server):
    with skip_without_engine():
        return stack.enter_context(server)


@contextmanager
def skip_without_engine():
    if not SERVERS_ALLOWED:
        pytest.skip("needs a server")
    try:
        yield
    except NoEngine as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs a real server, and {error}")


async def eventually(check, seconds=60):
    """Wait for `check()`, plain or async, to be true. The deadline is there to end a failing test."""
    deadline = time.monotonic() + seconds
    while True:
        result = check()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, f"never became true: {inspect.getsource(check).strip()}"
        await asyncio.sleep(0.02)


async def insist(call):
    """Set a scene with a client whose deadline is short on purpose, and too short for a busy machine."""

    async def attempt():
        with suppress(Unavailable, PublishError):
            return await call()

    return await eventually(attempt)


class Recorder:
    """A worker that notes each message, and then does `act` with it."""

    def __init__(self, group="a", topics=("order",), act=None, **options):
        self.messages = []
        self.early = []
        self.worker = Worker(group)
        self._act = act
        for topic in topics:
            self.worker.on(topic, **options)(self._handle)

    async def _handle(self, message):
        if datetime.now(UTC) < message.due_at:
            self.early.append(message)
        self.messages.append(message)
        if self._act and inspect.isawaitable(result := self._act(message)):
            await result

    @property
    def bodies(self):
        return [message.body for message in self.messages]

    async def wait_for(self, count, seconds=60):
        await eventually(lambda: len(self.messages) >= count, seconds)
        assert not self.early
        return self.bodies

    async def up_to_now(self, mq, delay="300ms", topic="order"):
        """All the bodies that come before a marker that is due after `delay`.

        This shows what does not come. Use `wait_for` first for what does: the marker may overtake it.
        """
        marker = f"marker {time.monotonic()}"
        await mq.publish(topic, marker, delay=delay)
        await eventually(lambda: marker in self.bodies)
        await asyncio.sleep(0.2)  # Messages that are due together may run in any order.
        assert not self.early
        return [body for body in self.bodies if not str(body).startswith("marker ")]


class Site(AsyncExitStack):
    """An unused URL, and whatever a test starts on it."""

    def __init__(self, url, folder):
        super().__init__()
        self.url = url
        self.folder = folder

    async def client(self, url=None, **options):
        def connect():
            return self.enter_async_context(Client(url or self.url, **options))

        return await (insist(connect) if "timeout" in options else connect())

    async def run(self, worker, url=None, **options):
        """Run a worker, on a client of its own, until the test ends."""
        await self.enter_async_context(worker.running(await self.client(url, **options), grace="1s"))

    async def record(self, *args, url=None, **options):
        recorder = Recorder(*args, **options)
        await self.run(recorder.worker, url)
        return recorder

    def process(self, *arguments, url=None, **environment):
        """Start the command. `tests.apps.journal:worker` writes to `journal()`."""
        environment = {"MQDELAY_URL": url or self.url, "JOURNAL": str(self.folder / "journal"), **environment}
        command = [sys.executable, "-m", "mqdelay", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def journal(self, event):
        path = self.folder / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]


async def declare(mq, group="a", topic="order"):
    """Subscribe a group and consume nothing, as `mqdelay setup` does. A worker would take messages."""
    await session_of(mq).use().declare([Inbox(group, topic)])


async def dead_letters(mq, group="a", topic="order"):
    try:
        return await Admin(mq).dead_letters(group, topic, limit=None)
    except InvalidArgument as error:  # Its worker may be in another process, and still starting.
        assert "is not subscribed" in str(error)
        return []


async def wait_for_dead(mq, count, group="a", topic="order"):
    async def enough():
        letters = await dead_letters(mq, group, topic)
        return letters if len(letters) >= count else None

    return await eventually(enough)
