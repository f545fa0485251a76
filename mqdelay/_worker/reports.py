"""The log record of an attempt that did not succeed.

Sentry groups records by their traceback, or else by their template. So a record of an error has either a
traceback that leads to the user's code, or a template that names the handler and the cause.
"""

import logging
import traceback
from types import FrameType, TracebackType

from mqdelay._model.durations import format_ms
from mqdelay._model.envelope import Envelope
from mqdelay._model.log_fields import message_fields
from mqdelay._worker.handler import Handler
from mqdelay._worker.retries import Reject, Retry, Snooze, Verdict, deciding_error, describe

_log = logging.getLogger("mqdelay")

_WITHDRAWN = "it was withdrawn by a cancel or a later publish under its key"


def log_withdrawn(handler: Handler, envelope: Envelope) -> None:
    level = logging.INFO if envelope.attempt > 1 else logging.DEBUG
    fields = {**message_fields(handler.group, envelope), "outcome": "withdrawn"}
    _log.log(level, "%s dropped message %r: %s", handler, envelope.id, _WITHDRAWN, extra=fields)


def log_expired(handler: Handler, envelope: Envelope, now_ms: int) -> None:
    details = (handler, envelope.id, envelope.attempt, format_ms(now_ms - envelope.origin_ms))
    fields = {**message_fields(handler.group, envelope), "outcome": "expired"}
    _log.warning("%s message %r expired before attempt %d, %s after it was first due", *details, extra=fields)


def log_failure(handler: Handler, envelope: Envelope, raised: BaseException, verdict: Verdict) -> None:
    error = deciding_error(raised)
    is_deliberate = isinstance(error, Retry | Snooze | Reject)
    level, values = logging.INFO if is_deliberate else logging.WARNING, []
    match verdict.outcome:
        case "dead":
            level, fate = logging.ERROR, "it goes to dead letters"
            if isinstance(error, Reject) and error._kind:
                fate += f" as {error._kind}"
        case "expired":
            level = logging.WARNING if is_deliberate else logging.ERROR
            fate = "it will not run again: it would have expired by then"
        case "withdrawn":
            level = logging.INFO if isinstance(error, Snooze) else logging.WARNING
            fate = f"it will not run again: {_WITHDRAWN}"
        case _:
            fate, values = "it runs again in %s", [format_ms(verdict.wait_ms)]
    with_trace = not is_deliberate or (level == logging.ERROR and _is_raised_by_user(error))
    _log.log(
        level,
        f"{handler} message %r, attempt %d, ended in %r; {fate}",
        *(envelope.id, envelope.attempt, describe(error), *values),
        exc_info=(type(raised), raised, _from_users_code(raised)) if with_trace else None,
        extra={**message_fields(handler.group, envelope), "outcome": verdict.outcome},
    )


def _is_raised_by_user(error: BaseException) -> bool:
    return not all(_is_ours(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _from_users_code(error: BaseException) -> TracebackType | None:
    """The worker's own frames tell a reader nothing, and formatting them is half the cost of a retry."""
    trace = error.__traceback__
    while trace and _is_ours(trace.tb_frame):
        trace = trace.tb_next
    return trace or error.__traceback__


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") in (__package__, "concurrent.futures")
