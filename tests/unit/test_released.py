"""What users depend on. A change here needs a line in CHANGELOG.md, and for stored things a migration."""

import importlib
import inspect
from hashlib import sha256

import pytest

import mqdelay
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay.backends.leases import records
from mqdelay.backends.rabbitmq.topology.forwarder import kept_resources
from mqdelay.backends.rabbitmq.topology.key_patterns import pattern_of
from mqdelay.backends.rabbitmq.topology.resources import Queue
from mqdelay.backends.rabbitmq.topology.routing import Router

PUBLIC_NAMES = {
    "mqdelay": """BlockingClient Client ConfigurationError Exponential InvalidArgument Limit Message
        MqdelayError
        NotSent OutcomeUnknown Outgoing Pending PublishError PublishManyError Receipt Refused Reject Retry
        Snooze Throttled Topic Unavailable Unsupported Worker""",
    "mqdelay.admin": """Admin BlockingAdmin BridgeStats DeadLetter Finding GroupPause GroupStats KeptStats
        KeptTally PendingList Stats Tally""",
    "mqdelay.hooks": "Hook Outcome Publication Run",
    "mqdelay.outbox": "AsyncOutbox Backlog Outbox Relay",
    "mqdelay.testing": "BlockingVirtualClient Run VirtualClient",
}


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_the_public_names(module):
    assert sorted(importlib.import_module(module).__all__) == PUBLIC_NAMES[module].split()


@pytest.mark.parametrize("method", ["__init__", "publish", "publish_many", "cancel"])
def test_the_blocking_client_has_the_same_methods(method):
    blocking, awaited = (getattr(client, method) for client in (mqdelay.BlockingClient, mqdelay.Client))
    assert str(inspect.signature(blocking)) == str(inspect.signature(awaited))


def test_the_arguments_of_rabbitmqs_queues():
    router = Router("mqdelay")
    topology = router.topology
    routes = [router.route(to, 1_800_000) for to in ("out.events:order", "drop.events")]
    resource_sets = [
        *routes[0].needs,
        *routes[1].needs,
        kept_resources(topology, "events"),
        topology.inbox(Inbox("a", "order")),
    ]
    declared = [
        item
        for resources in [
            *resource_sets,
            *topology.key_streams("order"),
            topology.key_stream("every.a.b", "ticks"),
        ]
        for item in resources.declarations
    ]

    quorum = {"x-queue-type": "quorum", "x-delivery-limit": 2147483647}
    forwarding = {**quorum, "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    kept = {**forwarding, "x-dead-letter-exchange": "mqdelay.unreadable"}
    assert {item.name: item.arguments for item in declared if isinstance(item, Queue)} == {
        "mqdelay.unreadable": quorum,
        "mqdelay.parked": kept,
        "mqdelay.unclaimed.order": kept,
        "mqdelay.dead.a:order": kept,
        "mqdelay.ready.a:order": {
            **forwarding,
            "x-dead-letter-exchange": "mqdelay.dead",
            "x-dead-letter-routing-key": "mqdelay.dead.a:order",
        },
        "mqdelay.wait.30m": {
            **forwarding,
            "x-dead-letter-exchange": "mqdelay.level.1h",
            "x-message-ttl": 1_800_000,
        },
        "mqdelay.out.events:order": {**forwarding, "x-dead-letter-exchange": "events", "x-message-ttl": 0},
        "mqdelay.drop.events": {
            **forwarding,
            "x-dead-letter-exchange": "mqdelay.drop.events",
            "x-message-ttl": 0,
        },
        "mqdelay.sink": {"x-queue-type": "classic", "x-max-length": 0},
        "mqdelay.kept.events": kept,
        "mqdelay.keys.order": {
            "x-queue-type": "stream",
            "x-max-age": "400D",
            "x-stream-max-segment-size-bytes": 20_000_000,
        },
        "mqdelay.snapshots.order": {
            "x-queue-type": "stream",
            "x-max-length-bytes": 200_000_000,
            "x-stream-max-segment-size-bytes": 20_000_000,
        },
        "mqdelay.ticks.every.a.b": {
            "x-queue-type": "stream",
            "x-max-length-bytes": 500_000,
            "x-stream-max-segment-size-bytes": 100_000,
        },
    }


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("order.unpaid", "order.unpaid"),
        ("user.7.reminder", "user.*.reminder"),
        ("user.0b7e5a52-abcd-4e0f-beef-3c1d2e4f5a6b.reminder", "user.*.reminder"),
        ("user.deadbeefcafe.reminder", "user.*.reminder"),
        ("user.01ARZ3NDEKTSV4RRFFQ69G5FAV.reminder", "user.*.reminder"),
        ("user.jo.doe@example.co.uk.reminder", "user.#.reminder"),
        ("shop7.order-12_late", "shop*.order-*_late"),
        ("report.2027-01-31", "report.*"),
        ("order.v2.PaidV3", "order.v2.PaidV3"),
        ("eu/größe: 5", "eu/gr%C3%B6%C3%9Fe%3A%20*"),
        ("", "(empty)"),
        (b"\xff.7", "%EF%BF%BD.*"),
        ("x" * 255, "x" * 87 + "~" + sha256(b"x" * 255).hexdigest()[:12]),
    ],
)
def test_the_names_of_forwarders(key, pattern):
    assert pattern_of(key) == pattern


def test_a_version_1_record_of_sql_or_redis_opens():
    stored = b'{"id":"i","due":5,"type":"t","headers":{"h":1},"key":"k","attempt":2,"error":"e"}\nbody\n'
    expected = Envelope("i", "order", b"body\n", 5, "t", {"h": 1}, key="k", attempt=2, error="e")
    assert records.decode("order", stored) == expected
