"""Random calls on keys, by processes that are each killed at another step, against a model.

The tests run it on one broker. `python -m chaos.key_model` runs it on three nodes, and then has a worker
drain during an alarm from a node whose replica lacks the cancels.
"""

import asyncio
import multiprocessing
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from chaos import key_steps
from harness import RabbitCluster
from mqdelay import Client, Outgoing, Worker
from mqdelay._client.client import session_of
from mqdelay._model.envelope import Inbox

TOPIC = "order"
# A message under a `wait` key is looked up. One under a `run` key is due at once, and handled at the end.
KEYS = [f"{family}:{customer}:{n}" for family in ("wait", "run") for customer in "ab" for n in range(3)]
CALLS_PER_PROCESS = 400


class Call(NamedTuple):
    verb: str
    key: str
    id: str


class Model:
    """For each key, the messages that may be current. If the key is `certain`, at least one of them is."""

    def __init__(self) -> None:
        self.possible: defaultdict[str, set[str]] = defaultdict(set)
        self.certain: set[str] = set()

    def note(self, call: Call, returned: bool) -> None:
        verb, key, id = call
        if verb.startswith("cancel"):
            for covered in [each for each in KEYS if each.startswith(key)]:
                self.certain.discard(covered)
                if returned:
                    self.possible[covered] = set()
        elif verb == "publish" or (verb == "offer" and key not in self.certain):
            earlier = set() if returned and verb == "publish" else self.possible[key]
            self.possible[key] = earlier | {id}
            if returned:
                self.certain.add(key)

    def check(self, key: str, ids: set[str], when: str) -> None:
        assert ids <= self.possible[key], f"{when}, {key} has the withdrawn {ids - self.possible[key]}"
        assert ids or key not in self.certain, f"{when}, {key} has lost {self.possible[key]}"


def draw_calls(seeded: random.Random, name: str) -> list[Call]:
    calls = []
    for number in range(CALLS_PER_PROCESS):
        key = seeded.choice(KEYS)
        on_waiting = ["offer", "offer", "postpone", "get"] if key.startswith("wait") else []
        verb = seeded.choice([*["publish"] * 6, "cancel", "cancel", "cancel-prefix", *on_waiting])
        calls.append(Call(verb, key[:-1] if verb == "cancel-prefix" else key, f"{name} {number}"))
    return calls


async def make(mq: Client, call: Call) -> None:
    verb, key, id = call
    if verb in ("publish", "offer"):
        delay = "1h" if key.startswith("wait") else "0s"
        await mq.publish(TOPIC, None, key=key, id=id, delay=delay, replace=verb == "publish")
    elif verb == "cancel":
        await mq.cancel(TOPIC, key=key)
    elif verb == "cancel-prefix":
        await session_of(mq).use().keys.cancel_prefix(TOPIC, key)
    elif verb == "postpone":
        await mq.reschedule(TOPIC, key=key, delay="2h")
    else:
        await mq.get(TOPIC, key=key)


def be_victim(url: str, step: str, calls: list[Call], folder: Path) -> None:
    async def main() -> None:
        worker = Worker("killed")
        worker.on(TOPIC)(lambda message: None)
        async with Client(url) as mq, worker.running(mq):
            for done, call in enumerate(calls, 1):
                await make(mq, call)
                (folder / "done").write_text(str(done))
                if done == 8 and step not in key_steps.READING_A_STREAM:
                    key_steps.stop_after(step, folder / key_steps.REACHED)

    key_steps.make_snapshots_small()
    if step in key_steps.READING_A_STREAM:
        key_steps.stop_after(step, folder / key_steps.REACHED)
    asyncio.run(main())


