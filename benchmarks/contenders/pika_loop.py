"""A hand-written pika loop on mqdelay's ladder: no ids, due check, deadlines, retries or reconnecting."""

import asyncio
import json
from contextlib import asynccontextmanager

import pika
from pika.adapters.asyncio_connection import AsyncioConnection

from benchmarks.contenders import PREFETCH, URL, ladder, ms_until, record


async def answer_to(call, callback="callback", **arguments):
    answer = asyncio.get_running_loop().create_future()
    call(**{callback: answer.set_result}, **arguments)
    return await answer


async def open_channel():
    connection = await answer_to(AsyncioConnection, "on_open_callback", parameters=pika.URLParameters(URL))
    return await answer_to(connection.channel, "on_open_callback")


async def confirmed_publisher():
    """Returns `publish(exchange, routing_key, body, headers, id)`, which gives a future."""
    channel, loop = await open_channel(), asyncio.get_running_loop()
    unconfirmed, last_tag = {}, 0

    def settle(frame):
        upto = frame.method.delivery_tag
        for tag in [tag for tag in unconfirmed if tag <= upto] if frame.method.multiple else [upto]:
            if isinstance(frame.method, pika.spec.Basic.Ack):
                unconfirmed.pop(tag).set_result(None)
            else:
                unconfirmed.pop(tag).set_exception(RuntimeError("the broker refused a message"))

    def publish(exchange, routing_key, body, headers=None, id=None):
        nonlocal last_tag
        properties = pika.BasicProperties("application/json", headers=headers, delivery_mode=2, message_id=id)
        channel.basic_publish(exchange, routing_key, json.dumps(body), properties)
        last_tag += 1
        unconfirmed[last_tag] = confirmed = loop.create_future()
        return confirmed

    await answer_to(channel.confirm_delivery, ack_nack_callback=settle)
    return publish


@asynccontextmanager
async def sender():
    def send(payload, due_ms):
        exchange, headers = ladder.route(ms_until(due_ms))
        return publish(exchange, ladder.ROUTING_KEY, payload, headers)

    publish = await confirmed_publisher()
    yield send


async def work():
    def handle(channel, method, properties, body):
        record(json.loads(body))
        channel.basic_ack(method.delivery_tag)

    channel = await open_channel()
    await answer_to(channel.basic_qos, prefetch_count=PREFETCH)
    channel.basic_consume(ladder.READY_QUEUE, handle)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(work())
