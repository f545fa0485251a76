from dataclasses import asdict
from typing import Annotated

import typer

from mqdelay._runtime.loop_thread import run_async
from mqdelay.cli import common, operating


def doctor(
    group: operating.Group = None,
    topic: operating.Topic = None,
    as_json: operating.Json = False,
    url: common.Url = None,
    outbox: Annotated[
        str | None,
        typer.Option(metavar="SQL_URL", envvar="MQDELAY_OUTBOX_URL", help="Check this outbox too."),
    ] = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Check the server and send a canary. Exits with 1 on a fault."""
    from mqdelay.cli import screens
    from mqdelay.outbox import Relay

    relay = Relay(outbox, timeout=timeout) if outbox else None
    who = operating.read_any_group(group)
    findings = operating.with_admin(url, timeout, lambda admin: admin.doctor(who, topic))
    if relay:
        findings += run_async(relay.doctor())
    if as_json:
        operating.print_json(list(map(asdict, findings)))
    else:
        screens.console().print(screens.findings_screen(findings))
    if any(finding.level == "fault" for finding in findings):
        raise typer.Exit(1)
