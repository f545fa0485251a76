"""The overview, and the pages of waiting messages."""

import asyncio
import calendar
from datetime import UTC, datetime, timedelta

import pytest

from harness.proxy import Proxy
from mqdelay import Limit, Outgoing, Retry, Topic, Worker
from mqdelay.admin import Admin
from tests.servers.adoption.test_bridge import bridge
from tests.servers.adoption.theirs import Theirs
from tests.servers.operations.helpers import kill
from tests.servers.web.helpers import Visitor
from tests.support import Recorder, declare, eventually
from tests.targets import with_options

on_each_kind = pytest.mark.targets("memory", "sqlite", "postgres", "redis", "rabbitmq-4.3")
in_memory = pytest.mark.targets("memory")
on_rabbitmq = pytest.mark.targets("rabbitmq-4.3")

MARKUP = "</title></pre><b>\"'&amp;{{ 7*7 }}"


@in_memory
async def test_empty_pages_say_what_to_do(visit):
    assert "mqdelay run app:worker" in (await visit()).text
    assert "mqdelay publish" in (await visit("waiting")).text
    assert "Look among the dead letters" in (await visit("waiting", key=7)).text
    assert "Check its spelling" in (await visit("waiting", topic="ordr")).text
    assert "No dead letters" in (await visit("dead")).text


@in_memory
async def test_an_idle_topic_is_not_called_unknown(mq, visit):
    await declare(mq)
    assert "Nothing is waiting on this topic" in (await (await visit()).follow("order")).text
    assert "Look among the dead letters" in (await visit("waiting", topic="order", key=7)).text


@in_memory
async def test_spaces_around_a_key_count_only_if_such_a_key_waits(mq, visit):
    await mq.publish_many(Outgoing("order", f"<{key}>", delay="1h", key=key) for key in ("7", "8", "8 "))
    assert "<7>" in (await visit("waiting", key=" 7 ")).text
    assert "<8 >" in (await visit("waiting", key="8 ")).text


@in_memory
async def test_every_change_is_logged(mq, visit, caplog):
    caplog.set_level("INFO", "mqdelay.web")
    await kill(mq, [1])
    await (await visit("dead")).press("Replay")
    await mq.publish("order", 1, delay="1h", key="a\nb")
    moved = await (await visit("message", topic="order", key="a\nb")).press("Postpone", unit=60)
    await moved.press("Yes, cancel it")
    lines = [record.getMessage() for record in caplog.records if record.name == "mqdelay.web"]
    assert [line.removeprefix("A visitor at 127.0.0.1 ").partition(" from ")[0] for line in lines] == [
        "replayed 1 dead letter of group 'a' on 'order'",
        "moved key 'a\\nb' on order",
        "cancelled key 'a\\nb' on order",
    ]


@on_each_kind
async def test_the_overview_counts(mq, visit, target):
    await kill(mq, [1, 2])
    await mq.publish("order", 0)
    await mq.publish_many(Outgoing("order", n, delay=f"{n}m", key=n) for n in (5, 30, 31, 600))

    async def shows_ready():
        return (page := await visit()) and "Ready 1" in page.text and page.text

    text = await eventually(shows_ready)
    assert "Waiting 4 Not yet due" in text
    assert "Dead 2 Out" in text
    assert "minute 0 1 to 10 minutes 1 10 to 60 minutes 2 1 to 24 hours 1 1 to 30 days 0 Later 0" in text
    assert ("order unknown 4 with a key 0 a" if "rabbit" in target.name else "order 4 0 a") in text


@in_memory
async def test_the_doctor_runs_on_request_even_when_read_only(new_app):
    visitor = Visitor(new_app())
    page = await visitor.open()
    assert "loses its messages" not in page.text
    await page.press("Run the checks")

    async def shows_findings():
        return "loses its messages when the process ends" in (await visitor.open()).text

    await eventually(shows_findings)


