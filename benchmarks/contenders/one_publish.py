"""Publishes one message with a delay of 30 minutes, and notes how long that took, connecting included."""

import sys
import time
from pathlib import Path

from benchmarks.contenders import URL


def with_mqdelay():
    from mqdelay import BlockingClient

    with BlockingClient(URL) as client:
        began = time.perf_counter()
        client.publish("bench", 7, delay="30m")
        return time.perf_counter() - began


def with_pika():
    """Into the same rung, with nothing declared or checked."""
    import pika

    headers = {"mqdelay-10m": "3", "mqdelay-1h": "end", "mqdelay-to": "topics"}
    began = time.perf_counter()
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        properties = pika.BasicProperties(headers=headers, delivery_mode=2)
        channel.basic_publish("mqdelay.level.10m", "bench", b"7", properties, mandatory=True)
        return time.perf_counter() - began


if __name__ == "__main__":
    Path("seconds").write_text(str({"mqdelay": with_mqdelay, "pika": with_pika}[sys.argv[1]]()))
