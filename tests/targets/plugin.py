"""The real delayed-message plugin. It is in no registry, so these are the only tests that CI may skip."""

import os
import secrets
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from harness import RabbitMQ
from tests.targets import Target, with_options

_MISSING = (
    "THE PLUGIN IS NOT TESTED: set MQDELAY_TEST_PLUGIN_FILE to its release (.ez) for RabbitMQ 4.0, "
    "or MQDELAY_TEST_PLUGIN_URL to a broker that has it and can be littered with queues"
)


def skip_loudly():
    warnings.warn(_MISSING, stacklevel=1)
    pytest.skip(_MISSING)


class Plugin(Target):
    name = server_key = "plugin"
    keeps_confirmed_through_a_kill = False

    def new_server(self):
        if release := os.environ.get("MQDELAY_TEST_PLUGIN_FILE"):
            return RabbitMQ("4.0", plugin_file=release, quick_restarts=True)
        return nullcontext(SimpleNamespace(url=os.environ.get("MQDELAY_TEST_PLUGIN_URL") or skip_loudly()))

    @contextmanager
    def fresh_url(self, server, tmp_path, topics, groups):
        if isinstance(server, RabbitMQ):
            url = server.new_vhost()
            yield with_options(url, delay="plugin")
            server.delete_vhost(url)
        else:
            yield with_options(server.url, namespace=f"t{secrets.token_hex(4)}", delay="plugin")


TARGETS = [Plugin()]