@on_each_kind
async def test_pages_show_each_message_once_soonest_first(mq, visit):
    at = datetime.now(UTC) + timedelta(hours=1)
    topics = ["order", "other"]
    await mq.publish_many(Outgoing(topics[n % 2], n, at=at, key=f"k{n}") for n in range(104))
    await mq.publish("other", 0, delay="12m", key="k-first")
    pages = [await visit("waiting")]
    pages += [await pages[-1].follow("Later")]
    pages += [await pages[-1].follow("Later")]
    keys = [label for page in pages for label, _ in page.links if label.startswith("k")]
    assert keys[0] == "k-first"
    assert sorted(keys[1:]) == sorted(f"k{n}" for n in range(104))
    assert "in 12 minutes" in pages[0].text
    assert "Later" not in dict(pages[-1].links)


@on_each_kind
async def test_find_postpone_and_cancel(mq, visit):
    key = "a/b?c#d%20+é &"
    receipt = await mq.publish("order", {"total": 1.10}, delay="30m", key=key)
    page = await (await visit("waiting", key=key)).follow(key)
    assert "Due in 30 minutes" in page.text

    moved = await page.press("Postpone", unit=60)
    assert "Due in 40 minutes" in moved.text
    again = await page.press("Postpone", unit=60)
    assert (again.status, "has been moved since" in again.text) == (409, True)
    assert (await mq.get("order", key=key)).due_at == receipt.due_at + timedelta(minutes=10)

    assert "is cancelled" in (await moved.press("Yes, cancel it")).text
    assert await mq.get("order", key=key) is None
    assert "no longer waiting" in (await moved.press("Yes, cancel it")).text


@in_memory
async def test_a_stale_page_leaves_a_replacement_alone(mq, visit):
    receipt = await mq.publish("order", 1, delay="1h", key=7)
    page = await visit("message", topic="order", key=7)
    await mq.publish("order", 2, at=receipt.due_at, key=7)
    for button in ("Yes, run it", "Yes, cancel it"):
        assert "has been replaced" in (await page.press(button)).text
    assert (await mq.get("order", key=7)).body == 2


@pytest.mark.targets("sqlite")
async def test_move_and_run_now(site, mq, visit):
    recorder = await site.record()
    await mq.publish("order", 1, delay="1h", key=7)
    page = await visit("message", topic="order", key=7)
    for mistake in ("", "soon", "2001-01-01T00:00", "9999-01-01T00:00"):
        assert (await page.press("Move", at=mistake)).status == 400
    for mistake in ("", "nan", "inf", "1e300", "-600"):
        assert (await page.press("Postpone", amount=mistake, unit=60)).status == 400
    at = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(days=3)
    assert "without a zone" in (await page.press("Move", at=f"{at:%Y-%m-%dT%H:%M}", offset="")).text
    page = await page.press("Move", at=f"{at:%Y-%m-%dT%H:%M}")
    assert (await mq.get("order", key=7)).due_at == at
    assert "key 7 is due now" in (await page.press("Yes, run it")).text
    assert await recorder.wait_for(1) == [1]


@on_rabbitmq
async def test_a_broker_explains_what_it_cannot_do(site, mq, visit, new_app):
    await declare(mq)
    await mq.publish("order", 1, delay="30d", key=7)
    page = await visit("message", topic="order", key=7)
    assert "Run now" not in page.text
    assert "cannot show a message while it waits" in page.text
    sooner = await page.press("Move", at=f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%dT%H:%M}")
    assert (sooner.status, "cannot bring it forward" in sooner.text) == (409, True)
    assert "is due at <time" in sooner.html
    assert "Next for a worker, counting those that were cancelled" in (await visit()).text

    without_api = Visitor(new_app(site.url))
    assert "Ready unknown" in (await without_api.open()).text
    assert "Type a topic above" in (await without_api.open("waiting")).text
    assert "7" in dict((await without_api.open("waiting", topic="order")).links)
    assert "app:worker" in (await without_api.open("dead")).text

    named = Visitor(new_app(site.url, group="a", topic="order"))
    assert "Ready 0" in (await named.open()).text
    assert "7" in dict((await named.open("waiting", key=7)).links)
    assert "No dead letters" in (await named.open("dead")).text


