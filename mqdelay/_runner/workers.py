"""Running workers until a signal."""

import asyncio
import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from mqdelay._client.client import Client, session_of
from mqdelay._contract.urls import Url
from mqdelay._model.durations import to_ms, to_timeout
from mqdelay._model.errors import ConfigurationError, InvalidArgument, Unsupported
from mqdelay._runner.child import SupervisorLink
from mqdelay._runner.lifetime import stop_signal, wait_for_server
from mqdelay._runner.listen import listening, metrics_hooks
from mqdelay._runner.logs import console_format, log_to_stderr
from mqdelay._runtime.loop_thread import run_async
from mqdelay._worker.worker import Worker

_log = logging.getLogger("mqdelay")

_SECONDS_FOR_THREADS = 2


def run_workers(
    load: Callable[[], Sequence[Worker]],
    *,
    url: Url | None = None,
    grace: str = "20s",
    listen: str | None = None,
    timeout: str = "10s",
    log_level: str = "info",
    log_format: str = "text",
    processes: int | None = None,
    reload: bool = False,
) -> None:
    """Run the workers that `load` returns until SIGTERM or Ctrl-C. Call it on the main thread.

    The arguments are the options of `mqdelay run`. With `processes` or `reload`, this process only
    supervises, and never calls `load`. Each child is this process's command line run again, so that
    command line must lead back to this call.
    """
    # After the grace, a worker gives messages back, disconnects and leaves its lifespan.
    stop_timeout = to_ms(grace) / 1000 + 3 * to_timeout(timeout)
    if processes is not None and processes < 1:
        raise InvalidArgument(f"--processes takes 1 or more, not {processes}")
    with console_format(log_format), ExitStack() as stack:
        if link := SupervisorLink.inherited(stop_timeout):
            stack.callback(link.leave)
            stack.enter_context(_ending_on_failure(stop_timeout))
        elif processes or reload:
            log_to_stderr(log_level, log_format, show_process=True)
            return _supervise(processes or 1, reload, listen, stop_timeout)
        workers = load()
        log_to_stderr(log_level, log_format, show_process=link is not None)
        # What a handler publishes is seen by its worker's hooks too.
        hooks = [*(hook for worker in workers for hook in worker.hooks), *metrics_hooks(listen, *workers)]
        client = Client(url, timeout=timeout, hooks=dict.fromkeys(hooks))
        if (processes or 1) > 1 and session_of(client).backend.guarantees.in_process:
            raise ConfigurationError(f"processes cannot share {session_of(client).address}: try sqlite:///")
        run_async(_serve(client, workers, grace, listen, link), survive_exits=True)
    return None


def _supervise(count: int, reload: bool, listen: str | None, stop_timeout: float) -> None:
    if os.name != "posix":
        raise Unsupported("--processes and --reload need Linux or macOS: run the command several times")
    from mqdelay._runner.supervisor import supervise

    if status := run_async(supervise(count, reload=reload, listen=listen, stop_timeout=stop_timeout)):
        sys.exit(status)


async def _serve(
    client: Client, workers: Sequence[Worker], grace: str, listen: str | None, link: SupervisorLink | None
) -> None:
    # A child may get one signal twice: from the terminal or systemd, and from its supervisor.
    stop = stop_signal(on_repeat=(lambda number: None) if link else None)

    async def serve(worker: Worker) -> None:
        try:
            async with worker.running(client, grace=grace):
                await stop.wait()
                _log.info("Group %s is stopping; its handlers have %s to finish", worker.group, grace)
        finally:
            stop.set()

    try:
        async with listening(None if link else listen, workers):
            if await wait_for_server(session_of(client), stop):
                async with link.reporting(workers) if link else nullcontext():
                    for outcome in await asyncio.gather(*map(serve, workers), return_exceptions=True):
                        if outcome:
                            raise outcome
    finally:
        await client.close()
    _leave_stuck_threads_behind(_SECONDS_FOR_THREADS, status=0)


@contextmanager
def _ending_on_failure(seconds: float) -> Iterator[None]:
    """A child is replaced only once it has ended, and any thread of the application could prevent that."""
    try:
        yield
    except BaseException:
        _leave_stuck_threads_behind(seconds, status=1)
        raise


def _leave_stuck_threads_behind(seconds: float, *, status: int) -> None:
    """Python would wait for a handler's thread for ever, though its message has been given back."""

    def exit_now() -> None:
        logging.shutdown()
        with suppress(OSError):  # The terminal may have hung up.
            sys.stdout.flush()
        os._exit(status)

    timer = threading.Timer(seconds, exit_now)
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)  # Exit functions run once every thread has ended.
