"""A first publish as the process ends: `python last_words.py URL WHEN`."""

import atexit
import sys
import threading

from mqdelay import BlockingClient

url, when = sys.argv[1:]


def publish(mq):
    mq.publish("order", when, key=when, delay="10ms")
    mq.close()


def outlive_the_main_thread(mq):
    threading.main_thread().join()
    publish(mq)


if when == "made at exit":
    atexit.register(lambda: publish(BlockingClient(url)))
elif when == "after the main thread":
    threading.Thread(target=outlive_the_main_thread, args=[BlockingClient(url)]).start()
else:
    atexit.register(publish, client := BlockingClient(url))
    if when == "connected before":
        client.cancel("order", key=when)
