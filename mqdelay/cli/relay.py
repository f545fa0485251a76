from typing import Annotated

import typer

from mqdelay._client.client import session_of
from mqdelay._model.errors import InvalidArgument
from mqdelay._runner.lifetime import stop_signal, wait_for_server
from mqdelay._runner.listen import listening, metrics_hooks
from mqdelay._runner.logs import console_format, log_to_stderr
from mqdelay._runtime.loop_thread import run_async
from mqdelay.cli import common


def relay(
    source: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="SQL_URL",
            envvar="MQDELAY_OUTBOX_URL",
            help="The postgresql://, mysql:// or sqlite:// database with the outbox.",
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option("--to", metavar="URL", envvar="MQDELAY_URL", help="The backend."),
    ] = None,
    listen: common.Listen = None,
    timeout: common.Timeout = "10s",
    log_level: common.LogLevel = "info",
    log_format: common.LogFormat = "text",
) -> None:
    """Forward a database's outbox until SIGTERM or Ctrl-C."""
    from mqdelay.outbox import Relay

    if not target:
        raise InvalidArgument(
            "no URL to forward to: pass --to, such as --to amqp://localhost, or set MQDELAY_URL"
        )
    log_to_stderr(log_level, log_format)
    relay, client = (
        Relay(source, timeout=timeout),
        common.server_client(target, timeout, metrics_hooks(listen)),
    )

    async def serve() -> None:
        stop = stop_signal()
        try:
            async with listening(listen, [relay]):
                if await wait_for_server(session_of(client), stop):
                    async with relay.running(client):
                        await stop.wait()
        finally:
            await client.close()

    with console_format(log_format):
        run_async(serve())