@pytest.mark.targets("rocketmq")
async def test_rocketmq_shows_unknown_as_unknown(site, mq, new_app):
    await mq.publish("order", 1, delay="1h", key=7)
    visitor = Visitor(new_app())
    assert "Waiting unknown" in (await visitor.open()).text
    assert "7" in dict((await visitor.open("waiting")).links)
    assert "name the group and the topic" in (await visitor.open("dead")).text
    without_keys = Visitor(new_app(site.url.partition("&keys=")[0]))
    assert "?keys=" in (await without_keys.open("waiting")).text
    assert (await without_keys.open()).status == 200

    page = await Visitor(new_app(allow_changes=True)).open_when_read("message", topic="order", key=7)
    moved = await page.press("Postpone", unit=3600)
    assert "Due in 11 hours" in moved.text
    assert "is cancelled" in (await moved.press("Yes, cancel it")).text


@pytest.mark.targets("sqlite")
async def test_retries_and_messages_with_no_key_open_in_full(site, mq, visit):
    def fail(message):
        raise Retry("2h")

    recorder = await site.record(act=fail)
    await mq.publish("order", "again", key="retried")
    await recorder.wait_for(1)
    await eventually(lambda: Admin(mq).waiting())
    await mq.publish("order", "plain", delay="3h")
    listed = await visit("waiting")
    # Both are pushed to another page after the list was shown.
    await mq.publish_many([Outgoing("order", 0, delay="1h")] * 60)
    for label, expected in (("retried", "Group a, as attempt 2"), ("no key", "published with key=")):
        page = await visit(dict(listed.links)[label])
        assert (expected in page.text, page.forms) == (True, [])


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_a_recurring_job_shows_its_next_tick(site, visit):
    worker = Worker("a")
    worker.every(f"0 0 1 {(datetime.now(UTC).month + 5) % 12 + 1} *", name="report")(lambda message: None)
    await site.run(worker)
    page = await (await visit("waiting")).follow("a.report")
    assert "Next tick in 1" in page.text
    assert ("keeps to its job's schedule" in page.text, page.forms) == (True, [])


@in_memory
async def test_what_users_wrote_stays_text(mq, visit):
    key = f"{MARKUP}\n\r\x1b\u202e"
    await mq.publish("order", {MARKUP: [1.5, {}]}, delay="1h", key=key, id=key, headers={MARKUP: key})
    await mq.publish(Topic("other", bytes), b"\xff\x00<b>" * 200_000, delay="2h", key="binary")
    listed = await visit("waiting")
    shown = await listed.follow(f"{MARKUP}\n\\r\\x1b\\u202e")
    for page in (listed, shown, await visit("waiting", key=key), await visit("waiting", topic=MARKUP)):
        assert "b" not in page.tags
        assert not set("\r\x1b\u202e\0") & set(page.html)
    assert "[\n    1.5,\n    {}\n  ]" in shown.html
    assert len(listed.html) < 10_000
    assert (await listed.follow("binary")).text.count("\\xff\\x00<b>") == 200_000
    assert "is cancelled" in (await shown.press("Yes, cancel it")).text
    assert await mq.get("order", key=key) is None


@in_memory
async def test_broken_links_are_explained(visit):
    for path in ("waiting?after=x", "message", "message?key=", "letter", "confirm-drop", "dead?start=x"):
        assert (await visit(path)).status in (400, 404), path


@in_memory
async def test_tabs_share_one_reading(mq, new_app, monkeypatch):
    await kill(mq, [1])
    calls = []
    for name in ("stats", "waiting", "scan_dead_letters"):
        real = getattr(Admin, name)
        monkeypatch.setattr(Admin, name, lambda *a, real=real, **k: calls.append(real) or real(*a, **k))
    app = new_app()
    for _ in range(2):
        await asyncio.gather(*(Visitor(app).open(path) for path in ["", "waiting", "dead"] * 5))
    assert len(calls) == 3


