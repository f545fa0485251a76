"""Random publishes, replacements, cancels, failures and restarts, against a dict."""

import asyncio
from contextlib import AsyncExitStack
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from mqdelay import Client, Retry, Snooze, Worker
from tests.support import eventually

KEYS = st.sampled_from("xyz")
GROUPS = ("a", "b")


class World:
    """Two groups whose handlers put a message off until it is released, so that no step races a timer."""

    def __init__(self, url):
        self.url = url
        self.released, self.failing, self.handled, self.expected = set(), set(), set(), set()
        self.numbers = count()
        self.running = AsyncExitStack()

    async def restart(self):
        await self.running.aclose()
        self.mq = await self.running.enter_async_context(Client(self.url))
        for group in GROUPS:
            client = await self.running.enter_async_context(Client(self.url))
            await self.running.enter_async_context(self._worker(group).running(client))

    def _worker(self, group):
        worker = Worker(group)

        @worker.on("order", retry=["10ms"])
        async def handle(message):
            number = message.body
            if group == "a" and number in self.failing and message.attempt == 1:
                raise Retry
            if number not in self.released:
                raise Snooze("30ms")
            self.handled.add((group, number))

        return worker


class KeysMachine(RuleBasedStateMachine):
    def __init__(self, world, run, prefix):
        super().__init__()
        self.world, self.run, self.prefix = world, run, prefix
        self.current, self.published = {}, set()

    @rule(key=KEYS, delay=st.sampled_from(["0s", "50ms"]), fails=st.booleans())
    def publish(self, key, delay, fails):
        number = self.current[key] = next(self.world.numbers)
        self.published.add(number)
        if fails:
            self.world.failing.add(number)
        self.run(self.world.mq.publish("order", number, key=self.prefix + key, delay=delay))

    @rule(key=KEYS)
    def cancel(self, key):
        self.current.pop(key, None)
        self.run(self.world.mq.cancel("order", key=self.prefix + key))

    @rule()
    def restart(self):
        self.run(self.world.restart())

    @rule(ms=st.sampled_from([5, 60]))
    def let_time_pass(self, ms):
        self.run(asyncio.sleep(ms / 1000))

    def teardown(self):
        # An attempt past its check runs on, so those end before anything is released.
        self.restart()
        self.world.released |= self.published
        self.world.expected |= {(group, number) for group in GROUPS for number in self.current.values()}
        self.run(eventually(lambda: self.world.handled >= self.world.expected))
        assert self.world.handled == self.world.expected


@pytest.mark.timeout(400)
async def test_exactly_the_current_messages_run(site):
    world, loop, examples = World(site.url), asyncio.get_running_loop(), count()
    await world.restart()
    site.push_async_callback(world.running.aclose)

    @seed(1)
    def machine():
        return KeysMachine(
            world, lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(), f"{next(examples)}-"
        )

    options = settings(
        max_examples=6,
        stateful_step_count=16,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    await asyncio.to_thread(run_state_machine_as_test, machine, settings=options)
    await asyncio.sleep(1.5)  # Anything withdrawn that still circles would come round by now.
    assert world.expected
    assert world.handled == world.expected
