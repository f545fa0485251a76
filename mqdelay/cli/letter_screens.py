"""What `mqdelay dead` draws. Rich is slow to import, so the commands import this only when they run."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from mqdelay.admin import DeadLetter
from mqdelay.cli.common import printable
from mqdelay.cli.screens import console

_LONGEST_ERROR_IN_A_LIST = 200
_WITHDRAWN = "Its key was cancelled or published again, so it will not be replayed"


def print_by_kind(letters: Sequence[DeadLetter], limit: int) -> None:
    """Every kind gets one of the `limit` letters before any gets a second, so a large one hides no other."""
    kinds = defaultdict(list)
    for letter in letters:
        kinds[letter.group, letter.topic, letter.error_kind].append(letter)
    largest = sorted(kinds.values(), key=len, reverse=True)
    turns = sorted((turn, place) for place, alike in enumerate(largest) for turn in range(len(alike)))
    shares = {place: turn + 1 for turn, place in turns[:limit]}
    screen = console()
    for place, share in shares.items():
        alike = largest[place]
        first = alike[0]
        title = first.error_kind if any(each.error != first.error for each in alike) else first.error
        inbox = printable(f"  group {first.group} on {first.topic}")
        screen.print(Text.assemble(_error(f"{len(alike):,}  {title}", "bold"), inbox), soft_wrap=True)
        for letter in alike[:share]:
            screen.print(_summary(letter), soft_wrap=True)
            if letter.error != title:
                screen.print(Text.assemble("    ", _error(letter.error)), soft_wrap=True)
            if letter.withdrawn:
                screen.print(Text(f"    {_WITHDRAWN}", "yellow"), soft_wrap=True)


def print_letter(letter: DeadLetter) -> None:
    fields = [
        ("Id", letter.id),
        ("Group", letter.group),
        ("Topic", letter.topic),
        *([] if letter.key is None else [("Key", letter.key)]),
        *([("Withdrawn", _WITHDRAWN)] if letter.withdrawn else []),
        ("Failed", _time(letter.failed_at)),
        ("Attempts", str(letter.attempts)),
        ("Error", letter.error),
        *(("Property", f"{name}={value}") for name, value in letter.properties.items()),
        *(("Header", f"{name}={value}") for name, value in letter.headers.items()),
        ("Body", letter.body.decode(errors="backslashreplace")),
    ]
    screen = console()
    for label, value in fields:
        screen.print(Text.assemble((f"{label:<10}", "bold"), printable(value)), soft_wrap=True)


def _summary(letter: DeadLetter) -> Text:
    """Not a table: an id must stay in one piece, to be copied."""
    details = f"  {_time(letter.failed_at)}  attempt {letter.attempts}"
    key = [] if letter.key is None else [("  key ", "dim"), (printable(letter.key), "cyan")]
    return Text.assemble("  ", (printable(letter.id), "cyan"), (details, "dim"), *key)


def _error(error: str, style: str = "") -> Text:
    text = Text(printable(error), style)
    text.truncate(_LONGEST_ERROR_IN_A_LIST, overflow="ellipsis")
    return text


def _time(at: datetime | None) -> str:
    return at.strftime("%Y-%m-%d %H:%M:%SZ") if at else "at an unknown time"