@pytest.mark.targets("postgres", "rabbitmq-4.3")
async def test_a_server_that_is_down_gives_a_banner_and_no_password(site, mq, new_app):
    await mq.publish("order", 1, delay="1h", key=7)
    with Proxy(site.url) as proxy:
        proxy.refuse()
        visitor = Visitor(new_app(proxy.url, timeout="1s", group="a", topic="order"))
        for page in await asyncio.gather(*map(visitor.open, ["", "waiting", "dead"])):
            assert (page.status, "recovers by itself" in page.text) == (503, True)
            assert "guest" not in page.html
            assert "postgres@" not in page.html
        proxy.heal()

        async def recovered():
            return "Waiting 1" in (await visitor.open()).text

        await eventually(recovered)


@pytest.mark.targets("postgres", "rabbitmq-4.3")
async def test_a_page_lives_through_a_restart_of_its_server(server, mq, new_app):
    await kill(mq, [1])
    await mq.publish("order", 1, delay="1h", key=7)
    visitor = Visitor(new_app(allow_changes=True, timeout="2s"))
    page = await visitor.open_when_read("message", topic="order", key=7)
    await asyncio.to_thread(server.kill)
    try:
        failed = await page.press("Postpone", amount=2, unit=3600)
    finally:
        await asyncio.to_thread(server.start_again)
    assert "Cannot get an answer" in failed.text

    async def goes_through():
        return (await failed.press("Try again")).status != 503

    await eventually(goes_through)
    assert "Due in 3 hours" in (await visitor.open_when_read("message", topic="order", key=7)).text
    assert "Reject: no 1" in (await visitor.open_when_read("dead")).text
    assert "Topics and groups" in (await visitor.open_when_read()).text


def job(schedule):
    worker = Worker("a")
    worker.every(schedule, name="report")(lambda message: None)
    return worker


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_the_next_tick_is_the_new_schedules_however_far_off(mq, visit):
    year = datetime.now(UTC).year
    leap = next(y for y in range(year + (datetime.now(UTC).month > 2), year + 9) if calendar.isleap(y))
    for schedule in (f"0 0 1 {(datetime.now(UTC).month + 1) % 12 + 1} *", "0 0 29 2 *"):
        async with job(schedule).running(mq):
            pass
    assert len(await Admin(mq).waiting("every.a.report")) == 1
    listed = await visit("waiting")
    assert listed.text.count(f"{leap}-02-29 00:00:00 UTC") == 2
    assert f"{leap}-02-29 00:00:00 UTC" in (await listed.follow("a.report")).text


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_a_job_with_no_worker_is_overdue(mq, visit):
    async with job("1s").running(mq):
        pass

    async def is_overdue():
        return "a.report Overdue" in (await visit("waiting")).text

    await eventually(is_overdue)


@on_rabbitmq
async def test_a_crowded_topic_hides_no_other(mq, visit, monkeypatch):
    monkeypatch.setattr("mqdelay.web._overview._MOST_KEYED", 3)
    await mq.publish_many(Outgoing("order", n, delay="5m", key=n) for n in range(5))
    await mq.publish("other", 1, delay="5h", key=1)
    text = (await visit()).text
    assert "order unknown 3+ with a key" in text and "other unknown 1 with a key" in text


@pytest.mark.targets("sqlite")
async def test_a_workers_page_counts_its_topics_and_names_its_limits(site, mq, new_app):
    worker = Recorder(limit=Limit(rate="20/s", at_once=3)).worker
    await declare(mq)
    await mq.publish_many(Outgoing(topic, 1, delay="1h") for topic in ("order", "other", "other"))
    text = (await Visitor(new_app(group=worker)).open()).text
    assert "Waiting 1 Not yet due" in text and "Limited 20/s, 3 at once" in text
    assert f"Namespace {site.url.partition('namespace=')[2].partition('&')[0]}" in text


