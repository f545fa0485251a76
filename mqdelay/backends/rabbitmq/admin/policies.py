"""Which of a virtual host's policies would harm a namespace."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mqdelay.backends.admin import Finding
from mqdelay.backends.rabbitmq.topology import Exchange, Queue

_CAPS = "messages are refused, or released early, once a queue is full"
_HARM_BY_KIND = {
    "quorum_queues": {
        "message-ttl": "messages leave their queues early, and may be lost",
        "expires": "an idle queue is deleted with its messages",
        "max-length": _CAPS,
        "max-length-bytes": _CAPS,
        "overflow": "messages can be lost between queues",
        "dead-letter-strategy": "messages can be lost between queues",
        "dead-letter-routing-key": "a message's topic is replaced while it waits",
        "delivery-limit": "a message that is handed out often, or a dead letter that is listed, is moved",
    },
    "streams": {
        "max-age": "key records go too soon, so keyed messages end in dead letters",
        "max-length-bytes": "key records go too soon, so keyed messages end in dead letters",
    },
    "exchanges": {"alternate-exchange": "the plugin's exchange passes on a copy of each message at once"},
}
_HARMLESS = (("overflow", "reject-publish"), ("dead-letter-strategy", "at-least-once"))


def applied_policies(
    policies: Sequence[Mapping[str, Any]], objects: Iterable[Queue | Exchange]
) -> Iterator[tuple[Queue | Exchange, Mapping[str, Any]]]:
    """Each object with the one policy that the broker applies to it, or will once it is declared."""
    ranked = sorted(policies, key=lambda policy: -policy["priority"])
    for target in objects:
        kinds = {"all", _kind(target), "queues" if isinstance(target, Queue) else "exchanges"}
        for policy in ranked:
            if policy["apply-to"] in kinds and re.search(policy["pattern"], target.name):
                yield target, policy
                break


def judge_policies(
    label: str, applied: Iterable[tuple[Queue | Exchange, Mapping[str, Any]]], namespace: str
) -> list[Finding]:
    harmed: dict[tuple[str, str, str], list[str]] = {}
    for target, policy in applied:
        for key, value in policy["definition"].items():
            harm = _HARM_BY_KIND.get(_kind(target), {}).get(key)
            if harm and (key, value) not in _HARMLESS:
                harmed.setdefault((policy["name"], f"{key}={value}", harm), []).append(target.name)
    return [
        Finding(
            "fault",
            f"{label} {name!r} sets {setting} on {some_of(targets)}: {harm}",
            f"Take that key out of the policy, or narrow its pattern, as in ^(?!{namespace}\\.)",
        )
        for (name, setting, harm), targets in harmed.items()
    ]


def some_of(names: Sequence[str], most: int = 1) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _kind(target: Queue | Exchange) -> str:
    if isinstance(target, Exchange):
        return "exchanges"
    return "streams" if target.arguments["x-queue-type"] == "stream" else "quorum_queues"
