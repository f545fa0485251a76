"""Counting the due messages that a user's exchange has not taken, and what to do about them."""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote

from mqdelay._contract.admin import Finding, KeptStats, Stats
from mqdelay.backends.rabbitmq.admin.stalls import retry_advice
from mqdelay.backends.rabbitmq.inspection.counts import FORWARDING_SLOTS
from mqdelay.backends.rabbitmq.inspection.management import Management, NoManagement, exact_pattern
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder, kept_queue
from mqdelay.backends.rabbitmq.topology.resources import Topology

# After a kept queue's name, these name the policies that a release sets for a few seconds.
CATCH_POLICY, RETRY_POLICY = ".catch", ".retry"


async def with_kept(stats: Stats, probe: Probe, management: Management, topology: Topology) -> Stats:
    if stats.parked is not None:  # Otherwise the API or a queue has just failed to answer.
        with suppress(NoManagement):
            kinds = await count_kept(probe, management, topology)
            return replace(stats, kept=_total(kinds), kept_by_kind=kinds)
    return replace(stats, kept=None, kept_by_kind=None)


async def count_kept(probe: Probe, management: Management, topology: Topology) -> list[KeptStats]:
    """Leaves out what is known to be zero."""
    kinds = []
    for name, held in (await list_unforwarded(management, topology)).items():
        if forwarder := Forwarder.for_parked(name):
            kinds.append(
                KeptStats(forwarder.exchange, forwarder.pattern and unquote(forwarder.pattern), held)
            )
        elif name.startswith("kept."):
            count = (await probe.queue(topology.name(name))).ready
            kinds.append(KeptStats(unquote(name.removeprefix("kept.")), None, count, set_aside=True))
    return [kind for kind in kinds if kind.count != 0]


async def list_unforwarded(management: Management, topology: Topology) -> Mapping[str, int | None]:
    """What each queue has yet to forward, by its name without the namespace. AMQP shows these as 0."""
    prefix, queues = topology.name(""), await management.get("queues", "name,messages_dlx")
    held = {queue["name"]: queue.get("messages_dlx") for queue in queues}
    return {name.removeprefix(prefix): held[name] for name in sorted(held) if name.startswith(prefix)}


def _total(kinds: list[KeptStats]) -> int | None:
    return None if any(kind.count is None for kind in kinds) else sum(kind.count or 0 for kind in kinds)


async def judge_kept(probe: Probe, management: Management, topology: Topology) -> list[Finding]:
    """Messages that wait for a release, and policies that a killed release has left."""
    findings, prefix = [], topology.name("kept.")
    with suppress(NoManagement):  # The other checks say so.
        for kind in await count_kept(probe, management, topology):
            if kind.set_aside and kind.count:
                text = f"Messages set aside for exchange {kind.exchange!r}: {kind.count:,}"
                name = shlex.quote(kind.exchange)
                fix = f"Nothing tries them again: run `mqdelay kept release {name}`, or `discard`"
                findings.append(Finding("warning", text, fix))
        forwarders = filter(None, map(Forwarder.parse, await list_unforwarded(management, topology)))
        dropping = sorted({forwarder.exchange for forwarder in forwarders if forwarder.drop_unroutable})
        if dropping and (await probe.queue(topology.parked, trust_zero=True)).ready:
            commands = " and ".join(f"`mqdelay kept release {shlex.quote(name)}`" for name in dropping)
            text = "Parked messages may have fallen due while an exchange of yours was missing"
            findings.append(Finding("warning", text, f"Once it exists again, run {commands}"))
        for name in (policy["name"] for policy in await management.get("policies")):
            if name.startswith(prefix) and name.endswith((CATCH_POLICY, RETRY_POLICY)):
                exchange = shlex.quote(unquote(name.removeprefix(prefix).rpartition(".")[0]))
                text = f"Policy {name!r} is from a release or discard that has not finished"
                fix = f"Unless that is still running, run `mqdelay kept release {exchange}`"
                findings.append(Finding("fault", text, fix))
    return findings


def stall_finding(forwarder: Forwarder, topology: Topology, vhost: str, count: int) -> Finding:
    exchange, quoted = forwarder.exchange, shlex.quote(forwarder.exchange)
    if forwarder.drop_unroutable or forwarder.bridged:
        fix = f"Make room in the full queue that is bound to exchange {exchange!r}"
    else:
        fix = (
            f"Bind a queue that accepts them to exchange {exchange!r} and run "
            f"`mqdelay kept release {quoted}`, or run `mqdelay kept discard {quoted}`"
        )
    fix += (
        f".\nA restart can hold routable messages too. {retry_advice([topology.name(forwarder.to)], vhost)}"
    )
    if exchange and not (forwarder.drop_unroutable or forwarder.bridged):
        catcher = kept_queue(topology, exchange).name
        definition = json.dumps({"alternate-exchange": catcher})
        policy = ["-p", vhost, "--apply-to", "exchanges", catcher, exact_pattern(exchange), definition]
        fix += (
            "\nSo that unroutable ones never hold others up, give it an alternate exchange: "
            f"run `mqdelay setup --to {quoted}`, then `rabbitmqctl set_policy {shlex.join(policy)}`, "
            f"then `mqdelay kept release {quoted}`"
        )
    return Finding(
        "fault" if count >= FORWARDING_SLOTS else "warning",
        f"Queue {topology.name(forwarder.to)} cannot forward {count:,} due messages; "
        f"{FORWARDING_SLOTS} can stall it",
        fix,
    )
