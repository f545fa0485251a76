"""The daemon: `mqdelay run expiry:worker`."""

import logging

import orders
from orders import UNPAID, Unpaid

from mqdelay import Message, Worker

log = logging.getLogger("orders")
worker = Worker(group="orders")


@worker.on(UNPAID, retry=["1s", "5s", "15s"])
def expire(message: Message[Unpaid]) -> None:
    if orders.close(message.body.order_id, "expired"):
        log.info("Order %d has expired", message.body.order_id)
