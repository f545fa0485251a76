"""The goals, and how the figures stand against them."""

from typing import NamedTuple

from benchmarks.results import Results, number
from benchmarks.roster import CONTENDERS

UNITS = {"drain_s": " s", "publish_per_s": "/s", "publisher_us": " µs", "p99_ms": " ms"}
UNITS |= {"first_start_s": " s", "start_s": " s", "idle_percent": "% of a core"}
MEMORY_REACH_MB, MEMORY_AIM_MB = 5, 0


class Target(NamedTuple):
    """`reach` and `aim` are how many times better than the best of `peers` mqdelay should be."""

    title: str
    workload: str
    figure: str
    ours: str
    peers: list[str]
    reach: float
    aim: float


_RABBITMQ, _OLDER = "mqdelay-rabbitmq", "mqdelay-rabbitmq-4.0"
_CLIENT = ["mqdelay-client"]
_RELEASED, _OFFICIAL = ["mqdelay-topics-released"], ["rocketmq-client"]
TARGETS = [
    Target("RabbitMQ burst drain", "burst", "drain_s", _RABBITMQ, ["celery"], 5, 10),
    Target("RabbitMQ 4.0 burst drain", "burst", "drain_s", _OLDER, ["plugin"], 1, 1.5),
    Target("RabbitMQ publish", "burst", "publish_per_s", _RABBITMQ, ["aio-pika"], 2, 3),
    Target("RabbitMQ 4.0 publish", "burst", "publish_per_s", _OLDER, ["plugin"], 2, 3),
    Target("Blocking publish, CPU", "blocking", "publisher_us", "mqdelay-blocking", ["celery"], 2, 3),
    Target("RabbitMQ 4.0 steady p99", "steady", "p99_ms", _OLDER, ["plugin"], 1 / 3, 1),
    Target("The same, with ahead=100ms", "steady", "p99_ms", "mqdelay-ahead-4.0", ["plugin"], 1.5, 2),
    Target("RabbitMQ publish", "burst", "publish_per_s", _RABBITMQ, ["pika"], 0.8, 1),
    Target("RabbitMQ burst drain", "burst", "drain_s", _RABBITMQ, ["pika"], 0.7, 0.9),
    Target("Redis burst drain", "burst", "drain_s", "mqdelay-redis", ["bullmq"], 3, 5),
    Target("Redis publish", "burst", "publish_per_s", "mqdelay-redis", ["bullmq"], 2, 4),
    Target("PostgreSQL burst drain", "burst", "drain_s", "mqdelay-postgres", ["pgqueuer"], 2, 4),
    Target("aio-pika adapter", "pipelined", "publish_per_s", "mqdelay-aio-pika", ["bare-aio-pika"], 0.8, 1),
    Target("pika adapter", "one-at-a-time", "publish_per_s", "mqdelay-pika", ["bare-pika"], 0.8, 1),
    Target("Publish on 16 threads", "clients", "publish_per_s", "mqdelay-threads", _CLIENT, 0.45, 0.7),
    Target("Publish with a key", "clients", "publish_per_s", "mqdelay-keyed", _CLIENT, 0.55, 0.8),
    Target("publish_many", "clients", "publish_per_s", "mqdelay-batch", _CLIENT, 1, 1.5),
    Target("Admin.replay", "replay", "publish_per_s", "mqdelay-admin", _CLIENT, 0.3, 0.5),
    Target("mqdelay dead replay", "replay", "publish_per_s", "mqdelay-command", _CLIENT, 0.3, 0.5),
    Target("250 topics, first start", "many-topics", "first_start_s", "mqdelay-topics", _RELEASED, 3, 10),
    Target("250 topics, later start", "many-topics", "start_s", "mqdelay-topics", _RELEASED, 3, 10),
    Target("250 topics, idle broker", "many-topics", "idle_percent", "mqdelay-topics", _RELEASED, 3, 10),
    Target("RocketMQ publish", "rocketmq-burst", "publish_per_s", "mqdelay-rocketmq", _OFFICIAL, 2, 3),
    Target("RocketMQ burst drain", "rocketmq-burst", "drain_s", "mqdelay-rocketmq", _OFFICIAL, 2, 3),
]
HEADINGS = ["Measure", "Against", "mqdelay", "Peer", "Ratio", "Reach", "Aim", "Met"]
NOT_MEASURED = "not measured"


def standings(results: Results) -> list[list[str]]:
    return [*(_standing(results, target) for target in TARGETS), _memory(results)]


def _standing(results: Results, target: Target) -> list[str]:
    goals = [f"{goal:.2g}x" for goal in (target.reach, target.aim)]
    ours = results.median(target.workload, target.ours, target.figure)
    peers = {peer: results.median(target.workload, peer, target.figure) for peer in target.peers}
    if ours is None or None in peers.values():
        against = ", ".join(CONTENDERS[peer].label for peer in peers)
        return [target.title, against, "", "", "", *goals, NOT_MEASURED]
    more_is_better = target.figure.endswith("per_s")
    ratios = {peer: ours / theirs if more_is_better else theirs / ours for peer, theirs in peers.items()}
    best = min(ratios, key=ratios.get)
    figures = [number(value) + UNITS[target.figure] for value in (ours, peers[best])]
    verdict = _verdict(ratios[best] >= target.reach, ratios[best] >= target.aim)
    against = CONTENDERS[best].label + (f", best of {len(peers)}" if len(peers) > 1 else "")
    return [target.title, against, *figures, f"{ratios[best]:.2f}x", *goals, verdict]


def _memory(results: Results) -> list[str]:
    title, goals = "Worker memory, 1,000,000 waiting", [f"+{MEMORY_REACH_MB} MB", f"+{MEMORY_AIM_MB} MB"]
    grown = results.median("memory", _RABBITMQ, "grown_mb")
    if grown is None:
        return [title, "Idle", "", "", "", *goals, NOT_MEASURED]
    verdict = _verdict(grown <= MEMORY_REACH_MB, round(grown, 1) <= MEMORY_AIM_MB)
    return [title, "Idle", f"{grown:+.1f} MB", "", "", *goals, verdict]


def _verdict(reach: bool, aim: bool) -> str:
    return "aim" if aim else "reach" if reach else "NO"
