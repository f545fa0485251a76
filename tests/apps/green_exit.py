"""A gevent process that exits in the middle of a call: `python green_exit.py URL`."""

# ruff: noqa: E402

from gevent import monkey

monkey.patch_all()

import atexit
import sys

import gevent

from mqdelay import BlockingClient


def publish_for_ever():
    while True:
        mq.publish("other", 1)


mq = BlockingClient(sys.argv[1])
atexit.register(mq.publish, "order", "last")
for _ in range(10):
    gevent.spawn(publish_for_ever)
mq.publish("other", 1)
