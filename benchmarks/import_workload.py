"""`mqdelay plugin import`."""

import json
import random
import time
from base64 import b64encode

from benchmarks.interface_workloads import SIZES
from benchmarks.processes import RunFailed
from benchmarks.stage import Stage

MESSAGES, HOUR_MS = 10_000, 3_600_000
# As AMQP encodes them: a content type of application/json, and nothing else.
PROPERTIES = b64encode(b"\x80\x00\x10application/json").decode()


def plugin_import(stage: Stage) -> dict:
    """Due times are random, from an hour to 30 days away. The command's start is timed too."""
    stage.producer, figures = stage.new_producer(), {}
    for size, factor in SIZES.items():
        numbers, file = stage.numbers(stage.scaled(MESSAGES * factor)), stage.folder / f"{size}.jsonl"
        file.write_text("\n".join(map(json.dumps, _export(numbers))))
        began = time.perf_counter()
        stage.spawn("command", f"mqdelay plugin import {file} --to amq.fanout").finish()
        figures[f"{size}_per_s"] = len(numbers) / (time.perf_counter() - began)
        if (waiting := stage.producer.ask("own", name="waiting")[0]) != numbers.stop:
            raise RunFailed(f"{waiting} messages in the rungs, not {numbers.stop}")
    return figures


def _export(numbers: range) -> list[dict]:
    now_ms, chance = int(time.time() * 1000), random.Random(0)
    times = sorted(now_ms + chance.randrange(HOUR_MS, 720 * HOUR_MS) for _ in numbers)
    alike = {"routing_keys": ["bench"], "properties": PROPERTIES, "body": b64encode(b"7" * 100).decode()}
    return [
        {"mqdelay_export": 1, "vhost": "%2F", "exchange": "bench", "messages": len(numbers), "left": 0},
        *({"id": str(n), "due_ms": due_ms, **alike} for n, due_ms in zip(numbers, times, strict=True)),
    ]


IMPORT_TABLE = (
    {"plugin-import": ""},
    {"small_per_s": "Messages/s", "large_per_s": "With ten times as many"},
)
