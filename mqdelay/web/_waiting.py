"""The messages that are not yet due: listing, finding, moving and cancelling."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from mqdelay import InvalidArgument, Pending, Unsupported
from mqdelay.admin import GroupStats, PendingList
from mqdelay.web._readings import PageNotReady, Reading
from mqdelay.web._rendering import list_view, redirect, render
from mqdelay.web._site import Site, log_change, site_of, site_to_change
from mqdelay.web._ticks import RecurringJob, is_tick, read_jobs

_PAGE_SIZE = 50
_PAGES_SEARCHED = 20


async def show_list(request: Request) -> Response:
    site, query = site_of(request), request.query_params
    topic, key = query.get("topic", "").strip(), query.get("key", "")
    after = query.get("after") or None
    topics = (await site.readings.get("topics", lambda: _read_topics(site))).value
    if not topic and topics is None:
        return render(request, "waiting", topics=None, jobs=[], messages=None, after=None)
    if key:
        searched = [topic] if topic else topics or []
        reading = await _find(site, searched, key)
        if not reading.value and (trimmed := key.strip()) not in ("", key):  # It was pasted, most likely.
            reading = await _find(site, searched, trimmed)
    else:
        reading = await _page(site, topic, after)
        if after and not reading.value:  # The last of that page has gone.
            after, reading = None, await _page(site, topic, None)
    return render(
        request,
        "waiting",
        topics=topics,
        jobs=[] if topic or key or after else await _recurring_jobs(site, topics or []),
        messages=reading.value,
        after=after,
        taken_at=reading.taken_at,
    )


async def show_message(request: Request) -> Response:
    site, query = site_of(request), request.query_params
    if "key" in query:
        reading = await _find(site, [query.get("topic", "")], query["key"])
        message = next(iter(reading.value), None)
    else:
        message = await _find_in_pages(site, query)
    return render(request, "message", 200 if message else 404, message=message)


async def reschedule(request: Request) -> Response:
    site = site_to_change(request)
    message, key = await _message_as_shown(site, request.query_params)
    at = _new_time(request.state.form, message.due_at)
    try:
        moved = await site.client.reschedule(message.topic, key=key, at=at)
    finally:
        site.readings.forget()
    if not moved:
        raise HTTPException(409, "The message stopped waiting just now, so it was not moved")
    log_change(request, f"moved key {key!r} on {message.topic} from {message.due_at} to {moved.due_at}")
    if moved.due_at <= datetime.now(UTC):
        return redirect(request, "waiting", ran=key, **list_view(request))
    back = request.query_params.get("back")
    return redirect(request, "message", topic=message.topic, key=key, done="reschedule", back=back)


async def cancel(request: Request) -> Response:
    site = site_to_change(request)
    message, key = await _message_as_shown(site, request.query_params)
    try:
        await site.client.cancel(message.topic, key=key)
    finally:
        site.readings.forget()
    log_change(request, f"cancelled key {key!r} on {message.topic}")
    return redirect(request, "waiting", cancelled=key, **list_view(request))


async def _read_topics(site: Site) -> list[str] | None:
    """None if they cannot be listed."""
    try:
        return site.named_topics or await site.admin.topics()
    except Unsupported:
        await site.admin.waiting([])  # Raises, with the way out, if nothing at all can be listed.
        return None


async def _recurring_jobs(site: Site, topics: list[str]) -> list[RecurringJob]:
    groups: list[GroupStats] = []
    with suppress(PageNotReady):  # Counting waits for a replay, and this list need not.
        groups += (await site.stats()).value.groups or ()
    return (await site.readings.get("jobs", lambda: read_jobs(site.admin, topics, groups))).value


async def _page(site: Site, topic: str, after: str | None) -> Reading[PendingList]:
    return await site.readings.get(
        ("page", topic, after),
        lambda: site.admin.waiting(topic or site.named_topics, limit=_PAGE_SIZE, after=after),
    )


async def _find(site: Site, topics: list[str], key: str) -> Reading[PendingList]:
    async def look_up() -> PendingList:
        found: list[Pending[Any] | None] = [await site.client.get(topic, key=key) for topic in topics]
        return PendingList(sorted(filter(None, found), key=lambda message: message.due_at))

    return await site.readings.get(("key", key, *topics), look_up)


async def _find_in_pages(site: Site, query: Mapping[str, str]) -> Pending[Any] | None:
    """A retry, or a message with no key, cannot be looked up. So its link says which page it was on."""
    wanted = query.get("id"), query.get("group"), query.get("due")
    after = query.get("after")
    for _ in range(_PAGES_SEARCHED):
        page = (await _page(site, query.get("topic", ""), after)).value
        for message in page:
            if (message.id, message.group, message.due_at.isoformat()) == wanted:
                return message
        if not (after := page.next) or page[0].due_at.isoformat() > query.get("due", ""):
            break
    return None


async def _message_as_shown(site: Site, query: Mapping[str, str]) -> tuple[Pending[Any], str]:
    """Refuses a form that is out of date, as it is when it is sent twice."""
    key = query.get("key", "")
    message: Pending[Any] | None = await site.client.get(query.get("topic", ""), key=key)
    if message is None:
        reason = "is no longer waiting"
    elif message.id != query.get("id"):
        reason = "has been replaced by another under the same key"
    elif message.due_at.isoformat() != query.get("due"):
        reason = "has been moved since the page showed it"
    elif is_tick(message):
        reason = "is a tick of a recurring job, which keeps to its schedule"
    else:
        return message, key
    site.readings.forget()
    raise HTTPException(409, f"Nothing was changed, because that message {reason}")


def _new_time(form: Mapping[str, str], due_at: datetime) -> datetime:
    if "now" in form:
        return datetime.now(UTC) - timedelta(milliseconds=1)  # Due times are rounded up.
    try:
        if "amount" in form:
            at = due_at + timedelta(seconds=float(form["amount"]) * int(form["unit"]))
        elif form.get("offset"):
            at = datetime.fromisoformat(form["at"] + form["offset"])
        else:
            raise HTTPException(400, "That time came without a zone, so nothing was changed: reload the page")
        is_past = at < datetime.now(UTC)
    except (KeyError, ValueError, TypeError, OverflowError):
        raise InvalidArgument("that is not a time: give a number of minutes, or a date and a time") from None
    if is_past:
        raise InvalidArgument("that time has passed, so nothing was changed: check the date")
    return at
