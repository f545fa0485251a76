"""From a caller's arguments to a checked envelope."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mqdelay._model.clock import EPOCH_MS_RANGE, Clock, to_datetime, to_epoch_ms
from mqdelay._model.durations import Duration, to_ms
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.hooks import Hook, Publication, observed
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS, HeaderValue, Key, check_headers, check_label, to_key
from mqdelay._model.receipt import Receipt
from mqdelay._model.topic import Topic, as_topic

T = TypeVar("T")
Body = TypeVar("Body")


@dataclass(slots=True)
class Outgoing(Generic[T]):
    """One message for `publish_many`. The fields are the arguments of `publish`, which checks them."""

    topic: Topic[T] | str
    """A `Topic`, which checks the body against its type, or a topic's name."""
    body: T
    """The payload."""
    _: KW_ONLY
    delay: Duration | None = None
    """How long it waits, such as "30m". This counts from its turn in the batch, as it would in a loop."""
    at: datetime | None = None
    """When it falls due, in place of `delay`. It needs a time zone. A time that has passed means now."""
    key: Key | None = None
    """A name by which to cancel or replace it. Each topic has its own keys."""
    headers: Mapping[str, HeaderValue] | None = None
    """Small values that the handler gets as `message.headers`."""
    id: str | None = None
    """By default a new one. Publishing twice under one id delivers both."""
    expires: Duration | None = None
    """How long after its due time an attempt may still start. After that it is dropped."""
    replace: bool = True
    """With False, a message that already waits under `key` stays, and this one is not sent."""

    if TYPE_CHECKING:
        # With the class's own T, a checker would take `Any` from `publish_many`, and accept any body.
        def __init__(
            self: "Outgoing[Any]",
            topic: Topic[Body] | str,
            body: Body,
            *,
            delay: Duration | None = None,
            at: datetime | None = None,
            key: Key | None = None,
            headers: Mapping[str, HeaderValue] | None = None,
            id: str | None = None,
            expires: Duration | None = None,
            replace: bool = True,
        ) -> None: ...


def seal(message: Outgoing[T], clock: Clock) -> Envelope:
    """Check every argument and fix the message's id and due time. Does no I/O."""
    topic = as_topic(message.topic)
    body = topic.encode(message.body)  # First, so that a delay does not count the time that this takes.
    due_ms, asked_ms, delay_ms = _times(message.delay, message.at, clock)
    envelope = Envelope(
        id=os.urandom(16).hex() if message.id is None else check_label("id", message.id),
        topic=topic.name,
        body=body,
        due_ms=due_ms,
        content_type=topic.content_type,
        headers={} if message.headers is None else check_headers(message.headers),
        key=None if message.key is None else to_key(message.key),
    )
    envelope.delay_ms = delay_ms
    if asked_ms < due_ms:
        envelope.first_due_ms = max(asked_ms, EPOCH_MS_RANGE[0])
    if message.expires is not None:
        envelope.expires_ms = _check_expires(message.expires)
    if message.replace is not True:
        envelope.replace = _check_replace(message.replace, envelope.key)
    return envelope


def _check_expires(expires: Duration) -> int:
    if isinstance(expires, datetime):
        raise InvalidArgument("expires= is how long after its due time a message may run, such as '1h'")
    if (expires_ms := to_ms(expires)) == 0:
        raise InvalidArgument("with expires= of zero the message would never run: give a time such as '1h'")
    return expires_ms


def _check_replace(replace: bool, key: Key | None) -> bool:
    if not isinstance(replace, bool):
        raise InvalidArgument(f"replace= takes True or False, not a {type(replace).__name__}")
    if key is None:
        raise InvalidArgument("replace=False keeps the earlier message with the same key: give key= too")
    return replace


def as_batch(messages: Iterable[Outgoing[Any]]) -> Iterable[Outgoing[Any]]:
    if isinstance(messages, Outgoing):
        raise InvalidArgument("publish_many takes a list of Outgoing objects, even of one")
    return messages


def seal_all(
    messages: Iterable[Outgoing[Any]], seal_one: Callable[[Outgoing[Any]], Envelope]
) -> list[Envelope]:
    """An error says which message it is about."""
    envelopes = []
    for index, message in enumerate(as_batch(messages)):
        try:
            if not isinstance(message, Outgoing):
                raise InvalidArgument(f"expected an Outgoing, not a {type(message).__name__}")
            envelopes.append(seal_one(message))
        except InvalidArgument as error:
            raise InvalidArgument(f"messages[{index}]: {error}") from error
    return envelopes


@contextmanager
def publishing(envelope: Envelope, hooks: Iterable[Hook]) -> Iterator[None]:
    """Let hooks watch the block that stores an envelope, and add to its headers."""
    due_at = to_datetime(envelope.due_ms)
    publication = Publication(envelope.id, envelope.topic, envelope.key, due_at, dict(envelope.headers))
    with observed((hook.publishing for hook in hooks), publication):
        try:
            envelope.headers = _check_hooks_headers(envelope.headers, publication.headers)
            yield
        except BaseException as error:
            publication.error = error
            raise


def _check_hooks_headers(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """What hooks add has limits of its own, so that turning on tracing refuses no message."""
    try:
        if not isinstance(after, Mapping):
            check_headers(after)
        check_headers(
            {name: new for name, new in after.items() if name not in before or before[name] is not new}
        )
    except InvalidArgument as error:
        raise InvalidArgument(f"a hook set a header that cannot be sent: {error}") from None
    return dict(after)


def receipt_for(envelope: Envelope) -> Receipt:
    return Receipt(envelope.id, to_datetime(envelope.due_ms))


def due_time(delay: Duration | None, at: datetime | None, clock: Clock) -> int:
    return _times(delay, at, clock)[0]


def _times(delay: Duration | None, at: datetime | None, clock: Clock) -> tuple[int, int, int]:
    """The due time, the time asked for, which is earlier if `at` has passed, and the wait."""
    if at is None:
        due_ms = clock.due_after(delay_ms := 0 if delay is None else to_ms(delay))
        return due_ms, due_ms, delay_ms
    if delay is not None:
        raise InvalidArgument("give delay= or at=, not both")
    asked_ms = to_epoch_ms(at)
    if (delay_ms := clock.wait_until(asked_ms)) > MAX_DELAY_MS:
        raise InvalidArgument(f"{at.isoformat()} is over the limit of {MAX_DELAY_MS // DAY_MS} days from now")
    return max(asked_ms, clock.now_ms()), asked_ms, delay_ms
