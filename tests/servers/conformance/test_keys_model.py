"""Random publishes, look-ups, moves, cancels, failures and restarts, against a dict."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from itertools import count, product

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from mqdelay import Client, Receipt, Retry, Snooze, Unavailable, Unsupported, Worker
from tests.support import eventually

KEYS = st.sampled_from("xy")
LONG = "1h"
DELAYS = st.sampled_from(["0s", "50ms", LONG, LONG])
GROUPS = ("a", "b")


class World:
    """Two groups whose handlers put a message off until it is released, so that no step races a timer."""

    def __init__(self, url):
        self.url = url
        self.released, self.failing, self.handled, self.expected = set(), set(), set(), set()
        self.is_broker = url.startswith(("amqp", "rocketmq"))
        self.not_before, self.early = {}, []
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
            number, now = message.body, datetime.now(UTC)
            if now < self.not_before.get(message.id, now):
                self.early.append(message)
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
        self.current, self.published = defaultdict(set), set()
        """For each key, the messages that are due or about to be, and not withdrawn."""
        self.waiting = {}
        """For each key, the number and the receipt of the message that waits for longer than the test."""

    def _publish(self, key, delay, fails=False, replace=True):
        number = next(self.world.numbers)
        self.published.add(number)
        if fails:
            self.world.failing.add(number)
        mq = self.world.mq
        receipt = self.run(mq.publish("order", number, key=self.prefix + key, delay=delay, replace=replace))
        if replace:
            self._withdraw(key)
        if key in self.waiting:
            assert receipt == self.waiting[key][1]
        elif delay == LONG:
            self.waiting[key] = number, receipt
        else:
            self.current[key].add(number)
        return receipt

    def _withdraw(self, key):
        self.current.pop(key, None)
        self.waiting.pop(key, None)

    def _reschedule(self, key, **when):
        return self.run(self.world.mq.reschedule("order", key=self.prefix + key, **when))

    @initialize(key=KEYS)
    def start_with_a_postponed_message(self, key):
        self._publish(key, LONG)
        self.postpone(key)

    @rule(key=KEYS, delay=DELAYS, fails=st.booleans())
    def publish(self, key, delay, fails):
        self._publish(key, delay, fails)

    @rule(key=KEYS, delay=DELAYS, fails=st.booleans())
    def publish_unless_one_waits(self, key, delay, fails):
        self.get(key)
        self._publish(key, delay, fails, replace=False)

    @rule(key=KEYS)
    def get(self, key):
        """It also lets a short delay end, so that the next step does not race it."""

        async def agrees():
            pending = await self.world.mq.get("order", key=self.prefix + key)
            if key in self.waiting:
                assert Receipt(pending.id, pending.due_at) == self.waiting[key][1]
                return True
            assert pending is None or self.current[key]
            return pending is None

        self.run(eventually(agrees, 10))

    @rule(key=KEYS)
    def postpone(self, key):
        self.get(key)
        if key not in self.waiting:
            assert self._reschedule(key, delay=LONG) is None
            return
        number, old = self.waiting[key]
        new = Receipt(old.id, old.due_at + timedelta(minutes=1))
        assert self._reschedule(key, at=new.due_at) == new
        self.waiting[key] = number, new

    @rule(key=KEYS)
    def bring_forward(self, key):
        self.get(key)
        if key not in self.waiting:
            assert self._reschedule(key, delay="0s") is None
        elif self.world.is_broker:
            with pytest.raises(Unsupported):
                self._reschedule(key, delay="0s")
        else:
            number, old = self.waiting.pop(key)
            assert self._reschedule(key, delay="0s").id == old.id
            self.current[key].add(number)

    @rule(key=KEYS)
    def race_a_postponement_with_the_due_time(self, key):
        old = self._publish(key, "100ms")
        with suppress(Unavailable):
            if new := self._reschedule(key, at=old.due_at + timedelta(milliseconds=200)):
                self.world.not_before[new.id] = new.due_at

    @rule(key=KEYS)
    def cancel(self, key):
        self._withdraw(key)
        self.run(self.world.mq.cancel("order", key=self.prefix + key))

    @rule()
    def restart(self):
        self.run(self.world.restart())

    @rule(ms=st.sampled_from([5, 60]))
    def let_time_pass(self, ms):
        self.run(asyncio.sleep(ms / 1000))

    def teardown(self):
        # A few short examples may skip a rule, so these always run, from whatever state was reached.
        for key in "xy":
            self.publish_unless_one_waits(key, LONG, fails=False)
            self.bring_forward(key)
        # An attempt past its check runs on, so those end before anything is released.
        self.restart()
        self.world.released |= self.published
        self.world.expected |= set(product(GROUPS, set().union(*self.current.values())))
        self.run(eventually(lambda: self.world.handled >= self.world.expected))
        assert self.world.handled == self.world.expected


@pytest.mark.timeout(400)
async def test_exactly_the_current_messages_run(site):
    world, loop, examples = World(site.url), asyncio.get_running_loop(), count()
    await world.restart()
    site.push_async_callback(world.running.aclose)

    @seed(2)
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
    assert not world.early
    assert world.handled == world.expected
