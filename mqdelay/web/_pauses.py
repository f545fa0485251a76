"""Pausing and resuming a group."""

from starlette.requests import Request
from starlette.responses import Response

from mqdelay.web._rendering import redirect, render
from mqdelay.web._site import log_change, site_to_change


async def confirm_pause(request: Request) -> Response:
    site_to_change(request)
    return render(request, "pause", refresh=0)


async def pause(request: Request) -> Response:
    site, query, form = site_to_change(request), request.query_params, request.state.form
    topic = None if form.get("scope") == "group" else query.get("topic")
    try:
        made = await site.admin.pause(query.get("group", ""), topic, duration=form.get("duration") or None)
    finally:
        site.readings.forget()
    log_change(request, f"made a pause: {made}")
    return redirect(request, "./")


async def resume(request: Request) -> Response:
    site, query = site_to_change(request), request.query_params
    name = query.get("group", "")
    # A worker knows its topics, where the server cannot list them.
    group = site.worker if site.worker and site.worker.group == name else name
    try:
        ended = await site.admin.resume(group, query.get("topic"))
    finally:
        site.readings.forget()
    for each in ended:
        where = f" on {each.topic!r}" if each.topic else ""
        log_change(request, f"ended a pause of group {each.group!r}{where}")
    return redirect(request, "./", resumed=name)
