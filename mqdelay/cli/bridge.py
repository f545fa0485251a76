import logging
from typing import Annotated

import typer

from mqdelay._client.client import session_of
from mqdelay._contract.setup import NO_FORWARDING, Bridges, Forwarding
from mqdelay._model.errors import InvalidArgument, Unsupported
from mqdelay._runner.lifetime import stop_signal, wait_for_server
from mqdelay._runner.listen import listening, metrics_hooks
from mqdelay._runner.logs import console_format, log_to_stderr
from mqdelay._runtime.loop_thread import run_async
from mqdelay.cli import common

_log = logging.getLogger("mqdelay")

Sources = Annotated[
    list[str] | None,
    typer.Option("--from", metavar="EXCHANGE", help="Where publishers send. Repeat it with its --to."),
]
Unroutable = Annotated[str, typer.Option(metavar="keep|drop", help="For what no queue of --to takes.")]


def pair_up(sources: list[str] | None, targets: list[str], unroutable: str) -> list[Forwarding]:
    """The first --from goes with the first --to, and so on."""
    if not sources:
        return [Forwarding(target, unroutable) for target in targets]
    if len(sources) != len(targets):
        raise InvalidArgument(
            "give each --from its own --to, as in --from a.delay --to a --from b.delay --to b"
        )
    for source in sources:
        if sources.count(source) > 1:
            raise InvalidArgument(f"--from {source!r} is given twice, and can have only one --to")
    return [Forwarding(target, unroutable, source) for source, target in zip(sources, targets, strict=True)]


def bridge(
    targets: Annotated[
        list[str], typer.Option("--to", metavar="EXCHANGE", help="Where consumers are bound.")
    ],
    sources: Sources = None,
    unroutable: Unroutable = "keep",
    listen: common.Listen = None,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
    log_level: common.LogLevel = "info",
    log_format: common.LogFormat = "text",
) -> None:
    """Honour x-delay, x-delay-key and x-delay-cancel on a RabbitMQ without the plugin."""
    forwardings = pair_up(sources, targets, unroutable)
    session = session_of(common.server_client(url, timeout))
    if not isinstance(session.backend, Bridges):
        raise Unsupported(NO_FORWARDING)
    bridging = session.backend.bridge(*forwardings)
    log_to_stderr(log_level, log_format)
    if metrics_hooks(listen):
        from mqdelay.monitoring._bridge import publish_metrics

        publish_metrics(bridging)

    async def serve() -> None:
        stop = stop_signal()
        try:
            async with listening(listen, [bridging]):
                if await wait_for_server(session, stop):
                    async with bridging:
                        for target, _, source in forwardings:
                            what = "Delivering" if source is None else f"Bridging {source!r}"
                            _log.info("%s to %r on %s", what, target, session.address)
                        await stop.wait()
        finally:
            await session.close()

    with console_format(log_format):
        run_async(serve())
