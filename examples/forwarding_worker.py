"""Gives cancellation to consumers of your own exchange, whatever language they are in.

Publish to `order.unpaid` with a key, as usual, and cancel as usual. What is still wanted when it falls
due is forwarded to the exchange, with the topic as its routing key.

    export MQDELAY_URL=amqp://localhost EVENTS_URL='amqp://localhost?exchange=events'
    mqdelay run examples.forwarding_worker:worker
"""

import os
from typing import Any

from mqdelay import Client, Message, Topic, Worker

UNPAID = Topic("order.unpaid")

events = Client(os.environ["EVENTS_URL"])
worker = Worker(group="forwarder", lifespan=events)


@worker.on(UNPAID)
async def forward(message: Message[Any]) -> None:
    await events.publish(UNPAID, message.body, headers=message.headers, id=message.id)
