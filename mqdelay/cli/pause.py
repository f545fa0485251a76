from typing import TYPE_CHECKING, Annotated

import typer

from mqdelay.cli import common, operating

if TYPE_CHECKING:
    from mqdelay.admin import Admin

_Group = Annotated[str, typer.Argument(metavar="GROUP", help=operating.GROUP_HELP)]


def pause(
    group: _Group,
    topic: operating.Topic = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 10m. [default: until resumed]")
    ] = None,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Keep a group from starting messages. Running handlers finish."""
    who = operating.read_group(group)
    typer.echo(operating.with_admin(url, timeout, lambda admin: admin.pause(who, topic, duration=duration)))


def resume(
    group: _Group, topic: operating.Topic = None, url: common.Url = None, timeout: common.Timeout = "10s"
) -> None:
    """End a group's pauses and throttles."""
    who = operating.read_group(group)
    name = (who if isinstance(who, str) else who.group) + (f" on {topic}" if topic else "")

    async def work(admin: "Admin") -> None:
        typer.echo(f"Group {name} {'is resumed' if await admin.resume(who, topic) else 'was not paused'}")
        for left in await admin.pauses(who if isinstance(who, str) else who.group):
            typer.echo(left)

    operating.with_admin(url, timeout, work)
