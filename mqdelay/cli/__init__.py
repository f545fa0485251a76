"""The `mqdelay` command."""

import sys
from typing import Annotated

import typer

from mqdelay._model.errors import InvalidArgument, MqdelayError
from mqdelay.cli import (
    bridge,
    dead,
    doctor,
    kept,
    pause,
    plugin,
    publish,
    relay,
    rename,
    run,
    setup,
    stats,
    unsubscribe,
    waiting,
    web,
)
from mqdelay.cli.common import printable
from mqdelay.cli.passwords import PasswordHidingGroup, without_passwords

app = typer.Typer(
    name="mqdelay",
    cls=PasswordHidingGroup,
    help="Deliver this message later, on the broker you already run.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(publish.publish)
app.command()(publish.cancel)
app.command()(waiting.reschedule)
app.command()(stats.stats)
app.add_typer(waiting.app, name="waiting")
app.add_typer(dead.app, name="dead")
app.add_typer(kept.app, name="kept")
app.command()(pause.pause)
app.command()(pause.resume)
app.command()(web.web)
app.command()(doctor.doctor)
app.command()(setup.setup)
app.command()(rename.rename)
app.command()(unsubscribe.unsubscribe)
app.command()(bridge.bridge)
app.add_typer(plugin.app, name="plugin")
app.command()(relay.relay)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"mqdelay {version('mqdelay')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None: ...


def main() -> None:
    try:
        app(prog_name="mqdelay")
    except MqdelayError as error:
        typer.echo("\n".join(map(printable, without_passwords(f"Error: {error}").split("\n"))), err=True)
        sys.exit(2 if isinstance(error, InvalidArgument) else 1)
