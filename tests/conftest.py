"""Runs each test that takes `site` on every target, and checks every test for leaks.

Narrow a test with `@pytest.mark.targets("rabbitmq-4.3")` or `@pytest.mark.targets(where=predicate)`,
and a run with `-k rabbitmq-4.3`.
"""

import asyncio
import gc
import threading
from contextlib import ExitStack
from itertools import cycle

import pytest

from tests import support
from tests.support import Site, enter_server
from tests.targets import all_targets

TARGETS = all_targets()

# A lane is tests that run one after another in one process, on a server that it starts for them. Tests
# mostly wait, so a group with many is dealt into several lanes, of about three minutes each. Lanes start
# in this order, so that no long one is left to run alone at the end.
LANES = {
    "rocketmq-cluster": 1,
    "rocketmq": 3,
    "rabbitmq-4.0": 2,
    "rabbitmq-3.10": 2,
    "rabbitmq-4.3": 6,
    "chaos": 1,
    "rabbitmq-cluster": 1,
    "postgres": 3,
    "redis": 2,
}


def pytest_addoption(parser):
    parser.addoption("--no-servers", action="store_true", help="leave out the tests that start a container")
    parser.addoption("--eager", action="store_true", help="give every event loop eager tasks")


def pytest_configure(config):
    support.SERVERS_ALLOWED = not config.getoption("--no-servers")
    config.addinivalue_line("markers", "targets(*names, where=None): the targets that a test applies to")
    config.addinivalue_line(
        "markers", "names(topics, groups): what a test uses, for servers that must be told"
    )


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    targets = TARGETS
    for mark in metafunc.definition.iter_markers("targets"):
        assert set(mark.args) <= {target.name for target in TARGETS}, f"unknown target in {mark.args}"
        applies = mark.kwargs.get("where", lambda target, names=mark.args: target.name in names)
        targets = [target for target in targets if applies(target)]
    # A process has servers of its own and runs one test at a time, so any test may kill them.
    params = [
        pytest.param(t, id=t.name, marks=pytest.mark.xdist_group(t.server_key) if t.server_key else ())
        for t in targets
    ]
    metafunc.parametrize("target", params)


def lane_of(item):
    """pytest-xdist keeps together the tests with the same groups. A lane's number sorts before its name."""
    return tuple(sorted({mark.args[0] for mark in item.iter_markers("xdist_group")})) if item else ()


def deal_into_lanes(items):
    turns = {(group,): cycle(range(count)) for group, count in LANES.items()}
    for item in items:
        if turn := turns.get(lane_of(item)):
            item.add_marker(pytest.mark.xdist_group(str(next(turn))))


def place_of(item):
    if lane := lane_of(item):
        return [*LANES, lane[-1]].index(lane[-1]), lane
    # Of the rest, those that run a worker take longest.
    return len(LANES) + (1 if "site" in item.fixturenames else 2), lane


def needs_server(item):
    if "target" in item.fixturenames:
        return item.callspec.params["target"].server_key or "own_server" in item.fixturenames
    return {"shared_server", "own_server"} & set(item.fixturenames)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not support.SERVERS_ALLOWED:  # Those that ask for one only as they run are skipped then.
        items[:] = [item for item in items if not needs_server(item)]
    if hasattr(config, "workerinput"):  # One process would gain nothing by starting a server again.
        deal_into_lanes(items)
    items.sort(key=place_of)


class SharedServers(ExitStack):
    def __init__(self):
        super().__init__()
        self._started = {}

    def __call__(self, key, make):
        if key not in self._started:
            self._started[key] = enter_server(self, make())
            self.callback(self._started.pop, key)
        return self._started[key]


SHARED_SERVERS = SharedServers()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if lane_of(nextitem) != lane_of(item):  # An idle broker takes up to a quarter of a core.
            SHARED_SERVERS.close()


@pytest.fixture(scope="session")
def shared_server():
    """`shared_server(key, make)` starts a server on first use, and keeps it until the lane ends."""
    with SHARED_SERVERS:
        yield SHARED_SERVERS


@pytest.fixture
def own_server():
    """`own_server(RabbitMQ(...))` starts a server for this test alone."""
    with ExitStack() as stack:
        yield lambda server: enter_server(stack, server)


@pytest.fixture
def server(target, shared_server):
    return shared_server(target.server_key, target.new_server) if target.server_key else None


@pytest.fixture
async def site(request, target, server, tmp_path, no_leaked_tasks):
    mark = request.node.get_closest_marker("names")
    names = {"topics": ["order", "other"], "groups": ["a", "b"], **(mark.kwargs if mark else {})}
    with target.fresh_url(server, tmp_path, **names) as url:
        async with Site(url, tmp_path) as site:
            yield site


@pytest.fixture
async def mq(site):
    return await site.client()


@pytest.fixture
async def no_leaked_tasks():
    unhandled = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: unhandled.append(context))
    yield
    await asyncio.sleep(0)
    gc.collect(1)
    assert not asyncio.all_tasks() - {asyncio.current_task()}
    assert not unhandled


@pytest.fixture(autouse=True, scope="session")
def eager_tasks(request):
    plain = asyncio.BaseEventLoop.__init__

    def eager(loop):
        plain(loop)
        loop.set_task_factory(asyncio.eager_task_factory)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--eager"):
            patch.setattr(asyncio.BaseEventLoop, "__init__", eager)
        yield


@pytest.fixture(autouse=True)
def no_leaked_threads():
    before = set(threading.enumerate())
    yield
    started = [
        thread for thread in set(threading.enumerate()) - before if "pytest_timeout" not in thread.name
    ]
    for thread in started:
        thread.join(5)
    assert not [thread.name for thread in started if thread.is_alive()]
