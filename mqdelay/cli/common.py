"""What the commands share: options, finding workers, logging, and running until a signal."""

import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from mqdelay._client.client import Client, session_of
from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay._worker.worker import Worker
from mqdelay.hooks import Hook

Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="The backend. [default: $MQDELAY_URL]")]
LogLevel = Annotated[str, typer.Option(metavar="LEVEL", help="debug, info, warning or error.")]
LogFormat = Annotated[str, typer.Option(metavar="text|json", help="json writes one object to a line.")]
Timeout = Annotated[str, typer.Option("--timeout", metavar="DURATION", help="The deadline of each call.")]
Listen = Annotated[
    str | None,
    typer.Option(
        "--listen",
        metavar="[HOST:]PORT",
        help="Serve /health, /live and /metrics; on loopback unless HOST is given.",
    ),
]


def require_url(url: str | None) -> str:
    if not (url := url or os.environ.get("MQDELAY_URL")):
        raise InvalidArgument("no URL: pass --url, such as --url amqp://localhost, or set MQDELAY_URL")
    return url


def server_client(url: str | None, timeout: str, hooks: Iterable[Hook] = ()) -> Client:
    """A client for a command whose work must outlast it."""
    client = Client(require_url(url), timeout=timeout, hooks=hooks)
    if session_of(client).backend.guarantees.in_process:
        raise ConfigurationError(
            f"{session_of(client).address} lives inside one process, out of a command's reach: try sqlite:///"
        )
    return client


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def load_worker(reference: str) -> Worker:
    """Find the worker that `module:name` refers to, looking in the current folder first."""
    if "://" in reference:  # Not quoted, since it may hold a password.
        raise InvalidArgument("a URL goes after --url, or in MQDELAY_URL")
    module_name, _, name = reference.rpartition(":")
    module_name = ".".join(Path(module_name.removesuffix(".py")).parts)
    if not name or not all(module_name.split(".")):
        raise InvalidArgument(f"{reference!r} should name a module and its Worker, as in app:worker")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module's own import is missing, and the traceback says where.
        raise InvalidArgument(f"there is no module {module_name!r} in {os.getcwd()} or on the path") from None
    if isinstance(worker := getattr(module, name, None), Worker):
        return worker
    found = [f"{module_name}:{key}" for key, value in vars(module).items() if isinstance(value, Worker)]
    raise InvalidArgument(f"{reference} is not a Worker" + (f"; try {' or '.join(found)}" if found else ""))
