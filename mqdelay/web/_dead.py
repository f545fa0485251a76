"""Dead letters: listing, replaying and dropping."""

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from mqdelay import InvalidArgument
from mqdelay.admin import DeadLetter, Stats, Tally
from mqdelay.web._formats import counted
from mqdelay.web._letters import Choice, across_kinds, by_kind, digest, matching, preview, read_number
from mqdelay.web._operations import Operation
from mqdelay.web._readings import Reading
from mqdelay.web._rendering import list_view, redirect, render
from mqdelay.web._site import Site, log_change, site_of, site_to_change

_MOST_READ = 50_000
_PAGE_SIZE = 25
# Reading them all is costly, so an answer lasts this long unless their counts change.
_UNCHANGED_SECONDS = 30


async def show_errors(request: Request) -> Response:
    site, query = site_of(request), request.query_params
    finished = site.operations.get(query.get("operation", ""))
    if any(operation.kind != "doctor" for operation in site.operations.running):
        return render(request, "dead", failures=None, finished=None, choice=Choice.read(query))
    choice, stats = Choice.read(query), (await site.stats()).value
    reading = await _read_previews(site, choice)
    if choice.error or finished:  # The last letter that this view showed may have gone.
        views = [choice, replace(choice, error=""), Choice(search=choice.search)]
        choice = next((view for view in views if any(map(view, reading.value))), views[-1])
    letters = matching(reading.value, choice)
    failures = by_kind(letters, choice)
    length = len(letters) if choice.error else len(failures)
    last_page = max(0, length - 1) // _PAGE_SIZE * _PAGE_SIZE
    return render(
        request,
        "dead",
        failures=failures,
        mixed=across_kinds(letters, choice),
        choice=choice,
        choice_of=Choice.of,
        start=min(max(0, read_number(query, "start") or 0), last_page),
        length=length,
        page_size=_PAGE_SIZE,
        cut_at=_MOST_READ if len(reading.value) == _MOST_READ else None,
        uncounted=any(group.dead is None for group in stats.groups or ()),
        note=stats.note,
        finished=finished,
        taken_at=reading.taken_at,
        needs_reload=bool(reading.value) and site.admin.is_broker,
    )


async def show_letter(request: Request) -> Response:
    site, choice = site_of(request), _bounded_choice(request)

    async def read() -> list[DeadLetter]:
        async with site.dead_letters_lock:
            return await site.admin.dead_letters(choice.group, choice.topic, where=choice, limit=1)

    stats = (await site.stats()).value
    reading = await site.readings.get(choice, read, _UNCHANGED_SECONDS, version=_counts(stats))
    letter = next(iter(reading.value), None)
    return render(
        request,
        "letter",
        200 if letter else 404,
        letter=letter,
        choice=choice,
        taken_at=reading.taken_at,
        needs_reload=site.admin.is_broker,
    )


async def confirm_drop(request: Request) -> Response:
    site, choice = site_to_change(request), _bounded_choice(request)
    reading = await _read_previews(site, choice)
    letters = matching(reading.value, choice)[: choice.count]
    choice = replace(choice, count=len(letters))
    kinds = by_kind(letters, choice)
    return render(
        request, "drop", letters=letters, kinds=kinds, choice=choice, taken_at=reading.taken_at, refresh=0
    )


async def read_again(request: Request) -> Response:
    site_of(request).readings.forget()
    return redirect(request, "dead", **list_view(request))


async def replay(request: Request) -> Response:
    return await _start(request, "replay")


async def drop(request: Request) -> Response:
    return await _start(request, "drop")


async def _start(request: Request, kind: str) -> Response:
    site, choice = site_to_change(request), _bounded_choice(request)
    act = site.admin.replay if kind == "replay" else site.admin.drop

    async def work(operation: Operation) -> Tally:
        ending = ", and then stopped"
        try:
            async with site.dead_letters_lock:
                tally = await act(
                    choice.group, choice.topic, where=choice, limit=choice.count, progress=operation.advance
                )
            left = {
                "whose key was cancelled or published again": tally.withdrawn,
                "that cannot be replayed": tally.skipped,
            }
            ending = "".join(f", and left {count:,} {why}" for why, count in left.items() if count)
            return tally
        finally:
            site.readings.forget()
            verb = "replayed" if kind == "replay" else "dropped"
            inbox = f"group {choice.group!r} on {choice.topic!r}"
            log_change(request, f"{verb} {counted(operation.done, 'dead letter')} of {inbox}{ending}")

    # A form that is sent twice names the same operation.
    id = digest(f"{kind} {choice} {request.state.form.get('seen')}")
    if id not in site.operations or site.operations[id].error:
        await site.operations.start(id, kind, choice.count or 0, work)
    return redirect(request, "dead", operation=id, **list_view(request))


def _bounded_choice(request: Request) -> Choice:
    if not (choice := Choice.read(request.query_params)).is_bounded:
        raise InvalidArgument("this link is incomplete: choose the dead letters again from their list")
    return choice


def _counts(stats: Stats) -> tuple[int | None, ...]:
    return tuple(group.dead for group in stats.groups or ())


async def _read_previews(site: Site, choice: Choice) -> Reading[list[DeadLetter]]:
    """Every view shares one reading of them all, unless there are too many to be sure that it has its own."""
    counts = _counts((await site.stats()).value)
    narrow = sum(filter(None, counts)) >= _MOST_READ or not counts
    scope = (choice.group, choice.topic) if narrow and choice.group and choice.topic else None

    async def read() -> list[DeadLetter]:
        letters: list[DeadLetter] = []
        group, topic = scope or (site.group, site.topic)
        async with site.dead_letters_lock:
            await site.admin.scan_dead_letters(
                lambda letter: letters.append(preview(letter)), group, topic, limit=_MOST_READ
            )
        return letters

    return await site.readings.get(("dead", scope), read, _UNCHANGED_SECONDS, version=counts)
