from collections.abc import Sequence
from typing import Annotated

import typer

from mqdelay._client.client import session_of
from mqdelay._contract.admin import Finding
from mqdelay._contract.setup import Plan
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import check_name
from mqdelay._runtime.loop_thread import run_async
from mqdelay.cli import bridge, common


def setup(
    references: Annotated[
        list[str] | None, typer.Argument(metavar="MODULE:WORKER", help="Such as app:worker.")
    ] = None,
    topic: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A topic that those workers do not handle. May be repeated."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--to", metavar="EXCHANGE", help="Where an adapter or a bridge delivers. May be repeated."
        ),
    ] = None,
    sources: bridge.Sources = None,
    unroutable: bridge.Unroutable = "keep",
    only_print: Annotated[
        bool, typer.Option("--print", help="Change nothing; print it for the server's own tools.")
    ] = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Create all that clients and workers need, beforehand."""
    if not targets and (sources or unroutable != "keep"):
        raise InvalidArgument("--from and --unroutable need --to")
    workers = [common.load_worker(reference) for reference in references or []]
    inboxes = list(dict.fromkeys(Inbox(worker.group, name) for worker in workers for name in worker.topics))
    topics = [check_name("topic", name) for name in topic or []]
    limited = list(dict.fromkeys(Inbox(worker.group, name) for worker in workers for name in worker.limits))
    plan = Plan(inboxes, topics, bridge.pair_up(sources, targets or [], unroutable), limited)
    session = session_of(common.server_client(url, timeout))
    if only_print:
        typer.echo(session.backend.setup.script(plan))
        return

    async def create() -> Sequence[Finding]:
        try:
            return await session.use().setup.apply(plan)
        finally:
            await session.close()

    findings = run_async(create())
    typer.echo(f"{common.printable(str(session.address))} is set up")
    for inbox in inboxes:
        typer.echo(f"Group {inbox.group} gets {inbox.topic} from now on")
    for finding in findings:
        for line in [finding.text, *(finding.fix or "").splitlines()]:
            typer.echo(common.printable(line))
