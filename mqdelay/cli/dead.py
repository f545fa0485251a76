import sys
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

import typer

from mqdelay._model.errors import MqdelayError
from mqdelay.cli import common, operating

if TYPE_CHECKING:
    from mqdelay.admin import Admin, DeadLetter, Tally

app = typer.Typer(help="List, show, replay or drop dead letters.", no_args_is_help=True)

_MOST_SORTED = 10_000

Ids = Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="Only this one. May be repeated.")]
Keys = Annotated[
    list[str] | None, typer.Option("--key", metavar="KEY", help="Only those with this key. May be repeated.")
]
Prefix = Annotated[str | None, typer.Option(metavar="TEXT", help="Only those whose key starts with this.")]
Limit = Annotated[int | None, typer.Option(metavar="N", min=1, help="At most this many.")]


@app.command("list")
def list_(
    group: operating.Group = None,
    topic: operating.Topic = None,
    ids: Ids = None,
    keys: Keys = None,
    prefix: Prefix = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="At most this many.")] = 20,
    as_json: operating.Json = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """List dead letters by kind of error, the largest kind first."""
    from mqdelay.cli import letter_screens

    who, most = operating.read_any_group(group), limit if as_json else max(limit, _MOST_SORTED)
    letters: list[DeadLetter] = []

    def keep(letter: "DeadLetter") -> None:
        letters.append(letter if as_json else replace(letter, body=b"", headers={}))

    operating.with_admin(
        url,
        timeout,
        lambda admin: admin.scan_dead_letters(
            keep, who, topic, id=ids or None, key=keys or None, prefix=prefix, limit=most + 1
        ),
    )
    if as_json:
        operating.print_json([_to_json(letter) for letter in letters[:limit]])
    elif letters:
        letter_screens.print_by_kind(letters[:most], limit)
    else:
        typer.echo("No dead letters")
    if len(letters) > most > limit:
        typer.echo(f"Only the first {most:,} were counted", err=True)
    if len(letters) > limit:
        typer.echo(f"There are more than these {limit:,}: raise --limit to see them", err=True)


