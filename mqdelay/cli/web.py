"""`mqdelay web`."""

import asyncio
import logging
import os
import socket
from contextlib import AbstractContextManager, nullcontext
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import typer

from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay._runner.lifetime import stop_signal
from mqdelay._runner.logs import console_format, log_to_stderr
from mqdelay._runtime.loop_thread import run_async
from mqdelay.cli import common, operating

_log = logging.getLogger("mqdelay")

_PASSWORD_VARIABLE = "MQDELAY_WEB_PASSWORD"


def web(
    group: operating.Group = None,
    topic: operating.Topic = None,
    listen: Annotated[
        str, typer.Option(metavar="[HOST:]PORT", help="On loopback unless HOST is given.")
    ] = "8080",
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Let visitors reschedule, cancel, replay, drop and pause.")
    ] = False,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="NAME", help="A name that browsers reach it by. May be repeated."),
    ] = None,
    password_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"Holds the pages' password. [default: ${_PASSWORD_VARIABLE}]"),
    ] = None,
    url: common.Url = None,
    timeout: common.Timeout = "10s",
    log_level: common.LogLevel = "info",
    log_format: common.LogFormat = "text",
) -> None:
    """Serve web pages of what is waiting and what has died, until SIGTERM or Ctrl-C."""
    from mqdelay.monitoring._http import read_address
    from mqdelay.web import WebApp

    try:
        import uvicorn
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            "the web page needs uvicorn: install mqdelay with its extra, mqdelay[web]"
        ) from error

    class Server(uvicorn.Server):
        def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
            return nullcontext()  # Its own handlers would end the process before the clean-up.

    (host, port), password = read_address(listen), _read_password(password_file)
    if password is None and not _is_loopback(host):
        raise InvalidArgument(
            f"other machines can reach {host}, so the pages need a password: "
            f"set {_PASSWORD_VARIABLE}, or pass --password-file"
        )
    log_to_stderr(log_level, log_format)
    client = common.server_client(url, timeout)
    app = WebApp(
        client,
        allow_changes=allow_changes,
        hosts=[*(hosts or ()), *([] if ":" in host else [host])],
        password=password,
        group=operating.read_any_group(group),
        topic=topic,
    )
    server = Server(
        uvicorn.Config(app, ws="none", log_config=None, log_level="warning", timeout_graceful_shutdown=5)
    )

    async def serve(listener: socket.socket) -> None:
        stopping = asyncio.ensure_future(stop_signal().wait())
        stopping.add_done_callback(lambda _: setattr(server, "should_exit", True))
        shown = f"[{host}]" if ":" in host else host
        mode = "with changes allowed" if allow_changes else "read-only"
        _log.info("Serving http://%s:%d/, %s", shown, listener.getsockname()[1], mode)
        try:
            await server.serve([listener])
        finally:
            stopping.cancel()
            await app.close()
            await client.close()

    with console_format(log_format), _open_port(host, port) as listener:
        run_async(serve(listener))


def _read_password(file: Path | None) -> str | None:
    if file is None:
        password = os.environ.get(_PASSWORD_VARIABLE)
        if password is not None and not password.strip():
            raise InvalidArgument(f"{_PASSWORD_VARIABLE} is empty: give it a password, or unset it")
        return password
    try:
        return file.read_text("utf-8").rstrip("\r\n")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigurationError(f"cannot read the password from {file}: {reason}") from None


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _open_port(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigurationError(
            f"cannot listen on {host} port {port}: {reason}. Choose another with --listen"
        ) from None
