"""RocketMQ's official Python client, with timer messages, on mqdelay's topic and group."""

import asyncio
import json
import math
import threading
import time
from contextlib import asynccontextmanager
from urllib.parse import parse_qs, urlsplit

from rocketmq import ClientConfiguration, Credentials, FilterExpression, Message, Producer, SimpleConsumer
from rocketmq.v5.exception import InternalErrorException
from rocketmq.v5.util import Misc

from benchmarks.contenders import URL, record
from mqdelay._model.envelope import Inbox
from mqdelay.backends.rocketmq.topology import Topology

POLLS, BATCH, LEASE_SECONDS = 4, 32, 30

# It would find its own address by connecting a socket to a public one.
Misc.get_local_ip = staticmethod(lambda: "127.0.0.1")

_topology = Topology(parse_qs(urlsplit(URL).query)["namespace"][0])
TOPIC, GROUP = _topology.topic("bench"), _topology.group(Inbox("bench", "bench"))
CONFIGURATION = ClientConfiguration(urlsplit(URL).netloc, Credentials(), request_timeout=10)


@asynccontextmanager
async def sender():
    def send(payload, due_ms):
        message = Message()
        message.topic, message.body = TOPIC, json.dumps(payload).encode()
        message.delivery_timestamp = math.ceil(due_ms / 1000)
        return asyncio.wrap_future(producer.send_async(message))

    producer = Producer(CONFIGURATION, (TOPIC,))
    producer.startup()
    try:
        yield send
    finally:
        producer.shutdown()


def work():
    def receive():
        try:
            return consumer.receive(BATCH, LEASE_SECONDS) or ()
        except InternalErrorException as error:
            # `startup` can return before the proxy has the consumer's settings.
            if '"settings" is null' not in str(error):
                raise
            time.sleep(0.1)
            return ()

    def poll():
        asyncio.set_event_loop(asyncio.new_event_loop())  # `ack_async` makes a future on its thread's loop.
        while True:
            for message in receive():
                record(json.loads(message.body))
                consumer.ack_async(message)

    consumer = SimpleConsumer(CONFIGURATION, GROUP, {TOPIC: FilterExpression()}, await_duration=5)
    consumer.startup()
    for _ in range(POLLS - 1):
        threading.Thread(target=poll, daemon=True).start()
    poll()


if __name__ == "__main__":
    work()
