"""The start and the end of a process that runs until a signal."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from functools import partial

from mqdelay._client.session import Session
from mqdelay._model.errors import Unavailable
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.signals import end_process_on

_log = logging.getLogger("mqdelay")


def stop_signal(on_repeat: Callable[[int], None] | None = None) -> asyncio.Event:
    """An event that SIGTERM, Ctrl-C or SIGHUP sets.

    A second SIGTERM or Ctrl-C calls `on_repeat`, or else ends the process. SIGHUP is not counted, since
    a terminal that closes sends it twice, and systemd may send it along with SIGTERM.
    """
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    signals = (signal.SIGTERM, signal.SIGINT)

    def on_signal(*_: object) -> None:
        for number in signals:
            if on_repeat:
                signal.signal(number, lambda repeated, frame: on_repeat(repeated))
            else:
                end_process_on(number)
        loop.call_soon_threadsafe(stop.set)

    handlers: dict[int, Callable[..., object]] = dict.fromkeys(signals, on_signal)
    # `nohup` has it ignored, and an application may have a use of its own for it.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        handlers[signal.SIGHUP] = lambda *_: loop.is_closed() or loop.call_soon_threadsafe(stop.set)
    for number, handler in handlers.items():
        earlier = signal.signal(number, handler)
        if hasattr(os, "register_at_fork"):  # A handler's child process must still end on SIGTERM.
            os.register_at_fork(after_in_child=partial(signal.signal, number, earlier))
    return stop


async def wait_for_server(session: Session, stop: asyncio.Event) -> bool:
    """Let a daemon start before its server does. Returns False if it was stopped first."""

    async def connect() -> None:
        backoff = Backoff()
        while True:
            try:
                return await session.connect()
            except Unavailable as error:
                _log.warning("Waiting for %s: %s", session.address, error)
                await backoff.pause()

    connecting, stopping = asyncio.ensure_future(connect()), asyncio.ensure_future(stop.wait())
    await asyncio.wait([connecting, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    if connecting.cancel():
        return False
    connecting.result()
    return True
