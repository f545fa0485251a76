"""What the web pages cost. Each is asked of a new app, which has no earlier reading to give."""

import asyncio
import html
import re
import statistics
import time
from datetime import timedelta

from benchmarks.stage import Stage

CALLS, DEAD_LETTERS, SLICES = 100, 100, 100
SIZES = {"few": 10_000, "many": 1_000_000}
PAGES = ("overview", "waiting", "later", "find", "message", "dead")
TOPIC = "bench"


def web_pages(stage: Stage) -> dict:
    """Each size has a namespace of its own, so that the two can be timed by turns."""
    stage.start(workers=0)
    sizes = {size: max(100, stage.scaled(count)) for size, count in SIZES.items()}
    for size, count in sizes.items():
        stage.producer.ask("own", name="fill_for_pages", namespace=size, count=count)
    stage.let_server_settle()
    figures, _, _ = stage.producer.ask("own", name="time_pages", sizes=sizes)
    return figures | {
        f"{page}_ratio": figures[f"many_{page}_ms"] / figures[f"few_{page}_ms"] for page in PAGES
    }


# The rest runs in the producer.


async def fill(client, count: int) -> None:
    """Keyed messages over 30 days, and some dead letters."""
    from mqdelay import Outgoing, Worker
    from mqdelay.admin import Admin

    rejecting, body = Worker(group="dead"), {"n": 0, "padding": "x" * 180}
    rejecting.on("dead", retry=[])(lambda message: 1 / 0)
    async with rejecting.running(client):
        await client.publish_many(Outgoing("dead", {"n": n}) for n in range(DEAD_LETTERS))
        while len(await Admin(client).dead_letters(rejecting, limit=None)) < DEAD_LETTERS:
            await asyncio.sleep(0.05)
    for keys in (range(start, count, SLICES) for start in range(SLICES)):
        delay = timedelta(hours=1, days=29 * keys.start / SLICES)
        await client.publish_many(Outgoing(TOPIC, body, delay=delay, key=key) for key in keys)


async def time_pages(clients: dict, sizes: dict[str, int]) -> dict[str, float]:
    """Each page's median at each size, in milliseconds."""
    requests = {size: await _requests(clients[size], count) for size, count in sizes.items()}
    medians = {}
    for page in PAGES:
        times = {size: [] for size in sizes}
        for size in [*sizes] * CALLS:
            url, expected = requests[size][page]
            started = time.perf_counter()
            assert expected in await _get(clients[size], url), f"{url} does not show {expected!r}"
            times[size].append(time.perf_counter() - started)
        medians |= {f"{size}_{page}_ms": statistics.median(times[size]) * 1000 for size in sizes}
    return medians


async def _requests(client, waiting: int) -> dict[str, tuple[str, str]]:
    """Each page's URL, and what it must show."""
    overview, first_page = await _get(client, "/"), await _get(client, "/waiting")
    shown = int(re.search(r"Waiting <strong>.*?([\d,]+)</span>", overview)[1].replace(",", ""))
    assert abs(shown - waiting) <= 0.15 * waiting, f"{waiting} wait, and the overview shows {shown}"
    later, key = html.unescape(re.search(r'rel="next" href="(.*?)"', first_page)[1]), waiting - 1
    return {
        "overview": ("/", "When they fall due"),
        "waiting": ("/waiting", "Later"),
        "later": (f"/{later}", "Soonest"),
        "find": (f"/waiting?key={key}", f">{key}</a>"),
        "message": (f"/message?topic={TOPIC}&key={key}", "Due in"),
        "dead": ("/dead", f"{DEAD_LETTERS} dead letters"),
    }


async def _get(client, url: str) -> str:
    from mqdelay.web import WebApp

    path, _, query = url.partition("?")
    scope = {"type": "http", "method": "GET", "path": path, "query_string": query.encode()}
    sent = []

    async def send(message):
        sent.append(message)

    await WebApp(client)(scope | {"headers": [(b"host", b"localhost")]}, None, send)
    return sent[-1]["body"].decode()