async def until(condition: Callable[[], object], failure: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, failure
        await asyncio.sleep(0.02)


async def kill_after(url: str, step: str, calls: list[Call]) -> int:
    """Returns how many of the calls had returned."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["chaos.key_steps", "harness", "mqdelay._worker.worker"])
    with tempfile.TemporaryDirectory() as name:
        (done := Path(name, "done")).write_text("0")
        sign = Path(name, key_steps.REACHED)
        victim = context.Process(target=be_victim, args=(url, step, calls, Path(name)))
        victim.start()
        try:
            await until(lambda: sign.exists() or not victim.is_alive(), f"stuck before {step!r}")
            assert sign.exists(), f"the process ended before the step {step!r}"
        finally:
            victim.kill()
            victim.join()
        return int(done.read_text())


async def run_model(urls: list[str], steps: Iterable[str], seed: int = 0) -> None:
    """Each process takes one of the URLs, which all reach the same namespace."""
    model, seeded = Model(), random.Random(seed)
    async with Client(urls[0]) as veteran:
        await session_of(veteran).use().declare([Inbox("final", TOPIC), Inbox("killed", TOPIC)])
        for step in steps:
            calls = draw_calls(seeded, step)
            done = await kill_after(seeded.choice(urls), step, calls)
            for number, call in enumerate(calls[: done + 1]):
                model.note(call, returned=number < done)
            async with Client(seeded.choice(urls)) as newcomer:
                for mq in (newcomer, veteran):
                    keys = [key for key in KEYS if key.startswith("wait")]
                    found = await asyncio.gather(*(mq.get(TOPIC, key=key) for key in keys))
                    for key, pending in zip(keys, found, strict=True):
                        model.check(key, {pending.id} if pending else set(), f"after a kill at {step!r}")

        await veteran.publish(TOPIC, None, key="last")
    worker, ran = Worker("final"), defaultdict(set)
    worker.on(TOPIC)(lambda message: ran[message.key].add(message.id))
    keys = [key for key in KEYS if key.startswith("run")]
    async with Client(seeded.choice(urls)) as mq, worker.running(mq):
        await until(lambda: {"last", *(model.certain & {*keys})} <= ran.keys(), "a message never ran")
        await asyncio.sleep(1.5)  # One that was put off comes round by now.
    for key in keys:
        model.check(key, ran[key], "in the end")


async def drain_beside_a_lagging_replica(cluster: RabbitCluster) -> None:
    leader, _, lagging = cluster.nodes
    topic, worker, ran = "lag", Worker("a"), []
    worker.on(topic)(lambda message: ran.append(message.body))
    async with Client(leader.url) as mq:  # A stream's leader is on the node where it is declared.
        await session_of(mq).use().declare([Inbox("a", topic)])
        await mq.publish_many(Outgoing(topic, n, key=n) for n in range(200))
        name = f'rabbit_misc:r(<<"/">>, queue, <<"mqdelay.keys.{topic}">>)'
        replica = f"""{{ok, Q}} = rabbit_amqqueue:lookup({name}),
            {{ok, Members}} = rabbit_stream_coordinator:members(maps:get(name, amqqueue:get_type_state(Q))),
            {{Pid, replica}} = maps:get(node(), Members),"""
        # The replica stops reading from its leader, and still serves readers what it has.
        socket = f"""{replica}
            [Socket] = [P || P <- element(2, process_info(Pid, links)), is_port(P),
                element(1, inet:peername(P)) =:= ok],"""
        await asyncio.sleep(1)
        lagging.ctl("eval", f"{socket} inet:setopts(Socket, [{{active, false}}]).")
        await asyncio.gather(*(mq.cancel(topic, key=n) for n in range(1, 200, 2)))
    leader.ctl("set_disk_free_limit", "1000000GB")
    await asyncio.sleep(2)
    async with Client(lagging.url) as mq, worker.running(mq):
        await asyncio.sleep(12)
        assert not ran, f"{len(ran)} messages ran on the word of a replica that lags"
        lagging.ctl("eval", f"{socket} inet:setopts(Socket, [{{active, true}}]).")
        await until(lambda: len(ran) >= 100, "the worker did not drain during the alarm")
        await asyncio.sleep(1)
        assert any(node["disk_free_alarm"] for node in leader.api("GET", "nodes"))
    assert sorted(ran) == list(range(0, 200, 2))
    leader.ctl("set_disk_free_limit", "50MB")


def main(seed: int) -> None:
    with RabbitCluster() as cluster:
        asyncio.run(run_model([node.url for node in cluster.nodes], key_steps.STEPS, seed))
        print(f"The model held through kills at {len(key_steps.STEPS)} steps, on three nodes.")
        asyncio.run(drain_beside_a_lagging_replica(cluster))
        print("A worker drained during an alarm, and waited for its replica rather than miss a cancel.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
