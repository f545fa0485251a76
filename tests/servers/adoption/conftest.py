import asyncio
import os
import subprocess
import sys

import pytest

from mqdelay.backends.rabbitmq.last_hop import LastHop
from tests.servers.adoption.theirs import Theirs
from tests.support import ROOT


@pytest.fixture
async def theirs(site):
    return await Theirs.on(site)


@pytest.fixture
def broker_alone(monkeypatch):
    """As if each client had exited by the time that its messages fell due."""

    async def read_nothing(*_):
        pass

    monkeypatch.setattr(LastHop, "read", read_nothing)


@pytest.fixture
def command(site):
    """Run `mqdelay` to its end, and return what it printed."""

    async def run(*arguments, url=None, status=0):
        environment = os.environ | {"MQDELAY_URL": url or site.url, "JOURNAL": str(site.folder / "journal")}
        argv = [sys.executable, "-m", "mqdelay", *arguments]
        done = await asyncio.to_thread(
            subprocess.run, argv, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run
