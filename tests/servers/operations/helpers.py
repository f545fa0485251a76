"""What the tests of the operator's tools share."""

import asyncio
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from urllib.parse import urlsplit

import pika
import pytest

from mqdelay import Outgoing, Reject
from mqdelay.admin import Admin
from tests.support import ROOT, Recorder, declare, eventually
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

# A RocketMQ proxy can neither count nor remove.
counting = pytest.mark.targets(where=lambda target: target.name != "rocketmq")
ladders = pytest.mark.targets(*LADDERS)
newest_rabbitmq = pytest.mark.targets("rabbitmq-4.3")


def managed(url, server):
    """The URL, naming the management API if the server has one."""
    return with_options(url, management=server.management_url) if hasattr(server, "management_url") else url


def vhost(site):
    return urlsplit(site.url).path.removeprefix("/")


@contextmanager
def plain_channel(site, confirms=True):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        connection = pika.BlockingConnection(pika.URLParameters(site.url))
    with connection:
        channel = connection.channel()
        if confirms:
            channel.confirm_delivery()
        yield channel


def reject(message):
    raise Reject(f"no {message.body}")


async def kill(mq, bodies, group="a", topic="order", act=reject, retry=()):
    """Make dead letters, in order, and leave no worker running. Returns their ids."""
    recorder, admin = Recorder(group, [topic], act=act, retry=retry, concurrency=1), Admin(mq)
    async with recorder.worker.running(mq):
        receipts = await mq.publish_many(Outgoing(topic, body) for body in bodies)
        ids = [receipt.id for receipt in receipts]
        await recorder.wait_for(len(ids))

        async def all_dead():
            return len(await admin.dead_letters(group, topic, id=ids, limit=None)) == len(ids)

        await eventually(all_dead)
    return ids


async def bury(site, mq, count):
    """Put dead letters straight into RabbitMQ's queue, in order. Returns their ids."""
    await declare(mq)
    ids, headers = [f"{n:04}" for n in range(count)], {"mqdelay-due": 1, "mqdelay-error": "no"}
    with plain_channel(site, confirms=False) as channel:
        channel.tx_select()
        for id in ids:
            properties = pika.BasicProperties(message_id=id, headers=headers, delivery_mode=2)
            channel.basic_publish("", "mqdelay.dead.a:order", b"1", properties)
        channel.tx_commit()
    return ids


async def command(url, *arguments, **options):
    return await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "mqdelay", *arguments],
        cwd=ROOT,
        env=os.environ | {"MQDELAY_URL": url, "COLUMNS": "80"},
        capture_output=True,
        text=True,
        **{"stdin": subprocess.DEVNULL, **options},
    )


def at_level(findings, level):
    return [finding.text for finding in findings if finding.level == level]


def put_policy(server, site, definition, pattern=".*", kind="policies", name="trap", priority=0):
    policy = {"pattern": pattern, "definition": definition, "apply-to": "queues", "priority": priority}
    server.api("PUT", f"{kind}/{vhost(site)}/{name}", policy)


def add_user(server, site, tags="", configure=".*", read=".*"):
    """Returns the site's URL for that user."""
    name = vhost(site)
    server.api("PUT", f"users/{name}", {"password": "secret", "tags": tags})
    server.api("PUT", f"permissions/{name}/{name}", {"configure": configure, "write": ".*", "read": read})
    site.callback(server.api, "DELETE", f"users/{name}")
    return site.url.replace("guest:guest", f"{name}:secret")


def objects(server, site):
    names = [
        o["name"] for kind in ("queues", "exchanges") for o in server.api("GET", f"{kind}/{vhost(site)}")
    ]
    return sorted(names), len(server.api("GET", f"bindings/{vhost(site)}"))


def queue_names(server, site, kind=""):
    names = [queue["name"] for queue in server.api("GET", f"queues/{vhost(site)}?columns=name")]
    return sorted(name for name in names if name.startswith(f"mqdelay.{kind}"))
