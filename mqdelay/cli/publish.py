import os
import sys
from typing import Annotated

import typer
from pydantic_core import from_json

from mqdelay._client.answers import to_receipt
from mqdelay._client.client import session_of
from mqdelay._model.clock import read_time
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import MAX_BODY_BYTES, check_name, key_or_prefix
from mqdelay._model.outgoing import Outgoing
from mqdelay._model.receipt import Receipt
from mqdelay._runtime.loop_thread import run_async
from mqdelay.cli import common, operating, waiting

_KEYS_SHOWN = 20

TopicName = Annotated[str, typer.Argument(metavar="TOPIC")]


def publish(
    topic: TopicName,
    body: Annotated[str, typer.Argument(metavar="JSON", help="The payload, or - to read standard input.")],
    delay: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 30m or '90 days'.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as '2030-01-31 09:00 Europe/Berlin'.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="Replaces the topic's earlier message with this key.")
    ] = None,
    no_replace: Annotated[
        bool, typer.Option("--no-replace", help="If a message waits under the key, keep that one instead.")
    ] = False,
    header: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    id: Annotated[str | None, typer.Option(help="Send again under an earlier message's id.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Drop it if it is more than this late.")
    ] = None,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Publish one message, and print its id and due time."""
    if delay is not None and at is not None:
        raise InvalidArgument("give --delay or --at, not both")
    if no_replace and key is None:
        raise InvalidArgument("--no-replace keeps the message that waits under a key: give --key too")
    payload, headers = _read_json(body), dict(map(_read_header, header or []))
    when = None if at is None else read_time(at)
    client = common.server_client(url, timeout)
    message = Outgoing(
        topic,
        payload,
        delay=delay,
        at=when,
        key=key,
        headers=headers,
        id=id,
        expires=expires,
        replace=not no_replace,
    )
    session = session_of(client)
    session.seal(message)  # Refuses a bad argument before any I/O.

    async def send() -> Receipt:
        async with client:  # The delay starts once it is connected, so a round one stays round.
            if no_replace:
                await waiting.catch_up(client, topic)
            envelope = session.seal(message)
            if kept := await session.send(envelope):
                typer.echo(f"Not published: this message already waits under key {key!r}", err=True)
            return to_receipt(envelope, kept)

    waiting.print_receipt(run_async(send()))


def cancel(
    context: typer.Context,
    topic: TopicName,
    key: Annotated[str | None, typer.Option(help="The key that it was published with.")] = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Every key that starts with this. It is not a pattern.")
    ] = None,
    dry_run: operating.DryRun = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Withdraw the message with a key, or all whose keys start with a prefix."""
    if key is None and prefix is None:
        context.fail("Missing option '--key' or '--prefix'.")
    if key is not None and prefix is not None:
        raise InvalidArgument("give one of --key and --prefix")
    check_name("topic", topic)
    text, is_prefix = key_or_prefix(key, prefix)
    client = common.server_client(url, timeout)
    session = session_of(client)

    async def find() -> list[str]:
        await waiting.catch_up(client, topic)
        keys = await session.use().keys.starting_with(topic, text)
        return sorted(keys if is_prefix else keys & {text})

    async def send() -> None:
        try:
            # A topic with no group is known by its keys, and a prefix is not one.
            if not is_prefix or not (await session.use().keys.knows_topic(topic, text) or await find()):
                await waiting.check_topic_is_known(client, topic, text)
            if dry_run:
                _print_doomed(topic, await find(), is_partial=bool(session.use().schedule.note))
            else:
                await client.cancel(topic, key=key, prefix=prefix)
                which = f"a key that starts with {text!r}" if is_prefix else f"key {text!r}"
                typer.echo(f"Any {topic} message with {which} is cancelled")
        finally:
            await client.close()

    run_async(send())


def _print_doomed(topic: str, keys: list[str], *, is_partial: bool) -> None:
    typer.echo(f"Would cancel {len(keys):,} {'key' if len(keys) == 1 else 'keys'} of {topic}")
    for key in keys[:_KEYS_SHOWN]:
        typer.echo(f"  {key!r}")
    if len(keys) > _KEYS_SHOWN:
        typer.echo(f"  and {len(keys) - _KEYS_SHOWN:,} more")
    if is_partial:
        typer.echo(
            "Messages that are due or retrying would be cancelled too. A broker cannot list them", err=True
        )


def _read_json(argument: str) -> bytes:
    data = sys.stdin.buffer.read(MAX_BODY_BYTES + 1) if argument == "-" else os.fsencode(argument)
    if len(data) > MAX_BODY_BYTES:
        raise InvalidArgument(f"the payload is over the limit of {MAX_BODY_BYTES:,} bytes")
    try:
        data = data.decode("utf-8-sig").encode()
        from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidArgument(
            f"""the payload is not UTF-8 JSON ({error}): quote it for the shell, as in '{{"order_id": 7}}'"""
        ) from None
    return data


def _read_header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidArgument(f"--header takes NAME=VALUE, not {text!r}")
    return name, value