@app.command()
def show(
    id: Annotated[str, typer.Argument(metavar="ID")],
    group: operating.Group = None,
    topic: operating.Topic = None,
    as_json: operating.Json = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Show a dead letter in full: each group's, if several failed on it."""
    from mqdelay.cli import letter_screens

    who = operating.read_any_group(group)
    letters = operating.with_admin(
        url, timeout, lambda admin: admin.dead_letters(who, topic, id=id, limit=None)
    )
    if not letters:
        raise MqdelayError(f"no dead letter has the id {id!r}")
    if as_json:
        operating.print_json(list(map(_to_json, letters)))
        return
    for index, letter in enumerate(letters):
        if index:
            typer.echo()
        letter_screens.print_letter(letter)


@app.command()
def replay(
    group: operating.Group = None,
    topic: operating.Topic = None,
    ids: Ids = None,
    keys: Keys = None,
    prefix: Prefix = None,
    limit: Limit = None,
    dry_run: operating.DryRun = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Give dead letters back to their group, due now, at attempt 1."""
    who = operating.read_any_group(group)

    async def work(admin: "Admin") -> "Tally":
        wants_total = sys.stderr.isatty() and not (ids or keys or prefix)  # Only the progress bar shows it.
        groups = (await admin.stats(who, topic)).groups or () if wants_total else ()
        expected = sum(group.dead or 0 for group in groups)
        total = min(expected, limit or expected) or None
        with _tracked("Replaying", total, "Would replay" if dry_run else "Replayed") as note:
            return await admin.replay(
                who,
                topic,
                id=ids or None,
                key=keys or None,
                prefix=prefix,
                limit=limit,
                dry_run=dry_run,
                progress=note,
            )

    tally = operating.with_admin(url, timeout, work)
    if tally.withdrawn:
        verb = "Would leave" if dry_run else "Left"
        typer.echo(f"{verb} {tally.withdrawn:,} whose key has been cancelled or published again")
        typer.echo("To delete those, run `mqdelay dead drop --withdrawn`", err=True)
    if tally.skipped:
        raise MqdelayError(f"{tally.skipped:,} cannot be replayed, and can only be shown or dropped")
    if not (tally.done or tally.withdrawn):
        _nothing_matched(ids, keys, prefix)


@app.command()
def drop(
    group: operating.Group = None,
    topic: operating.Topic = None,
    ids: Ids = None,
    keys: Keys = None,
    prefix: Prefix = None,
    limit: Limit = None,
    withdrawn: Annotated[
        bool, typer.Option("--withdrawn", help="Only those whose key was cancelled or published again.")
    ] = False,
    dry_run: operating.DryRun = False,
    yes: operating.Yes = False,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
) -> None:
    """Delete dead letters for good, after asking."""
    who, doomed = operating.read_any_group(group), _Record()
    where = attrgetter("withdrawn") if withdrawn else None

    async def drop_unasked(admin: "Admin") -> "Tally":
        with _tracked("Dropping", None, "Dropped") as note:
            return await admin.drop(
                who,
                topic,
                id=ids or None,
                key=keys or None,
                prefix=prefix,
                where=where,
                limit=limit,
                progress=note,
            )

    if yes and not dry_run:  # In one pass, since a policy may hide the letters that a first pass has read.
        if not operating.with_admin(url, timeout, drop_unasked).done:
            _nothing_matched(ids, keys, prefix, withdrawn)
        return
    operating.with_admin(
        url,
        timeout,
        lambda admin: admin.drop(
            who,
            topic,
            id=ids or None,
            key=keys or None,
            prefix=prefix,
            where=where,
            limit=limit,
            dry_run=True,
            progress=doomed.note,
        ),
    )
    if not doomed.ids:
        _nothing_matched(ids, keys, prefix, withdrawn)
        return
    doomed.report("Would drop")
    if dry_run:
        return
    operating.confirm("Delete them for good?")

    async def work(admin: "Admin") -> None:
        with _tracked("Dropping", sum(map(len, doomed.ids.values())), "Dropped") as note:
            # By id, so that what has died since the question was asked stays.
            for inbox, agreed in doomed.ids.items():
                await admin.drop(
                    *inbox,
                    id=agreed,
                    key=keys or None,
                    prefix=prefix,
                    where=where,
                    limit=len(agreed),
                    progress=note,
                )

    operating.with_admin(url, timeout, work)


class _Record:
    def __init__(self) -> None:
        self.ids: dict[tuple[str, str], list[str]] = {}

    def note(self, letter: "DeadLetter") -> None:
        self.ids.setdefault((letter.group, letter.topic), []).append(letter.id)

    def report(self, verb: str) -> None:
        for (group, topic), ids in self.ids.items():
            typer.echo(common.printable(f"{verb} {len(ids):,} of group {group} on {topic}"))


@contextmanager
def _tracked(title: str, total: int | None, verb: str) -> Iterator[Callable[["DeadLetter"], None]]:
    """A progress bar, and then a report of how far the work got, even if it was interrupted."""
    from mqdelay.cli import screens

    record = _Record()

    def note(letter: "DeadLetter") -> None:
        record.note(letter)
        advance()

    try:
        with screens.progress_bar(title, total) as advance:
            yield note
    finally:
        record.report(verb)


def _nothing_matched(
    ids: list[str] | None, keys: list[str] | None, prefix: str | None, withdrawn: bool = False
) -> None:
    if withdrawn:
        typer.echo("None of those dead letters has a key that was cancelled or published again")
        return
    wanted = {"id": ids, "key": keys}
    if asked := [f"the {kind} {' or '.join(map(repr, texts))}" for kind, texts in wanted.items() if texts]:
        raise MqdelayError(f"no dead letter has {' and '.join(asked)}")
    # No failure, since an erasure must be safe to run again.
    typer.echo(f"No dead letter has a key that starts with {prefix!r}" if prefix else "No dead letters")


def _to_json(letter: "DeadLetter") -> dict[str, object]:
    fields: dict[str, object] = asdict(letter) | {"error_kind": letter.error_kind}
    fields["failed_at"] = letter.failed_at and letter.failed_at.isoformat(timespec="milliseconds")
    fields["headers"] = {str(name): value for name, value in letter.headers.items()}
    try:
        return fields | {"body": letter.body.decode()}
    except UnicodeDecodeError:
        return fields | {"body": None, "body_base64": b64encode(letter.body).decode()}
