"""Refusing an option that is given twice. The parser would silently keep the last."""

from collections import Counter
from typing import Any

from mqdelay._model.errors import InvalidArgument


def refuse_repeats(command: Any, context: Any, arguments: list[str]) -> None:
    """`command` is click's or typer's own, by the version of typer."""
    while arguments and (inner := getattr(command, "commands", {}).get(arguments[0])):
        command, arguments = inner, arguments[1:]
    lenient = type(context)(command, parent=context, resilient_parsing=True)
    _, _, given = command.make_parser(lenient).parse_args(args=list(arguments))
    for option, count in Counter(given).items():
        if count > 1 and not (option.multiple or option.is_flag):
            raise InvalidArgument(f"{option.opts[0]} is given {count} times, and takes only one value")
