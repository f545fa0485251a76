"""What the web pages cost. Each is asked of a new app, which has no earlier reading to give."""

import html
import re
import statistics
import time

from benchmarks.stage import Stage

DAY_MS = 86_400_000
CALLS, DEAD_LETTERS, SLICES = 40, 100, 100
PAGES = ("overview", "waiting", "later", "find", "message", "dead")


def web_pages(stage: Stage) -> dict:
    """With 10,000 messages waiting and then with 1,000,000, spread over 30 days."""
    stage.start(workers=0)
    stage.producer.ask("bury", count=DEAD_LETTERS)
    waiting, figures = stage.numbers(stage.scaled(1_000_000)), {}
    few = max(100, len(waiting) // 100)
    for size, added, stored in (("few", waiting[:few], waiting[:few]), ("many", waiting[few:], waiting)):
        step = max(1, len(added) // SLICES)
        for start in range(0, len(added), step):
            delay_ms = DAY_MS // 24 + 29 * DAY_MS * start // len(added)
            stage.publish(added[start : start + step], "fill", delay_ms=delay_ms)
        stage.let_server_settle()
        times, _, _ = stage.producer.ask("time_pages", key=str(stored[-1]), waiting=len(stored))
        figures |= {f"{size}_{page}_ms": ms for page, ms in times.items()}
    return figures | {
        f"{page}_ratio": figures[f"many_{page}_ms"] / figures[f"few_{page}_ms"] for page in PAGES
    }


async def time_pages(client, topic: str, key: str, waiting: int) -> dict[str, float]:
    """Runs in the producer. Returns each page's median, in milliseconds."""
    overview, first_page = await _get(client, "/"), await _get(client, "/waiting")
    shown = int(re.search(r"Waiting <strong>.*?([\d,]+)</span>", overview)[1].replace(",", ""))
    assert abs(shown - waiting) <= 0.15 * waiting, f"{waiting} wait, and the overview shows {shown}"
    later = html.unescape(re.search(r'rel="next" href="(.*?)"', first_page)[1])
    pages = [
        ("/", "When they fall due"),
        ("/waiting", "Later"),
        (f"/{later}", "Soonest"),
        (f"/waiting?key={key}", f">{key}</a>"),
        (f"/message?topic={topic}&key={key}", "Due in"),
        ("/dead", f"{DEAD_LETTERS} dead letters"),
    ]
    medians = {}
    for name, (url, expected) in zip(PAGES, pages, strict=True):
        times = []
        for _ in range(CALLS):
            started = time.perf_counter()
            assert expected in await _get(client, url), f"{url} does not show {expected!r}"
            times.append(time.perf_counter() - started)
        medians[name] = statistics.median(times) * 1000
    return medians


async def _get(client, url: str) -> str:
    from mqdelay.web import WebApp

    path, _, query = url.partition("?")
    scope = {"type": "http", "method": "GET", "path": path, "query_string": query.encode()}
    sent = []

    async def send(message):
        sent.append(message)

    await WebApp(client)(scope | {"headers": [(b"host", b"localhost")]}, None, send)
    return sent[-1]["body"].decode()
