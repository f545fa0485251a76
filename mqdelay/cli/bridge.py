import logging
from typing import TYPE_CHECKING, Annotated

import typer

from mqdelay._client import Client
from mqdelay._errors import Unsupported
from mqdelay._loop_thread import run_async
from mqdelay.cli import common

if TYPE_CHECKING:
    from mqdelay.backends.rabbitmq.backend import RabbitBackend

_log = logging.getLogger("mqdelay")

Unroutable = Annotated[str, typer.Option(metavar="keep|drop", help="For what no queue of --to takes.")]


def bridge(
    source: Annotated[str, typer.Option("--from", metavar="EXCHANGE", help="Where publishers send.")],
    target: Annotated[str, typer.Option("--to", metavar="EXCHANGE", help="Where consumers are bound.")],
    unroutable: Unroutable = "keep",
    url: common.Url = None,
    timeout: common.Timeout = "10s",
    log_level: common.LogLevel = "info",
) -> None:
    """Honour x-delay on a RabbitMQ without the plugin."""
    # Imported here because the other commands may have no use for pika.
    from mqdelay.backends.rabbitmq.bridge.bridge import Bridge
    from mqdelay.backends.rabbitmq.bridge.topology import BridgeTopology
    from mqdelay.backends.rabbitmq.forwarder import Forwarder

    client = common.server_client(url, timeout)
    backend = plain_rabbitmq(client)
    topology = BridgeTopology(backend.router.topology, source, Forwarder.shared(target, unroutable))
    common.log_to_stderr(log_level)

    async def serve() -> None:
        stop = common.stop_signal()
        try:
            if await common.wait_for_server(client, stop):
                async with Bridge(backend, topology).running():
                    _log.info("Bridging %r to %r on %s", source, target, client._address)
                    await stop.wait()
        finally:
            await client.close()

    run_async(serve())


def plain_rabbitmq(client: Client) -> "RabbitBackend":
    from mqdelay.backends.rabbitmq.backend import RabbitBackend
    from mqdelay.backends.rabbitmq.ladder import Ladder

    backend = client._backend
    if (
        isinstance(backend, RabbitBackend)
        and isinstance(backend.router.strategy, Ladder)
        and not backend.forwarder
    ):
        return backend
    raise Unsupported("--from and --to need an amqp:// URL with neither ?delay=plugin nor ?exchange=")
