"""What an operator can get wrong on RabbitMQ, and how to put it right."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from email.utils import parsedate_to_datetime

from mqdelay._contract.admin import Finding, judge_clock
from mqdelay._model.errors import Unsupported
from mqdelay.backends.rabbitmq.admin.audit import Listing
from mqdelay.backends.rabbitmq.admin.canary import scratch_queue
from mqdelay.backends.rabbitmq.admin.kept import stall_finding
from mqdelay.backends.rabbitmq.admin.replicas import Replicas
from mqdelay.backends.rabbitmq.admin.stalls import TUNE, judge_stalls
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection.counts import count_bridge
from mqdelay.backends.rabbitmq.inspection.management import ADD_MANAGEMENT_OPTION, NoManagement
from mqdelay.backends.rabbitmq.inspection.policies import Policies, Setting, judge_cap, some_of
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.plugin import Plugin
from mqdelay.backends.rabbitmq.topology.resources import Binding, Declaration, Queue, UsersExchange

_STATISTICS_LAG_SECONDS = 6.0
_DECLARING_SECONDS = 1.0
_TOLERABLE_SKEW_MS = 3000  # The API tells only whole seconds.
_ENABLE_STATISTICS = (
    "A new queue has none for a few seconds. Otherwise turn off management.disable_stats "
    "and management_agent.disable_metrics_collector"
)
_SETUP = "Run `mqdelay setup app:worker` as a user who may configure"


class Diagnosis:
    def __init__(self, probe: Probe, broker: Broker) -> None:
        self._probe = probe
        self._management = broker.management
        self._router = broker.router
        self._topology = broker.router.topology
        self._forwarder = broker.forwarder
        self._clock = broker.clock

    async def run(self) -> list[Finding]:
        findings = await self._version()
        try:
            asked_ms = self._clock.now_ms()
            listing = await Listing.fetch(self._management)
            findings += self._skew(asked_ms)
            if outages := await self._outages(listing):
                return findings + outages  # With no majority, what declares anything would only time out.
            findings += [
                *await self._topology_as_listed(listing),
                (await Replicas.fetch(self._management, self._topology)).judge(),
                *await self._policies(listing),
                *await self._stalls(listing),
                *await self._bridges(listing),
            ]
        except NoManagement as reason:
            text = (
                f"Policies, replicas, bindings, stalled forwarding and the clock were not checked: {reason}"
            )
            findings += await self._topology_by_name()
            findings.append(
                Finding("warning", text, "Correct ?management= in the URL")
                if self._management.is_named
                else Finding("unknown", text, f"Enable rabbitmq_management, and {ADD_MANAGEMENT_OPTION}")
            )
        findings += [*await self._permissions(), *await self._users_exchange()]
        return list(dict.fromkeys(findings))

    async def _version(self) -> list[Finding]:
        properties = (await self._probe.channel()).pika.connection.server_properties or {}
        name = properties.get("version", "")
        version = tuple(map(int, re.findall("[0-9]+", name)[:2]))
        if version < (3, 10):
            return [Finding("fault", f"RabbitMQ {name} lacks what mqdelay needs", "Upgrade to 3.10 or later")]
        findings = [Finding("ok", f"RabbitMQ {name}")]
        if isinstance(self._router.strategy, Plugin):
            text = "The plugin keeps waiting messages on one node, and can lose them in a crash"
            findings.append(Finding("warning", text, "Remove ?delay=plugin to use TTL queues"))
        else:
            text = "With its stock settings, a broker that restarts may hold due messages for 3 minutes"
            findings.append(Finding("unknown", text, f"Unless you have already, {TUNE}"))
        return findings

    async def _permissions(self) -> list[Finding]:
        try:
            async with scratch_queue(self._probe, self._topology):
                return [Finding("ok", "This user may declare what is missing")]
        except Unsupported:
            resource_sets = [self._topology.core, *self._router.strategy.resource_sets()]
        declarations = [d for resources in resource_sets for d in resources.declarations]
        if missing := await self._missing_by_name(declarations):
            text = f"This user may not declare what is missing: {some_of(list(map(_describe, missing)), 3)}"
            return [Finding("fault", text, _SETUP)]
        if await self._probe.has_queue(self._topology.parked) is None:
            return [Finding("unknown", "This user may neither declare queues nor see if any is missing")]
        return [Finding("ok", "This user may not declare, and no shared queue or exchange is missing")]

    async def _users_exchange(self) -> list[Finding]:
        if not (self._forwarder and self._forwarder.exchange):
            return []
        exchange = UsersExchange(self._forwarder.exchange)
        if await self._missing_by_name([exchange]):
            return [_no_exchange(exchange)]
        return [Finding("unknown", f"The canary stops short of exchange {exchange.name!r}, which is yours")]

    async def _topology_by_name(self) -> list[Finding]:
        core = [d for d in self._topology.core.declarations if not isinstance(d, Binding)]
        if missing := await self._missing_by_name(core):
            await asyncio.sleep(_DECLARING_SECONDS if len(missing) < len(core) else 0)
            missing = await self._missing_by_name(missing)
        return [self._unused()] if len(missing) == len(core) else self._judge_missing(missing)

    async def _topology_as_listed(self, listing: Listing) -> list[Finding]:
        resource_sets = listing.resources_in_use(self._router)
        if not any(listing.has(d) for resources in resource_sets for d in resources.declarations):
            return [self._unused()]
        if listing.missing(resource_sets):  # Someone may be in the middle of declaring it.
            await asyncio.sleep(_DECLARING_SECONDS)
            listing = await Listing.fetch(self._management)
        findings = self._judge_missing(listing.missing(resource_sets))
        for name, keys in listing.altered(resource_sets):
            text = f"Queue {name} was made with other arguments than mqdelay's: {', '.join(keys)}"
            findings.append(Finding("fault", text, f"Delete it once it is empty. {_SETUP}"))
        return findings or [Finding("ok", "Every exchange, queue and binding in use is as declared")]

    async def _missing_by_name(self, declarations: Sequence[Declaration]) -> list[Declaration]:
        missing: list[Declaration] = []
        for d in declarations:
            if not isinstance(d, Binding):
                look = self._probe.has_queue if isinstance(d, Queue) else self._probe.has_exchange
                if await look(d.name) is False:
                    missing.append(d)
        return missing

    def _judge_missing(self, missing: Sequence[Declaration]) -> list[Finding]:
        findings = [_no_exchange(d) for d in missing if isinstance(d, UsersExchange)]
        if own := list(dict.fromkeys(_describe(d) for d in missing if not isinstance(d, UsersExchange))):
            findings.append(Finding("fault", f"Deleted from the topology: {some_of(own, 5)}", _SETUP))
        return findings

    def _unused(self) -> Finding:
        where = f"namespace {self._topology.namespace!r} in virtual host {self._management.vhost!r}"
        return Finding("warning", f"Nothing has used {where}", "Check the URL, unless this is a first run")

    async def _outages(self, listing: Listing) -> list[Finding]:
        if down := listing.down(self._router):  # One that is new, or is electing a leader, looks the same.
            await asyncio.sleep(_STATISTICS_LAG_SECONDS)
            down &= (await Listing.fetch(self._management)).down(self._router)
        text = f"Queues with no leader or no majority, whose messages wait: {some_of(sorted(down), 3)}"
        return [Finding("fault", text, "Bring their nodes back, or end the partition")] if down else []

    async def _policies(self, listing: Listing) -> list[Finding]:
        policies = await Policies.fetch(self._management, listing.policy_targets(self._router))
        findings = policies.faults(self._topology.namespace)
        findings += await self._caps(
            [cap for cap in policies.caps() if cap.target.name in listing.queues], listing
        )
        if policies.unseen:
            text = (
                f"The policies on {some_of(sorted(policies.unseen))} cannot be seen before they are declared"
            )
            findings.append(Finding("unknown", text, "Give the management API's user the policymaker tag"))
        return findings or [Finding("ok", "No policy harms mqdelay's queues")]

    async def _caps(self, caps: Sequence[Setting], listing: Listing) -> list[Finding]:
        findings, uncounted = [], []
        for cap in caps:
            name = cap.target.name
            used = listing.queues[name].get("message_bytes")
            if cap.key == "max-length":  # The API's count lags, and AMQP's leaves out what is stalled.
                ready = (await self._probe.queue(name, trust_zero=True)).ready
                used = None if ready is None else ready + (listing.queues[name].get("messages_dlx") or 0)
            if used is None:
                uncounted.append(name)
            elif finding := judge_cap(cap, used):
                findings.append(finding)
        if uncounted:
            text = f"A policy caps the size of {some_of(uncounted, 3)}, whose size is not known"
            findings.append(Finding("unknown", text, _ENABLE_STATISTICS))
        return findings

    async def _stalls(self, listing: Listing) -> list[Finding]:
        findings = []
        if before := listing.unforwarded(self._router):  # A busy queue always has a few, for a moment.
            await asyncio.sleep(_STATISTICS_LAG_SECONDS)
            after = (await Listing.fetch(self._management)).unforwarded(self._router)
            findings = self._judge_stalls({q: after[q] for q in before if after.get(q, 0) >= before[q]})
        if unseen := listing.without_statistics(self._router):
            text = f"The management API has no statistics to show a stall in {some_of(unseen, 3)}"
            findings.append(Finding("unknown", text, _ENABLE_STATISTICS))
        return findings or [Finding("ok", "No queue is stalled")]

    def _judge_stalls(self, counts: Mapping[str, int]) -> list[Finding]:
        findings, others, vhost = [], {}, self._management.vhost
        for queue, count in counts.items():
            if forwarder := Forwarder.parse(queue.removeprefix(self._topology.name(""))):
                findings.append(stall_finding(forwarder, self._topology, vhost, count))
            else:
                others[queue] = count
        return [*findings, judge_stalls(others, vhost)] if others else findings

    async def _bridges(self, listing: Listing) -> list[Finding]:
        findings = []
        for queue in sorted(listing.queues):
            if not (seen := await count_bridge(self._probe.queue, self._topology, queue)):
                continue
            way = f"{seen.side} exchange {seen.exchange!r}"
            if seen.backlog and not seen.readers:
                verb = "reads" if seen.side == "from" else "delivers"
                text = f"No bridge {verb} {way}, and its backlog is {seen.backlog:,}"
                findings.append(Finding("fault", text, "Start `mqdelay bridge`"))
            elif seen.backlog is None:
                findings.append(Finding("unknown", f"The backlog of the bridge {way} could not be counted"))
        return findings

    def _skew(self, asked_ms: int) -> list[Finding]:
        try:
            theirs = parsedate_to_datetime(self._management.date or "").timestamp() + 0.5
        except ValueError:
            return [Finding("unknown", "The management API does not tell its time")]
        return [judge_clock(theirs * 1000, asked_ms, self._clock.now_ms(), _TOLERABLE_SKEW_MS)]


def _no_exchange(exchange: UsersExchange) -> Finding:
    text = f"Exchange {exchange.name!r} does not exist: what falls due for it is held"
    return Finding("fault", text, "Create it: mqdelay never declares an exchange of yours")


def _describe(declaration: Declaration) -> str:
    if isinstance(declaration, Binding):
        return f"the binding from {declaration.source} to {declaration.destination.name}"
    return f"{'queue' if isinstance(declaration, Queue) else 'exchange'} {declaration.name}"
