"""The pages in headless Chromium, served by the command."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect
from starlette.responses import RedirectResponse

from harness.proxy import Proxy
from mqdelay import Reject
from tests.servers.operations.helpers import kill
from tests.support import ROOT, dead_letters, wait_for_dead

ZONE = "Asia/Kathmandu"
TIMEOUT_MS = 60_000
POINTED_AT = "document.querySelector('button:hover')?.ariaLabel"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    """The address of one browser for all of these tests, each of which has an event loop of its own."""
    if not (program := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    profile = tmp_path_factory.mktemp("chromium")
    options = "--headless --no-sandbox --disable-gpu --disable-quic --disable-background-networking"
    options += " --disable-component-update --disable-dev-shm-usage --no-first-run --remote-debugging-port=0"
    command = [program, *options.split(), f"--user-data-dir={profile}", "about:blank"]
    with (profile / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not (address := re.search(r"ws://\S+(?=\n)", (profile / "log").read_text())):
                assert process.poll() is None, (profile / "log").read_text()
                time.sleep(0.05)
            yield address[0]
        finally:
            process.terminate()


@pytest.fixture
async def page(chromium, no_leaked_tasks):
    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        page = await browser.new_page(
            viewport={"width": 360, "height": 700}, timezone_id=ZONE, locale="en-GB"
        )
        page.set_default_timeout(TIMEOUT_MS)
        complaints = []
        page.on("pageerror", complaints.append)
        page.on("console", lambda line: "Failed to load" in line.text or complaints.append(line.text))
        yield page
        await browser.close()
    assert complaints == []


@pytest.fixture
def host(site, monkeypatch):
    """Serves an app in this process, whose pages refresh several times a second."""
    monkeypatch.setattr("mqdelay.web._rendering.REFRESH_SECONDS", 0.3)

    async def start(app):
        async def afresh(scope, receive, send):
            app._site.readings.forget()
            await app(scope, receive, send)

        listener = site.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(afresh, ws="none", lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        site.push_async_callback(lambda: serving)
        site.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}/"

    return start


@pytest.fixture
def serve(site):
    async def start(url, *options):
        command = [sys.executable, "-m", "mqdelay", "web", "--listen", "0", "--url", url, *options]
        process = site.enter_context(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True))
        site.callback(process.kill)
        return re.search("http://[^,]+", await asyncio.to_thread(process.stderr.readline))[0], process

    return start


async def press(page, name):
    """As someone with no mouse would: Tab until it has the focus, and then Enter."""
    control = page.get_by_role("link", name=name, exact=True).or_(
        page.get_by_role("button", name=name, exact=True)
    )
    await expect(control.first).to_be_visible()
    await page.wait_for_load_state()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    for _ in range(40):
        if await control.first.evaluate("control => control === document.activeElement"):
            async with page.expect_navigation():
                return await page.keyboard.press("Enter")
        await page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {name}")


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_the_order_story(page, site, url, mq, serve):
    is_broken = True

    def expire(message):
        if is_broken:
            raise Reject("the payment provider is down")

    orders = await site.record(act=expire)
    receipt = await mq.publish("order", {"order": 7}, delay="12m", key="order-7")
    address, _ = await serve(url, "--allow-changes")

    await page.goto(address)
    await press(page, "Waiting")
    await page.get_by_label("Key").fill("order-7")
    await press(page, "Find")
    await press(page, "order-7")
    await expect(page.get_by_text("Due in 12 minutes")).to_contain_text(
        f"{receipt.due_at.astimezone(ZoneInfo(ZONE)):%H:%M:%S}"
    )

    await press(page, "Postpone")
    await expect(page.get_by_text("Due in 22 minutes")).to_be_visible()
    assert (await mq.get("order", key="order-7")).due_at == receipt.due_at + timedelta(minutes=10)
    tomorrow = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(days=1)
    await page.get_by_label("Move to").fill(f"{tomorrow.astimezone(ZoneInfo(ZONE)):%Y-%m-%dT%H:%M}")
    await press(page, "Move")
    assert (await mq.get("order", key="order-7")).due_at == tomorrow

    await mq.publish("order", {"order": 7}, key="order-7")
    await wait_for_dead(mq, 1)
    await press(page, "Dead letters")
    await press(page, "order-7")
    await expect(page.get_by_text("the payment provider is down")).to_be_visible()
    await expect(page.get_by_text('"order": 7')).to_be_visible()

    is_broken = False
    await press(page, "Replay")
    await expect(page.get_by_text("Replayed 1 dead letter")).to_be_visible()
    await expect(page.get_by_text("No dead letters")).to_be_visible()
    assert await orders.wait_for(2) == [{"order": 7}] * 2
    assert await dead_letters(mq) == []


@pytest.mark.targets("sqlite")
async def test_a_typed_time_is_in_the_zone_shown_or_is_refused(page, url, mq, serve):
    await mq.publish("order", 1, delay="1h", key=7)
    address, _ = await serve(url, "--allow-changes")
    at = (datetime.now(UTC) + timedelta(days=30)).replace(hour=9, minute=0, second=0, microsecond=0)

    for zone, has_script in (("America/Los_Angeles", True), ("UTC", False)):
        tab = await page.context.browser.new_page(
            timezone_id="America/Los_Angeles", java_script_enabled=has_script
        )
        await tab.goto(f"{address}message?topic=order&key=7")
        await (field := tab.get_by_label(f"Move to {zone}")).fill(f"{at:%Y-%m-%dT%H:%M}")
        await tab.goto(f"{address}waiting")
        await tab.go_back()
        await expect(field).to_have_value(f"{at:%Y-%m-%dT%H:%M}")
        await tab.get_by_role("button", name="Move").click()
        await expect(tab.get_by_text("The message is rescheduled")).to_be_visible()
        assert (await mq.get("order", key=7)).due_at == at.replace(tzinfo=ZoneInfo(zone))

    in_london = await page.context.browser.new_page(timezone_id="Europe/London")
    await in_london.goto(f"{address}message?topic=order&key=7")
    field = in_london.get_by_label("Move to")
    for day in ("2030-03-31", "2030-10-27"):  # The clocks skip an hour, and then repeat one.
        for hour, is_clear in (("00:30", True), ("02:30", True), ("01:30", False)):
            await field.fill(f"{day}T{hour}")
            assert await field.evaluate("field => field.checkValidity()") == is_clear
    await in_london.goto(f"{address}waiting")
    await in_london.go_back()
    await in_london.get_by_role("button", name="Move").click()
    assert "comes twice" in await field.evaluate("field => field.validationMessage")


@pytest.mark.targets("postgres")
async def test_it_refreshes_through_an_outage_and_keeps_typing_and_focus(page, site, mq, serve):
    await mq.publish("order", 1, delay="1h", key="first")
    with Proxy(site.url) as proxy:
        proxy.refuse()
        address, process = await serve(proxy.url, "--timeout", "2s")
        await page.goto(f"{address}waiting")
        await expect(page.get_by_text("Cannot get an answer")).to_be_visible()
        proxy.heal()
        await page.get_by_label("Key").fill("half typ")
        await expect(page.get_by_text("Cannot get an answer")).to_be_hidden()

        await page.get_by_role("link", name="first").focus()
        await mq.publish("order", 2, delay="1m", key="second")
        await expect(page.get_by_role("link", name="second")).to_be_visible()
        await expect(page.get_by_role("link", name="first")).to_be_focused()
        await expect(page.get_by_label("Key")).to_have_value("half typ")

        process.kill()
        await expect(page.get_by_text("lost touch with its web server")).to_be_visible()


@pytest.mark.targets("memory")
async def test_what_is_pointed_at_or_focused_stays(page, mq, new_app, host):
    [first] = await kill(mq, [1])
    await page.goto(f"{await host(new_app(allow_changes=True))}dead")
    replay, held = page.get_by_label(f"Replay {first}"), page.get_by_text("There is newer data")
    await replay.hover()
    place = await page.evaluate(POINTED_AT)
    await kill(mq, [2])
    await expect(held).to_be_in_viewport()
    assert await page.evaluate(POINTED_AT) == place == f"Replay {first}"
    await page.mouse.move(0, 0)
    await expect(page.get_by_text("2 dead letters of")).to_be_visible()

    await replay.focus()
    await kill(mq, [3, 4, 5])  # A card shows its newest three.
    await expect(held).to_be_visible()
    await expect(replay).to_be_focused()
    await page.get_by_role("link", name="Show it").click()
    await expect(page.get_by_text("5 dead letters of")).to_be_visible()


@pytest.mark.targets("memory")
async def test_only_what_was_typed_outlasts_a_replaced_message(page, mq, new_app, host):
    await mq.publish("order", "old body", delay="1h", key=7)
    await page.goto(f"{await host(new_app(allow_changes=True))}message?topic=order&key=7")
    await page.get_by_label("Postpone by").fill("45")
    await mq.publish("order", "new body", delay="1h", key=7)
    await expect(page.get_by_text("new body")).to_be_visible()
    await expect(page.get_by_label("Postpone by")).to_be_focused()

    await page.get_by_text("Cancel it…").press("Enter")
    last = await mq.publish("order", "last body", delay="1h", key=7)
    await expect(page.get_by_text("last body")).to_be_visible()
    await expect(page.get_by_text("Cancel it…")).to_be_focused()
    await expect(page.get_by_text("Yes, cancel it")).to_be_hidden()  # That was asked about another.
    await press(page, "Postpone")
    assert (await mq.get("order", key=7)).due_at == last.due_at + timedelta(minutes=45)


@pytest.mark.targets("postgres")
async def test_a_change_in_an_outage_keeps_its_value_and_the_banner_in_view(page, site, mq, new_app, host):
    receipt = await mq.publish("order", list(range(99)), delay="1h", key=7)
    with Proxy(site.url) as proxy:
        address = await host(new_app(proxy.url, timeout="1s", allow_changes=True))
        await page.goto(f"{address}message?topic=order&key=7")
        await page.get_by_label("Postpone by").fill("45")
        proxy.refuse()
        await page.get_by_role("button", name="Postpone").click()
        await expect(page.get_by_text("look before you try again")).to_be_in_viewport()
        await page.mouse.wheel(0, 2000)
        await expect(page.get_by_text("recovers by itself")).to_be_in_viewport()
        proxy.heal()
        await expect(page.get_by_text("recovers by itself")).to_be_hidden()
        await page.get_by_label("Postpone by").press("Enter")
        await expect(page.get_by_text("The message is rescheduled")).to_be_in_viewport()
    assert (await mq.get("order", key=7)).due_at == receipt.due_at + timedelta(minutes=45)


@pytest.mark.targets("memory")
async def test_an_ended_login_says_so_and_hides_the_page(page, mq, new_app, host):
    await mq.publish("order", "a secret", delay="1h", key=7)
    verdicts = []
    address = await host(new_app(authorize=lambda request: verdicts[-1]))
    for refusal in (False, RedirectResponse("/login")):
        verdicts.append(True)
        await page.goto(f"{address}message?topic=order&key=7")
        await expect(page.get_by_text("a secret")).to_be_visible()
        verdicts.append(refusal)
        await expect(page.get_by_text("Your login has ended")).to_be_visible()
        assert "a secret" not in await page.content()


@pytest.mark.targets("memory")
async def test_declining_or_acting_leads_back_to_the_same_place(page, mq, new_app, host):
    await kill(mq, range(20))
    await page.goto(f"{await host(new_app(allow_changes=True))}dead?search=no")
    await page.get_by_role("link", name="See all 20").click()
    for answer in ("Keep it", "Drop 1 dead letter"):
        drop = page.get_by_text("Drop…").nth(10)
        await drop.hover()
        top = await page.evaluate("scrollY")
        await drop.click()
        await page.get_by_text(answer, exact=True).click()
        await expect(page.get_by_label("Key, id or error")).to_have_value("no")
        await page.wait_for_load_state()
        assert await page.evaluate("scrollY") == pytest.approx(top, abs=5) != 0
    await expect(page.get_by_text("Dropped 1 dead letter")).to_be_in_viewport()


@pytest.mark.targets("sqlite")
async def test_after_back_the_search_box_says_what_chose_the_list(page, mq, new_app, host):
    await kill(mq, [1, 2])
    address = await host(new_app(allow_changes=True))
    for path, label in (("dead", "Key, id or error"), ("waiting", "Key")):
        await page.goto(address + path)
        await (box := page.get_by_label(label, exact=True)).fill("nothing")
        await press(page, "Find")
        await expect(box).to_have_value("nothing")
        await page.go_back()
        assert await box.input_value() == ""
