"""Recording what RabbitMQ says of its rungs, without going through mqdelay."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from chaos.history import Unforwarded
from chaos.world import World
from harness import RabbitMQ

PAUSE_SECONDS = 2


def _should_flow(queue: str) -> bool:
    """A rung, a stamper, or the routable keys' forwarder. Other forwarders keep messages on purpose."""
    return ".wait." in queue or ".stamp." in queue or (".out." in queue and queue.endswith(".late"))


@contextmanager
def watching_rungs(world: World) -> Iterator[None]:
    brokers, stop = [server for server in world.servers if isinstance(server, RabbitMQ)], threading.Event()

    def watch() -> None:
        with httpx.Client(timeout=PAUSE_SECONDS, trust_env=False) as http:
            while not stop.wait(PAUSE_SECONDS):
                for broker in brokers:
                    with suppress(httpx.HTTPError):  # This node is down, so ask the next.
                        url = f"{broker.management_url}/api/queues?columns=name,messages_dlx"
                        queues = http.get(url).raise_for_status().json()
                        rungs = [
                            q["name"] for q in queues if q.get("messages_dlx") and _should_flow(q["name"])
                        ]
                        world.record(Unforwarded(time.time(), rungs))
                        break

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
