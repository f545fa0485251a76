"""Faults for a limited group: losing the process that leads it, and any other fault during a pause."""

import time

from chaos.brakes import PAUSE_WITHIN_SECONDS, TAKE_OVER_WITHIN_SECONDS
from chaos.faults import Harm
from chaos.history import Deposed, Paused, Start
from chaos.world import World
from mqdelay import BlockingClient
from mqdelay.admin import BlockingAdmin


def _depose(world: World) -> int:
    """Returns the number of the worker that leads."""
    world.wait_for(lambda history: history[Start], 60)
    deposed = Deposed(time.time(), max(world.recent[Start]).worker)
    world.record(deposed)
    return [process.name for process in world.roles["worker"]].index(deposed.worker)


def _await_takeover(world: World, number: int) -> None:
    name, since = world.roles["worker"][number].name, time.time()
    world.wait_for(
        lambda history: any(start.at > since and start.worker != name for start in history[Start]),
        TAKE_OVER_WITHIN_SECONDS + 1,
    )


def kill_the_leading_worker(world: World) -> None:
    number = _depose(world)
    world.roles["worker"][number].kill()
    _await_takeover(world, number)
    world.roles["worker"][number].start()


def cut_off_the_leading_worker(world: World) -> None:
    number = _depose(world)
    world.proxies[number].stall()
    _await_takeover(world, number)
    world.proxies[number].heal()  # It comes back while the new leader works off the backlog.


def replace_every_worker(world: World) -> None:
    for process in world.roles["worker"]:
        process.kill()
        process.start()
    for process in world.roles["worker"]:
        process.wait_until_ready()


def while_paused(harm: Harm) -> Harm:
    def inflict(world: World) -> None:
        with BlockingClient(world.url, timeout="30s") as mq:
            BlockingAdmin(mq).pause("a", world.topics[0])
        paused_at = time.time()
        time.sleep(PAUSE_WITHIN_SECONDS)
        harm.inflict(world)
        time.sleep(TAKE_OVER_WITHIN_SECONDS)  # Until then, it might only lack a leader.
        world.record(Paused(paused_at, time.time()))
        with BlockingClient(world.url, timeout="30s") as mq:
            BlockingAdmin(mq).resume("a")

    return Harm(f"{harm.name}, while paused", inflict)
