"""Dead letters, the bridge, and the import from the plugin."""

import json
import random
import time
from base64 import b64encode
from collections.abc import Callable

from benchmarks.rig.processes import RunFailed
from benchmarks.rig.stage import Stage
from benchmarks.workloads.delivery import HOUR_MS

FEW = 20
BRIDGE = "--from bench --to amq.fanout"
# As AMQP encodes them: a content type of application/json, and nothing else.
PROPERTIES = b64encode(b"\x80\x00\x10application/json").decode()


def dead_letters(stage: Stage, count: int) -> dict:
    """List a few, then all, then a few again. Replay them, let them fail again, and drop them."""
    stage.start(workers=0)
    count, figures = stage.scaled(count), {}
    stage.publish(stage.numbers(count), "after", delay_ms=0)
    for action in ("list", "replay", "drop"):
        if action != "replay":
            stage.own("fail", count=count)
            _expect("ready and dead messages", lambda: stage.own("counts")[0], [0, count])
        if action == "list":
            figures["first_few_ms"] = stage.own("list", limit=FEW)[1] * 1000
        if action == "replay":
            figures["few_again_ms"] = stage.own("list", limit=FEW)[1] * 1000
        done, seconds, _ = stage.own(action)
        if done != count:
            raise RunFailed(f"the {action} met {done} letters, not {count}")
        figures[f"{action}_per_s"] = count / seconds
    _expect("ready and dead messages", lambda: stage.own("counts")[0], [0, 0])
    return figures


def empty_topics(stage: Stage, count: int) -> dict:
    """List the dead letters of a group that has none."""
    stage.producer = stage.new_producer()
    stage.own("subscribe", count=stage.scaled(count))
    return {"list_ms": stage.own("list_all_topics")[1] * 1000}


def bridge(stage: Stage, count: int, keyed: bool = False) -> dict:
    """A bridge starts on a backlog of messages with a delay of an hour."""
    stage.spawn("setup", f"mqdelay setup {BRIDGE}").finish()
    stage.producer, count = stage.new_producer(), stage.scaled(count)
    stage.publish(stage.numbers(count), "at", due_ms=0, keyed=keyed)
    stage.own("until_backlog_is", count=count)
    stage.workers = [process := stage.spawn("worker", f"mqdelay bridge {BRIDGE}")]
    process.wait_for_log("now reads from")
    before = stage.cpu_seconds()
    _, seconds, _ = stage.own("until_backlog_is", count=0)
    cpu = {f"{role}_us": (now - before[role]) / count * 1e6 for role, now in stage.cpu_seconds().items()}
    _expect_in_rungs(stage, count)
    return {"per_s": count / seconds} | cpu


def plugin_import(stage: Stage, count: int) -> dict:
    """Due times are random, from an hour to 30 days away. The command's start is timed too."""
    stage.producer, count, file = stage.new_producer(), stage.scaled(count), stage.folder / "export.jsonl"
    file.write_text("\n".join(map(json.dumps, _export(stage.numbers(count)))))
    began = time.perf_counter()
    stage.spawn("command", f"mqdelay plugin import {file} --to amq.fanout").finish()
    seconds = time.perf_counter() - began
    _expect_in_rungs(stage, count)
    return {"per_s": count / seconds}


def _export(numbers: range) -> list[dict]:
    now_ms, chance = int(time.time() * 1000), random.Random(0)
    times = sorted(now_ms + chance.randrange(HOUR_MS, 720 * HOUR_MS) for _ in numbers)
    alike = {"routing_keys": ["bench"], "properties": PROPERTIES, "body": b64encode(b"7" * 100).decode()}
    return [
        {"mqdelay_export": 1, "vhost": "%2F", "exchange": "bench", "messages": len(numbers), "left": 0},
        *({"id": str(n), "due_ms": due_ms, **alike} for n, due_ms in zip(numbers, times, strict=True)),
    ]


def _expect_in_rungs(stage: Stage, count: int) -> None:
    """Messages move on while the rungs are counted one by one, so the sum is only close."""
    _expect("percent of the messages in the rungs", lambda: round(stage.own("waiting")[0] / count * 100), 100)


def _expect(what: str, look: Callable[[], object], expected: object) -> None:
    for _ in range(30):  # The last acks may be on their way.
        if (found := look()) == expected:
            return
        time.sleep(0.1)
    raise RunFailed(f"{what}: {found}, not {expected}")
