"""The backends that the conformance suite runs on. Each module here lists its own in `TARGETS`."""

import importlib
import pkgutil
import secrets
from contextlib import contextmanager

import pytest

OTHER_VERSIONS = {"rabbitmq-3.10", "rabbitmq-4.0", "valkey"}
OTHER_TIMERS = {"wheel", "redis-expiry"}

# For what a backend's own code decides.
on_each_kind = pytest.mark.targets(where=lambda target: target.name not in OTHER_VERSIONS | OTHER_TIMERS)
# For what the server decides too, such as its limits, its counts and its order.
on_each_version = pytest.mark.targets(where=lambda target: target.name not in OTHER_TIMERS)
# For what depends on how a backend learns that a message is due.
on_each_timer = pytest.mark.targets(where=lambda target: target.name not in OTHER_VERSIONS)


class Target:
    name = None
    server_key = None
    """Targets with the same key share one server."""
    crosses_processes = True
    keeps_confirmed_through_a_kill = True

    def new_server(self):
        """A `harness.Server` that has not started, or None if the backend needs none."""

    @contextmanager
    def fresh_url(self, server, tmp_path, topics, groups):
        """A URL where nothing has been published. The test uses only these topics and groups."""
        yield with_options(server.url, namespace=f"t{secrets.token_hex(4)}")


def with_options(url, **options):
    for name, value in options.items():
        url += f"{'&' if '?' in url else '?'}{name}={value}"
    return url


def all_targets():
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return [target for module in modules for target in module.TARGETS]
