import asyncio
import io
from typing import TYPE_CHECKING, Annotated, cast

import typer

from mqdelay._client.client import session_of
from mqdelay._model.durations import to_ms
from mqdelay._model.errors import InvalidArgument, MqdelayError
from mqdelay._runtime.loop_thread import run_async
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.cli import common

if TYPE_CHECKING:
    from mqdelay.backends.rabbitmq.migration.importer import Tally

app = typer.Typer(help="Move waiting messages out of the delayed-message plugin.", no_args_is_help=True)

_PROGRESS_SECONDS = 2


@app.command()
def export_script(
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="EXCHANGE", help="The delayed exchange, if there are several."),
    ] = None,
    vhost: Annotated[
        str | None, typer.Option("--vhost", metavar="NAME", help="Its virtual host, if several have one.")
    ] = None,
    leave: Annotated[
        str, typer.Option(metavar="DURATION", help="Let the plugin deliver what is due this soon.")
    ] = "0s",
    undo: Annotated[
        bool, typer.Option("--undo", help="Give all exported messages back to the plugin.")
    ] = False,
) -> None:
    """Print a script that exports the plugin's messages, and stops the plugin from delivering them.

    \b
    Run it on any one node. It deletes nothing, so you can run it again:
      rabbitmqctl eval "$(mqdelay plugin export-script)" > waiting.jsonl
    """
    from mqdelay.backends.rabbitmq.migration import export

    typer.echo(export.export_script(source, vhost, to_ms(leave), undo), nl=False)


@app.command("import")
def import_file(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(metavar="FILE", help="An export; - is standard input.")
    ],
    target: Annotated[
        str | None,
        typer.Option(
            "--to", metavar="EXCHANGE", help="Where consumers are bound. Not for ?delay=plugin's messages."
        ),
    ] = None,
    unroutable: Annotated[
        str, typer.Option(metavar="keep|drop", help="For what no queue of --to takes.")
    ] = "keep",
    url: common.Url = None,
    timeout: common.Timeout = "60s",
) -> None:
    """Delay each exported message until its due time. Run again, it skips what it has already sent."""
    from mqdelay.backends.rabbitmq.backend import RabbitBackend
    from mqdelay.backends.rabbitmq.migration.export import read_export
    from mqdelay.backends.rabbitmq.migration.importer import Importer

    session = session_of(common.server_client(url, timeout))
    if not isinstance(session.backend, RabbitBackend):
        raise InvalidArgument("an import needs an amqp:// URL")
    importer = Importer(
        session.backend.broker,
        lambda line, text: typer.echo(common.printable(f"Line {line} {text}"), err=True),
    )

    async def run() -> None:
        progress = spawn(_show_progress(importer.tally), "progress")
        try:
            await importer.run(read_export(cast(io.BufferedReader, file)), target, unroutable)
        except InvalidArgument:
            raise
        except MqdelayError as error:
            done = f"The import stopped after {importer.tally.imported:,} messages. Run it again for the rest"
            raise MqdelayError(f"{error}\n{done}") from None
        finally:
            await cancel_and_wait(progress)
            await session.close()

    run_async(run())
    _sum_up(importer.tally)


async def _show_progress(tally: "Tally") -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        if tally.heading:
            typer.echo(f"{tally.imported + tally.already:,} of {tally.heading.messages:,}", err=True)


def _sum_up(tally: "Tally") -> None:
    assert tally.heading
    typer.echo(f"Imported {tally.imported:,} of {tally.heading.messages:,} messages")
    counts = {
        "were imported before": tally.already,
        "were already due, and go out at once": tally.overdue,
        "may arrive twice: their lines are named above": tally.twice,
        **tally.changes,
        "were left for the plugin to deliver: keep it until they are due": tally.heading.left,
    }
    for text, count in counts.items():
        if count:
            typer.echo(f"{count:,} {text}")
    if (missing := tally.heading.messages - tally.imported - tally.already) > 0:
        cause = "see the lines above" if tally.bad >= missing else "the file is cut short, or has lost lines"
        raise MqdelayError(
            f"{missing:,} not imported: {cause}. The plugin still has them, so do not disable it. "
            "Export and import again: what is already imported will be skipped"
        )
    if tally.bad:
        typer.echo(f"No message is missing, so the {tally.bad:,} bad lines held none")