@in_memory
async def test_a_backlog_that_does_not_shrink_is_marked(site, mq, new_app, monkeypatch):
    monkeypatch.setattr("mqdelay.web._backlogs._STANDING_AFTER", timedelta(microseconds=1))
    await site.record(act=lambda message: asyncio.Event().wait(), concurrency=1)
    await mq.publish_many(Outgoing("order", n) for n in range(50))
    visitor = Visitor(app := new_app())
    await asyncio.sleep(0.1)
    assert "has not shrunk" not in (await visitor.open()).text
    app._site.readings.forget()
    assert "has not shrunk" in (await visitor.open()).text


@pytest.mark.targets("postgres", "rabbitmq-4.3", "rocketmq")
async def test_pause_and_resume(mq, new_app, caplog):
    caplog.set_level("INFO", "mqdelay.web")
    await declare(mq)
    visitor = Visitor(new_app(allow_changes=True, group="a", topic="order"))
    await (await (await visitor.open_when_read()).follow("Pause…")).press("Pause", duration="10m")
    [pause] = await Admin(mq).pauses("a")
    assert (pause.topic, bool(pause.until)) == ("order", True)
    page = await visitor.open_when_read()
    assert "Group a on order is paused until" in page.text
    assert "is paused" not in (await page.press("Resume")).text
    assert await Admin(mq).pauses("a") == []
    assert "made a pause" in caplog.text and "ended a pause of group 'a' on 'order'" in caplog.text
    assert caplog.text.count("is paused") == 1


@in_memory
async def test_a_change_leads_back_to_the_same_page_unless_it_is_empty(mq, visit):
    await mq.publish_many(Outgoing("order", n, delay=f"{n}m", key=f"k{n}") for n in range(1, 53))
    page = await (await visit("waiting", topic="order")).follow("Later")
    moved = await (await page.follow("k52")).press("Postpone", unit=60)
    page = await moved.press("Yes, cancel it")
    assert [label for label, _ in page.links if label.startswith("k")] == ["k51"]
    page = await (await page.follow("k51")).press("Yes, cancel it")
    assert "k1" in dict(page.links) and page.response.url.params["topic"] == "order"


@on_rabbitmq
async def test_the_backlog_of_a_bridge_that_has_stopped(site, visit):
    theirs = await Theirs.on(site)
    await theirs.exchange()
    async with await bridge(site):
        pass
    await theirs.publish("delayed", b"1", delay=1000)

    async def shows_it():
        return "From delayed No bridge is reading Published, and not yet delayed 1" in (await visit()).text

    await eventually(shows_it)


@on_rabbitmq
async def test_what_a_bridge_holds_and_sets_aside(site, visit):
    theirs = await Theirs.on(site)
    await theirs.exchange()
    await site.enter_async_context(await bridge(site))
    await theirs.publish("delayed", b"unbound", delay=1)
    await theirs.publish("delayed", b"junk", delay="5s")
    await theirs.publish("delayed", b"keyed", delay=3_600_000, headers={"x-delay-key": "7"})

    async def shows_them():
        text = (await visit()).text
        wanted = ("Kept for events: 1 message", "Unreadable: 1 message", "A bridge delivers these")
        return all(words in text for words in wanted) and text

    assert "start a worker" not in await eventually(shows_them)


@on_rabbitmq
async def test_without_the_api_the_rungs_are_not_counted_for_each_refresh(site, mq):
    await declare(mq)
    admin = Admin(await site.client(with_options(site.url, management="off")))
    assert (await admin.stats("a", "order", estimate=True)).waiting == 0
    await mq.publish_many([Outgoing("order", 1, delay="1h"), Outgoing("order", 2)])

    async def counts_the_ready_one():
        stats = await admin.stats("a", "order", estimate=True)
        return stats.groups[0].ready and stats

    stats = await eventually(counts_the_ready_one)
    assert (stats.waiting, "5 minutes old" in stats.note) == (0, True)
    assert (await admin.stats("a", "order")).waiting == 1
    findings = await admin.doctor("a", "order")
    assert any("1 message (due, cancelled or postponed)" in finding.text for finding in findings)
