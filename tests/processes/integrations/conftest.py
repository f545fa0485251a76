import os
import subprocess
import sys
from urllib.parse import urlsplit

import pika
import pytest

from harness import Proxy
from tests.support import ROOT


@pytest.fixture
def start(site):
    """Run a Python command until the test ends. It can write to `site.journal`."""

    def start(*arguments, python=sys.executable, path=ROOT, **environment):
        environment = {
            "MQDELAY_URL": site.url,
            "JOURNAL": str(site.folder / "journal"),
            "PYTHONPATH": os.pathsep.join([str(path), str(ROOT)]),
            **environment,
        }
        process = subprocess.Popen([python, *arguments], cwd=site.folder, env=os.environ | environment)
        site.callback(process.wait)
        site.callback(process.terminate)
        return process

    return start


class Queues:
    """What is in a test's virtual host."""

    def __init__(self, url, server, channel):
        self.vhost = urlsplit(url).path.removeprefix("/")
        self.channel = channel
        self._server = server

    def take(self, queue):
        """The next message's properties and body, or None."""
        method, properties, body = self.channel.basic_get(queue, auto_ack=True)
        return method and (properties, body)

    def depth(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count

    def names(self):
        listed = self._server.api("GET", f"queues/{self.vhost}?columns=name&disable_stats=true")
        return [queue["name"] for queue in listed]

    def waiting(self):
        return sum(self.depth(name) for name in self.names() if ".wait." in name)

    def set_policy(self, pattern, definition):
        self._server.api("PUT", f"policies/{self.vhost}/test", {"pattern": pattern, "definition": definition})


@pytest.fixture
def queues(site, server):
    with pika.Connection(pika.URLParameters(site.url)) as connection:
        yield Queues(site.url, server, connection.channel())


@pytest.fixture
def proxy(site):
    return site.enter_context(Proxy(site.url))
