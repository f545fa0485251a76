"""Running one scenario: start, inflict the faults, let everything arrive, and judge."""

import logging
import os
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from chaos import brakes
from chaos.checker import Checker, leaks, levels, recovery
from chaos.faults import Harm
from chaos.history import Dead, End, Fault, History, Postponement, Publish, Sample
from chaos.scenarios import Scenario
from chaos.stalls import FREED_STALL_SECONDS, RETRY_SECONDS, STOCK_STALL_SECONDS, stalls_after_restarts
from chaos.watch import watching_rungs
from chaos.world import World
from harness import RabbitMQ
from mqdelay import BlockingClient
from mqdelay.admin import BlockingAdmin

_log = logging.getLogger("chaos")

RECOVERY_PATIENCE_SECONDS = 90
DRAIN_PATIENCE_SECONDS = STOCK_STALL_SECONDS  # It is longer than a skew too.
STRAGGLER_SECONDS = 3


@dataclass(frozen=True)
class Result:
    figures: dict[str, float]
    violations: dict[str, list]
    levels: dict[tuple[str, str], tuple[float, float]]


def run(scenario: Scenario, seed: int, folder: Path) -> Result:
    folder.mkdir(parents=True)
    began = time.time()
    with World(folder, str(seed), scenario.rate) as world:
        scenario.build(world)
        schedule = [*scenario.first, *world.random.sample(scenario.shuffled, len(scenario.shuffled))]
        schedule += scenario.last
        try:
            world.enter_context(watching_rungs(world))
            world.start()
            _await_delivery(world, time.time())
            started = time.time()
            for number, harm in enumerate(schedule, 1):
                _inflict(world, harm)
                time.sleep(max(0, started + scenario.soak_seconds * number / len(schedule) - time.time()))
                if scenario.soak_seconds:
                    _sample_broker(world)
            history = _drain(world)
        finally:
            for number, server in enumerate(world.servers, 1):
                (folder / f"server-{number}.log").write_text(server.logs())
    return _judge(scenario, world, history, time.time() - began)


def _inflict(world: World, harm: Harm) -> None:
    time.sleep(world.random.uniform(1, 3))
    world.recent.catch_up(world.folder).forget()
    began, boots = time.time(), [server.ready_at for server in world.servers]
    harm.inflict(world)
    fault = Fault(began, harm.name, time.time(), boots != [server.ready_at for server in world.servers])
    world.record(fault)
    seconds = _await_delivery(world, fault.healed_at, fault.restarted and _may_stall(world))
    details = (world.folder.name, harm.name, fault.healed_at - began, seconds, os.getloadavg()[0])
    _log.info("%s: %s took %.1fs; delivering %.1fs later, at load %.1f", *details)


def _await_delivery(world: World, since: float, may_stall: bool = False) -> float:
    patience = RECOVERY_PATIENCE_SECONDS + may_stall * RETRY_SECONDS
    world.wait_for(lambda history: recovery(history, since, world.ends) < patience, patience, pause=0.5)
    return recovery(world.recent, since, world.ends)


def _may_stall(world: World) -> bool:
    """Whether a restart may stall a rung in the way that no client can end."""
    return any(isinstance(s, RabbitMQ) and s.version == "4.3" and not s.tuned for s in world.servers)


def _sample_broker(world: World) -> None:
    if isinstance(broker := world.servers[0], RabbitMQ):
        totals = broker.api("GET", "overview")["object_totals"]
        gauges = {name: totals[name] for name in ("connections", "channels", "consumers")}
        world.record(Sample(time.time(), "broker", gauges))


def _drain(world: World) -> History:
    """Stop the publishers, and the rest once nothing is missing. Returns the whole history."""
    for publisher in world.roles["publisher"]:
        publisher.terminate()
    history = History().catch_up(world.folder)
    # What should not arrive must have its chance to.
    last_due = max(event.due for event in [*history[Publish], *history[Postponement]])
    time.sleep(max(0, last_due - time.time()) + STRAGGLER_SECONDS)
    deadline = time.monotonic() + DRAIN_PATIENCE_SECONDS
    while _anything_is_missing(world, history) and time.monotonic() < deadline:
        time.sleep(STRAGGLER_SECONDS)
    for process in world.roles["daemon"] + world.roles["worker"]:
        process.terminate()
    _record_dead_letters(world, history)
    return history.catch_up(world.folder)


def _anything_is_missing(world: World, history: History) -> bool:
    missing = Checker(history.catch_up(world.folder), world.groups).lost()
    if missing:
        _record_dead_letters(world, history)
    return bool(missing)


def _record_dead_letters(world: World, history: History) -> None:
    # A bridge's consumer rejects nothing, and has no dead letters to list.
    if any(end.verdict == "reject" for end in history[End]):
        with BlockingClient(world.url, timeout="30s") as mq:
            for group, topic in product(world.groups, world.topics):
                letters = BlockingAdmin(mq).dead_letters(group, topic, limit=None)
                world.record(*(Dead(letter.id, group, letter.error) for letter in letters))


def _judge(scenario: Scenario, world: World, history: History, seconds: float) -> Result:
    checker = Checker(history, world.groups)
    stalls = stalls_after_restarts(history)
    excuses, stall_limit = (stalls, STOCK_STALL_SECONDS) if _may_stall(world) else ([], FREED_STALL_SECONDS)
    recoveries = {fault: recovery(history, fault.healed_at, world.ends, excuses) for fault in history[Fault]}
    violations = checker.violations() | brakes.violations(history if world.is_limited else History())
    violations["slow recoveries"] = [item for item in recoveries.items() if item[1] > scenario.recovery_limit]
    hold_ups = checker.hold_ups(excuses)
    violations["held up"] = [item for item in hold_ups.items() if item[1] > scenario.hold_up_limit]
    violations["long stalls"] = [stall for stall in stalls if stall.seconds > stall_limit]
    violations["leaks"] = leaks(history) if scenario.soak_seconds else []
    clocks_right_at = max((fault.healed_at for fault in history[Fault] if "skew" in fault.name), default=0)
    figures = {
        **checker.figures(),
        "recovery": round(max(recoveries.values()), 1),
        "takeover": round(max(brakes.takeovers(history).values(), default=0), 1),
        "hold-up": round(max(hold_ups.values(), default=0), 1),
        "lateness": round(checker.greatest_lateness(clocks_right_at), 1),
        "stall": round(max((stall.seconds for stall in stalls), default=0)),
        "seconds": round(seconds),
    }
    return Result(figures, violations, levels(history) if scenario.soak_seconds else {})
