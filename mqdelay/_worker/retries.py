"""What a handler can raise, and what becomes of a message whose handler raised."""

import traceback
from dataclasses import replace
from typing import NamedTuple

from mqdelay._model.clock import Clock
from mqdelay._model.durations import Duration, to_ms
from mqdelay._model.envelope import Envelope
from mqdelay._model.hooks import Outcome
from mqdelay._model.limits import fit_error
from mqdelay._worker.retry_waits import RetryWaits


class Retry(Exception):
    """Raise this in a handler to try the message again, with no traceback in the log.

    `after` is the wait, such as a server's Retry-After. By default it is what the handler's `retry=` says.
    Either way it uses an attempt, so the message goes to dead letters if this was its last.
    """

    def __init__(self, after: Duration | None = None) -> None:
        super().__init__(*([] if after is None else [after]))
        self.after_ms = None if after is None else to_ms(after)


class Snooze(Exception):
    """Raise this in a handler to run the message again after the wait `after`.

    It uses no attempt, so a message can snooze for ever. To bound that, publish it with `expires=`, or
    look at `message.first_due_at`.
    """

    def __init__(self, after: Duration) -> None:
        super().__init__(after)
        self.after_ms = to_ms(after)


class Throttled(Snooze):
    """Raise this in a handler when a server says to slow down, as with HTTP's 429.

    The message runs again after the wait `after`, at no cost in attempts. Until then the group starts no
    other message of the topic. If the handler's limit has `per=`, only that customer's messages wait.
    """

    def __init__(self, after: Duration) -> None:
        super().__init__(after)


class Reject(Exception):
    """Raise this in a handler to send the message to dead letters now, with no more retries.

    `reason` is stored with the dead letter. So is the error that you raise it `from`.
    """

    _kind: str | None = None

    def __init__(self, reason: str = "rejected by the handler") -> None:
        super().__init__(reason)


def own_reject(kind: str, reason: str) -> Reject:
    """The worker's own refusal to run a message. `kind` is fixed text, by which error trackers group it."""
    reject = Reject(reason)
    reject._kind = kind
    return reject


class Verdict(NamedTuple):
    """What follows an attempt that raised."""

    outcome: Outcome
    wait_ms: int = 0


def deciding_error(error: BaseException) -> BaseException:
    """What a `TaskGroup` wrapped. Of several errors, the one with the gravest consequence decides."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    return max(map(deciding_error, error.exceptions), key=_gravity)


def throttles_in(error: BaseException) -> list[Throttled]:
    """They hold even if a graver error beside them decides the message's fate."""
    if isinstance(error, BaseExceptionGroup):
        return [throttled for each in error.exceptions for throttled in throttles_in(each)]
    return [error] if isinstance(error, Throttled) else []


def _gravity(error: BaseException) -> tuple[int, int]:
    match error:
        case Snooze():
            return 0, error.after_ms
        case Retry():
            return 1, error.after_ms or 0
        case Reject():
            return 3, 0
    return 2, 0


def judge(error: BaseException, envelope: Envelope, waits: RetryWaits, clock: Clock) -> Verdict:
    if isinstance(error, Snooze):
        verdict = Verdict("snooze", error.after_ms)
    elif isinstance(error, Reject) or (wait_ms := waits.wait_ms_after(envelope.attempt)) is None:
        return Verdict("dead")
    elif isinstance(error, Retry) and error.after_ms is not None:
        verdict = Verdict("retry", error.after_ms)
    else:
        verdict = Verdict("retry", wait_ms)
    return Verdict("expired") if envelope.is_expired_at(clock.due_after(verdict.wait_ms)) else verdict


def successor_after(
    verdict: Verdict, error: BaseException, envelope: Envelope, clock: Clock
) -> Envelope | None:
    # The process lived through this attempt, so the count of interruptions starts again.
    successor = replace(
        envelope.moved_to(clock.due_after(verdict.wait_ms)), interruptions=0, late_since_ms=None
    )
    successor.delay_ms = verdict.wait_ms
    match verdict.outcome:
        case "retry":
            successor.attempt += 1
        case "dead":
            successor.error = describe(error)
        case "expired" | "withdrawn":
            return None
    return successor


def describe(error: BaseException) -> str:
    summary = "".join(traceback.format_exception_only(error)).strip().removeprefix(f"{__name__}.")
    if isinstance(error, Retry | Reject) and error.__cause__:
        summary += f" (from {describe(deciding_error(error.__cause__))})"
    return fit_error(summary)
