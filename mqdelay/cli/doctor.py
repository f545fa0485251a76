from dataclasses import asdict

import typer

from mqdelay.cli import common, operating


def doctor(
    group: operating.Group = None,
    topic: operating.Topic = None,
    as_json: operating.Json = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Check the server and send a canary. Exits with 1 on a fault."""
    from mqdelay.cli import screens

    who = operating.read_any_group(group)
    findings = operating.with_admin(url, timeout, lambda admin: admin.doctor(who, topic))
    if as_json:
        operating.print_json(list(map(asdict, findings)))
    else:
        screens.console().print(screens.findings_screen(findings))
    if any(finding.level == "fault" for finding in findings):
        raise typer.Exit(1)
