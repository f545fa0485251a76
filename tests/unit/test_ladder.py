"""The ladder's arithmetic, checked by following each route through the declarations it names."""

import random

import pytest
from hypothesis import example, given, seed
from hypothesis import strategies as st

from mqdelay._model.clock import Clock
from mqdelay._model.durations import to_ms
from mqdelay._model.limits import MAX_DELAY_MS
from mqdelay.backends.rabbitmq.topology.resources import Binding, Queue
from mqdelay.backends.rabbitmq.topology.routing import Router

ROUTER = Router("mqdelay")
ROCKETMQ_4_LEVELS = "1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h"


def waits_on(route):
    bindings = [
        item for resources in route.needs for item in resources.declarations if isinstance(item, Binding)
    ]
    exchange, waits = route.exchange, []
    while exchange != "mqdelay.topics":
        [step] = [
            binding.destination
            for binding in bindings
            if binding.source == exchange and binding.arguments.items() & route.headers.items()
        ]
        exchange = step.name
        if isinstance(step, Queue):
            waits.append(step.arguments["x-message-ttl"])
            exchange = step.arguments["x-dead-letter-exchange"]
    return waits


@seed(1)
@given(st.integers(0, MAX_DELAY_MS) | st.integers(0, 100_000))
@example(MAX_DELAY_MS)
@example(MAX_DELAY_MS - 10)
def test_the_rungs_add_up_to_the_delay_rounded_up(ms):
    assert 0 <= sum(waits_on(ROUTER.route("topics", ms))) - ms < 10


@pytest.mark.parametrize("delay", ROCKETMQ_4_LEVELS.split())
def test_a_round_delay_is_one_hop(delay):
    assert waits_on(ROUTER.route("topics", to_ms(delay))) == [to_ms(delay)]


def test_the_documented_routes():
    route = ROUTER.route("topics", to_ms("30m"))
    assert route.exchange == "mqdelay.level.10m"
    assert route.headers == {"mqdelay-10m": "3", "mqdelay-1h": "end", "mqdelay-to": "topics"}
    assert waits_on(ROUTER.route("topics", to_ms("1h30m5s"))) == [5000, to_ms("30m"), to_ms("1h")]


def test_any_number_of_delays_needs_81_queues():
    chance = random.Random(1)
    routes = [ROUTER.route("topics", chance.randrange(MAX_DELAY_MS)) for _ in range(10_000)]
    assert (
        len({resources.name for route in routes for resources in route.needs if ".wait." in resources.name})
        == 81
    )


@seed(1)
@given(st.integers(0, 2**62), st.integers(1, MAX_DELAY_MS), st.integers(0, 10**7))
def test_a_due_time_is_never_early_and_its_wait_never_grows(now_ns, delay_ms, elapsed_ns):
    due_ms = Clock(lambda: now_ns).due_after(delay_ms)
    assert due_ms * 10**6 >= now_ns + delay_ms * 10**6
    assert Clock(lambda: now_ns + elapsed_ns).wait_until(due_ms) <= delay_ms


@seed(1)
@given(st.integers(0, 49_999), st.sampled_from([10, 100, 250, 1000]))
def test_a_wait_that_is_released_ahead_is_short_by_at_most_a_step_and_the_trip(wait_ms, step_ms):
    waited_ms = sum(waits_on(ROUTER.route_ahead(step_ms, "topics", wait_ms)))
    assert wait_ms - step_ms - 10 < waited_ms <= max(0, wait_ms - 10)
    assert waited_ms % step_ms == 0


@pytest.mark.parametrize(
    ("wait", "rungs"),
    [("30m", ["30m"]), ("59.999s", ["1m"]), ("30m5.234s", ["200ms", "5s", "30m"]), ("5s", ["900ms", "4s"])],
)
def test_a_long_round_wait_is_not_released_ahead(wait, rungs):
    assert waits_on(ROUTER.route_ahead(100, "topics", to_ms(wait))) == list(map(to_ms, rungs))
