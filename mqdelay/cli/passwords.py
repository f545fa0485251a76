"""Keeping a password that was typed in the wrong place out of the error about it."""

import re
import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from mqdelay.cli.repeats import refuse_repeats

_MAY_HOLD_PASSWORD = re.compile(r"(?is):.*(@|%40)|(password|passwd|pwd)\s*=")
_HIDDEN = "<hidden: it may hold a password>"


def without_passwords(message: str) -> str:
    """Hide each argument that may hold a password, in every form that errors quote it in."""
    quotes = set()
    for argument in filter(_MAY_HOLD_PASSWORD.search, sys.argv[1:]):
        name, _, value = argument.partition("=")
        # An error may quote one side of --name=value, and the '=' may be inside the password.
        texts = [argument, name] if ":" in name else [argument, value]
        for text in filter(str.strip, texts):
            quotes |= {text.strip(), repr(text.strip())[1:-1], reprlib.repr(text)[1:-1]}
    for quote in sorted(quotes, key=len, reverse=True):
        message = message.replace(quote, _HIDDEN)
    return message


class PasswordHidingGroup(TyperGroup):
    """Typer prints its usage errors itself, so they are changed on their way up to it."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _hiding():
            return super().make_context(*args, **kwargs)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        refuse_repeats(self, ctx, args)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _hiding():
            return super().invoke(ctx)


@contextmanager
def _hiding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Their base class is click's or typer's own, by the version of typer.
        if hasattr(error, "format_message") and hasattr(error, "message"):
            error.message = without_passwords(error.message)
        raise
