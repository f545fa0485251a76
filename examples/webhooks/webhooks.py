"""Deliver webhooks, and come back when the receiver says to: `mqdelay run webhooks:worker`."""

from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import httpx
from pydantic import BaseModel, HttpUrl, JsonValue

from mqdelay import Limit, Message, Reject, Retry, Throttled, Topic, Worker


class Webhook(BaseModel):
    url: HttpUrl
    event: JsonValue


WEBHOOK = Topic("webhook", Webhook)
LONGEST_WAIT = timedelta(days=1)
PATIENCE = timedelta(days=3)

http = httpx.AsyncClient(timeout=10)
worker = Worker(group="webhooks", lifespan=http)


@worker.on(
    WEBHOOK,
    retry=["5s", "1m", "10m", "1h", "6h", "1d"],
    timeout="30s",
    # A receiver that hangs takes three slots, and holds up no other.
    limit=Limit(at_once=3, per=lambda message: message.body.url.host),
)
async def deliver(message: Message[Webhook]) -> None:
    # The id is the same on every attempt, so the receiver can recognise a duplicate.
    # A network error is retried like any other exception.
    response = await http.post(
        str(message.body.url), json=message.body.event, headers={"Webhook-Id": message.id}
    )
    wait = retry_after(response)
    # A throttle uses no attempt, so without a bound a receiver could put the message off for ever.
    if response.status_code == 429 and wait and message.due_at - message.first_due_at < PATIENCE:
        raise Throttled(wait)
    if response.is_server_error or response.status_code in (408, 429):
        raise Retry(after=wait)
    if not response.is_success:
        raise Reject(f"the receiver answered {response.status_code}")


def retry_after(response: httpx.Response) -> timedelta | None:
    """The header holds seconds or a date. None leaves the wait to `retry=`."""
    value = response.headers.get("Retry-After", "")
    try:
        if value.isdecimal():
            wait = timedelta(seconds=int(value))
        else:
            wait = parsedate_to_datetime(value) - datetime.now(UTC)
    except (ValueError, TypeError, OverflowError):
        return None
    return min(wait, LONGEST_WAIT) if wait > timedelta(0) else None
