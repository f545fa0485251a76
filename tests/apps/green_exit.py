"""A gevent process that exits in the middle of a call: `python green_exit.py URL`."""

# ruff: noqa: E402

from gevent import monkey

monkey.patch_all()

import atexit
import sys

import gevent

atexit.register(lambda: mq.publish("order", "last"))  # Before the import, so that it runs after any of ours.

from mqdelay import BlockingClient


def publish_for_ever():
    while True:
        mq.publish("other", 1)


mq = BlockingClient(sys.argv[1])
for _ in range(10):
    gevent.spawn(publish_for_ever)
BlockingClient(sys.argv[1]).publish("other", 1)  # Dropped, and still closing.
