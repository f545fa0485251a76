import os
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support import ROOT


class Example:
    """Runs an example's commands in a scratch folder, with a socket for its web server."""

    def __init__(self, site):
        self.environment = {"MQDELAY_URL": site.url}
        self._site = site
        self._socket = site.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.fd = self._socket.fileno()
        url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.web = httpx.AsyncClient(base_url=url, trust_env=False, timeout=60)
        site.push_async_callback(self.web.aclose)

    def choose(self, name, **environment):
        self.environment |= {"PYTHONPATH": str(ROOT / "examples" / name), **environment}

    def start(self, *command):
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=self._site.folder,
            env=os.environ | self.environment,
            pass_fds=[self.fd],
        )
        self._site.callback(process.wait)
        self._site.callback(process.terminate)
        return process

    async def get(self, path):
        return (await self.web.get(path)).json()


@pytest.fixture
def example(site):
    return Example(site)
