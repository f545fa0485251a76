"""Times, links and other people's text, as the pages write them."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import urlencode

# Control characters, halves of surrogate pairs, and those that hide or reorder the text around them.
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*}|\[\s*]|[][{},:]|[^][{},:"\s]+')
_TIME = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d))")
_LARGEST_INDENTED, _DEEPEST_INDENT = 100_000, 20
_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60))


def link(page: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, errors='replace')}" if given else page


def visible(value: object) -> object:
    """Applied to all that a template prints, before it is escaped. Markup is of another type, and stays."""
    if type(value) is not str:
        return value
    return _UNSHOWABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def from_now(time: datetime) -> str:
    """Such as "in 12 minutes" or "3 hours ago"."""
    seconds = (time - datetime.now(UTC)).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    unit, size = next((each for each in _UNITS if abs(seconds) >= 1.5 * each[1]), ("second", 1))
    span = counted(round(abs(seconds) / size), unit)
    return f"in {span}" if seconds > 0 else f"{span} ago"


def words_and_times(text: str) -> list[str | datetime]:
    """So that a time in an error is shown in the viewer's zone too."""
    parts: list[str | datetime] = list(_TIME.split(text))
    for index in range(1, len(parts), 2):
        with suppress(ValueError, OverflowError):
            parts[index] = datetime.fromisoformat(str(parts[index])).astimezone(UTC)
    return parts


def body_text(body: bytes) -> str:
    return body.decode(errors="backslashreplace")


def indented(body: bytes) -> str:
    """JSON on several lines. It is not decoded and encoded again, which would alter its numbers."""
    text = body_text(body)
    if len(body) <= _LARGEST_INDENTED:
        with suppress(ValueError, RecursionError):
            json.loads(body.decode())
            return _indent(text)
    return text


def _indent(text: str) -> str:
    parts, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, _DEEPEST_INDENT)
        before = new_line if token in ("}", "]") else ""
        after = new_line if token in ("{", "[", ",") else " " if token == ":" else ""
        parts.append(before + token + after)
    return "".join(parts)
